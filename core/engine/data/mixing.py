"""The batches of a mixture: how many examples each source gives to a step, and which."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.data.hashing import Hashes, hashes_of
from trainer.core.engine.data.order import examples_at, mix, permute
from trainer.core.engine.data.sources import numbered, origins_of
from trainer.core.engine.protocols.data import Arrays, Batches, Dataset, Origin, Source
from trainer.core.engine.protocols.spec import Json

Example = Mapping[str, jax.ShapeDtypeStruct]
NEUTRAL = ("weight", "segments")  # A source that lacks one of these gets ones.


class Opened(NamedTuple):
    """A source's data. `content` tells whether a place in it still means the same."""

    name: str
    weight: Callable[[int], float]
    data: Dataset
    seed: int | None
    content: str


def shares_at(sources: list[Opened], step: int) -> np.ndarray:
    weights = np.array([source.weight(step) for source in sources])
    if not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise InputError(
            f"data.sources: at step {step + 1} the weights are {weights.tolist()}. None may be "
            "below 0, and one must be above."
        )
    return weights / weights.sum()


def apportion(owed: np.ndarray, shares: np.ndarray, size: int) -> np.ndarray:
    """Whole numbers that add up to `size`, and leave the sources as little `owed` as can be."""
    counts = np.where(shares > 0, np.floor(owed).clip(0), 0).astype(int)
    while counts.sum() < size:
        counts[np.where(shares > 0, owed - counts, -np.inf).argmax()] += 1
    while counts.sum() > size:
        counts[np.where(counts > 0, owed - counts, np.inf).argmin()] -= 1
    return counts


def filled(arrays: Arrays, example: Example) -> Arrays:
    count = len(next(iter(arrays.values())))
    return {
        name: arrays[name].astype(form.dtype, copy=False)
        if name in arrays
        else np.ones((count, *form.shape), form.dtype)
        for name, form in example.items()
    }


@dataclass(frozen=True)
class Joined:
    """Sources end to end, all with the arrays of one `example`."""

    sources: list[Source]
    example: Example

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        flat = indices.ravel()
        arrays = {
            name: np.empty((len(flat), *a.shape), a.dtype) for name, a in self.example.items()
        }
        owners, places = self._find(flat)
        for owner in np.unique(owners):
            own = filled(self.sources[owner][places[owners == owner]], self.example)
            for name, array in arrays.items():
                array[owners == owner] = own[name]
        return {name: a.reshape(*indices.shape, *a.shape[1:]) for name, a in arrays.items()}

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        pairs = zip(*self._find(indices), strict=True)
        return [origins_of(self.sources[owner], np.array([place]))[0] for owner, place in pairs]

    def hashes(self) -> Hashes:
        parts = list(map(hashes_of, self.sources))
        values = np.concatenate([part.values for part in parts])
        return Hashes(values, all(part.are_draws for part in parts))

    def _find(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum([0, *map(len, self.sources)])
        owners = np.searchsorted(starts, indices, side="right") - 1
        return owners, indices - starts[owners]


class MixedBatches:
    """Each source goes through its own order. Its position is a count and what it is owed.

    A source that is a stream is read whole by every process, which keeps its own rows.
    """

    def __init__(
        self,
        sources: list[Opened],
        example: Example,
        seed: int,
        start: Json,
        step: int,
        size: int,
        rows: np.ndarray,
        position: Json,
    ) -> None:
        self._sources = sources
        self._example = example
        self._seed = seed
        self._size = size
        self._rows = rows
        self._step = (position or start)["step"]
        known = [(position or start)["sources"].get(source.content, {}) for source in sources]
        self._taken = np.array([each.get("taken", 0) for each in known])
        self._owed = np.array([each.get("owed", 0.0) for each in known])
        self._places = [each.get("position") for each in known]
        self._streams: dict[int, Batches] = {}
        for _ in range(0 if position else step):  # Only the counting is done again.
            self._taken += self._counts()
            self._places = [None] * len(sources)

    def __next__(self) -> Arrays:
        counts = self._counts()
        slots = permute(self._rows, self._size, mix(self._seed) + np.uint64(self._step))
        owners = np.repeat(np.arange(len(counts)), counts)[slots]
        turns = slots - (np.cumsum(counts) - counts)[owners]
        batch = {n: np.empty((len(slots), *a.shape), a.dtype) for n, a in self._example.items()}
        self._last = owners, self._taken[owners] + turns
        for number in np.flatnonzero(counts).tolist():
            if own := self._read(number, counts[number], turns[owners == number]):
                for name, array in filled(own, self._example).items():
                    batch[name][owners == number] = array
        self._taken += counts
        return batch

    def last_origins(self) -> list[list[Origin]]:
        found = []
        for number, position in zip(*self._last, strict=True):
            name, _, data, seed, _ = self._sources[number]
            positions = np.array([position])
            if data.stream or not data.train:
                found += numbered(name, positions)
            else:
                own = origins_of(data.train, examples_at(positions, len(data.train), seed))[0]
                found.append(
                    [o._replace(arrays=o.arrays and filled(o.arrays, self._example)) for o in own]
                )
        return found

    def position(self) -> Json:
        for number, stream in self._streams.items():
            self._places[number] = stream.position()
        each = zip(
            self._sources, self._taken.tolist(), self._owed.tolist(), self._places, strict=True
        )
        sources = {s.content: {"taken": t, "owed": o, "position": p} for s, t, o, p in each}
        return {"step": self._step, "sources": sources, "is_shared": True}

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()

    def _counts(self) -> np.ndarray:
        shares = shares_at(self._sources, self._step)
        self._owed += shares * self._size
        counts = apportion(self._owed, shares, self._size)
        self._owed -= counts
        self._step += 1
        return counts

    def _read(self, number: int, count: int, turns: np.ndarray) -> Arrays:
        """Of the source's next `count` examples, those that are this process's."""
        _, _, data, seed, _ = self._sources[number]
        taken = int(self._taken[number])
        if data.stream:
            if number not in self._streams:
                self._streams[number] = data.stream(taken, 1, np.arange(1), self._places[number])
            examples = [next(self._streams[number]) for _ in range(count)]
            return {
                name: np.concatenate([e[name] for e in examples])[turns] for name in examples[0]
            }
        assert data.train is not None
        return data.train[examples_at(taken + turns, len(data.train), seed)] if turns.size else {}
