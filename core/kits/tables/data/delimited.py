"""Reading separated text in blocks: with Arrow, or line by line where a block is irregular."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainer.config.errors import InputError
from trainer.core.engine.data.records import LONGEST_LINE
from trainer.core.kits.tables.data import block as blocks
from trainer.core.kits.tables.data.block import MAX_CELL, Block, make_block
from trainer.core.kits.tables.data.dialect import Dialect, is_blank, records


def read_lines(text: TextIO, path: Path, columns: int = 1) -> str:
    """About a block's worth of whole lines."""
    piece = text.read(blocks.BLOCK_CHARACTERS * blocks.block_scale(columns))
    rest = text.readline(LONGEST_LINE)
    if len(rest) == LONGEST_LINE:
        raise InputError(f"{path} has a line over the limit of 64 MiB. Is it a table?")
    return piece + rest


def read_delimited(text: TextIO, path: Path, dialect: Dialect) -> Iterator[Block]:
    for _ in range(dialect.skip):
        text.readline()
    line = dialect.skip + 1
    separator = re.escape(dialect.separator)
    # Whole cells in quotes, and quotes inside a cell (as in 5" disk), which open nothing.
    closed = re.compile(
        rf'(?:(?:(?<![^{separator}\n]) *+"(?:[^"]++|"")*+"|(?! *+")[^{separator}\n])'
        rf"[^{separator}\n]*+|[{separator}\n]++)*+"
    )
    while piece := read_lines(text, path, len(dialect.names)):
        end = 0
        while '"' in piece and (end := _match_end(closed, piece, end)) < len(piece):
            more = read_lines(text, path)
            if not more or len(piece) - end > MAX_CELL:
                opened = line + piece.count("\n", 0, end)
                raise InputError(
                    f"{path}, line {opened}: a quote opens here and does not close, or its cell is "
                    "over the limit of 4 MiB."
                )
            piece += more
        yield _parse(piece, path, dialect, line)
        line += piece.count("\n")


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _parse(piece: str, path: Path, dialect: Dialect, line: int) -> Block:
    def place(row: int) -> str:
        return f"{path}, line {_by_lines(piece, path, dialect, line)[1][row]}"

    try:
        # Arrow would keep the quotes of a cell that starts after a space.
        if ' "' in piece and re.search(f'(?:^|{re.escape(dialect.separator)}) +"', piece, re.M):
            raise pa.ArrowInvalid
        columns = _by_arrow(piece, dialect)
    except pa.ArrowInvalid:
        columns = _by_lines(piece, path, dialect, line)[0]
    named = {name: column for name, column in zip(dialect.names, columns, strict=True) if name}
    return make_block(named, len(columns[0]), place)


def without_blank_rows(block: Block) -> Block:
    filled = np.zeros(block.length, bool)
    for column in block.columns.values():
        if not filled.all():
            filled |= pc.binary_length(column).to_numpy() > 0
    return block.keep(filled)


def _by_arrow(piece: str, dialect: Dialect) -> list[pa.Array]:
    content = piece.encode()
    names = [str(position) for position in range(len(dialect.names))]
    return pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.separator, newlines_in_values=True, ignore_empty_lines=len(names) > 1
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    ).columns


def _by_lines(
    piece: str, path: Path, dialect: Dialect, line: int
) -> tuple[list[pa.Array], list[int]]:
    """The columns of a block whose rows may be ragged, and the line on which each row starts."""
    width = len(dialect.names)
    needed = max(position for position, name in enumerate(dialect.names) if name) + 1
    rows = []
    lines = []
    for before, _, cells in records(piece, dialect.separator):
        if width > 1 and len(cells) <= 1 and all(map(is_blank, cells)):
            continue
        if all(map(is_blank, cells)):
            cells = [""] * width
        if len(cells) < needed or not all(map(is_blank, cells[width:])):
            raise InputError(
                f"{path}, line {line + before}: {len(cells)} cells where there are {needed} "
                f"columns: {dialect.separator.join(cells)[:80]!r}. Mend or remove the line; a cell "
                f"that holds {dialect.separator!r} needs quotes. If that is not the file's "
                "separator, set data.separator."
            )
        rows.append(cells[:width] + [""] * (width - len(cells)))
        lines.append(line + before)
    return [pa.array([row[i] for row in rows], pa.string()) for i in range(width)], lines
