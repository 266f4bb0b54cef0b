"""The batches of a chunk of steps. Each is a function of the seed and its step alone."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.data.mixing import MixedBatches
from trainer.core.engine.data.order import examples_at
from trainer.core.engine.data.seeding import for_steps
from trainer.core.engine.data.sources import numbered, origins_of
from trainer.core.engine.data.workers import in_workers
from trainer.core.engine.devices import cluster
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.protocols.data import Arrays, Batches, Dataset, Origin
from trainer.core.engine.protocols.spec import Batch, DataSpec, Json, batch_of

_CHUNK_BYTES = 16 * 2**20
_CHUNK_STEPS = 1024


class Feed:
    """Reads this process's share of the training batches and puts them on the devices.

    Attributes:
        capacity: The most steps in a chunk. Feeds always have this length, so that one
            compilation serves all, and a short chunk fills only its start.
        shapes: A feed's arrays, for compiling.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int,
        seed: int | None,
        layout: Layout,
        share: float = 1,
        offset: int = 0,
    ) -> None:
        """It takes this `share` of the usual memory, and stands `offset` examples further on."""
        self._offset = offset
        self._source = data.train
        self._seed = seed
        self._layout = layout
        self._data = data
        self.batch_size = batch_size
        # For data that is read in order: its batches, the step of the next, and recent positions.
        self._batches: Batches | None = None
        self._next = -1
        self._last: tuple[int, int, Arrays] | None = None
        self._positions: dict[int, Json] = {}
        spec = DataSpec({}) if data.train is None else data.schema.spec
        batch = batch_of(spec, batch_size).values()
        batch_bytes = sum(array.size * array.dtype.itemsize for array in batch)
        self.capacity = min(max(int(share * _CHUNK_BYTES) // max(batch_bytes, 1), 1), _CHUNK_STEPS)
        self.shapes = {
            name: jax.ShapeDtypeStruct(
                array.shape, array.dtype, sharding=layout.along(1, batch_size)
            )
            for name, array in batch_of(spec, self.capacity, batch_size).items()
        }

    def take(self, step: int, count: int) -> Batch:
        """The feed of the `count` updates that follow `step` earlier ones."""
        if self._source is None:
            return {}
        if not (self._data.stream or self._data.workers):
            return self._placed(self._read(step, count))
        if self._last is None or self._last[:2] != (step, count):
            self._last = step, count, self._read_on(step, count)
        return self._placed(self._last[2])

    def origins(self, step: int) -> list[list[Origin]]:
        """Those of the whole batch that follows `step`, which must be the last one taken."""
        assert self._source is not None
        positions = step * self.batch_size + self._offset + np.arange(self.batch_size)
        if isinstance(self._batches, MixedBatches):
            return self._batches.last_origins()
        if self._data.stream:
            return numbered("the stream", positions)
        return origins_of(self._source, examples_at(positions, len(self._source), self._seed))

    def sample(self, step: int) -> Batch:
        """A feed of one batch that is always the same, and that leaves a stream where it is."""
        return {} if self._source is None else self._placed(self._read(step, 1))

    def position(self, step: int) -> list[Json] | None:
        """What a checkpoint needs to go on with a stream after `step`, for each process."""
        if not self._data.stream:
            return None
        return cluster.gather(self._positions.get(step), cluster.PATIENCE)

    def go_on_from(self, step: int, position: list[Json] | None) -> None:
        if position and len(position) == jax.process_count():
            self._positions = {step: position[jax.process_index()]}
        elif position and isinstance(position[0], dict) and position[0].get("is_shared"):
            self._positions = {step: position[0]}

    def close(self) -> None:
        batches = self._batches
        self._batches = self._last = None
        self._next = -1
        if batches:
            batches.close()

    def _read(self, step: int, count: int) -> Arrays:
        steps = np.arange(step, step + count)[:, None]
        rows = self._layout.share(self.batch_size)
        return _at(self._source, self._seed, self.batch_size, rows + self._offset, steps)

    def _read_on(self, step: int, count: int) -> Arrays:
        if self._batches is None or self._next != step:
            self.close()
            size = self.batch_size
            rows = self._layout.share(self.batch_size)
            if self._data.stream:
                self._batches = self._data.stream(
                    step + self._offset // size, size, rows, self._positions.get(step)
                )
            else:
                read = partial(_at, self._source, self._seed, size, rows + self._offset)
                self._batches = in_workers(read, step, self._data.workers)
        self._next = -1  # Until all of these have been read.
        batches = []
        for number in range(step, step + count):
            with for_steps(self._seed, number):
                batches.append(next(self._batches))
        self._next = step + count
        self._positions = {step: self._positions.get(step), self._next: self._batches.position()}
        return {name: np.stack([batch[name] for batch in batches]) for name in self.shapes}

    def _placed(self, arrays: Arrays) -> Batch:
        padded = {name: self._pad(arrays[name]) for name in self.shapes}
        return self._layout.place(padded, axis=1, length=self.batch_size)

    def _pad(self, array: np.ndarray) -> np.ndarray:
        # JAX on a CPU takes over memory aligned to 64 bytes without copying it.
        shape = (self.capacity, *array.shape[1:])
        size = math.prod(shape) * array.itemsize
        memory = np.empty(size + 64, np.uint8)
        start = -memory.ctypes.data % 64
        padded = memory[start : start + size].view(array.dtype).reshape(shape)
        padded[: len(array)] = array
        return padded


class StackedFeed:
    """The batches of several feeds along a second axis, for trials with different orders."""

    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = feeds
        self.capacity = feeds[0].capacity

    def take(self, step: int, count: int) -> Batch:
        return _stacked([feed.take(step, count) for feed in self._feeds])


@jax.jit
def _stacked(feeds: list[Batch]) -> Batch:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *feeds)


def _at(source: Any, seed: int | None, size: int, rows: np.ndarray, steps: Any) -> Arrays:
    # A sample may be asked of a step from before a fork's new data began.
    with for_steps(seed, steps):
        return source[examples_at(np.abs(steps * size + rows), len(source), seed)]
