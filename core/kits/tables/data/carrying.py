"""A new table encoded as the one that some weights were trained on, as far as it can be."""

from dataclasses import replace

import pyarrow as pa

from trainer.core.engine.data.inheriting import keep_places
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import Inherited
from trainer.core.kits.tables.data import cells
from trainer.core.kits.tables.data.encoder import Categorical, Encoder, Numeric
from trainer.core.kits.tables.data.labels import Label


def carry_classes(label: Label, sizes: list[int], inherited: Inherited) -> tuple[Label, list[int]]:
    """The label with its classes in their old order and spelling, and the rows of each."""
    before = inherited.encoder.get("encoder", {}).get("label", {}).get("classes")
    if not (before and label.classes):
        return label, sizes
    old, new = (cells.canonical(pa.array(names)).to_pylist() for names in (before, label.classes))
    spellings = dict(zip([*new, *old], [*label.classes, *before], strict=True))
    rows = dict(zip(new, sizes, strict=True))
    keys = keep_places(old, new, "classes", inherited)
    return Label(label.name, [spellings[key] for key in keys]), [rows.get(key, 0) for key in keys]


def carry_encoder(now: Encoder, before: Encoder, scaling: str | None, scale_label: bool) -> Encoder:
    """`now` with the old scales, ids and order, for each column that both have."""
    numeric = {column.name: column for column in now.numeric}
    categorical = {column.name: column for column in now.categorical}
    old_numeric = [
        _rescaled(numeric.pop(old.name), old, scaling)
        for old in before.numeric
        if old.name in numeric
    ]
    old_categorical = [
        _grown(categorical.pop(old.name), old)
        for old in before.categorical
        if old.name in categorical
    ]
    earlier = []
    if not categorical and len(old_categorical) == len(before.categorical):
        has_grown = old_categorical != before.categorical
        generations = before.spec.generations
        earlier = list(map(list, generations if has_grown else generations[:-1]))
    is_kept = scale_label and _is_same_quantity(before.label, now.label)
    return replace(
        now,
        numeric=[*old_numeric, *numeric.values()],
        categorical=[*old_categorical, *categorical.values()],
        texts=[name for name in dict.fromkeys([*before.texts, *now.texts]) if name in now.texts],
        label=replace(before.label, name=now.label.name) if is_kept else now.label,
        earlier_sizes=earlier,
        complete=[name for name in now.complete if name in before.complete],
    )


def _rescaled(new: Numeric, old: Numeric, scaling: str | None) -> Numeric:
    is_asked_otherwise = scaling is not None and new.smooth != old.smooth
    if is_asked_otherwise or len(new.center) != len(old.center):
        return new
    ends = [*old.usual, *new.usual]
    return replace(old, limits=[min(ends), max(ends)])


def _grown(new: Categorical, old: Categorical) -> Categorical:
    if new.buckets != old.buckets:
        return new
    if unknown := sorted(set(new.vocabulary) - set(old.vocabulary)):
        notices.say(f"{old.name!r} has {len(unknown):,} new value(s), which get new ids.")
    return replace(old, vocabulary=[*old.vocabulary, *unknown])


def _is_same_quantity(old: Label, new: Label) -> bool:
    """A label of another name counts as the same if its values are of the same order."""
    if old.classes or new.classes:
        return False
    is_near = abs(new.center - old.center) < 10 * old.scale and 0.1 < new.scale / old.scale < 10
    return is_near or old.name.casefold() == new.name.casefold()
