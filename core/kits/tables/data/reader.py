"""A table in any format as a stream of blocks. The format comes from the content, not the name."""

import io
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.json

from trainer.config.errors import InputError, listing
from trainer.core.engine.data import inputs
from trainer.core.engine.data.records import json_lines, open_parquet
from trainer.core.engine.host import notices
from trainer.core.kits.tables.data.block import (
    Block,
    block_scale,
    check_width,
    clean_name,
    from_values,
    make_block,
)
from trainer.core.kits.tables.data.delimited import read_delimited, read_lines, without_blank_rows
from trainer.core.kits.tables.data.dialect import Dialect, Hints, sniff
from trainer.core.kits.tables.data.sheets import sheet_text

_PARQUET_CELLS = 2**19


class Rows(Protocol):
    """Something that can be read as blocks, any number of times."""

    names: list[str]
    separator: str | None
    has_header: bool

    def blocks(self, verb: str) -> Iterator[Block]: ...


class TableFiles:
    """One file, or those of a glob, which must have the same columns in any order.

    The columns of JSON Lines are all the keys that any line has.
    """

    def __init__(self, pattern: str, hints: Hints) -> None:
        self._pattern = pattern
        self._hints = hints
        self._forms: dict[Path, Dialect | str] = {}
        self._sheets: set[Path] = set()
        self.paths = inputs.expand(pattern)
        self.separator: str | None = None
        self.has_header = True
        self.names = self._examine(self.paths[0])
        for path in self.paths[1:]:
            names = self._examine(path)
            if self._forms[path] == "json":
                self.names = list(dict.fromkeys([*self.names, *names]))
            elif odd := set(names) ^ set(self.names):
                raise InputError(
                    f"{path} and {self.paths[0]} do not have the same columns: only one of them "
                    f"has {listing(sorted(odd))}."
                )

    def __str__(self) -> str:
        return self._pattern

    def blocks(self, verb: str) -> Iterator[Block]:
        total = sum(path.stat().st_size for path in self.paths)
        before = 0
        with notices.progress(f"{verb} {Path(self._pattern).name}", total) as done:
            for path in self.paths:
                for block, position in _without_last(self._read(path), self._hints.footer):
                    done(before + position)
                    if block.length:
                        yield block.aligned(self.names)
                before += path.stat().st_size

    def describe_skipped(self) -> None:
        """Say what was passed over in the first file."""
        form = self._forms[self.paths[0]]
        if isinstance(form, Dialect) and form.titles:
            notices.say(f"{self.paths[0]}: passed over {form.titles} title row(s) above the table.")
        if isinstance(form, Dialect) and (unnamed := form.names.count("")):
            notices.say(f"{self.paths[0]}: left out {unnamed} column(s) with no name.")

    def _examine(self, path: Path) -> list[str]:
        with inputs.reading(path), path.open("rb") as file:
            start = file.read(4)
        self._sheets |= {path} if start == b"PK\x03\x04" else set()
        if start == b"PAR1":
            self._forms[path] = "parquet"
            with open_parquet(path) as parquet:
                names = list(map(clean_name, parquet.schema_arrow.names))
            names = [name for name in names if name and not name.startswith("__index_level_")]
        else:
            with self._open(path) as (text, _):
                sample = read_lines(text, path)
            if sample.lstrip().startswith("[") and sample.lstrip("[ \n\t").startswith("{"):
                raise InputError(f"{path} is one JSON array. Write one object a line (JSON Lines).")
            if sample.lstrip().startswith("{"):
                self._forms[path] = "json"
                names = list(
                    dict.fromkeys(n for block, _ in self._read(path) for n in block.columns)
                )
            else:
                dialect = self._forms[path] = sniff(
                    sample,
                    path,
                    replace(self._hints, separator=",") if path in self._sheets else self._hints,
                )
                self.separator = dialect.separator
                self.has_header = dialect.has_header
                names = [name for name in dialect.names if name]
        check_width(len(names), path)
        return names

    def _open(self, path: Path) -> AbstractContextManager[tuple[Any, Any]]:
        if path in self._sheets:
            return nullcontext(
                (io.StringIO(sheet_text(path, tuple(inputs.stamp(path.stat())))), io.BytesIO())
            )
        return inputs.open_text(path, self._hints.encoding)

    def _read(self, path: Path) -> Iterator[tuple[Block, float]]:
        """Each block of a file, and how many of the file's bytes have been read."""
        form = self._forms[path]
        if form == "parquet":
            yield from _read_parquet(path)
            return
        with self._open(path) as (text, raw):
            if not isinstance(form, Dialect):
                blocks = _read_json(text, path)
            elif self._hints.keep_blank:
                blocks = read_delimited(text, path, form)
            else:
                blocks = map(without_blank_rows, read_delimited(text, path, form))
            for block in blocks:
                yield block, raw.tell()


class TableInMemory:
    """Columns in a mapping, a list of dicts, a data frame or an Arrow table."""

    separator: str | None = None
    has_header = True

    def __init__(self, data: Any) -> None:
        if isinstance(data, pa.Table):
            columns = dict(zip(data.column_names, data.columns, strict=True))
        elif isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
            columns = _from_records(data)
        elif isinstance(data, Mapping) and _is_one_row(data):
            columns = _from_records([data])
        elif isinstance(data, Mapping) or hasattr(data, "columns"):
            columns = {name: from_values(data[name]) for name in getattr(data, "columns", data)}
        else:
            raise InputError(
                "This model takes a table: a path, a data frame, a dict of columns or a list of "
                f"dicts, not {type(data).__name__}."
            )
        lengths = {len(column) for column in columns.values()}
        if len(lengths) > 1:
            raise InputError(f"The columns differ in length: {listing(sorted(lengths))}.")
        named = {clean_name(name): column for name, column in columns.items()}
        self.names = list(named)
        self._block = make_block(named, max(lengths, default=0), lambda row: f"row {row + 1}")

    def __str__(self) -> str:
        return "The table"

    def blocks(self, verb: str) -> Iterator[Block]:
        if self._block.length:
            yield self._block


def _is_one_row(data: Mapping[str, Any]) -> bool:
    """Beside single values, a list is one cell."""
    is_single = [isinstance(value, str) or not hasattr(value, "__len__") for value in data.values()]
    return any(is_single) or not is_single


def _without_last(read: Iterator[tuple[Block, float]], count: int) -> Iterator[tuple[Block, float]]:
    waiting: list[tuple[Block, float]] = []
    for each in read:
        waiting.append(each)
        while waiting and sum(block.length for block, _ in waiting[1:]) >= count:
            yield waiting.pop(0)
    for block, position in waiting[:1]:
        rest = count - sum(later.length for later, _ in waiting[1:])
        yield block.keep(np.arange(block.length) < block.length - rest), position


def _from_records(records: Any) -> dict[str, pa.Array]:
    names = dict.fromkeys(name for record in records for name in record)
    check_width(len(names), "The table")
    return {name: from_values(record.get(name) for record in records) for name in names}


def _read_parquet(path: Path) -> Iterator[tuple[Block, float]]:
    with open_parquet(path) as file:
        width = len(file.schema_arrow)
        start = 0
        for batch in file.iter_batches(_PARQUET_CELLS * block_scale(width) // width):
            columns = dict(zip(map(clean_name, batch.schema.names), batch.columns, strict=True))
            block = make_block(columns, len(batch), partial(_row_place, path, start))
            start += len(batch)
            yield block, path.stat().st_size * start / file.metadata.num_rows


def _row_place(path: Path, start: int, row: int) -> str:
    return f"{path}, row {start + row + 1}"


def _read_json(text: TextIO, path: Path) -> Iterator[Block]:
    line = 1
    width = 1
    while piece := read_lines(text, path, width):
        block = _parse_json(piece, path, line)
        yield block
        width = len(block.columns)
        line += piece.count("\n")


def _parse_json(piece: str, path: Path, line: int) -> Block:
    def place(row: int) -> str:
        numbers = [n for n, text in enumerate(piece.split("\n"), line) if text.strip()]
        return f"{path}, line {numbers[row]}"

    try:
        table = _json_by_arrow(piece.encode())
        columns = dict(zip(table.column_names, table.columns, strict=True))
        length = len(table)
    except pa.ArrowException:
        # Arrow refuses a column of mixed types, such as numbers with "NA" among them.
        records = [record for _, record in json_lines(io.StringIO(piece), path, line)]
        for row, record in enumerate(records):
            if not isinstance(record, dict):
                raise InputError(f"{place(row)}: each line must hold one JSON object.") from None
        columns = _from_records(records)
        length = len(records)
    named = {clean_name(name): column for name, column in columns.items()}
    return make_block(named, length, place)


def _json_by_arrow(content: bytes) -> pa.Table:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(content), options)
    if not any(pa.types.is_timestamp(field.type) for field in table.schema):
        return table
    # Text that Arrow took for dates must stay as it was written.
    fields = [
        (f.name, pa.string() if pa.types.is_timestamp(f.type) else f.type) for f in table.schema
    ]
    as_written = pyarrow.json.ParseOptions(explicit_schema=pa.schema(fields))
    return pyarrow.json.read_json(pa.BufferReader(content), options, as_written)
