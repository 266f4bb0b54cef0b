"""The store at an s3:// or gs:// address. A reader asks the bucket, and a writer its mirror."""

import atexit
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainer.config.errors import RunError, listing
from trainer.config.places import cache_folder
from trainer.core.engine.host import files, notices
from trainer.core.engine.storage.store import LEASE, LOCK, Status, Store
from trainer.core.tools.buckets import order
from trainer.core.tools.buckets.client import Bucket, BucketError, Meta, repeated
from trainer.core.tools.buckets.lease import Lease, is_held
from trainer.core.tools.buckets.mirror import Entry, Mirror, Stamp
from trainer.core.tools.buckets.uploader import Uploader

PATIENCE = 120.0  # The seconds for which a run that has ended waits for a bucket that is down.
_AT_ONCE = 8
_HOW_TO_KEEP = (
    "Unless several processes trained it, that folder is a run, less the snapshots and images "
    "that only the bucket has. To go on from there: trainer resume {} --dir NEW"
)


class _Writer(NamedTuple):
    mirror: Mirror
    uploader: Uploader


_writers: dict[Path, _Writer] = {}
_fetched: dict[Path, Meta] = {}
_opening = threading.Lock()


@dataclass(frozen=True)
class BucketStore(Store):
    is_remote = True

    def exists(self) -> bool:
        if self._writer:
            return self._here.exists() or bool(self._mirror.away_under(self._name))
        return self.is_file() or any(self._bucket.children(self._key))

    def is_file(self) -> bool:
        if self._writer:
            return self._name in self._mirror.away or self._here.is_file()
        return self._bucket.head(self._key) is not None

    def names(self) -> list[str]:
        if self._writer:
            away = (self._relative(name) for name in self._mirror.away_under(self._name))
            return sorted({*self._here.names(), *(name.partition("/")[0] for name in away)} - {""})
        keys = set.union(*self._bucket.children(self._key))
        return sorted({key.rpartition("/")[2] for key in keys} - {LEASE})

    def folders(self) -> list[str]:
        """Some servers go on listing a folder whose files have all gone."""
        keys = self._bucket.children(self._key)[1]
        return sorted(key.rpartition("/")[2] for key in keys if any(self._bucket.children(key)))

    def committed(self, manifest: str) -> list[str]:
        if self._writer:
            return self.names()
        return [n.partition("/")[0] for n in self.files() if n.partition("/")[2] == manifest]

    def files(self) -> list[str]:
        if self._writer:
            away = map(self._relative, self._mirror.away_under(self._name))
            return sorted({*self._here.files(), *away} - {""})
        return sorted(key[len(self._key) :].lstrip("/") for key in self._bucket.list(self._key))

    def status(self) -> Status:
        if self._writer:
            return self._mirror.status(self._name)
        if not (meta := self._bucket.head(self._key)):
            raise FileNotFoundError(2, os.strerror(2))
        return Status(meta.size, meta.modified)

    def open(self) -> BinaryIO:
        return self.local().open("rb")

    def get(self, start: int = 0) -> bytes:
        return super().get(start) if self._writer else self._bucket.get(self._key, start)[0]

    def sha256(self) -> str:
        return files.sha256(self.local())

    def local(self) -> Path:
        """It is fetched first, if it is not here."""
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            if self._writer:
                list(pool.map(self._mirror.fetch, self._mirror.away_under(self._name)))
                return self._here.path
            meta = self._bucket.head(self._key)
            found = {self._key: meta} if meta else self._bucket.list(self._key)
            list(pool.map(self._fetch, found, found.values()))
        return self._cached(self._key)

    def forget(self) -> None:
        """Free the disk of what a reader has fetched from here."""
        Store(self._cached(self._key)).delete()

    def put(self, content: str | bytes | BinaryIO, scratch: Store | None = None) -> None:
        if self._writer:
            with self._changing():
                self._here.put(content)
                self._mirror.away.pop(self._name, None)
            return
        content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        whole = content if isinstance(content, bytes) else content.read()
        repeated(lambda: self._bucket.put(self._key, whole))

    def append(self, content: bytes) -> None:
        self._own.uploader.check()
        self._mirror.fetch(self._name)
        self._here.append(content)

    def sync(self, whole: bool = False) -> None:
        """The bucket is what lasts, so this leaves the local disk alone."""

    def make_folder(self) -> None:
        if self._writer:
            self._here.make_folder()

    def move_to(self, place: Store) -> None:
        assert isinstance(place, BucketStore)
        with self._changing():
            for name in self._mirror.away_under(self._name):
                entry = self._mirror.away.pop(name)
                moved = place._name + name.removeprefix(self._name)
                self._mirror.away[moved] = (
                    entry if entry.source else Entry(entry.stamp, None, moved)
                )
            if self._here.exists():
                with files.writing(place.path):
                    place._here.path.parent.mkdir(parents=True, exist_ok=True)
                    self._here.path.rename(place._here.path)

    def delete(self) -> None:
        with self._changing():
            for name in self._mirror.away_under(self._name):
                del self._mirror.away[name]
            self._here.delete()

    def discard(self) -> None:
        with suppress(RunError):
            self.delete()

    def free_bytes(self) -> int:
        return Store(cache_folder()).free_bytes()

    def expect(self, sizes: Mapping[str, int]) -> None:
        with self._changing():
            for name, size in sizes.items():
                self._mirror.away[f"{self._name}/{name}"] = Entry(Stamp(0, size, 0))

    def write_barrier(self) -> None:
        with self._changing():
            self._mirror.barriers.append(self._mirror.snapshot())

    def flush(self, waits_out_faults: bool = True) -> None:
        if self._writer:
            self._writer.uploader.flush(PATIENCE, waits_out_faults)

    @contextmanager
    def locked(self, tries: int = 10) -> Iterator[None]:
        lease = Lease(self._bucket, f"{self._key}/{LEASE}".lstrip("/"), str(self))
        lease.take(waits=tries > 0)
        try:
            with self._mirrored(lease) as writer:
                _writers[self.path] = writer
                try:
                    yield
                finally:
                    del _writers[self.path]
        finally:
            lease.release()

    def is_locked(self) -> bool:
        return is_held(self._bucket, f"{self._key}/{LEASE}".lstrip("/"))

    @contextmanager
    def helping(self) -> Iterator["Helper"]:
        """For a process other than the leader, which uploads its own shards and nothing else."""
        with self._mirrored(None) as writer:
            yield Helper(Store(writer.mirror.root), writer.mirror, writer.uploader)

    @contextmanager
    def _mirrored(self, lease: Lease | None) -> Iterator[_Writer]:
        home = Store(cache_folder() / "buckets" / files.sha256_text(str(self))[:16])
        role = "writer" if lease else "helper"
        with _own_folder(home, role) as root:
            mirror = Mirror(self._bucket, self._key, root.path)
            uploader = Uploader(mirror, lease, str(self))
            if lease:
                mirror.load()
            for left in _abandoned(home, role):
                if lease and order.latest_step(left.files()) > order.latest_step(mirror.uploaded):
                    _keep_what_was_killed(left)
                left.discard()
            uploader.start()
            try:
                yield _Writer(mirror, uploader)
            finally:
                self._finish(root, mirror, uploader)

    def _finish(self, root: Store, mirror: Mirror, uploader: Uploader) -> None:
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
            raise BucketError(f"{error} {risk}: {kept}. {_HOW_TO_KEEP.format(kept)}") from None
        finally:
            uploader.close()
        root.discard()
        if uploader.lost:
            raise RunError(
                f"Files that only {self} had were deleted from it during the run: "
                f"{listing(uploader.lost, 3)}. All the others have been uploaded."
            )

    @property
    def _bucket(self) -> Bucket:
        return Bucket(f"{self.path.parts[0]}//{self.path.parts[1]}")

    @property
    def _key(self) -> str:
        return "/".join(self.path.parts[2:])

    @property
    def _writer(self) -> _Writer | None:
        places = (self.path, *self.path.parents) if _writers else ()
        return next((_writers[place] for place in places if place in _writers), None)

    @property
    def _own(self) -> _Writer:
        if (writer := self._writer) is None:
            raise RunError(f"Could not write {self}: this process does not hold the run.")
        return writer

    @property
    def _mirror(self) -> Mirror:
        return self._own.mirror

    @property
    def _name(self) -> str:
        return self._key.removeprefix(self._mirror.prefix).lstrip("/")

    @property
    def _here(self) -> Store:
        return Store(self._mirror.root / self._name)

    def _relative(self, name: str) -> str:
        return name.removeprefix(self._name).lstrip("/")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        self._own.uploader.check()
        with self._mirror.lock:
            yield
            self._mirror.changed()

    def _cached(self, key: str) -> Path:
        with _opening:  # `cache` alone would let each of several threads make a folder.
            return _readers_folder(cache_folder()) / self.path.parts[1] / key

    def _fetch(self, key: str, meta: Meta) -> None:
        path = self._cached(key)
        known = _fetched.get(path)
        if not (known and known.version["e_tag"] == meta.version["e_tag"] and path.exists()):
            _fetched[path] = self._bucket.download(key, path)


class Helper(NamedTuple):
    """What is committed in `folder` goes to the same place in the bucket."""

    folder: Store
    mirror: Mirror
    uploader: Uploader


@contextmanager
def _own_folder(home: Store, role: str) -> Iterator[Store]:
    """It gets its name only once it is locked, so that nobody takes it for abandoned."""
    name = f"{role}-{os.urandom(4).hex()}"
    with (home / f".{name}").locked():
        (home / f".{name}").move_to(home / name)
        yield home / name


def _abandoned(home: Store, role: str) -> list[Store]:
    """The folders of processes that were killed. A live one holds a lock on its own."""
    folders = [home / name for name in home.names() if name.startswith(f"{role}-")]
    return [each for each in folders if (each / LOCK).exists() and not each.is_locked()]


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
            f"folder. {_HOW_TO_KEEP.format(kept)}"
        )


@cache
def _readers_folder(cache: Path) -> Path:
    home = Store(cache / "buckets")
    for left in _abandoned(home, "reader"):
        left.discard()
    held = ExitStack()
    folder = held.enter_context(_own_folder(home, "reader"))
    held.callback(folder.discard)
    atexit.register(held.close)
    return folder.path
