"""Encoded data on disk, keyed by what it was made from, hashed, and mapped into memory.

An entry is made under an exclusive lock on the file beside it, and used under a shared lock on its
index, which keeps it from being evicted.
"""

import fcntl
import json
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError, RunError
from trainer.config.places import cache_folder
from trainer.core.engine.host import files, notices
from trainer.core.engine.protocols.data import Arrays

# Raise this when a change to reading or encoding makes earlier entries wrong.
_VERSION = 9
_INDEX = "index.json"
_DEFAULT_GIB = 10

_ENTRIES = "data/*-" + "[0-9a-f]" * 32
_PROGRAMS = "compiled/*-cache"

Check = Callable[[], None]
_opened: ContextVar["list[_Entry] | None"] = ContextVar("opened", default=None)


class _Entry:
    """An entry whose files are as they were written. It is in use for as long as this lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        descriptor = os.open(folder / _INDEX, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(folder)
        digest, _, text = (folder / _INDEX).read_text().partition("\n")
        if files.sha256_text(text) != digest:
            raise ValueError("the index has changed")
        self.index = json.loads(text)
        if any(files.sha256(folder / n) != digest for n, digest in self.index["hashes"].items()):
            raise ValueError("a file has changed")

    def array(self, name: str, dtype: str, shape: list[int]) -> np.ndarray:
        if not math.prod(shape):
            return np.zeros(shape, dtype)
        mapped: Any = np.memmap(self.folder / name, dtype, "r", shape=tuple(shape))
        mapped.entry = self
        return np.asarray(mapped)


def cached_json(kind: str, key: Any, compute: Callable[[], Any], check: Check) -> Any:
    """The JSON value of `compute`, which runs only if `key` is new.

    `check` raises if the files that `key` stands for changed while they were being read.
    """
    return _entry(kind, key, lambda folder: compute(), check).index["value"]


def cached_arrays(
    kind: str, key: Any, produce: Callable[[], Iterable[Mapping[str, np.ndarray]]], check: Check
) -> Arrays:
    """Read-only maps of the arrays whose consecutive pieces `produce` yields, if `key` is new."""
    entry = _entry(kind, key, lambda folder: _write_arrays(folder, produce()), check)
    return {name: entry.array(name, **form) for name, form in entry.index["value"].items()}


@contextmanager
def trimming_afterwards() -> Iterator[None]:
    """Evict nothing until all that a job needs is open, and then nothing of that."""
    opened: list[_Entry] = []
    token = _opened.set(opened)
    try:
        yield
    finally:
        _opened.reset(token)
    with suppress(RunError):  # A job that caches no data needs no cache.
        trim()


def trim() -> None:
    """Evict the data and compiled programs used longest ago, down to the limit."""
    limit = cache_limit()
    found = []
    for path in (*cache_folder().glob(_ENTRIES), *cache_folder().glob(_PROGRAMS)):
        with suppress(OSError):
            size = sum(p.stat().st_size for p in (path.iterdir() if path.is_dir() else [path]))
            status = path.stat()
            found.append((status.st_mtime if path.is_dir() else status.st_atime, size, path))
    total = sum(size for _, size, _ in found)
    for _, size, path in sorted(found):
        with suppress(OSError):  # Such as that it is in use.
            if total > limit:
                _evict(path) if path.is_dir() else path.unlink()
                total -= size


def cache_limit() -> float:
    text = os.environ.get("TRAINER_CACHE_GIB") or str(_DEFAULT_GIB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**30
    raise InputError(f"TRAINER_CACHE_GIB={text}: must be a number of GiB, such as 10.")


def _evict(folder: Path) -> None:
    with folder.with_suffix(".lock").open("a") as making, (folder / _INDEX).open("a") as using:
        for lock in (making, using):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
        folder.with_suffix(".lock").unlink()


def _write_arrays(folder: Path, pieces: Iterable[Mapping[str, np.ndarray]]) -> dict[str, Any]:
    forms: dict[str, Any] = {}
    with ExitStack() as stack:
        outputs = {}
        for piece in pieces:
            for name, array in piece.items():
                if name not in outputs:
                    outputs[name] = stack.enter_context((folder / name).open("wb"))
                    forms[name] = {"dtype": array.dtype.name, "shape": [0, *array.shape[1:]]}
                outputs[name].write(array.tobytes())
                forms[name]["shape"][0] += len(array)
    return forms


def _entry(kind: str, key: Any, fill: Callable[[Path], Any], check: Check) -> _Entry:
    name = files.sha256_text(json.dumps([_VERSION, key], sort_keys=True))[:32]
    folder = cache_folder() / "data" / f"{kind}-{name}"
    opened = _opened.get()
    is_new = False
    if not (entry := _open(folder)):
        try:
            folder.parent.mkdir(exist_ok=True)
            # Processes that want the same entry wait for the first, rather than all making it.
            with folder.with_suffix(".lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not (entry := _open(folder)):
                    entry = _fill(folder, fill, check)
                    is_new = True
        except OSError as error:
            raise RunError(
                f"Could not write to the cache in {cache_folder()}: {files.reason(error)}. "
                "Free some space, or choose another folder with TRAINER_CACHE."
            ) from None
    if opened is not None:
        opened.append(entry)
    elif is_new:
        trim()
    if not is_new:
        notices.repeat(entry.index["notices"])
    return entry


def _open(folder: Path) -> _Entry | None:
    with suppress(OSError, ValueError):
        return _Entry(folder)
    return None


def _fill(folder: Path, fill: Callable[[Path], Any], check: Check) -> _Entry:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with notices.recording() as said:
            try:
                value = fill(folder)
            finally:
                check()  # A file that changed is the cause of any other error, too.
        hashes = {path.name: files.sha256(path) for path in folder.iterdir()}
        text = json.dumps({"value": value, "notices": said, "hashes": hashes})
        (folder / _INDEX).write_text(f"{files.sha256_text(text)}\n{text}")
        return _Entry(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
