"""The kind of store that a place calls for."""

from pathlib import Path

from trainer.config.places import Url
from trainer.core.storage.store import Store


def store_at(path: Path) -> Store:
    if not isinstance(path, Url):
        return Store(path)
    from trainer.core.storage.bucket.store import BucketStore

    return BucketStore(path)
