"""The README.md of a folder for `transformers`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.recipe import recipe_text
from trainer.core.storage.history import read_history
from trainer.core.storage.stored import StoredRun


def model_card(run: StoredRun, step: int, weights: str, pipeline: str) -> str:
    recipe = run.recipe_at(step).as_dict()
    recipe["model"].pop("architecture", None)
    base = recipe["model"].get("pretrained")
    header = {"library_name": "transformers", "pipeline_tag": pipeline}
    header |= {"base_model": base} if base and not Path(base).is_absolute() else {}
    rewound = [[each.first, each.last] for each in run.metadata.rewinds if each.first <= step]
    if rewound:  # So that the recipe gives these weights.
        recipe["run"]["skip_steps"] = [*recipe["run"].get("skip_steps", ()), *rewound]
    parent = run.metadata.parent
    forked = f" It was forked from another run at step {parent.step:,}." if parent else ""
    text = recipe_text(_without_folders(recipe))
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---\n",
        f"Trained with `trainer` for {step:,} steps.{forked} These are the weights `{weights}`.\n",
        "```python",
        "from transformers import pipeline\n",
        f'model = pipeline("{pipeline}", model="path/to/this/folder")',
        "```\n",
        *_scores(run, step, weights),
        "## Recipe\n",
        f"{fence}toml\n{text}{fence}",
    ]
    return "\n".join(lines) + "\n"


def _scores(run: StoredRun, step: int, weights: str) -> list[str]:
    prefix = "eval/" if weights == run.recipe.eval.weights else f"eval/{weights}/"
    found = {
        name.removeprefix(prefix): value
        for record in read_history(run.folder.history)
        for name, value in record.items()
        if record["step"] == step and name.startswith(prefix) and isinstance(value, float)
    }
    chose = " These examples also chose the checkpoint." if run.recipe.eval.metric else ""
    rows = [f"| {name} | {value:.4g} |" for name, value in found.items()]
    table = ["| Metric | Value |", "|---|---|", *rows, ""]
    return ["## Scores\n", f"On the run's held-out data.{chose}\n", *table] if found else []


def _without_folders(value: Any) -> Any:
    """A card is published, and the places of files on this machine are no one else's business."""
    if isinstance(value, Mapping):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_folders, value))
    is_path = isinstance(value, str) and re.match(r"/[^/]+/|(s3|gs)://", value)
    return Path(value).name if is_path and not re.search(r"[$^|(]", value) else value
