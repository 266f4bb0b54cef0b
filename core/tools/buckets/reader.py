"""A place in a bucket that this process does not hold. Each question is a request."""

import atexit
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import BinaryIO

from trainer.config.places import cache_folder
from trainer.core.engine.storage.store import LEASE, Status, Store
from trainer.core.tools.buckets.client import Bucket, Meta, repeated
from trainer.core.tools.buckets.scratch import abandoned, own_folder

AT_ONCE = 8
_opening = threading.Lock()


class Reader:
    """It may also put a whole file, such as a score, which needs no lease."""

    def __init__(self, url: Path) -> None:
        self.bucket = Bucket(f"{url.parts[0]}//{url.parts[1]}")
        self.key = "/".join(url.parts[2:])
        self._bucket_name = url.parts[1]

    def exists(self) -> bool:
        return self.is_file() or any(self.bucket.children(self.key))

    def is_file(self) -> bool:
        return self.bucket.head(self.key) is not None

    def names(self) -> list[str]:
        keys = set.union(*self.bucket.children(self.key))
        return sorted({key.rpartition("/")[2] for key in keys} - {LEASE})

    def folders(self) -> list[str]:
        """Some servers go on listing a folder whose files have all gone."""
        keys = self.bucket.children(self.key)[1]
        return sorted(key.rpartition("/")[2] for key in keys if any(self.bucket.children(key)))

    def committed(self, manifest: str) -> list[str]:
        return [n.partition("/")[0] for n in self.files() if n.partition("/")[2] == manifest]

    def files(self) -> list[str]:
        return sorted(key[len(self.key) :].lstrip("/") for key in self.bucket.list(self.key))

    def status(self) -> Status:
        if not (meta := self.bucket.head(self.key)):
            raise FileNotFoundError(2, os.strerror(2))
        return Status(meta.size, meta.modified)

    def get(self, start: int = 0) -> bytes:
        return self.bucket.get(self.key, start)[0]

    def local(self) -> Path:
        folder, fetched = self._downloads()

        def fetch(key: str, meta: Meta) -> None:
            path = folder / key
            known = fetched.get(path)
            if not (known and known.version["e_tag"] == meta.version["e_tag"] and path.exists()):
                fetched[path] = self.bucket.download(key, path)

        meta = self.bucket.head(self.key)
        found = {self.key: meta} if meta else self.bucket.list(self.key)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(fetch, found, found.values()))
        return folder / self.key

    def forget(self) -> None:
        Store(self._downloads()[0] / self.key).delete()

    def put(self, content: str | bytes | BinaryIO) -> None:
        content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        whole = content if isinstance(content, bytes) else content.read()
        repeated(lambda: self.bucket.put(self.key, whole))

    def make_folder(self) -> None:
        """A bucket has none."""

    def flush(self, waits_out_faults: bool) -> None:
        """Nothing is held back."""

    def _downloads(self) -> tuple[Path, dict[Path, Meta]]:
        with _opening:  # `cache` alone would let each of several threads make a folder.
            folder, fetched = _downloads_in(cache_folder())
        return folder / self._bucket_name, fetched


@cache
def _downloads_in(cache: Path) -> tuple[Path, dict[Path, Meta]]:
    """A folder that lasts as long as this process, and the version of each file in it."""
    home = Store(cache / "buckets")
    for left in abandoned(home, "reader"):
        left.discard()
    held = ExitStack()
    folder = held.enter_context(own_folder(home, "reader"))
    held.callback(folder.discard)
    atexit.register(held.close)
    return folder.path, {}
