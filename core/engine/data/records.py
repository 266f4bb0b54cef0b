"""A file of records, in whichever container it was published: JSON Lines, JSON, CSV or Parquet."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from trainer.config.errors import InputError, listing
from trainer.core.engine.data import inputs
from trainer.core.engine.host import notices

LONGEST_LINE = 64 * 2**20
_SAMPLE = 2**16
_PARQUET_ROWS = 256
_LONGEST_CELL = 2**31 - 1
_HEADER = re.compile(r'"?\w*"?( ?[,;\t|] ?"?\w+"?)+ *$', re.MULTILINE)
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']""")


def container_of(path: Path, encoding: str | None, names: Collection[str]) -> str | None:
    """One of "parquet", "json" and "csv", or None for plain text. Other binary files are refused.

    Under any name, it is JSON if it begins with an object, and CSV if its header has any `names`.
    """
    if is_parquet(path):
        return "parquet"
    if _is_named_as_json(path):
        return "json"
    sample = _sample(path, encoding)
    if sample.lstrip().removeprefix("[").lstrip().startswith("{"):
        with suppress(InputError, StopIteration):
            next(_json(path, encoding))
            return "json"
    header = _HEADER.match(sample)
    columns = re.findall(r"\w+", header[0].lower()) if header else []
    if _has_ending(path, ".csv", ".tsv", ".psv", ".tab") or any(
        name.lower() in columns for name in names
    ):
        return "csv"
    return None


def _is_named_as_json(path: Path) -> bool:
    return _has_ending(path, ".json", ".jsonl", ".ndjson")


def first_record(
    path: Path, encoding: str | None, names: Collection[str] = ()
) -> dict[str, Any] | None:
    """None for plain text."""
    if container := container_of(path, encoding, names):
        _, record = next(read_records(path, container, encoding, "Reading"), ("", None))
        return record if isinstance(record, dict) else None
    return None


def read_records(
    path: Path, container: str, encoding: str | None, verb: str
) -> Iterator[tuple[str, Any]]:
    """Each record, after the words that say where it stands, such as "a.jsonl, line 7"."""
    read = {"parquet": _parquet, "json": _json, "csv": _csv}[container]
    with notices.progress(f"{verb} {path.name}", 1) as done:
        for place, record, share in read(path, encoding):
            yield f"{path}, {place}", record
            done(share)


def _has_ending(path: Path, *endings: str) -> bool:
    return any(ending.lower() in endings for ending in path.suffixes[-2:])


def is_parquet(path: Path) -> bool:
    with inputs.reading(path), path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _sample(path: Path, encoding: str | None) -> str:
    """The start of the file, which is refused if it is not text."""
    with inputs.open_text(path, encoding, errors="replace") as (text, _):
        sample = text.read(_SAMPLE)
    inputs.check_is_text(sample, path)
    return sample


def json_lines(text: TextIO, path: Path, first: int = 1) -> Iterator[tuple[int, Any]]:
    """The number and the value of each line that is not empty."""
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), first):
        if len(line) == LONGEST_LINE:
            raise InputError(
                f"{path}, line {number}: over the limit of 64 MiB. JSON Lines has one document "
                "on each line; split this one, or save it as plain text."
            )
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {number}: not JSON ({error}). JSON Lines has one whole object "
                    "on each line."
                ) from None


def _json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any, float]]:
    is_one_value = _sample(path, encoding).lstrip().startswith(("[", "{\n"))
    with inputs.open_text(path, encoding) as (text, raw):
        if not is_one_value:
            size = path.stat().st_size
            for number, record in json_lines(text, path):
                yield f"line {number}", record, raw.tell() / size
            return
        try:
            whole = json.load(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(
                f"{path}: not JSON ({error}). Write one array of objects, or one object a line."
            ) from None
    records = whole if isinstance(whole, list) else [whole]
    for number, record in enumerate(records, 1):
        yield f"item {number}", record, number / len(records)


def _csv(path: Path, encoding: str | None) -> Iterator[tuple[str, Any, float]]:
    """The first row names the fields. A cell is text, a list of messages, or None if empty."""
    header = _sample(path, encoding).lstrip("\n").partition("\n")[0]
    separator = max("\t,;|" if _has_ending(path, ".tsv") else ",\t;|", key=header.count)
    is_spaced = f"{separator} " in header
    csv.field_size_limit(_LONGEST_CELL)
    size = path.stat().st_size
    names: list[str] = []
    line = 1
    with inputs.open_text(path, encoding) as (text, raw):
        rows = csv.reader(text, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            for cells in rows:
                is_blank = not "".join(cells).strip()
                if names and not is_blank:
                    yield f"line {line}", _row(names, cells), raw.tell() / size
                elif not is_blank:
                    names = [cell.strip() for cell in cells]
                line = rows.line_num + 1
        except (csv.Error, json.JSONDecodeError) as error:
            raise InputError(
                f"{path}, line {line}: {error}. CSV begins with a header. A cell that holds "
                f"{separator!r} or a quote stands in quotes, and a list of messages is JSON."
            ) from None


def _row(names: list[str], cells: list[str]) -> dict[str, Any]:
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise csv.Error(f"{len(cells)} cell(s) under the header {listing(names):.200}")
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        if name in row:
            raise csv.Error(f"two columns are called {name!r}")
        if name:
            row[name] = json.loads(cell) if _MESSAGES.match(cell) else cell or None
    return row


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Arrow's ParquetFile. Damage that is met while it is open is reported too."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: cannot be read as Parquet: {error}") from None


def _parquet(path: Path, encoding: str | None) -> Iterator[tuple[str, Any, float]]:
    with open_parquet(path) as file:
        rows = (row for batch in file.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number}", _without_nulls(row), number / file.metadata.num_rows


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object all the fields that any has, and null where it had none."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
