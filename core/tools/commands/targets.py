"""Whether the targets helped: their scores beside the model's, and their distance from it."""

from collections.abc import Mapping
from typing import Any

from trainer.config.schema import Recipe
from trainer.core.tools.commands.progress import number

_MOST_METRICS = 4


def key_of(recipe: Recipe, weights: str, metric: str) -> str:
    """Where the history has this metric of the model or of a target."""
    return f"eval/{metric}" if weights == recipe.eval.weights else f"eval/{weights}/{metric}"


def target_scores(recipe: Recipe, record: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A row for the model and for each target in one evaluation, with the metrics that all have."""
    others = tuple(f"eval/{name}/" for name in recipe.also_scored)
    found = [key.split("/", 2)[2] for key in record if key.startswith(others[:1])]
    found = [metric for metric in found if f"eval/{metric}" in record]
    metrics = sorted(found, key=lambda metric: (metric != recipe.eval.metric, metric != "loss"))
    scored = [recipe.eval.weights, *recipe.also_scored]
    rows = [
        {
            "weights": name,
            "scores": {
                m: record.get(key_of(recipe, name, m)) if name in scored else None for m in metrics
            },
            "distance": record.get(f"targets/{name}/distance"),
        }
        for name in ("model", *recipe.targets)
        if name == "model" or f"targets/{name}/distance" in record
    ]
    return rows if rows[1:] else []


def table_of_targets(rows: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """As a header and rows of text, for the terminal and the report."""
    metrics = list(rows[0]["scores"])[:_MOST_METRICS]
    lines = [
        [
            row["weights"],
            *(number(row["scores"][metric]) for metric in metrics),
            "-" if row["distance"] is None else f"{100 * row['distance']:.3g}%",
        ]
        for row in rows
    ]
    return ["weights", *metrics, "distance from the model"], lines
