"""Which examples a run and its ancestors have used, and for what."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

_no_hashes = partial(np.zeros, 0, np.uint64)


@dataclass(frozen=True, eq=False)
class Lineage:
    """Hashes of examples' contents, sorted, each as often as it occurs.

    Attributes:
        validated: Those that chose a checkpoint, where others are held out for the final score.
        is_complete: False if others may have been trained on too, as in a stream.
    """

    trained: np.ndarray = field(default_factory=_no_hashes)
    validated: np.ndarray = field(default_factory=_no_hashes)
    held_out: np.ndarray = field(default_factory=_no_hashes)
    is_complete: bool = True

    def __or__(self, other: "Lineage") -> "Lineage":
        return Lineage(
            union(self.trained, other.trained),
            union(self.validated, other.validated),
            union(self.held_out, other.held_out),
            self.is_complete and other.is_complete,
        )


def counts_in(known: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """How often each of the `hashes` is among the sorted `known` ones."""
    return np.searchsorted(known, hashes, "right") - np.searchsorted(known, hashes, "left")


def occurrences(hashes: np.ndarray) -> np.ndarray:
    """For each, the number of equal ones before it."""
    order = np.argsort(hashes, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    return ranks


def union(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each hash as often as it is in either of two sorted arrays."""
    if not (a.size and b.size):
        return a if a.size else b
    return np.sort(np.concatenate([a, b[occurrences(b) >= counts_in(a, b)]]))
