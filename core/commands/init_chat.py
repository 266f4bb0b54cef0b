"""`init` for conversations: a recipe that fine-tunes a pretrained model with LoRA."""

import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError
from trainer.config.overrides import apply_overrides
from trainer.config.places import absolute
from trainer.config.recipe import in_recipe, recipe_text
from trainer.config.validation import validate
from trainer.core.assembly import components
from trainer.core.assembly.arguments import parameters_of
from trainer.core.assembly.resolve import open_data, resolve
from trainer.core.data import inputs
from trainer.core.devices import machine
from trainer.core.host import files

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS_A_STEP = 512
_LONGEST = 2048
_EPOCHS = 3
_FEWEST_STEPS = 30


def first_chat(data: str) -> dict[str, Any] | None:
    """The first record of a file of conversations, or None for any other file."""
    path = inputs.expand(data)[0]
    try:
        with inputs.open_text(path, "utf-8") as (text, _):
            ((_, record),) = itertools.islice(inputs.json_lines(text, path), 1)
    except (InputError, ValueError):
        return None
    is_chat = isinstance(record, dict) and {"messages", "completion", "chosen"} & set(record)
    return record if is_chat else None


def draft_chat(data: str, out: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not (record := first_chat(data)):
        raise InputError(
            "--label: name the column to predict. Only conversations need none: JSON Lines with "
            '"messages", or "prompt" and "completion".'
        )
    files.check_output(out, (".toml",))
    if out.exists():
        raise InputError(f"--out {out}: it already exists. Remove it, or choose another name.")
    pairs = "chosen" in record
    raw: dict[str, Any] = {
        "run": {"steps": 1},
        "data": {"kind": "chat", "path": data},
        "model": {"kind": "llama", "pretrained": MODEL},
        "lora": {"match": "attention/|mlp/", "rank": 8, "alpha": 16},
        "task": {"kind": "dpo" if pairs else "language"},
        "optimizer": {
            "kind": "adamw",
            "learning_rate": 1e-4 if pairs else 1e-3,
            "weight_decay": 0.0,
            "clip_norm": 1.0,
        },
    }
    raw = apply_overrides(raw, {"data.path": data, **overrides})
    with in_recipe(Path("init")):
        layout = machine.find_layout(validate(raw).devices)
    if layout.hardware.has_bfloat16:
        raw["run"].setdefault("precision", "bfloat16")
        with in_recipe(Path("init")):
            model = components.find("model", raw["model"]["kind"])
        if "param_dtype" in parameters_of(model) and raw["run"]["precision"] == "bfloat16":
            raw["model"].setdefault("param_dtype", "bfloat16")
    with in_recipe(Path("init")):
        longest = min(
            resolve(validate(raw)).recipe.model.arguments.get("context", _LONGEST), _LONGEST
        )
        whole = apply_overrides(
            raw, {"data.context": raw["data"].get("context", longest), "data.holdout": 0}
        )
        rows: Any = open_data(resolve(validate(whole)), None)[1].train
    lengths = rows.stored["lengths"]
    context = min(64 * math.ceil(np.quantile(lengths, 0.99) / 64), longest)
    batch = max(_TOKENS_A_STEP // (context * lengths.shape[1]), 1)
    batch = math.ceil(batch / layout.shards) * layout.shards
    examples = len(lengths) if pairs else lengths.sum() / context
    steps = max(math.ceil(_EPOCHS * examples / batch), _FEWEST_STEPS)
    sizes: dict[str, Any] = {"run.steps": steps, "run.batch_size": batch, "data.context": context}
    sizes |= {"optimizer.schedule": {"kind": "cosine", "warmup_steps": max(steps // 20, 2)}}
    sizes |= {"log.every": min(max(steps // 10, 1), 50)}
    sizes |= (
        {"eval.every": math.ceil(steps / 3), "eval.metric": "loss"}
        if len(lengths) >= 10
        else {"data.holdout": 0}
    )
    raw = apply_overrides(raw, sizes | dict(overrides))
    raw["data"]["path"] = os.path.relpath(raw["data"]["path"], absolute(out).parent)
    files.write_text(
        out,
        f"# Drafted by `trainer init`, for about {_EPOCHS} passes over the "
        f"conversations.\n\n{recipe_text(raw)}",
    )
    return {
        "out": out,
        "task": raw["task"]["kind"],
        "rows": len(lengths),
        "columns": {},
        "dropped": {},
    }
