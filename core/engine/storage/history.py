"""metrics.jsonl and its like: one record a line, in the order of their steps."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from trainer.core.engine.storage.store import Store


def read_history(file: Store, through: float = float("inf")) -> list[dict[str, Any]]:
    """The records of numbers up to step `through`."""
    return list(filter(_is_numbers, read_records(file, through)))


def last_records(file: Store) -> list[dict[str, Any]]:
    """The last few of a history, however long it is."""
    end = file.get(start=max(file.status().size - 2**16, 0)) if file.is_file() else b""
    return list(filter(_is_numbers, parse_records(b"\n".join(end.splitlines()[-8:]))))


def read_records(file: Store, through: float = float("inf")) -> list[dict[str, Any]]:
    return parse_records(file.get() if file.exists() else b"", through)


def parse_records(content: bytes, through: float = float("inf")) -> list[dict[str, Any]]:
    """A line that a crash tore is passed over."""
    records = []
    for line in content.splitlines():
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            if (record := json.loads(line))["step"] <= through:
                records.append(record)
    return records


def _is_numbers(record: dict[str, Any]) -> bool:
    return all(isinstance(value, int | float | None) for value in record.values())


def append_records(file: Store, records: Iterable[dict[str, Any]]) -> None:
    file.append(_lines(records).encode())


def last_step(file: Store) -> int:
    end = file.get(start=max(file.status().size - 2**16, 0))
    return int([0, *re.findall(rb'\{"step": (\d+),', end)][-1])


def write_history(file: Store, records: Iterable[dict[str, Any]]) -> None:
    file.put(_lines(records))


class History:
    """Appends to a history. Given no file, as on all processes but the leader, it does nothing."""

    def __init__(self, file: Store | None) -> None:
        self._file = file
        self.reopen()

    def reopen(self) -> None:
        content = self._file.get() if self._file else b""
        self._bytes = len(content)
        self._hash = hashlib.sha256(content)

    def append(self, records: list[dict[str, Any]]) -> None:
        if self._file and records:
            content = _lines(records).encode()
            self._file.append(content)
            self._bytes += len(content)
            self._hash.update(content)

    def sync(self) -> dict[str, Any]:
        """Make the records durable, and give their size and hash for the next checkpoint."""
        if self._file:
            self._file.sync()
        return {"bytes": self._bytes, "sha256": self._hash.hexdigest()}


def file_fault(file: Store, written: dict[str, Any], is_whole: bool) -> str | None:
    """How a file differs from what was `written`. More may follow, unless that `is_whole`."""
    if not file.is_file():
        return "is missing"
    content = file.get()[: None if is_whole else written["bytes"]]
    sha256 = hashlib.sha256(content).hexdigest()
    found = {"bytes": len(content), "sha256": sha256, "crc32": zlib.crc32(content)}
    return None if written.items() <= found.items() else "has changed"


def _lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
