"""data.balance: training data in which every class is drawn equally often."""

from dataclasses import dataclass, replace

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.sources import Subset, origins_of
from trainer.core.engine.protocols.data import Arrays, Dataset, Origin, Source

_READ_AT_ONCE = 4096


@dataclass(frozen=True)
class Balanced:
    """The classes in turn, each going round its `members` until the largest is used up."""

    source: Source
    members: np.ndarray
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.counts) * int(self.counts.max())

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return self.source[self._rows(indices)]

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        return origins_of(self.source, self._rows(indices))

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        turns, classes = np.divmod(indices, len(self.counts))
        starts = np.cumsum(self.counts) - self.counts
        return self.members[starts[classes] + turns % self.counts[classes]]


def balanced(data: Dataset) -> Dataset:
    """An epoch stays as many examples as the data has."""
    spec = data.schema.spec
    y = spec.example.get("y")
    if data.stream or not data.train:
        raise RecipeError("data.balance: a stream cannot be drawn from by class. Mix one for each.")
    if y is None or y.size != 1 or (y.dtype.kind == "f" and not spec.class_counts):
        raise RecipeError("data.balance: it needs one class for each example, as 'y'.")
    labels = _labels(data.train).ravel()
    rows = np.flatnonzero(labels != spec.ignored_label)
    members = rows[np.argsort(labels[rows], kind="stable")]
    counts = np.unique(labels[rows], return_counts=True)[1]
    return replace(data, train=Balanced(data.train, members, counts), epoch=len(data.train))


def _labels(source: Source) -> np.ndarray:
    """A source may know its `labels` without reading its examples."""
    if hasattr(source, "labels"):
        return source.labels
    if isinstance(source, Subset) and hasattr(source.source, "labels"):
        return source.source.labels[source.rows]
    parts = np.array_split(np.arange(len(source)), -(-len(source) // _READ_AT_ONCE))
    return np.concatenate([source[rows]["y"] for rows in parts])
