"""A writer's own copy of a folder in a bucket. A run does all its work here, on a local disk."""

import os
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from trainer.core.engine.storage.store import LOCK, Status, Store
from trainer.core.tools.buckets import order
from trainer.core.tools.buckets.client import Bucket, Version

_HELD = ".uploading"
_KEPT_HERE = 8
_IRREPLACEABLE = ("frozen/", "snapshots/")
_PRIVATE = (".staging", _HELD, LOCK, ".lease")


class Stamp(NamedTuple):
    """What changes whenever a file does."""

    inode: int
    size: int
    modified: float


@dataclass(frozen=True)
class Entry:
    """A file of the folder. It has a `path` here, or else a `source` in the bucket."""

    stamp: Stamp
    path: Path | None = None
    source: str | None = None


class Uploaded(NamedTuple):
    stamp: Stamp
    version: Version | None


Snapshot = dict[str, Entry]


class Mirror:
    """The folder is what lies under `root`, together with the files that are `away`.

    Attributes:
        uploaded: What the bucket is known to hold.
        away: Files that have not been fetched, or were let go, or are another process's.
        orphans: The files of checkpoints that an earlier writer left without a manifest.
        barriers: States through which the bucket must pass, in order.
        changes: Counts the changes that should be uploaded without delay.
        lock: Held during any change, and notified after it.
    """

    def __init__(self, bucket: Bucket, prefix: str, root: Path) -> None:
        self.bucket = bucket
        self.prefix = prefix
        self.root = root
        self.uploaded: dict[str, Uploaded] = {}
        self.away: Snapshot = {}
        self.orphans: set[str] = set()
        self.barriers: deque[Snapshot] = deque()
        self.changes = 0
        self.lock = threading.Condition()

    def key(self, name: str) -> str:
        return f"{self.prefix}/{name}".strip("/")

    def load(self) -> None:
        """Take in what the bucket holds. Its small files are fetched at once."""
        listed = {
            k.removeprefix(self.prefix).lstrip("/"): m
            for k, m in self.bucket.list(self.prefix).items()
        }
        whole = {order.step_of(name) for name in listed if order.is_manifest(name)}
        for name, meta in listed.items():
            if not is_private(name):
                stamp = Stamp(0, meta.size, meta.modified)
                self.uploaded[name] = Uploaded(stamp, None)
                if order.step_of(name) in (None, *whole):
                    self.away[name] = Entry(stamp, source=name)
        self.orphans = self.uploaded.keys() - self.away.keys()
        for name in [name for name in self.away if not order.is_bulk(name)]:
            try:
                self.fetch(name)
            except FileNotFoundError:  # It only marks an empty folder.
                del self.away[name], self.uploaded[name]

    def away_under(self, name: str) -> list[str]:
        with self.lock:
            return [each for each in self.away if not name or f"{each}/".startswith(f"{name}/")]

    def status(self, name: str) -> Status:
        with self.lock:
            stamp = self.away[name].stamp if name in self.away else _stamp(self.root / name)
        return Status(stamp.size, stamp.modified)

    def fetch(self, name: str) -> None:
        if (entry := self.away.get(name)) is None:
            return
        draft = self.scratch()
        meta = self.bucket.download(self.key(entry.source or name), draft)
        os.utime(draft, (time.time(), entry.stamp.modified))
        with self.lock:
            if self.away.pop(name, None):
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                draft.rename(self.root / name)
                if entry.source == name:
                    self.uploaded[name] = Uploaded(_stamp(self.root / name), meta.version)

    def changed(self) -> None:
        with self.lock:
            self.changes += 1
            self.lock.notify_all()

    def snapshot(self) -> Snapshot:
        """The folder as it is. Each file still to be uploaded is held by a link of its own."""
        with self.lock:
            entries = {name: entry for name, entry in self.away.items() if not is_private(name)}
            for name in self._local_names():
                with suppress(FileNotFoundError):  # A library's own temporary file.
                    entries[name] = Entry(_stamp(self.root / name), self.root / name)
                    if self.is_new(name, entries[name]) or order.is_manifest(name):
                        entries[name] = replace(entries[name], path=self._held(name))
            return entries

    def is_new(self, name: str, entry: Entry) -> bool:
        return name not in self.uploaded or self.uploaded[name].stamp != entry.stamp

    def let_go(self, snapshot: Snapshot) -> None:
        for entry in snapshot.values():
            if entry.path and entry.path.parent.name == _HELD:
                entry.path.unlink(missing_ok=True)

    def free_space(self) -> None:
        """Remove from the disk the uploaded arrays that no resume or rewind is likely to need."""
        with self.lock:
            names = self._local_names()
            steps = sorted(order.step_of(name) or 0 for name in names if order.is_manifest(name))
            needed = [*order.needed_steps(names, self.root.joinpath), *steps[-_KEPT_HERE:]]
            for name in filter(order.is_bulk, names):
                is_old = order.step_of(name) in set(steps) - set(needed)
                if is_old or name.startswith(("snapshots/", "discarded/")):
                    entry = Entry(_stamp(self.root / name), source=name)
                    if not self.is_new(name, entry):
                        self.away[name] = entry
                        (self.root / name).unlink()

    def note_deleted(self, names: list[str]) -> list[str]:
        """The bucket no longer has these. Returns those that the run needs and are not here."""
        with self.lock:
            needed = order.needed_steps(self._local_names(), self.root.joinpath)
            lost = [name for name in names if name in self.away and self.away[name].source == name]
            for name in names:
                del self.uploaded[name]
            for name in lost:
                del self.away[name]
            for step in {order.step_of(name) for name in lost} - {None}:  # None may be partial.
                Store(self.root / f"checkpoints/{step}").delete()
                for name in self.away_under(f"checkpoints/{step}"):
                    del self.away[name]
        return [n for n in lost if order.step_of(n) in needed or n.startswith(_IRREPLACEABLE)]

    def scratch(self) -> Path:
        """A name for a file that is no part of the folder."""
        (self.root / _HELD).mkdir(exist_ok=True)
        return self.root / _HELD / os.urandom(8).hex()

    def _held(self, name: str) -> Path:
        link = self.scratch()
        os.link(self.root / name, link)
        return link

    def _local_names(self) -> list[str]:
        tops = [top for top in Store(self.root).names() if not is_private(top)]
        nested = [f"{top}/{name}" for top in tops for name in Store(self.root / top).files()]
        flat = [top for top in tops if (self.root / top).is_file()]
        return [name for name in (*flat, *nested) if not is_private(name)]


def is_private(name: str) -> bool:
    return name.startswith(_PRIVATE) or f"/{name}".rpartition("/")[2].startswith(
        (".partial-", ".tmp")
    )


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_ino, status.st_size, status.st_mtime)
