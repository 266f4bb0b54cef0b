"""Writing a state's arrays aside, with all processes, until the leader can commit them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import jax

from trainer.core.engine.devices import cluster
from trainer.core.engine.storage import arrays, shards
from trainer.core.engine.storage.checkpoint import hash_files
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.store import Store

Written = Callable[[], dict[str, Any]]


def staging_for(folder: RunFolder, held: ExitStack) -> "Staging":
    return BucketStaging(folder, held) if folder.store.is_remote else Staging(folder)


class Staging:
    """Through Orbax, into the folder that all processes share."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def start(
        self,
        staged: Store,
        place: Store,
        leaves: Mapping[str, jax.Array],
        patience: float,
        waits: bool = False,
    ) -> Written:
        """Returns the wait for the end, which gives the leader these arrays' part of a manifest."""
        staged.make_folder()
        written = arrays.start_writing(staged, leaves, patience, waits)

        def finish() -> dict[str, Any]:
            written()
            return {"files": hash_files(staged)} if cluster.is_leader() else {}

        return finish

    def make_room(self) -> None:
        """All processes call this before a save."""


class BucketStaging(Staging):
    """Each process writes its own shards to its own disk, and uploads them from there."""

    def __init__(self, folder: RunFolder, held: ExitStack) -> None:
        super().__init__(folder)
        store: Any = folder.store
        self._helper = None if cluster.is_leader() else held.enter_context(store.helping())

    def start(
        self,
        staged: Store,
        place: Store,
        leaves: Mapping[str, jax.Array],
        patience: float,
        waits: bool = False,
    ) -> Written:
        root = self._folder.store
        own = self._helper.here / staged.name_in(root) if self._helper else staged
        own.make_folder()
        write = shards.start_writing(own.local(), {n: arrays.plain(a) for n, a in leaves.items()})
        topic = cluster.new_topic()

        def finish() -> dict[str, Any]:
            mine = {shards.SHARDS: write(), "files": hash_files(own)}
            if self._helper:
                with self._helper.mirror.lock:
                    (self._helper.here / place.name_in(root)).discard()
                    own.move_to(self._helper.here / place.name_in(root))
                    self._helper.mirror.changed()
            everyone = cluster.tell_leader(topic, mine, patience)
            for other in everyone[1:]:
                staged.expect({name: file["bytes"] for name, file in other["files"].items()})
            return {key: {k: v for each in everyone for k, v in each[key].items()} for key in mine}

        return finish

    def make_room(self) -> None:
        """Several processes must upload the same step, so they wait unless the bucket is down."""
        if cluster.is_alone():
            return
        has_failed = False
        if self._helper:
            self._helper.uploader.flush(cluster.PATIENCE, waits_out_faults=False)
            has_failed = self._helper.uploader.fault is not None
        if not any(cluster.gather(has_failed, cluster.PATIENCE)):
            cluster.by_leader(lambda: self._folder.store.flush(waits_out_faults=False))
        kept = cluster.by_leader(self._folder.checkpoints.names)
        if self._helper:
            with self._helper.mirror.lock:
                for name in set((self._helper.here / "checkpoints").names()) - set(kept):
                    (self._helper.here / "checkpoints" / name).discard()
