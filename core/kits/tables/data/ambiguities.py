"""What a training table may not mean as it is read. Each is refused until a key settles it."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from trainer.config.errors import InputError, listing
from trainer.core.kits.tables.data import cells
from trainer.core.kits.tables.data.block import Block, Cell
from trainer.core.kits.tables.data.options import AmbiguousError, TableOptions
from trainer.core.kits.tables.data.summary import TableSummary
from trainer.core.kits.tables.data.survey import ColumnSurvey

_SUMMARY = re.compile(
    r"(grand |sub-? ?)?(totals?|sum|summe|gesamt|totale|totaal|mean|average)\W*", re.I
)
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]*\s?((?:[^\W\d_]|°)[^\d]{0,11})")
_PLACEHOLDER = re.compile(r"99+|999+\.9+|-99+(\.9+)?|-\d00+")
MOST_NUMBERED_CLASSES = 20
_FEW_VALUES = 100
_MOST_UNITS = 5


def total_row(block: Block | None, surveys: Iterable[ColumnSurvey], rows: int) -> Cell | None:
    """The last row of a table's last `block`, if its words or numbers say that it sums the rest."""
    if block is None or rows < 4:
        return None
    for name, column in block.columns.items():
        cell = block.cell(name, block.length - 1)
        if _SUMMARY.fullmatch(cell.text) and column.to_pylist().count(cell.text) == 1:
            return cell
    numbers = {survey.name: survey.best for survey in surveys if survey.type == "number"}
    sums = [
        name
        for name, n in numbers.items()
        if n.fits > 20 and abs(n.total - 2 * n.last) < 1e-4 * abs(n.last)
    ]
    return block.cell(sums[0], block.length - 1) if 2 * len(sums) > len(numbers) else None


def check_last_row(summary: TableSummary, options: TableOptions) -> None:
    cell = total_row(summary.last_block, summary.surveys.values(), summary.rows)
    if cell and options.skip_last != 0:
        count = (options.skip_last or 0) + 1
        raise AmbiguousError(
            f"{cell.place()}: with {cell.text!r}, this looks like a row of totals.",
            f"Set data.skip_last = {count} to leave it out, or 0 to train on every row.",
            {"skip_last": count},
            "Left it out.",
        )


def check_quantity(labels: ColumnSurvey, options: TableOptions) -> None:
    """A label such as -999 that lies far from the others, or alone below 0."""
    ends = labels.best.ends
    texts = {value: f"{value:.15g}" for value in ends}
    others = [value for value in ends if not _PLACEHOLDER.fullmatch(texts[value])]
    others = sorted({*others, *labels.best.innermost})
    for value, count in ends.items() if len(others) > 1 else ():
        text = texts[value]
        gap = max(others[0] - value, value - others[-1])
        is_usual = text.startswith("-99")  # The others are doubted only where they recur.
        is_apart = gap > others[-1] - others[0] or (is_usual and others[0] >= 0)
        if not (is_apart and (is_usual or count > 1)) or text in (options.not_missing or ()):
            continue
        doubt = f"The label {text}, in {count:,} row(s), lies far out, and could mean missing."
        remedy = f'Set data.missing = ["{text}"] if so, or else data.not_missing = ["{text}"].'
        if value > 0:  # It is as likely to be a price.
            raise InputError(f"{doubt} {remedy}")
        keys = {"missing": [*options.missing, text]}
        raise AmbiguousError(doubt, remedy, keys, "Listed it in data.missing.")


def check_classes(classes: list[str], summary: TableSummary, options: TableOptions) -> None:
    """`classes` may include those of the run that this one starts from."""
    are_words = not all(map(cells.looks_numeric, classes))
    for word, count in summary.unlabelled.items() if are_words else ():
        are_codes = all(len(name) == len(word) and name.isupper() for name in [*classes, word])
        key = "not_missing" if are_codes else "missing"
        raise AmbiguousError(
            f"The label {word!r}, in {count:,} row(s), could be a class or a missing label.",
            f'Set data.not_missing = ["{word}"] for a class, or data.missing = ["{word}"].',
            {key: [*(getattr(options, key) or ()), word]},
            f"Listed it in data.{key}.",
        )
    if options.label in options.categorical:
        return
    spellings: dict[str, list[str]] = {}
    for name in sorted(classes, key=lambda name: -summary.classes[name]):
        spellings.setdefault(" ".join(name.casefold().split()), []).append(name)
    if joined := {other: usual for usual, *others in spellings.values() for other in others}:
        other, usual = next(iter(joined.items()))
        keys: dict[str, Any] = {"label_map": options.label_map | joined}
        choice = "Joined such labels with data.label_map."
        if len(usual) == 1 or joined.items() <= options.label_map.items():
            keys = {"categorical": [*options.categorical, options.label]}
            choice = "Kept them apart with data.categorical."
        raise AmbiguousError(
            f"The labels {usual!r} and {other!r} differ only in case or spacing.",
            f'To join them, set data.label_map = {{ "{other}" = "{usual}" }}. To keep them apart, '
            f"add {options.label!r} to data.categorical.",
            keys,
            choice,
        )


def check_categories(columns: Mapping[str, Collection[str]], options: TableOptions) -> None:
    """Refuse those of these columns, given with their values, that may not hold categories."""
    declared = set(options.categorical)
    for name, values in columns.items():
        if name in declared:
            continue
        ends = {value[0] + value[-1] for value in values if value}
        if ends == {"{}"} and name != options.label:
            raise AmbiguousError(
                f"{name!r} holds JSON objects.",
                "Give their fields columns of their own, or add it to data.drop, or to "
                "data.categorical, where each whole object is a category.",
                {"drop": [*options.drop, name]},
                "Left it out. To use their fields, give them columns of their own.",
            )
        if not (units := units_of(values)):
            continue
        unit, example = next(iter(units.items()))
        keys: dict[str, Any] = {"units": {**(options.units or {}), name: unit}}
        choice = "Read them as numbers."
        are_classes = name == options.label and len(values) <= MOST_NUMBERED_CLASSES
        if len(units) > 1 or are_classes or keys["units"] == options.units:
            key = "categorical" if name == options.label or len(values) <= _FEW_VALUES else "drop"
            keys = {key: [*getattr(options, key), name]}
            choice = f"Listed it in data.{key}."
        raise AmbiguousError(
            f"{name!r} holds numbers with a unit ({listing(units, 3)}), such as {example!r}.",
            f'To read them as numbers of one unit, set data.units = {{ "{name}" = "{unit}" }}. If '
            "they are categories, add the column to data.categorical.",
            keys,
            choice,
        )


def units_of(values: Collection[str]) -> dict[str, str]:
    """Each unit with an example, if the values are mostly numbers with one of a few units."""
    found = [match for value in values if (match := _WITH_UNIT.fullmatch(value))]
    units = {match[1]: match[0] for match in found}
    is_usual = len(found) >= max(3, 0.8 * len(values)) and len(units) <= min(
        len(found) / 3, _MOST_UNITS
    )
    return units if is_usual else {}
