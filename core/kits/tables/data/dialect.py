"""Working out, from the start of a text file, its separator and where its header and data are."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.config.errors import InputError
from trainer.core.kits.tables.data.block import MAX_CELL, check_width, clean_name
from trainer.core.kits.tables.data.cells import looks_missing, looks_numeric

# In order of preference: commas also turn up inside numbers and names, the others seldom.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 60


@dataclass(frozen=True)
class Hints:
    """What the recipe, or the run's training file, says about a file's form.

    Attributes:
        columns: Names for a file that has no header.
        expected: Names that a header would hold, such as the label's.
        label: The one of `columns` that a file to predict on may leave out.
        footer: The rows to leave out at the end of each file.
        keep_blank: Whether a row of empty cells counts, as it does in a file to predict on.
    """

    separator: str | None = None
    encoding: str | None = None
    columns: Sequence[str] | None = None
    expected: Collection[str] = ()
    label: str | None = None
    footer: int = 0
    keep_blank: bool = False


@dataclass(frozen=True)
class Dialect:
    """The form of one text file.

    Attributes:
        names: A name for each position; "" for a column with none, which is not read.
        skip: The lines before the first row of data.
        titles: How many of those are neither blank nor the header.
    """

    separator: str
    names: list[str]
    skip: int
    has_header: bool
    titles: int = 0


def records(text: str, separator: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each record of `text`: the lines before it, the lines through its end, and its cells."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_CELL))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    before = 0
    for cells in reader:
        yield before, reader.line_num, [cell.strip() for cell in cells]
        before = reader.line_num


def sniff(sample: str, path: Path, hints: Hints) -> Dialect:
    """The dialect of a file that starts with `sample`."""
    if "\0" in sample[:4096]:
        raise InputError(
            f"{path} is not text. Tables are CSV, TSV, JSON Lines, Parquet or .xlsx. If it is text "
            "in another encoding than UTF-8, name that with data.encoding."
        )
    guesses = [_Guess(sample, separator, hints) for separator in hints.separator or _SEPARATORS]
    guesses = [guess for guess in guesses if guess.rows]
    if not guesses:
        raise InputError(f"{path} is empty.")
    best = max(guesses, key=lambda guess: guess.score)
    check_width(best.width, path)
    before, through, first = best.rows[best.start]
    if best.is_header(hints):
        names = _distinct([clean_name(cell) for cell in first])
        return Dialect(best.separator, names, through, True, best.start)
    names = [clean_name(name) for name in hints.columns or ()]
    if len(names) - 1 == len(first) and hints.label in names:
        names.remove(hints.label)
    if names and not best.width <= len(names) <= len(first):
        raise InputError(
            f"{path}, line {before + 1}: {best.width} cells, but data.columns has {len(names)} "
            f"names. The separator was taken to be {best.separator!r}; data.separator sets it."
        )
    names = names or [f"column_{position + 1}" for position in range(best.width)]
    names += [""] * (len(first) - len(names))
    return Dialect(best.separator, names, before if best.start else 0, False, best.start)


class _Guess:
    """How the sample reads with one separator.

    Attributes:
        rows: The first records that are not blank.
        width: The usual number of cells in a row, not counting those empty in every row.
        start: The position in `rows` of the header or, without one, the first row of data.
    """

    def __init__(self, sample: str, separator: str, hints: Hints) -> None:
        self.separator = separator
        filled = (record for record in records(sample, separator) if any(record[2]))
        self.rows = list(itertools.islice(filled, _SAMPLE_ROWS))
        if not self.rows:
            return
        cells = [row for _, _, row in self.rows]
        # Reversed, so that in a tie the data's length wins over a title's.
        usual = Counter(len(row) for row in reversed(cells)).most_common(1)[0][0]
        self.width = max(_extent(row) for row in cells if len(row) == usual)
        self._expected = {*hints.expected, *map(clean_name, hints.columns or ())}

        early = cells[:_MOST_TITLE_ROWS]
        named = [self._named(row) for row in early]
        full = [
            len(row) >= min(self.width, usual) and sum(map(bool, row)) >= min(self.width, 2)
            for row in early
        ]
        ranks = [
            (count if is_full or count > 1 else 0, is_full)
            for count, is_full in zip(named, full, strict=True)
        ]
        # A value that happens to equal a column's name must not pass for the header.
        enough = 2 if hints.columns and len(self._expected) > 1 else 1
        ranks = [(count if count >= enough else 0, is_full) for count, is_full in ranks]
        self.start = ranks.index(max(ranks))
        self._names_found = ranks[self.start][0]
        if not self._names_found:
            # Above rows of data, a nearly empty row with a number in it is data too, not a title.
            data = [
                len(row) == usual and any(map(looks_numeric, row)) for row in cells[: self.start]
            ]
            if any(data) and not self.is_header(hints):
                self.start = data.index(True)
        top = cells[self.start]
        body = cells[self.start :]
        steady = sum(len(row) == len(top) or _extent(row) == _extent(top) for row in body)
        self.score = (self._names_found, self.width > 1, steady / len(cells))

    def is_header(self, hints: Hints) -> bool:
        if self._names_found or hints.columns:
            return bool(self._names_found)
        first = self.rows[self.start][2]
        return self._heads_numbers() or not any(map(looks_numeric, first))

    def _heads_numbers(self) -> bool:
        """Whether the first row has words above columns of numbers, and so is no row of data."""
        first, *body = (row for _, _, row in self.rows[self.start :])
        numeric = []
        for position, cell in enumerate(first):
            below = [
                r[position] for r in body if position < len(r) and not looks_missing(r[position])
            ]
            if (
                below
                and sum(map(looks_numeric, below)) > len(below) / 2
                and not looks_missing(cell)
            ):
                numeric.append(looks_numeric(cell))
        return not all(numeric)

    def _named(self, row: list[str]) -> int:
        return len(self._expected.intersection(map(clean_name, row)))


def _extent(row: list[str]) -> int:
    """The number of cells through the last that holds more than stray separators."""
    return next((n for n in range(len(row), 0, -1) if not is_blank(row[n - 1])), 0)


def is_blank(cell: str) -> bool:
    return re.fullmatch(r"[\s,;\x1a]*", cell) is not None


def _distinct(names: list[str]) -> list[str]:
    """The names with junk made "" and each repeat given a free number: x, x_2."""
    result: list[str] = []
    taken = set(names)
    seen: set[str] = set()
    for name in names:
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        own = next(n for n in numbered if n not in taken) if name in seen and name else name
        result.append("" if is_blank(name) else own)
        seen.add(name)
        taken.add(own)
    return result
