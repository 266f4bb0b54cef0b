"""What the loop needs from data, and what a run remembers about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from trainer.core.spec import DataSpec, spec_from_json, spec_to_json

Arrays = dict[str, np.ndarray]


class Source(Protocol):
    """Examples by index. The arrays that come back have the shape of `indices` in front."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray) -> Arrays: ...


@dataclass(frozen=True)
class Fitted:
    """All that a run keeps about its data.

    Attributes:
        fingerprint: Descriptions of the content, which must be the same on resuming.
        encoder: What turns raw input into arrays, as JSON: a table's encoder or a tokenizer.
    """

    spec: DataSpec
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    encoder: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "spec": spec_to_json(self.spec)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Fitted":
        return cls(spec_from_json(stored["spec"]), stored["fingerprint"], stored["encoder"])


@dataclass(frozen=True)
class Dataset:
    """Data ready for training.

    Attributes:
        train: None for a task that makes its own batches.
        epoch: The examples in an epoch, where that is not the length of `train`.
        fresh: What `trainer eval` scores, where it can avoid the examples that chose the best
            checkpoint.
    """

    train: Source | None
    heldout: Source | None
    fitted: Fitted
    epoch: int | None = None
    fresh: Source | None = None
