"""What `init` learns about a table, to choose its columns' roles."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from trainer.core.kits.tables.data import cells, labels, survey
from trainer.core.kits.tables.data.block import Block
from trainer.core.kits.tables.data.options import TableOptions
from trainer.core.kits.tables.data.reader import Rows
from trainer.core.kits.tables.data.summary import TableSummary

# Values are counted over about this many cells from the table's start.
_SAMPLED_CELLS = 4_000_000


@dataclass
class Values:
    """A column's values in the sampled rows, without the missing ones."""

    counts: Counter[str] = field(default_factory=Counter)

    def add(self, block: Block, name: str, missing: cells.Missing) -> None:
        texts, rows = cells.categories(block.columns[name], missing)
        shortened = pc.utf8_slice_codeunits(texts, 0, 200).to_pylist()
        for text, count in zip(shortened, np.bincount(rows).tolist(), strict=True):
            if text:
                self.counts[text] += count

    @property
    def unique_share(self) -> float:
        return len(self.counts) / max(self.counts.total(), 1)

    @property
    def mean_words(self) -> float:
        return sum(len(text.split()) * n for text, n in self.counts.items()) / max(
            self.counts.total(), 1
        )

    @property
    def integers(self) -> list[int] | None:
        """The different values, if all are whole numbers."""
        whole = all(text.removeprefix("-").isdecimal() for text in self.counts)
        return [int(text) for text in self.counts] if whole and self.counts else None


class Sorting(NamedTuple):
    name: str
    is_rising: bool


class Profile(NamedTuple):
    """The summary of the whole table, each column's sampled values, and the rows sampled.

    Attributes:
        sorted_by: A column of dates that is in order, whether or not the model reads it.
    """

    summary: TableSummary
    values: dict[str, Values]
    sampled: int
    sorted_by: Sorting | None


def profile(table: Rows, options: TableOptions) -> Profile:
    summary = TableSummary(table, options, None)
    forced = options.decimal, options.date_order
    unread = [survey.start(n, None, forced) for n in table.names if n not in summary.surveys]
    values = {name: Values() for name in table.names}
    sampled = 0
    for block in table.blocks("Surveying"):
        summary.add(block)
        for other in unread:
            other.add(block, options.absent)
        if sampled * len(values) < _SAMPLED_CELLS:
            sampled += block.length
            block = labels.mapped(block, options)
            for name, column in values.items():
                column.add(block, name, options.absent)
    columns = [*summary.surveys.values(), *unread]
    found = (each for column in columns for each in _sortings(column, summary.rows))
    return Profile(summary, values, sampled, next(found, None))


def _sortings(column: survey.ColumnSurvey, rows: int) -> Iterator[Sorting]:
    """Dates that fit both orders of day and month may be sorted in only one."""
    for trial in column.trials.values() if column.type == "date" else ():
        is_filled = trial.fits > 0.9 * rows and len(trial.ends) > 4
        if is_filled and (trial.is_rising or trial.is_falling):
            yield Sorting(column.name, trial.is_rising)
