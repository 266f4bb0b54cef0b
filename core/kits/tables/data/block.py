"""A block of a table's rows, and the limits on a table's size."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.config.errors import InputError

BLOCK_CHARACTERS = 4 * 2**20
MAX_COLUMNS = 20_000
MAX_CELL = 4 * 2**20


class Cell(NamedTuple):
    """A cell kept to be shown in a message. Finding its place is slow, so that waits."""

    text: str
    place: Callable[[], str]


@dataclass(frozen=True)
class Block:
    """Consecutive rows. Each column holds trimmed text, or numbers if the file is typed.

    Attributes:
        place: From a row's position to words such as "data.csv, line 7". It may be slow.
        numbers: Each row's number in the whole table, once that is known.
    """

    columns: Mapping[str, pa.Array]
    length: int
    place: Callable[[int], str]
    numbers: np.ndarray | None = None

    def cell(self, name: str, row: int) -> Cell:
        value = self.columns[name][row].as_py()
        return Cell("" if value is None else str(value)[:80], partial(self.place, row))

    def keep(self, wanted: np.ndarray) -> "Block":
        """The rows where `wanted` is true."""
        if wanted.all():
            return self
        rows = np.flatnonzero(wanted)
        mask = pa.array(wanted)
        columns = {name: column.filter(mask) for name, column in self.columns.items()}
        numbers = None if self.numbers is None else self.numbers[rows]
        return Block(columns, len(rows), lambda row: self.place(int(rows[row])), numbers)

    def aligned(self, names: Iterable[str]) -> "Block":
        """The block with exactly these columns; one that it lacks is empty."""
        empty = pa.nulls(self.length, pa.string())
        return replace(self, columns={name: self.columns.get(name, empty) for name in names})


def make_block(columns: Mapping[str, Any], length: int, place: Callable[[int], str]) -> Block:
    """A block from Arrow columns of any type."""
    block = Block({name: _normal(column) for name, column in columns.items()}, length, place)
    for name, column in block.columns.items():
        if column.nbytes > MAX_CELL and pa.types.is_string(column.type):
            sizes = pc.binary_length(column).fill_null(0).to_numpy()
            if sizes.max() > MAX_CELL:
                raise InputError(
                    f"{place(int(sizes.argmax()))}: the cell in {name!r} "
                    "is over the limit of 4 MiB."
                )
    return block


def from_values(values: Iterable[Any]) -> pa.Array:
    """A column from Python values, as text if they are of mixed types."""
    values = values if isinstance(values, np.ndarray) else list(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([_text(value) for value in values], pa.string())


def clean_name(name: object) -> str:
    return unicodedata.normalize("NFC", " ".join(str(name).replace("\ufeff", "").split()))


def block_scale(columns: int) -> int:
    """How many times larger a wide table's blocks are, since each column of each has a cost."""
    return max(columns // 500, 1)


def check_width(count: int, where: object) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{where} has {count:,} columns, over the limit of {MAX_COLUMNS:,}. Data this wide "
            'is better saved as arrays (data.kind = "arrays").'
        )


def _normal(column: Any) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        with suppress(pa.ArrowInvalid):  # Whole numbers may be ids with more digits than a float.
            return column.cast(pa.int64())
        return column.cast(pa.string() if column.type.scale == 0 else pa.float64())
    if any(
        kind(column.type)
        for kind in (pa.types.is_integer, pa.types.is_floating, pa.types.is_duration)
    ):
        return column
    try:
        column = column.cast(pa.string())
    except pa.ArrowException:
        column = pa.array([_text(value) for value in column.to_pylist()], pa.string())
    return pc.utf8_trim_whitespace(column)


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value, default=str) if isinstance(value, bool | list | dict) else str(value)
