"""The first pass over a recipe: its own schema, and the rules that span keys."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError

from trainer.config import schema
from trainer.config.errors import Problems, nearest, suggestion

# Keys that people bring from other tools, which no spelling distance would find.
_SYNONYMS = {
    "lr": "learning_rate",
    "wd": "weight_decay",
    "beta1": "b1",
    "beta2": "b2",
    "betas": "b1",
    "epsilon": "eps",
    "type": "kind",
    "name": "kind",
    "target": "label",
    "batch": "batch_size",
    "dtype": "precision",
    "grad_clip": "clip_norm",
}
# Common arguments of built-in components, whose signatures this layer cannot see.
_ARGUMENT_HOMES = {
    "path": "data",
    "label": "data",
    "hidden": "model",
    "dropout": "model",
    "weight_decay": "optimizer",
    "momentum": "optimizer",
}
_TYPE_WORDS = {"model_type": "a table", "dict_type": "a table", "tuple_type": "a list"}


def validate(raw: dict[str, Any]) -> schema.Recipe:
    """The recipe that `raw` describes, or a RecipeError with all that is wrong in it."""
    problems = Problems()
    try:
        recipe = schema.Recipe.model_validate(raw)
    except ValidationError as failure:
        for error in failure.errors():
            problems.add(dotted(error["loc"]), _explain(error))
    for key, message in _conflicts(raw):
        problems.add(key, message)
    problems.raise_any()
    return recipe


def dotted(location: Iterable[object]) -> str:
    return ".".join(str(part) for part in location)


def shown(value: Any) -> str:
    """A value much as TOML writes it."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def unknown_key(key: str, table: str, allowed: Iterable[str]) -> str:
    """What to tell someone who wrote `key` in a table that takes only `allowed`."""
    allowed = list(allowed)
    meant = _SYNONYMS.get(key, key)
    if meant in allowed:
        return f"unknown key. Did you mean {meant!r}?"
    homes = [name for name in schema.Recipe.model_fields if meant in _keys_of((name,))]
    homes += [_ARGUMENT_HOMES[meant]] if meant in _ARGUMENT_HOMES else []
    if meant in schema.Schedule.model_fields and not homes:
        homes = ["optimizer.schedule"]
    homes = [f"[{home}]" for home in homes if home != table]
    if homes and not nearest(key, allowed):
        spelling = "" if meant == key else f", as {meant!r}"
        return f"this key belongs in {' or '.join(homes)}{spelling}."
    return f"unknown {'key' if table else 'table'}. {suggestion(key, allowed)}"


def wrong_value(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors as a sentence that shows the value."""
    value = error["input"]
    rule = re.sub(r"^Value error, ", "", error["msg"]).replace("Input should", "must")
    rule = (
        rule.replace("a valid array", "a list").replace("a valid ", "a ").replace("a int", "an int")
    )
    if error["type"] in _TYPE_WORDS:
        rule = f"must be {_TYPE_WORDS[error['type']]}"
    advice = ""
    if error["type"] == "literal_error" and isinstance(value, str):
        close = nearest(value, re.findall(r"'([^']*)'", rule))
        advice = f" Did you mean {close!r}?" if close else ""
    elif error["type"] in ("list_type", "tuple_type"):
        twice = f" Write its header as [[{dotted(error['loc'])}]]."
        advice = twice if isinstance(value, dict) and error["loc"] else f" Write [{shown(value)}]."
    elif error["type"] in ("int_type", "float_type", "bool_type") and isinstance(value, str):
        advice = " Numbers, true and false are written without quotes."
    elif error["type"] == "string_type" and not isinstance(value, list | dict):
        advice = " Put it in quotes."
    return f"{rule}, not {shown(value)}.{advice}"


def _explain(error: Mapping[str, Any]) -> str:
    *table, key = error["loc"]
    if error["type"] == "extra_forbidden":
        return unknown_key(str(key), dotted(table), _keys_of(table))
    if error["type"] != "missing":
        return wrong_value(error)
    if not table:
        return f'is required. Add a [{key}] table, for example with kind = "mlp".'
    meant = [name for name in error["input"] if _SYNONYMS.get(name) == key or nearest(name, [key])]
    return f"is required. Is {meant[0]!r} meant to be {key!r}?" if meant else "is required."


def _keys_of(location: Iterable[object]) -> list[str]:
    """The keys of the schema's table at `location`."""
    table: type[schema.Table] = schema.Recipe
    for part in location:
        if part in table.model_fields:
            table = next(_tables_in(table.model_fields[str(part)].annotation), table)
    return list(table.model_fields)


def _tables_in(annotation: Any) -> Iterator[type[schema.Table]]:
    for inner in get_args(annotation):
        yield from _tables_in(inner)
    if isinstance(annotation, type) and issubclass(annotation, schema.Table):
        yield annotation


def _table(raw: Any, name: str) -> dict[str, Any]:
    return raw[name] if isinstance(raw, dict) and isinstance(raw.get(name), dict) else {}


def _conflicts(raw: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Rules that span keys. They read the raw tables so as to be reported beside type errors."""
    run = _table(raw, "run")
    data = _table(raw, "data")
    evaluation = _table(raw, "eval")
    if (lengths := [name for name in ("steps", "epochs", "tokens") if name in run])[1:]:
        yield f"run.{lengths[1]}", f"give {lengths[0]} or {lengths[1]}, not both."
    if "holdout" in data and "eval_path" in data:
        yield "data.eval_path", "give holdout or eval_path, not both."
    batch = schema.whole(run.get("batch_size", schema.Run.model_fields["batch_size"].default))
    parts = schema.whole(run.get("microbatches", 1))
    if isinstance(batch, int) and isinstance(parts, int) and parts > 0 and batch % parts:
        yield "run.microbatches", f"must divide batch_size = {batch}, which {parts} does not."

    targets = _table(raw, "targets")
    for name in targets:
        yield from _target_conflicts(name, _table(targets, name))
    weights = evaluation.get("weights", "model")
    if isinstance(weights, str) and weights not in ("model", *targets):
        advice = suggestion(weights, ["model", *targets])
        yield "eval.weights", f"there is no [targets.{weights}]. {advice}"
    elif isinstance(weights, str) and "model" in _table(targets, weights):
        yield "eval.weights", f"{weights!r} is a model of its own, and not this one's weights."
    also = evaluation.get("also")
    for name in map(str, also if isinstance(also, list) else filter(None, [also])):
        if name not in ("model", *targets) or "model" in _table(targets, name):
            yield "eval.also", f"{name!r} is neither the model nor a target of its form."
    losses = raw.get("losses")
    names = (
        [str(loss.get("name")) for loss in losses if isinstance(loss, dict)]
        if isinstance(losses, list)
        else []
    )
    if len(set(names)) < len(names):
        yield "losses", "each needs a name of its own."
    if "patience" in evaluation and "every" not in evaluation:
        yield "eval.patience", "counts evaluations, so it needs eval.every."

    optimizer = _table(raw, "optimizer")
    groups = optimizer.get("groups")
    rules = {"optimizer": optimizer}
    for index, group in enumerate(groups if isinstance(groups, list) else []):
        rules[f"optimizer.groups.{index}"] = group
        if isinstance(group, dict) and "clip_norm" in group:
            advice = "is one norm over all gradients, so it belongs in [optimizer]."
            yield f"optimizer.groups.{index}.clip_norm", advice
    for key, rule in rules.items():
        schedule = _table(rule, "schedule")
        yield from _kind_conflicts(f"{key}.schedule", schedule, schema.SCHEDULE_KEYS)
        yield from _stray_arguments(f"{key}.schedule", schedule, schema.Schedule)
    curves = raw.get("schedules")
    for index, curve in enumerate(curves if isinstance(curves, list) else []):
        if isinstance(curve, dict):
            yield from _stray_arguments(f"schedules.{index}", curve, schema.Curve)


def _stray_arguments(
    key: str, table: dict[str, Any], form: type[schema.Table]
) -> Iterator[tuple[str, str]]:
    if ":" not in str(table.get("kind")):
        for name in table.keys() - form.model_fields.keys():
            yield f"{key}.{name}", unknown_key(name, key, form.model_fields)


def _target_conflicts(name: str, target: dict[str, Any]) -> Iterator[tuple[str, str]]:
    key = f"targets.{name}"
    if name == "model":
        yield key, "the name 'model' is reserved for the trained weights. Choose another."
    elif not re.fullmatch(r"[\w-]+", name):
        yield key, "a target's name may hold only letters, digits, '_' and '-'."
    for extra in ("weights", "model", "outputs"):
        is_pretrained = extra != "weights" and "pretrained" in _table(target, "model")
        if extra in target and "path" not in target and not is_pretrained:
            yield f"{key}.{extra}", "describes the weights at `path`, which is not given."
    if str(target.get("kind")) in schema.TARGET_KEYS:
        yield from _kind_conflicts(key, target, schema.TARGET_KEYS)


def _kind_conflicts(
    key: str, table: dict[str, Any], kinds: Mapping[str, Mapping[str, Any]]
) -> Iterator[tuple[str, str]]:
    """Keys that the table's kind needs and lacks, and keys that belong to other kinds."""
    own = kinds.get(str(table.get("kind")), {})
    for name in (name for name, default in own.items() if default is ... and name not in table):
        yield f"{key}.{name}", f'is required for kind = "{table["kind"]}".'
    for name in table:
        if name not in own and (homes := [f'"{k}"' for k in kinds if name in kinds[k]]):
            yield f"{key}.{name}", f"is only for kind = {' or '.join(homes)}."
