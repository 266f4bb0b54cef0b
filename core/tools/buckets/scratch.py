"""Folders in the cache that belong to one process, which holds a lock on each while it lives."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from trainer.core.engine.storage.store import LOCK, Store


@contextmanager
def own_folder(home: Store, role: str) -> Iterator[Store]:
    """It gets its name only once it is locked, so that nobody takes it for abandoned."""
    name = f"{role}-{os.urandom(4).hex()}"
    with (home / f".{name}").locked():
        (home / f".{name}").move_to(home / name)
        yield home / name


def abandoned(home: Store, role: str) -> list[Store]:
    """The folders of processes that were killed. A live one holds a lock on its own."""
    folders = [home / name for name in home.names() if name.startswith(f"{role}-")]
    return [each for each in folders if (each / LOCK).exists() and not each.is_locked()]
