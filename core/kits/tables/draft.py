"""`init`: a recipe drafted from what a table holds."""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, listing
from trainer.config.overrides import apply_overrides
from trainer.config.recipe import in_recipe
from trainer.config.validation import validate
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.arguments import bind
from trainer.core.engine.assembly.assemble import assemble
from trainer.core.engine.assembly.drafts import check_new, write_draft
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.host import notices
from trainer.core.engine.parameters.calling import takes
from trainer.core.engine.protocols.task import HasLabel
from trainer.core.kits.pytorch.draft import TEXT_MODEL, draft_text, wants_encoder
from trainer.core.kits.supervised.mlp import SPARSE_FROM
from trainer.core.kits.tables.data import ambiguities, survey
from trainer.core.kits.tables.data.options import AmbiguousError, TableOptions
from trainer.core.kits.tables.data.profile import Sorting, Values, profile
from trainer.core.kits.tables.data.reader import TableFiles
from trainer.core.kits.tables.data.roles import Roles, assign_roles, choose_task

_FEWEST_TO_VALIDATE = 20


def draft_table(data: str, label: str, out: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Write a recipe for the table `data`. The overrides go into it, and into reading the table."""
    check_new(out)
    while True:
        try:
            return _draft(data, label, out, overrides)
        except AmbiguousError as doubt:
            notices.say(doubt.choice)
            overrides = {**overrides, **doubt.keys}


def _draft(data: str, label: str, out: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    with in_recipe(Path("init")):
        reading = {k: v for k, v in overrides.items() if k.startswith(("data", "task"))}
        stub = {"model": {"kind": "mlp"}, "data": {"path": data, "label": label}}
        asked = validate(apply_overrides(stub, reading))
        assert asked.data is not None
        options: TableOptions = bind(
            TableOptions, asked.data.arguments, "data", fields=type(asked.data).model_fields
        )()
        table = TableFiles(data, options.hints())
        summary, values, sampled, date = profile(table, options)
        ambiguities.check_last_row(summary, options)
        roles = assign_roles(summary, values, sampled, options, SPARSE_FROM)
        task = asked.task.kind or choose_task(summary, values[label], options, roles)
        factory = components.find("task", task)
        label_type = (factory.label if isinstance(factory, HasLabel) else None) or "values"
        words = [name for name, s in summary.surveys.items() if s.type == "category"]
        ambiguities.check_categories({name: values[name].counts for name in words}, options)
        encoding, sizes = summary.label(label_type)
        ambiguities.check_classes(encoding.classes, summary, options)
        used = {name for kind, names in roles.types.items() if kind != "category" for name in names}
        used |= {str(options.weight)} if encoding.classes else {str(options.weight), label}
        checked = [
            s
            for s in summary.surveys.values()
            if s.name in used and not set(values[s.name].counts) & set(roles.missing)
        ]
        survey.settle(checked, table.separator, {})
        if not encoding.classes:
            ambiguities.check_quantity(summary.quantities, options)
        table.describe_skipped()
    split = _split_by(date) if date and not (options.group or "data.split" in overrides) else {}
    if wants_encoder(overrides, by_default=False):
        texts = options.text or roles.texts or _wordiest(values, label)
        keys = {"path": data, "label": label, "text": texts, **split}
        return draft_text(keys, task, out, overrides)
    if roles.texts and "model.kind" not in overrides:
        roles.notes.append(
            f"To fine-tune a pretrained model on the text, add --set model.pretrained={TEXT_MODEL}."
        )
    if not roles.types and not roles.hashed:
        raise InputError(
            f"{data} has no column to learn from: "
            f"{listing(f'{n} is {why}' for n, why in roles.dropped.items())}."
        )

    raw = _recipe(options, task, sizes, roles)
    raw["data"] |= split
    replaced = [
        t
        for t in ("model", "optimizer")
        if overrides.get(f"{t}.kind", raw[t]["kind"]) != raw[t]["kind"]
    ]
    if "model" in replaced:
        raw["model"] = {}
        raw["optimizer"].pop("groups", None)
        model = components.find("model", str(overrides["model.kind"]))
        if not (inspect.isclass(model) and takes(model, "words")):
            unread = [*roles.types.pop("text", ()), *roles.types.pop("list", ())]
            roles.dropped |= dict.fromkeys(unread, "text or a list, which the model does not read")
            roles.texts = []
    if "optimizer" in replaced:
        del raw["optimizer"]["weight_decay"]
    raw = apply_overrides(raw, {"data.path": data, **overrides})
    if raw["data"].get("holdout") == 0 and not raw["data"].get("validation"):
        del raw["eval"]
    raw["data"] |= {
        key: list(dict.fromkeys([*raw["data"].get(key, ()), *more]))
        for key, more in _lists(roles).items()
        if more
    }
    with in_recipe(Path("init")):
        resolved = resolve(validate(raw))
        if "model" in replaced:  # Only the data can tell whether another model suits it.
            assemble(resolved)
    write_draft(raw, _comments(roles, sizes), out)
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


def _split_by(date: Sorting) -> dict[str, str]:
    """A random split would let the model see the rows before and after each held-out one."""
    notices.say(
        f"The rows are sorted by {date.name!r}, so the latest are held out. If new rows will "
        "be no later than these, add --set data.split=random."
    )
    return {"split": "order" if date.is_rising else "reverse"}


def _wordiest(values: Mapping[str, Values], label: str) -> list[str]:
    names = [name for name in values if name != label]
    return sorted(names, key=lambda name: values[name].mean_words)[-1:]


def _lists(roles: Roles) -> dict[str, list[str]]:
    categorical = [name for name in roles.types.get("category", []) if name not in roles.hashed]
    return {
        "categorical": categorical,
        "drop": list(roles.dropped),
        "missing": roles.missing,
        "text": roles.texts,
    }


def _recipe(options: TableOptions, task: str, sizes: list[int], roles: Roles) -> dict[str, Any]:
    """Settings that did well across the tables in docs/results.md, scaled to the number of rows."""
    rows = sum(sizes)
    batch = 2 ** min(max(round(math.log2(rows**0.5)), 5), 9)
    every = min(max(10 * round(rows / batch / 10), 30), 1000)
    data = {"kind": "table", "path": "", "label": options.label, "scaling": "robust"}
    data |= {"holdout": 0.2 if rows < 500_000 else 0.05, "validation": 0.1}  # type: ignore[dict-item]
    recipe: dict[str, Any] = {
        "run": {"steps": max(200 * every, 5 * rows // batch), "batch_size": batch},
        "data": data,
        "model": {"kind": "tabular", "flexibility": round(min(max(rows / 3000, 0.01), 1.0), 2)},
        "task": {"kind": task},
        "optimizer": {"kind": "adamw", "learning_rate": 5e-3, "weight_decay": 0.01},
        "targets": {"ema": {"kind": "ema", "decay": 0.99, "warmup": True}},
        "eval": {
            "every": every,
            "weights": "ema",
            "metric": "loss",
            "patience": 16,
            "batch_size": 2048,
        },
        "log": {"every": every},
    }
    if rows < _FEWEST_TO_VALIDATE:
        del data["validation"]
    if roles.hashed:
        recipe["data"]["hashed"] = roles.hashed
    if roles.large:
        rule = {"match": "large/table", "kind": "sparse_adam", "learning_rate": 0.01}
        recipe["optimizer"]["groups"] = [rule]
    return recipe


def _comments(roles: Roles, sizes: list[int]) -> dict[str, str]:
    """The comment above each table or key, by its dotted name."""
    found = [
        f"{kind.capitalize()}s: {listing(names, 30)}"
        for kind, names in roles.types.items()
        if kind != "category"
    ]
    return {
        "run": "Drafted by `trainer init`. Training ends once the validation loss stops falling.",
        "data": "\n".join([f"{sum(sizes):,} labelled rows.", *found]),
        "data.drop": "\n".join(f"{name} is {why}." for name, why in roles.dropped.items()),
        "data.hashed": "Too many values for a vocabulary, so they are hashed into this many "
        "buckets.",
        "model.flexibility": "How readily a number's effect bends. Few rows call for little.",
        "data.validation": "These training rows choose the best step; the held-out rows score it.",
        "task": f"The label has {len(sizes)} classes." if sizes[1:] else "The label is a quantity.",
        "optimizer.groups": f"Many values in {listing(roles.large)}: update only the rows that a "
        "batch uses.",
        "targets.ema": "A moving average of the weights, which usually scores better than the last "
        "ones.",
    }
