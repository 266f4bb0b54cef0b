"""A file of records, in whichever container it was published: JSON Lines, JSON or Parquet."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.core.data import inputs
from trainer.core.host import notices

_SAMPLE = 2**16
_PARQUET_ROWS = 256


def first_record(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """None for plain text. The content decides, whatever the name, and binary files are refused."""
    if not _is_parquet(path):
        sample = _sample(path, encoding)
        if not sample.lstrip().removeprefix("[").lstrip().startswith("{"):
            return None
    with suppress(InputError, StopIteration):
        _, record = next(read_records(path, encoding, "Reading"))
        return record if isinstance(record, dict) else None
    return None


def is_named_as_records(path: Path) -> bool:
    endings = {ending.lower() for ending in path.suffixes[-2:]}
    return bool(endings & {".json", ".jsonl", ".ndjson"}) or _is_parquet(path)


def read_records(path: Path, encoding: str | None, verb: str) -> Iterator[tuple[str, Any]]:
    """Each record, after the words that say where it stands, such as "a.jsonl, line 7"."""
    with notices.progress(f"{verb} {path.name}", 1) as done:
        read = _parquet(path) if _is_parquet(path) else _json(path, encoding)
        for place, record, share in read:
            yield f"{path}, {place}", record
            done(share)


def _is_parquet(path: Path) -> bool:
    with inputs.reading(path), path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _sample(path: Path, encoding: str | None) -> str:
    """The start of the file, which is refused if it is not text."""
    with inputs.open_text(path, encoding, quietly=True) as (text, _):
        text.reconfigure(errors="replace")
        sample = text.read(_SAMPLE)
    inputs.check_is_text(sample, path)
    return sample


def _json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any, float]]:
    is_one_value = _sample(path, encoding).lstrip().startswith(("[", "{\n"))
    with inputs.open_text(path, encoding) as (text, raw):
        if not is_one_value:
            size = path.stat().st_size
            for number, record in inputs.json_lines(text, path):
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


def _parquet(path: Path) -> Iterator[tuple[str, Any, float]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(_PARQUET_ROWS) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"row {number}", _without_nulls(row), number / file.metadata.num_rows
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path}: cannot be read as Parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object all the fields that any has, and null where it had none."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
