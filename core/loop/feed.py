"""The batches of a chunk of steps. Each is a pure function of the seed and its step."""

import math
from contextlib import suppress

import jax
import numpy as np

from trainer.core.data.order import examples_at
from trainer.core.devices.sharding import Layout
from trainer.core.protocols.data import Arrays, Dataset, Source
from trainer.core.protocols.spec import Batch, DataSpec, batch_of

_CHUNK_BYTES = 8 * 2**20
_CHUNK_STEPS = 512


class Feed:
    """Reads this process's share of the training batches and puts them on the devices.

    Attributes:
        capacity: The most steps in a chunk. Feeds always have this length, so that one
            compilation serves all, and a short chunk fills only its start.
        shapes: A feed's arrays, for compiling.
    """

    def __init__(self, data: Dataset, batch_size: int, seed: int | None, layout: Layout) -> None:
        self._source, self._seed, self._layout = data.train, seed, layout
        self.batch_size = batch_size
        self._ready: dict[tuple[int, int], Batch] = {}
        spec = DataSpec({}) if data.train is None else data.schema.spec
        batch = batch_of(spec, batch_size).values()
        batch_bytes = sum(array.size * array.dtype.itemsize for array in batch)
        self.capacity = min(max(_CHUNK_BYTES // max(batch_bytes, 1), 1), _CHUNK_STEPS)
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
        if (step, count) in self._ready:
            return self._ready.pop((step, count))
        arrays = self._read(self._source, step, count)
        padded = {name: self._pad(arrays[name]) for name in self.shapes}
        return self._layout.place(padded, axis=1, length=self.batch_size)

    def prepare(self, step: int, count: int) -> None:
        """Do the work of `take` early, while the devices are busy."""
        # An error comes again in `take`, when the steps now running have been accounted for.
        with suppress(Exception):
            self._ready = {(step, count): self.take(step, count)}

    def not_finite(self, step: int) -> list[str]:
        """The arrays with a NaN or an infinity in the batch that follows `step` updates."""
        arrays = {} if self._source is None else self._read(self._source, step, 1)
        return [name for name, array in arrays.items() if not np.isfinite(array).all()]

    def _read(self, source: Source, step: int, count: int) -> Arrays:
        steps = np.arange(step, step + count)[:, None]
        positions = steps * self.batch_size + self._layout.share(self.batch_size)
        return source[examples_at(positions, len(source), self._seed)]

    def _pad(self, array: np.ndarray) -> np.ndarray:
        # JAX on a CPU takes over memory aligned to 64 bytes without copying it.
        shape = (self.capacity, *array.shape[1:])
        size = math.prod(shape) * array.itemsize
        memory = np.empty(size + 64, np.uint8)
        start = -memory.ctypes.data % 64
        padded = memory[start : start + size].view(array.dtype).reshape(shape)
        padded[: len(array)] = array
        return padded
