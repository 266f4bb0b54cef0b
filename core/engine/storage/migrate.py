"""What a run folder of an earlier format lacks, filled in when it is opened."""

import re
from typing import Any

from trainer.config.overrides import flatten
from trainer.config.schema import TARGET_KEYS, Recipe
from trainer.core.engine.storage.metadata import Metadata

# The keys that a run most likely filled in itself, and could not fill in the same way again.
_FILLED_IN = re.compile(
    r"task\.kind|eval\.mode|devices\.kernels|model\.(revision|tied|mean|std)"
    r"|data\.(tokenizer|context|longest|encoding|pack|size|crop|stretch|resample)"
    r"|targets\.[\w-]+\.(outputs|warmup)"
)


def recipe_defaults(metadata: Metadata) -> dict[str, Any]:
    """Before format 3 there was only the JAX code."""
    return {"devices.kernels": "jax"} if metadata.initial_format < 3 else {}


def data_schema(stored: dict[str, Any]) -> dict[str, Any]:
    # Format 1 kept the label's scale only in a table's encoder.
    label = stored["encoder"].get("encoder", {}).get("label", {})
    stored["spec"].setdefault("label_scale", label.get("scale", 1.0))
    if stored.get("version", 2) < 4:
        stored["unnamed_encoding"] = "cp1252"
    return stored


def given_recipe(stored: Recipe, steps: int) -> Recipe:
    """Before format 4, a run did not record which of its keys the user had given."""
    filled = [key for key in flatten(stored.as_dict()) if _FILLED_IN.fullmatch(key)]
    filled += [f"{key}.steps" for key, each in stored.rate_schedules.items() if each.steps == steps]
    if "architecture" in stored.model.arguments:
        filled.append("model.architecture")
    for name, target in stored.targets.items():
        if target.path and target.model:
            filled.append(f"targets.{name}.model")
        elif (
            "path" in TARGET_KEYS[target.kind]
            and stored.lora
            and stored.warm_start
            and not target.model
        ):
            filled.append(f"targets.{name}")
    return stored.without(filled)
