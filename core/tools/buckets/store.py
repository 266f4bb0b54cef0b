"""The store at an s3:// or gs:// address: a writer's while it is locked, and else a reader's."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from trainer.config.errors import RunError
from trainer.config.places import cache_folder
from trainer.core.engine.storage.store import LEASE, Status, Store
from trainer.core.tools.buckets.lease import Lease, is_held
from trainer.core.tools.buckets.reader import Reader
from trainer.core.tools.buckets.writer import Writer, writing


@dataclass(frozen=True)
class BucketStore(Store):
    """`writers` has the locked folders. Stores share it if they come from one by `/` or `parent`.

    A store that is made anew from a path reads the bucket, which may be behind the writer.
    """

    writers: dict[Path, Writer] = field(default_factory=dict, compare=False, repr=False)
    is_remote = True

    def exists(self) -> bool:
        return self._side.exists()

    def is_file(self) -> bool:
        return self._side.is_file()

    def names(self) -> list[str]:
        return self._side.names()

    def folders(self) -> list[str]:
        return Reader(self.path).folders()

    def committed(self, manifest: str) -> list[str]:
        return self._side.committed(manifest)

    def files(self) -> list[str]:
        return self._side.files()

    def size(self) -> int:
        reader = Reader(self.path)
        return sum(meta.size for meta in reader.bucket.list(reader.key).values())

    def status(self) -> Status:
        return self._side.status()

    def get(self, start: int = 0) -> bytes:
        return self._side.get(start)

    def local(self) -> Path:
        return self._side.local()

    def forget(self) -> None:
        Reader(self.path).forget()

    def put(self, content: str | bytes | BinaryIO, scratch: Store | None = None) -> None:
        self._side.put(content)

    def append(self, content: bytes) -> None:
        self._writer.append(content)

    def sync(self, whole: bool = False) -> None:
        """The bucket is what lasts, so this leaves the local disk alone."""

    def make_folder(self) -> None:
        self._side.make_folder()

    def move_to(self, place: Store) -> None:
        assert isinstance(place, BucketStore)
        self._writer.move_to(place._writer)

    def delete(self) -> None:
        self._writer.delete()

    def discard(self) -> None:
        with suppress(RunError):
            self.delete()

    def free_bytes(self) -> int:
        return Store(cache_folder()).free_bytes()

    def expect(self, sizes: Mapping[str, int]) -> None:
        self._writer.expect(sizes)

    def write_barrier(self) -> None:
        self._writer.write_barrier()

    def flush(self, waits_out_faults: bool = True) -> None:
        self._side.flush(waits_out_faults)

    @contextmanager
    def locked(self, tries: int = 10) -> Iterator[None]:
        reader = Reader(self.path)
        lease = Lease(reader.bucket, Reader(self.path / LEASE).key, str(self))
        lease.take(waits=tries > 0)
        try:
            with writing(reader.bucket, reader.key, str(self), lease) as writer:
                self.writers[self.path] = writer
                try:
                    yield
                finally:
                    del self.writers[self.path]
        finally:
            lease.release()

    def is_locked(self) -> bool:
        lease = Reader(self.path / LEASE)
        return is_held(lease.bucket, lease.key)

    def helping(self) -> AbstractContextManager[Writer]:
        """For a process other than the leader, which uploads its own shards and nothing else."""
        reader = Reader(self.path)
        return writing(reader.bucket, reader.key, str(self), None)

    @property
    def _side(self) -> Reader | Writer:
        for place in (self.path, *self.path.parents):
            if writer := self.writers.get(place):
                return writer.at("/".join(self.path.relative_to(place).parts))
        return Reader(self.path)

    @property
    def _writer(self) -> Writer:
        if not isinstance(side := self._side, Writer):
            raise RunError(f"Could not write {self}: this process does not hold the run.")
        return side
