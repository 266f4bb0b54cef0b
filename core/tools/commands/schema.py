"""`schema`: a JSON Schema of the recipe, with which an editor completes and checks its keys."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError

from trainer.config import schema
from trainer.config.errors import InputError
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.arguments import parameters_of, type_of
from trainer.core.engine.assembly.optax_rules import known_optimizers
from trainer.core.engine.data.mixture import Mixture
from trainer.core.engine.host import files
from trainer.core.engine.storage.outputs import check_output

_SUPPLIED = ("rngs", "spec", "hardware", "batch_size", "batch", "key", "model", "data")
_TEXT = {"type": "string"}
_TEXTS = {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}


def write_schema(out: Path) -> dict[str, Any]:
    check_output(out, (".json",))
    # With no recipe to ask, any other file may be one that a run reads, such as a tokenizer.json.
    if out.is_file() and b'"$schema"' not in out.read_bytes():
        raise InputError(f"--out {out}: that would overwrite a file that is no schema.")
    files.write_json(out, recipe_schema())
    return {"out": out}


def recipe_schema() -> dict[str, Any]:
    whole = _loosened(schema.Recipe.model_json_schema())
    tables = whole["$defs"]
    whole["properties"]["extends"] = _TEXTS
    for name, key in (("Loss", "train"), ("Lora", "train"), ("Lora", "match")):
        tables[name]["properties"][key] = _TEXTS
    tables["Schedule"]["properties"]["kind"] = {
        "anyOf": [{"enum": list(schema.RATE_CURVES)}, {"type": "string", "pattern": ":"}]
    }
    for name in ("Schedule", "Logger"):  # Each may be just its kind.
        tables[name] = {"anyOf": [tables[name]["properties"]["kind"], tables[name]]}
    for name in ("Optimizer", "Group"):
        tables[name]["properties"]["kind"]["examples"] = sorted(known_optimizers())
    for name, kinds in components.BUILT_IN.items():
        if name == "score":  # The schema of [[eval.sets]] lists those itself.
            continue
        table = tables[name.title()]
        table["properties"]["kind"]["examples"] = list(kinds)
        table["properties"] |= {"balance": {"type": "boolean"}} if name == "data" else {}
        # A mixture also takes its sources' keys.
        closed = [kind for kind in kinds if components.find(name, kind) is not Mixture]
        table["allOf"] = [_for_kind(name, kind, table["properties"]) for kind in closed]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **whole}


def _for_kind(table: str, kind: str, common: dict[str, Any]) -> dict[str, Any]:
    factory = components.find(table, kind)
    keys: dict[str, Any] = {name: {} for name in common}
    for name, parameter in parameters_of(factory).items():
        if name not in _SUPPLIED and (table, name) != ("task", "tokenizer"):
            keys[name] = {}
            with suppress(PydanticUserError):
                keys[name] = type_of(factory, parameter, {}).json_schema()
            keys[name] = _loosened(keys[name])
            if isinstance(parameter.default, bool | int | float | str | tuple):
                keys[name]["default"] = parameter.default
    then = {
        "description": inspect.getdoc(factory) or "",
        "properties": keys,
        "additionalProperties": False,
    }
    return {"if": {"properties": {"kind": {"const": kind}}, "required": ["kind"]}, "then": then}


def _loosened(part: Any) -> Any:
    """Any key may come from a recipe that this one extends, and TOML has no null.

    Patterns go too, as they are in a dialect that editors do not share.
    """
    if isinstance(part, dict):
        return {
            k: _loosened(v)
            for k, v in part.items()
            if k not in ("required", "pattern") and v is not None
        }
    if isinstance(part, list):
        return [_loosened(item) for item in part if item != {"type": "null"}]
    return part
