"""`init`: a recipe drafted from what a table holds."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, in_recipe, listing
from trainer.config.overrides import apply_overrides
from trainer.config.validation import validate
from trainer.core import files, notices
from trainer.core.assembly import experiment as assembly
from trainer.core.assembly.arguments import bind
from trainer.core.assembly.roles import Roles, assign_roles, choose_task
from trainer.core.data.table import survey
from trainer.core.data.table.options import TableOptions
from trainer.core.data.table.profile import profile
from trainer.core.data.table.reader import TableFiles


def draft_recipe(data: str, label: str, out: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Write a recipe for the table `data`. The overrides go into it, and into reading the table."""
    files.check_output(out, (".toml",))
    if out.exists():
        raise InputError(f"--out {out}: it already exists. Remove it, or choose another name.")
    with in_recipe("init"):
        reading = {k: v for k, v in overrides.items() if k.startswith(("data", "task"))}
        stub = {"model": {"kind": "mlp"}, "data": {"path": data, "label": label}}
        asked = validate(apply_overrides(stub, reading))
        assert asked.data is not None
        options: TableOptions = bind(
            TableOptions, asked.data.arguments, "data", fields=type(asked.data).model_fields
        )()
        table = TableFiles(data, options.hints())
        table.describe_skipped()
        census, values, sampled = profile(table, options)
        roles = assign_roles(census, values, sampled, options)
        task = asked.task.kind or choose_task(census, values[label], options, roles)
        _, sizes = census.label("classes" if task == "classification" else "values")
        used = {name for names in roles.types.values() for name in names} - {
            *roles.types.get("category", ())
        }
        checked = [
            s
            for s in census.surveys.values()
            if s.name in used and not set(values[s.name].counts) & set(roles.missing)
        ]
        survey.settle(checked, table.separator, {})
    if not roles.types and not roles.hashed:
        raise InputError(
            f"{data} has no column to learn from: "
            f"{listing(f'{n} is {why}' for n, why in roles.dropped.items())}."
        )

    raw = _recipe(options, task, sizes, roles)
    _drop_other_kinds(raw, overrides)
    raw = apply_overrides(raw, {"data.path": data, **overrides})
    if raw["data"].get("holdout") == 0:
        del raw["eval"]
    raw["data"] |= {
        key: list(dict.fromkeys([*raw["data"].get(key, ()), *more]))
        for key, more in _lists(roles).items()
        if more
    }
    with in_recipe("init"):
        parts = assembly.check(validate(raw))
        if "model.kind" in overrides:  # Only the data can tell whether another model suits it.
            assembly.assemble(parts)
    for key in ("path", "eval_path"):
        if key in raw["data"]:
            raw["data"][key] = _relative(raw["data"][key], out)
    files.write_text(out, _text(raw, _comments(roles, sum(sizes), len(sizes), task)))
    for note in [
        *(f"Left out {name!r}: it is {why}." for name, why in roles.dropped.items()),
        *roles.notes,
    ]:
        notices.say(note)
    return {
        "out": out,
        "task": task,
        "rows": sum(sizes),
        "columns": roles.types,
        "dropped": roles.dropped,
    }


def _drop_other_kinds(raw: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Remove what was drafted for a model or an optimizer that the overrides replace."""
    if overrides.get("model.kind", "mlp") != "mlp":
        raw["model"] = {}
        raw["optimizer"].pop("groups", None)
        if raw["targets"]["ema"].pop("exclude", None) and overrides["model.kind"] == "deepfm":
            raw["targets"]["ema"]["exclude"] = ["embedding/table"]
    if overrides.get("optimizer.kind", "adamw") != "adamw":
        del raw["optimizer"]["weight_decay"]


def _lists(roles: Roles) -> dict[str, list[str]]:
    categorical = [name for name in roles.types.get("category", []) if name not in roles.hashed]
    return {"categorical": categorical, "drop": list(roles.dropped), "missing": roles.missing}


def _recipe(options: TableOptions, task: str, sizes: list[int], roles: Roles) -> dict[str, Any]:
    """Settings that did well across the tables in docs/results.md, scaled to the number of rows."""
    rows = sum(sizes)
    batch = 2 ** min(max(round(math.log2(rows**0.5)), 5), 10)
    every = min(max(10 * round(rows / batch / 20), 50), 2000)
    numbers = len(roles.types.get("number", ()))
    recipe: dict[str, Any] = {
        "run": {"steps": max(100 * every, 10 * rows // batch), "batch_size": batch},
        "data": {
            "kind": "table",
            "path": "",
            "label": options.label,
            "holdout": 0.2 if rows < 500_000 else 0.05,
        },
        "model": {
            "kind": "mlp",
            "hidden": [128, 128],
            "dropout": 0.2,
            "frequencies": 16 if 0 < numbers <= 100 else 0,
        },
        "task": {"kind": task},
        "optimizer": {"kind": "adamw", "learning_rate": 2e-3, "weight_decay": 0.01},
        "targets": {"ema": {"kind": "ema", "decay": 0.99, "warmup": True}},
        "eval": {"every": every, "weights": "ema", "metric": "loss", "patience": 10},
        "log": {"every": every},
    }
    if roles.hashed:
        recipe["data"]["hashed"] = roles.hashed
    if roles.large:
        rule = {"match": "large/table", "kind": "sparse_adam", "learning_rate": 0.01}
        recipe["optimizer"]["groups"] = [rule]
        recipe["targets"]["ema"]["exclude"] = ["large/table"]
    return recipe


def _comments(roles: Roles, rows: int, classes: int, task: str) -> dict[str, str]:
    """The comment above each table or key, by its dotted name."""
    found = [
        f"{kind.capitalize()}s: {listing(names, 30)}"
        for kind, names in roles.types.items()
        if kind != "category"
    ]
    return {
        "run": "Drafted by `trainer init`. Training stops early once the held-out loss stops "
        "falling.",
        "data": "\n".join([f"{rows:,} labelled rows.", *found]),
        "data.drop": "\n".join(f"{name} is {why}." for name, why in roles.dropped.items()),
        "data.hashed": "Too many values for a vocabulary, so they are hashed into this many "
        "buckets.",
        "model.frequencies": "Sines and cosines of each number, which help with sharp thresholds.",
        "task": f"The label has {classes} classes."
        if task == "classification"
        else "The label is a quantity.",
        "optimizer.groups": f"Many values in {listing(roles.large)}: update only the rows that a "
        "batch uses.",
        "targets.ema": "A moving average of the weights, which usually scores better than the last "
        "ones.",
    }


def _text(
    raw: Mapping[str, Any], comments: Mapping[str, str], name: str = "", header: str = ""
) -> str:
    """TOML with comments, which no writer in a library gives."""

    def above(key: str) -> list[str]:
        return [f"# {line}" for line in comments.get(key, "").splitlines()]

    lines, later = [], []
    for key, value in raw.items():
        path = f"{name}.{key}".lstrip(".")
        if isinstance(value, dict) and name in ("", "targets"):
            later.append(_text(value, comments, path, f"[{path}]"))
        elif key == "groups":
            later += [_text(group, comments, path, f"[[{path}]]") for group in value]
        else:
            lines += [*above(path), f"{key} = {_value(value)}"]
    own = "\n".join([*above(name), header, *lines]) + "\n"
    return "\n".join([own, *later] if lines else later)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_value(k)} = {_value(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return (
        repr(value)
        if isinstance(value, float)
        else json.dumps(value, ensure_ascii=False, default=str)
    )


def _relative(path: str, recipe: Path) -> str:
    """The path as the recipe should name it: relative if it is nearby, so that both can move."""
    relative = os.path.relpath(path, files.absolute(recipe).parent)
    return path if relative.startswith("../../") else relative
