"""A new table encoded as the one that some weights were trained on."""

from dataclasses import replace
from typing import Any

from trainer.config.errors import listing
from trainer.core.data.inheriting import AFRESH, keep_places, misfit
from trainer.core.data.table.encoder import Categorical, Encoder
from trainer.core.data.table.labels import Label
from trainer.core.host import notices
from trainer.core.protocols.data import Inherited


def carry_classes(label: Label, sizes: list[int], inherited: Inherited) -> tuple[Label, list[int]]:
    """The label with its classes in their old order, and the rows of each."""
    before = inherited.encoder.get("encoder", {}).get("label", {}).get("classes")
    if not (before and label.classes and (inherited.whole or set(before) & set(label.classes))):
        return label, sizes
    classes = keep_places(before, label.classes, "classes", inherited)
    rows = dict(zip(label.classes, sizes, strict=True))
    return Label(label.name, classes), [rows.get(name, 0) for name in classes]


def carry_encoder(now: Encoder, inherited: Inherited, scale_label: bool) -> Encoder:
    """`now` with the old scales, vocabularies and order, for each column that both have."""
    if "encoder" not in inherited.encoder:
        misfit(inherited, "it was not trained on a table")
        return now
    before = Encoder.from_json(inherited.encoder["encoder"])
    if (before.tokenizer or {}).get("size") != (now.tokenizer or {}).get("size"):
        misfit(inherited, "its text went through another tokenizer")
    old = {_form(column): column for column in (*before.numeric, *before.categorical)}
    new: dict[Any, Any] = {_form(column): column for column in (*now.numeric, *now.categorical)}
    odd = {name for name, *_ in old.keys() ^ new.keys()} | (set(before.texts) ^ set(now.texts))
    if unlike := sorted(odd):
        misfit(inherited, f"its table differed in the columns {listing(map(repr, unlike))}")
    columns = [old.get(form) or new[form] for form in {**old, **new} if form in new]
    categorical = [column for column in columns if isinstance(column, Categorical)]
    first_sizes = [column.size for column in categorical]
    for index, column in enumerate(categorical):
        unknown = sorted(set(new[_form(column)].vocabulary) - set(column.vocabulary))
        if unknown and inherited.grows and not now.one_hot:
            categorical[index] = replace(column, vocabulary=[*column.vocabulary, *unknown])
            notices.say(f"{column.name!r} has {len(unknown):,} new value(s), which get new ids.")
        elif unknown:
            why = "To learn them, give the model an `ids` argument." if inherited.grows else AFRESH
            notices.warn(
                f"{inherited.by}: {column.name!r} keeps the other run's categories, so its new "
                f"values ({listing(map(repr, unknown), 5)}) are all read as unknown. {why}"
            )
    earlier = [] if unlike else list(before.earlier_sizes)
    if first_sizes != [column.size for column in categorical]:
        earlier.append(first_sizes)
    label = now.label
    if before.label.name == label.name and not (label.classes or before.label.classes):
        if scale_label:
            label = before.label
        elif before.label != label:
            misfit(inherited, "its label was standardized, and this loss gets it as it is")
    notices.say(
        f"{inherited.by}: {len(old.keys() & new.keys())} column(s) are encoded as in the other "
        f"{'source' if inherited.by == 'mixture' else 'run'}."
    )
    numeric: Any = [column for column in columns if not isinstance(column, Categorical)]
    texts = [name for name in dict.fromkeys([*before.texts, *now.texts]) if name in now.texts]
    return replace(
        now,
        texts=texts,
        numeric=numeric,
        categorical=categorical,
        label=label,
        earlier_sizes=earlier,
    )


def _form(column: Any) -> tuple[Any, ...]:
    is_category = isinstance(column, Categorical)
    return column.name, is_category, column.buckets if is_category else len(column.center)
