"""The kind of store that a place calls for."""

from pathlib import Path

from trainer.config.places import Url
from trainer.core.built_in import built_in
from trainer.core.engine.storage.store import Store


def store_at(path: Path) -> Store:
    return built_in("store", "bucket")(path) if isinstance(path, Url) else Store(path)
