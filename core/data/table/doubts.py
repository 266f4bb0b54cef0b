"""What a table may not mean as it is read. Each doubt is a message that names the remedy."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from trainer.config.errors import listing
from trainer.core.data.table import cells
from trainer.core.data.table.block import Block, Cell
from trainer.core.data.table.encoder import Encoder
from trainer.core.data.table.summary import TableSummary
from trainer.core.host import notices

_SUMMARY = re.compile(
    r"(grand |sub-? ?)?(totals?|sum|summe|gesamt|totale|totaal|mean|average)\W*", re.I
)
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]* ?([^\W\d_]|°)[^\d]{0,11}")


def total_row(summary: TableSummary) -> Cell | None:
    """The last row, if its words or its numbers say that it sums up the others."""
    block = summary.last_block
    if block is None or summary.rows < 4:
        return None
    last = [block.cell(name, block.length - 1) for name in block.columns]
    for name, cell in zip(block.columns, last, strict=True):
        if _SUMMARY.fullmatch(cell.text) and block.columns[name].to_pylist().count(cell.text) == 1:
            return cell
    numbers = {name: s.best for name, s in summary.surveys.items() if s.type == "number"}
    sums = [
        name
        for name, n in numbers.items()
        if n.fits > 20 and abs(n.total - 2 * n.last) < 1e-4 * abs(n.last)
    ]
    return block.cell(sums[0], block.length - 1) if 2 * len(sums) > len(numbers) else None


def about_training(summary: TableSummary, encoder: Encoder, table: object) -> Iterator[str]:
    if cell := total_row(summary):
        yield (
            f"{cell.place()}: with {cell.text!r}, this looks like a row of totals, and it is being "
            "trained on. To leave it out, set data.skip_last = 1."
        )
    classes = encoder.label.classes
    for word, count in summary.unlabelled.items() if classes else ():
        yield (
            f"{table}: the label {word!r}, in {count:,} row(s), is read as missing. If it is a "
            f'class, set data.not_missing = ["{word}"].'
        )
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(" ".join(name.casefold().split()), []).append(name)
    if alike := [names for names in spellings.values() if names[1:]]:
        yield (
            f"{table}: the labels {listing(map(repr, alike[0]))} differ only in case or spacing, "
            "and are separate classes. To join them, set data.label_map = "
            f'{{ "{alike[0][1]}" = "{alike[0][0]}" }}.'
        )
    columns = {column.name: column.vocabulary for column in encoder.categorical}
    for name, values in ({encoder.label.name: classes} | columns).items():
        if example := with_unit(values):
            yield (
                f"{table}: {name!r} holds numbers with a unit, such as {example!r}, so each is a "
                "category of its own. If they are quantities, take the unit out of the cells."
            )


def with_unit(values: Collection[str]) -> str | None:
    found = [value for value in values if _WITH_UNIT.fullmatch(value)]
    units = {re.sub(r"^[+-]?[\d.,]+ ?", "", value) for value in found}
    return (
        found[0]
        if len(found) >= max(3, 0.8 * len(values)) and 3 * len(units) <= len(found)
        else None
    )


class Drift:
    """Whether the rows to predict are like those that were trained on."""

    def __init__(self, encoder: Encoder, readings: dict[str, str], missing: cells.Missing) -> None:
        self._encoder = encoder
        self._readings = readings
        self._missing = missing
        self._rows = 0
        self._filled: Counter[str] = Counter()
        self._outside: Counter[str] = Counter()
        self._far: dict[str, Any] = {}

    def add(self, block: Block) -> None:
        self._rows += block.length
        for name in (*(c.name for c in self._encoder.categorical), *self._encoder.texts):
            values, rows = cells.categories(block.columns[name], self._missing)
            self._filled[name] += int((np.array(values.to_pylist(), object) != "")[rows].sum())
        for column in self._encoder.numeric:
            values = column.read(block, self._readings[column.name], self._missing)
            self._filled[column.name] += int((~np.isnan(values[:, 0])).sum())
            if values.shape[1] == 1 and column.gain[0]:  # New dates are rightly later.
                low, high = column.usual
                beyond = np.fmax(low - values[:, 0], values[:, 0] - high)
                self._outside[column.name] += int((beyond > 0).sum())
                if (is_far := beyond > 3 * (high - low)).any():
                    self._far.setdefault(column.name, values[is_far, 0][0])

    def tell(self, table: object) -> None:
        gappy = {c.name for c in self._encoder.numeric if c.flagged}
        gappy |= {c.name for c in self._encoder.categorical if "" in c.vocabulary}
        empty = [
            n
            for n in self._encoder.features
            if not self._filled[n] and (n not in gappy or self._rows > 20)
        ]
        if empty and self._rows:
            notices.warn(
                f"{table}: {listing(map(repr, empty))} has no value in any row, unlike in training."
            )
        for column in self._encoder.numeric:
            name = column.name
            low, high = column.usual
            if name in self._far or self._outside[name] > max(0.75 * self._filled[name], 4):
                such = f", such as {self._far[name]:g}," if name in self._far else ""
                notices.warn(
                    f"{table}: {self._outside[name]:,} value(s) of {name!r}{such} lie outside the "
                    f"{low:.4g} to {high:.4g} of training. Is it in the same unit?"
                )
