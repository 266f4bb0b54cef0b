"""metrics.jsonl: one record a line, one line a step."""

import json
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
            if record["step"] <= through:
                records.append(record)
        except (ValueError, KeyError, TypeError):
            continue
    return records


def write_history(path: Path, records: Iterable[dict[str, Any]]) -> None:
    files.write_text(path, _lines(records))


class History:
    """Appends to a history. Given no path, as on all processes but the leader, it does nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def append(self, records: list[dict[str, Any]]) -> None:
        if self._path and records:
            with files.writing(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(_lines(records))

    def sync(self) -> None:
        """Make the records durable, as they must be before a checkpoint that comes after them."""
        if self._path:
            with files.writing(self._path):
                files.sync(self._path)


def _lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
