"""A place in a bucket that this process holds. The work is done in a mirror on the local disk."""

import shlex
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from trainer.config.errors import RunError, listing
from trainer.config.places import cache_folder
from trainer.core.engine.host import files, notices
from trainer.core.engine.storage.store import Status, Store
from trainer.core.tools.buckets import order
from trainer.core.tools.buckets.client import Bucket, BucketError
from trainer.core.tools.buckets.lease import Lease
from trainer.core.tools.buckets.mirror import Entry, Mirror, Stamp
from trainer.core.tools.buckets.reader import AT_ONCE
from trainer.core.tools.buckets.scratch import abandoned, own_folder
from trainer.core.tools.buckets.uploader import Uploader

PATIENCE = 120.0  # The seconds for which a run that has ended waits for a bucket that is down.
_HOW_TO_KEEP = (
    "Unless several processes trained it, that folder is a run, less the snapshots and images "
    "that only the bucket has. To go on from there: trainer resume {} --dir recovered"
)


@dataclass(frozen=True)
class Writer:
    """The file or folder `name` of a mirror: what is `here`, and what only the bucket has."""

    mirror: Mirror
    uploader: Uploader
    name: str = ""

    @property
    def here(self) -> Store:
        return Store(self.mirror.root / self.name)

    def at(self, name: str) -> "Writer":
        return replace(self, name=name)

    def exists(self) -> bool:
        return self.here.exists() or bool(self._away())

    def is_file(self) -> bool:
        return self.name in self.mirror.away or self.here.is_file()

    def names(self) -> list[str]:
        away = (name.partition("/")[0] for name in self._away())
        return sorted({*self.here.names(), *away} - {""})

    def committed(self, manifest: str) -> list[str]:
        return self.names()

    def files(self) -> list[str]:
        away = self._away()  # First, as a file may be fetched meanwhile.
        return sorted({*self.here.files(), *away} - {""})

    def status(self) -> Status:
        return self.mirror.status(self.name)

    def get(self, start: int = 0) -> bytes:
        return Store(self.local()).get(start)

    def local(self) -> Path:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(self.mirror.fetch, self.mirror.away_under(self.name)))
        return self.here.path

    def put(self, content: str | bytes | BinaryIO) -> None:
        with self._changing():
            self.here.put(content)
            self.mirror.away.pop(self.name, None)

    def append(self, content: bytes) -> None:
        self.uploader.check()
        self.mirror.fetch(self.name)
        self.here.append(content)

    def make_folder(self) -> None:
        self.here.make_folder()

    def move_to(self, place: "Writer") -> None:
        with self._changing():
            for name in self.mirror.away_under(self.name):
                entry = self.mirror.away.pop(name)
                moved = place.name + name.removeprefix(self.name)
                self.mirror.away[moved] = entry if entry.source else Entry(entry.stamp, None, moved)
            if self.here.exists():
                with files.writing(place.here.path):
                    place.here.path.parent.mkdir(parents=True, exist_ok=True)
                    self.here.path.rename(place.here.path)

    def delete(self) -> None:
        with self._changing():
            for name in self.mirror.away_under(self.name):
                del self.mirror.away[name]
            self.here.delete()

    def expect(self, sizes: Mapping[str, int]) -> None:
        with self._changing():
            for name, size in sizes.items():
                self.mirror.away[f"{self.name}/{name}"] = Entry(Stamp(0, size, 0))

    def write_barrier(self) -> None:
        with self._changing():
            self.mirror.barriers.append(self.mirror.snapshot())

    def flush(self, waits_out_faults: bool) -> None:
        self.uploader.flush(PATIENCE, waits_out_faults)

    def _away(self) -> list[str]:
        names = self.mirror.away_under(self.name)
        return [name.removeprefix(self.name).lstrip("/") for name in names]

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self.uploader.check()
        with self.mirror.lock:
            yield
            self.mirror.changed()


@contextmanager
def writing(bucket: Bucket, key: str, place: str, lease: Lease | None) -> Iterator[Writer]:
    """With no `lease` it only adds files, as a process other than the leader adds its shards."""
    home = Store(cache_folder() / "buckets" / files.sha256_text(place)[:16])
    role = "writer" if lease else "helper"
    with own_folder(home, role) as root:
        mirror = Mirror(bucket, key, root.path)
        uploader = Uploader(mirror, lease, place)
        if lease:
            mirror.load()
        for left in abandoned(home, role):
            if lease and order.latest_step(left.files()) > order.latest_step(mirror.uploaded):
                _keep_what_was_killed(left)
            left.discard()
        uploader.start()
        try:
            yield Writer(mirror, uploader)
        finally:
            _finish(place, root, mirror, uploader)


def _finish(place: str, root: Store, mirror: Mirror, uploader: Uploader) -> None:
    try:
        if mirror.changes:
            uploader.flush(PATIENCE)
    except RunError as error:
        risk = uploader.at_risk()
        if order.latest_step(root.files()) < 0:
            root.discard()
            raise
        kept = root.parent / root.name.replace("writer", "unsent")
        root.move_to(kept)
        raise BucketError(
            f"{error} {risk}: {kept}. {_HOW_TO_KEEP.format(shlex.quote(str(kept)))}"
        ) from None
    finally:
        uploader.close()
    root.discard()
    if uploader.lost:
        raise RunError(
            f"Files that only {place} had were deleted from it during the run: "
            f"{listing(uploader.lost, 3)}. All the others have been uploaded."
        )


def _keep_what_was_killed(left: Store) -> None:
    """Only the furthest, so that a job which is killed again and again does not fill the disk."""
    kept = left.parent / "killed"
    step = order.latest_step(left.files())
    if step > max(order.latest_step(kept.files()), 0):
        kept.discard()
        left.move_to(kept)
        notices.say(
            f"A killed writer had not uploaded its step {step:,}, which is in {kept}. This run "
            "goes on from what the bucket has, and once it is past that step you may delete the "
            f"folder. {_HOW_TO_KEEP.format(shlex.quote(str(kept)))}"
        )
