"""`init` for conversations and documents: a recipe that fine-tunes a pretrained model with LoRA."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError
from trainer.config.overrides import apply_overrides
from trainer.config.recipe import in_recipe
from trainer.config.validation import validate
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.assembly.drafts import check_new, write_draft
from trainer.core.engine.assembly.resolve import open_data, resolve
from trainer.core.engine.data import inputs, records
from trainer.core.engine.devices import machine
from trainer.core.kits.language.data.chat_forms import COLUMNS, Reading

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS_A_STEP = 512
_LONGEST = 2048
_EPOCHS = 3
_FEWEST_STEPS = 30
_NO_LABEL = (
    "--label: name the column to predict. Only plain text and conversations need none, and "
    'documents that are records with a "text". If their fields have other names, give those with '
    "--set data.fields.prompt=NAME --set data.fields.completion=NAME, or --set data.field=NAME."
)


def draft_chat(data: str, out: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    given, run = (apply_overrides({}, overrides).get(table, {}) for table in ("data", "run"))
    field = given.get("field", "text")
    fields = given.get("fields", {})
    first = inputs.expand(data)[0]
    try:
        names = [*COLUMNS, field, *fields.values()]
        record = records.first_record(first, given.get("encoding"), names)
        is_plain = given.get("plain") or not records.container_of(
            first, given.get("encoding"), names
        )
    except InputError as error:
        raise InputError(str(error), "If it is a table, name its column with --label.") from None
    reading = Reading.of(record, fields)
    is_text = isinstance((record or {}).get(field), str)
    is_chat = reading.has_pair or reading.has_conversation
    is_chat = is_chat and not is_plain
    if not (
        is_plain or is_chat or (is_text and not set(reading.fields) & {"label", "labels", "target"})
    ):
        raise InputError(_NO_LABEL)
    check_new(out)
    pairs = is_chat and reading.has_pair
    raw: dict[str, Any] = {
        "run": {"steps": 1},
        "data": {"kind": "chat" if is_chat else "text", "path": data},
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
        longest = resolve(validate(raw)).recipe.model.arguments.get("context", _LONGEST)
        longest = longest if is_chat else min(longest, _TOKENS_A_STEP)
        whole = apply_overrides(
            raw, {"data.context": given.get("context", longest), "data.holdout": 0}
        )
        rows: Any = open_data(resolve(validate(whole)), None)[1].train
    windows = np.full((math.ceil(len(rows) / longest), 1), longest)
    lengths = rows.stored["lengths"] if is_chat else windows
    # Every conversation fits, unless a very few would make all rows too long to afford.
    needed = max(min(lengths.max(), _LONGEST), np.quantile(lengths, 0.99))
    context = raw["data"].get("context", min(64 * math.ceil(needed / 64), longest))
    batch = max(_TOKENS_A_STEP // (context * lengths.shape[1]), 1)
    batch = run.get("batch_size", math.ceil(batch / layout.shards) * layout.shards)
    examples = len(lengths) if pairs else lengths.sum() / context
    asked = run["tokens"] / context if "tokens" in run else run.get("epochs", 0) * examples
    steps = run.get("steps") or math.ceil(asked / batch)
    steps = steps or max(math.ceil(_EPOCHS * examples / batch), _FEWEST_STEPS)
    sizes: dict[str, Any] = {"run.steps": steps, "run.batch_size": batch, "data.context": context}
    sizes |= {"optimizer.schedule": {"kind": "cosine", "warmup_steps": max(steps // 20, 2)}}
    sizes |= {"log.every": min(max(steps // 10, 1), 50)}
    sizes |= (
        {"eval.every": math.ceil(steps / 3), "eval.metric": "loss"}
        if len(lengths) >= 10
        else {"data.holdout": 0}
    )
    raw = apply_overrides(raw, sizes | dict(overrides))
    comments = {
        "run": f"Drafted by `trainer init`, for about {steps * batch / examples:.1f} epochs."
    }
    if cut := int((lengths.max(axis=1) > context + 1).sum()):
        comments["data.context"] = f"{cut:,} conversation(s) are longer, and are cut short."
    write_draft(raw, comments, out)
    return {
        "out": out,
        "task": raw["task"]["kind"],
        "rows": len(lengths),
        "columns": {},
        "dropped": {},
    }
