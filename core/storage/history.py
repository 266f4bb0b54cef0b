"""metrics.jsonl: one record a line, one line a step."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainer.core.host import files


def read_history(path: Path, through: float = float("inf")) -> list[dict[str, Any]]:
    """The records up to step `through`. A line that a crash tore is passed over."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            record = json.loads(line)
            numbers = all(isinstance(value, int | float | None) for value in record.values())
            if numbers and record["step"] <= through:
                records.append(record)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
    return records


def last_step(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**16, 0))
        return int([0, *re.findall(rb'\{"step": (\d+),', file.read())][-1])


def write_history(path: Path, records: Iterable[dict[str, Any]]) -> None:
    files.write_text(path, _lines(records))


class History:
    """Appends to a history. Given no path, as on all processes but the leader, it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path, content = path, path.read_bytes() if path else b""
        self._bytes, self._hash = len(content), hashlib.sha256(content)

    def append(self, records: list[dict[str, Any]]) -> None:
        if self._path and records:
            content = _lines(records).encode()
            with files.writing(self._path), self._path.open("ab") as file:
                file.write(content)
            self._bytes += len(content)
            self._hash.update(content)

    def sync(self) -> dict[str, Any]:
        """Make the records durable, and give their size and hash for the next checkpoint."""
        if self._path:
            with files.writing(self._path):
                files.sync(self._path)
        return {"bytes": self._bytes, "sha256": self._hash.hexdigest()}


def history_fault(path: Path, written: dict[str, Any], is_whole: bool) -> str | None:
    """How the history differs from what was `written`. More may follow, unless that `is_whole`."""
    if not path.is_file():
        return "is missing"
    content = path.read_bytes()[: None if is_whole else written["bytes"]]
    return None if hashlib.sha256(content).hexdigest() == written["sha256"] else "has changed"


def _lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
