"""Every operation on a run's files, as the file system does it. A bucket is the other kind."""

import fcntl
import glob
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

from trainer.config.errors import InputError, RunError
from trainer.core.engine.host import files

LOCK = ".lock"
LEASE = ".lease"  # A bucket's lock, which a sync tool copies with the rest.


class InUseError(InputError):
    """Another process holds the folder."""


class Status(NamedTuple):
    size: int
    modified: float


@dataclass(frozen=True)
class Store:
    """A file or a folder, of which `store / name` is a part.

    A failure to read raises OSError, and a failure to write raises RunError.
    """

    path: Path
    is_remote: ClassVar[bool] = False

    def __truediv__(self, name: str | int) -> "Store":
        return replace(self, path=self.path / str(name))

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Store":
        return replace(self, path=self.path.parent)

    def name_in(self, folder: "Store") -> str:
        return self.path.relative_to(folder.path).as_posix()

    def exists(self) -> bool:
        return self.path.exists()

    def is_file(self) -> bool:
        return self.path.is_file()

    def names(self) -> list[str]:
        """Those of the files and folders directly inside it, in order."""
        return sorted(os.listdir(self.path)) if self.path.is_dir() else []

    def folders(self) -> list[str]:
        """Those of the folders that a search may enter, which leaves out links."""
        names = next(os.walk(self.path), ("", [], []))[1]
        return sorted(name for name in names if not (self.path / name).is_symlink())

    def committed(self, manifest: str) -> list[str]:
        """The folders in it that were put there whole. With no rename, their `manifest` tells."""
        return self.names()

    def files(self) -> list[str]:
        """The names, from here, of all the files below it."""
        found = [path for path in sorted(self.path.rglob("*")) if path.is_file()]
        return [path.relative_to(self.path).as_posix() for path in found]

    def matching(self, pattern: str) -> list["Store"]:
        """What a glob finds in a local folder, apart from what may not be read."""
        return [self / name for name in sorted(glob.glob(pattern, root_dir=self.path))]

    def status(self) -> Status:
        status = self.path.stat()
        return Status(status.st_size, status.st_mtime)

    def size(self) -> int:
        """The bytes of the files below it, which a live run may be deleting meanwhile."""
        return _size_below(str(self.path))

    def open(self) -> BinaryIO:
        """The file, which can still be read after it has been deleted."""
        return self.local().open("rb")

    def get(self, start: int = 0) -> bytes:
        with self.open() as file:
            file.seek(start)
            return file.read()

    def get_json(self) -> Any:
        try:
            return json.loads(self.get())
        except (OSError, ValueError, RecursionError) as error:
            raise RunError(f"{self} is missing or damaged ({files.reason(error)}).") from None

    def sha256(self) -> str:
        return files.sha256(self.local())

    def local(self) -> Path:
        """Where a library that takes only a path, as Orbax does, may read or write it."""
        return self.path

    def forget(self) -> None:
        """Let go of any copy that `local` has made."""

    def put(self, content: str | bytes | BinaryIO, scratch: "Store | None" = None) -> None:
        """After a crash the file has its old content or the new. The draft is made in `scratch`."""
        if isinstance(content, str):
            content = content.encode(errors="backslashreplace")
        with files.replacing(self.path, scratch.path if scratch else None) as draft:
            if isinstance(content, bytes):
                draft.write_bytes(content)
            else:
                with draft.open("wb") as file:
                    shutil.copyfileobj(content, file)

    def put_json(self, value: object) -> None:
        self.put(json.dumps(value, indent=1) + "\n")

    def append(self, content: bytes) -> None:
        """This is durable only after `sync`."""
        with files.writing(self.path), self.path.open("ab") as file:
            file.write(content)

    def sync(self, whole: bool = False) -> None:
        """Make a file's content or a folder's entries durable, and if `whole`, all below it."""
        with files.writing(self.path):
            (files.sync_tree if whole else files.sync)(self.path)

    def write_barrier(self) -> None:
        """Nothing that is written later may outlive a crash unless all so far does."""

    def flush(self, waits_out_faults: bool = True) -> None:
        """Wait until other machines can see all that has been written."""

    def expect(self, sizes: Mapping[str, int]) -> None:
        """Note the files of this folder that other processes write."""

    def make_folder(self) -> None:
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def copy_to(self, place: "Store") -> None:
        if self.is_file():
            with files.writing(place.path), self.open() as file:
                place.put(file)
        for name in self.files():
            (self / name).copy_to(place / name)

    def link_to(self, place: "Store") -> None:
        """Copy a folder whose files never change, as hard links to those that are this user's own.

        These take no more room, and deleting either folder leaves the other whole.
        """
        for name in self.files():
            file, link = self / name, place / name
            link.parent.make_folder()
            with suppress(OSError):  # Such as across file systems.
                if (
                    not (self.is_remote or place.is_remote)
                    and file.path.stat().st_uid == os.getuid()
                ):
                    link.path.hardlink_to(file.path)
                    continue
            file.copy_to(link)

    def move_to(self, place: "Store") -> None:
        """It leaves here and appears there whole, in one operation."""
        place.parent.make_folder()
        with files.writing(place.path):
            self.path.rename(place.path)
        self.parent.sync()
        place.parent.sync()

    def commit_to(self, place: "Store") -> None:
        """Make this folder's content durable, and only then let it appear at `place`."""
        self.sync(whole=True)
        self.move_to(place)

    def delete(self) -> None:
        with files.writing(self.path):
            if self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)

    def discard(self) -> None:
        """Delete as much of this folder as can be deleted."""
        shutil.rmtree(self.path, ignore_errors=True)

    def free_bytes(self) -> int:
        whole = self.path.absolute()
        return shutil.disk_usage(next(p for p in (whole, *whole.parents) if p.exists())).free

    @contextmanager
    def locked(self, tries: int = 10) -> Iterator[None]:
        """Be this folder's one writer. The kernel frees the lock however the process ends."""
        self.make_folder()
        with files.writing(self.path):
            file = (self.path / LOCK).open("a")
        with file:
            try:
                for _ in range(tries):  # `is_locked` holds it for an instant.
                    with suppress(BlockingIOError):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.01)
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InUseError(
                    f"{self} is in use: another process is writing to it. Wait for that one to "
                    "end, or stop it."
                ) from None
            except OSError as error:
                raise InputError(
                    f"{self} cannot be locked ({files.reason(error)}), so a second writer could "
                    "not be kept out. Mount its file system with flock, or use another: --dir "
                    "places a run, and TRAINER_CACHE the cache."
                ) from None
            yield

    def is_locked(self) -> bool:
        """Whether a live process is writing to this folder."""
        try:
            with (self.path / LOCK).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


def _size_below(folder: str) -> int:
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                total += _size_below(entry.path)
            else:
                with suppress(FileNotFoundError):
                    total += entry.stat(follow_symlinks=False).st_size
    return total
