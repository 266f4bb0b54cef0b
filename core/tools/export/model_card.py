"""The README.md of a folder for `transformers`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainer.config.recipe import recipe_text
from trainer.core.engine.storage.history import read_history
from trainer.core.engine.storage.start import score_changes
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.pytorch import heads

_TABLES = (
    *("run", "data", "augment", "model", "lora", "task", "losses", "optimizer", "schedules"),
    *("targets", "params", "warm_start"),
)
_PATTERNS = ("match", "include", "exclude", "train", "freeze", "layers", "rename")


def model_card(run: StoredRun, step: int, weights: str, head: str) -> str:
    trained = run.recipe_in_force(step).as_dict()
    recipe = {name: _public(trained[name]) for name in _TABLES if name in trained}
    recipe["model"].pop("architecture", None)
    recipe.get("data", {}).pop("processor", None)
    if "sources" in recipe.get("data", {}):  # Its other keys may be the arguments of plug-ins.
        recipe["data"] = {key: recipe["data"][key] for key in ("kind", "sources")}
    base = recipe["model"].get("pretrained")
    pipeline, _ = heads.TASKS.get(head, (None, None))
    library, loader = "transformers", "pipeline" if pipeline else head
    call = f'pipeline("{pipeline}", model=' if pipeline else f"{head}.from_pretrained("
    if head in heads.EMBEDDINGS:
        library, loader, call = (
            "sentence-transformers",
            "SentenceTransformer",
            "SentenceTransformer(",
        )
    header = {"library_name": library} | ({"pipeline_tag": pipeline} if pipeline else {})
    header |= {"base_model": base} if base and base == trained["model"]["pretrained"] else {}
    rewound = [[each.first, each.last] for each in run.metadata.rewinds if each.first <= step]
    if rewound:  # So that the recipe gives these weights.
        recipe["run"]["skip_steps"] = [*recipe["run"].get("skip_steps", ()), *rewound]
    parent = run.metadata.parent
    forked = f" It was forked from another run at step {parent.step:,}." if parent else ""
    is_file = weights.endswith(".safetensors")
    length = "." if is_file else f" for {step:,} steps.{forked}"
    text = recipe_text(recipe)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---\n",
        f"Trained with `trainer`{length} These are the weights `{weights}`.\n",
        "```python",
        f"from {library.replace('-', '_')} import {loader}\n",
        f'model = {call}"path/to/this/folder")',
        "```\n",
        *_scores(run, step, weights),
        "## Recipe\n",
        "It leaves out the folders of paths, and the arguments of plug-ins.\n",
        f"{fence}toml\n{text}{fence}",
    ]
    return "\n".join(lines) + "\n"


def _scores(run: StoredRun, step: int, weights: str) -> list[str]:
    evaluation = run.recipe_in_force(step).eval
    prefix = "eval/" if weights == evaluation.weights else f"eval/{weights}/"
    found = {
        name.removeprefix(prefix): value
        for record in read_history(run.folder.history)
        for name, value in record.items()
        if record["step"] == step and name.startswith(prefix) and isinstance(value, float)
    }
    chose = " These examples also chose the checkpoint." if evaluation.metric else ""
    changes = {f"eval/{each.metric}": each for each in score_changes(run.folder, step)}
    rows = [["Metric", "Value", "Before training", ""], ["---"] * 4]
    for name, value in found.items():
        change = changes.get(prefix + name)
        rows.append([name, f"{value:.4g}", *(change.cells[1::2] if change else ("", ""))])
    table = [*(f"| {' | '.join(row if changes else row[:2])} |" for row in rows), ""]
    return ["## Scores\n", f"On the run's held-out data.{chose}\n", *table] if found else []


def _public(value: Any) -> Any:
    """A card is published. Any argument of a plug-in may be a secret, and so may any address."""
    if isinstance(value, Mapping) and ":" in str(value.get("kind")):
        return {"kind": _public(value["kind"])}
    if isinstance(value, Mapping):
        return {key: item if key in _PATTERNS else _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_public, value))
    if isinstance(value, str) and re.match(r"[\w+]+://", value):
        return Path(urlsplit(value).path).name
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value
