"""Hashes of examples' contents, by which the same example is known in another file or run."""

import hashlib
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from trainer.core.data.order import mix
from trainer.core.data.sources import Subset, example_of
from trainer.core.protocols.data import Arrays, Source

_BYTES_AT_ONCE = 2**22


class Hashes(NamedTuple):
    """One for each of the user's examples.

    Attributes:
        are_draws: Whether equal ones are independent draws, as rows of a few categories are.
            Equal documents, conversations and images are one example.
        are_contents: False if they stand for places in the source, which could not be read whole.
        implied: Those of other examples that these give away, as a conversation does its prompt.
    """

    values: np.ndarray
    are_draws: bool = False
    are_contents: bool = True
    implied: np.ndarray | None = None

    def of(self, rows: np.ndarray | range) -> "Hashes":
        chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        implied = None if self.implied is None else self.implied[chosen]
        return self._replace(values=self.values[chosen], implied=implied)


@runtime_checkable
class HasHashes(Protocol):
    """An optional part of a Source. Without it, its arrays are read and hashed."""

    def hashes(self) -> Hashes: ...


@runtime_checkable
class Packs(Protocol):
    """An optional part of a Source whose examples are not the user's own."""

    def only(self, wanted: np.ndarray) -> Source:
        """The source with just those of the user's examples for which `wanted` is true."""


def hashes_of(source: Source) -> Hashes:
    if isinstance(source, HasHashes):
        return source.hashes()
    if isinstance(source, Subset):
        return source.known_hashes or hashes_of(source.source).of(source.rows)
    return hashes_of_arrays(source)


def only(source: Source, wanted: np.ndarray) -> Source:
    if isinstance(source, Packs):
        return source.only(wanted)
    return Subset(source, np.flatnonzero(wanted))


def hashes_of_arrays(source: Source) -> Hashes:
    count = max(_BYTES_AT_ONCE // example_bytes(source), 1)
    starts = range(0, len(source), count)
    parts = (source[np.arange(start, min(start + count, len(source)))] for start in starts)
    return Hashes(np.concatenate(list(map(hash_rows, parts))), are_draws(source))


def are_draws(source: Source) -> bool:
    """Rows of numbers are, but not images or sequences of tokens."""
    example = example_of(source)
    has_sequences = "y" in example and example["y"].ndim > 0 and example["y"].dtype.kind in "iu"
    return not has_sequences and all(array.ndim < 2 for array in example.values())


def example_bytes(source: Source) -> int:
    return max(sum(a.size * a.dtype.itemsize for a in example_of(source).values()), 1)


def hash_rows(arrays: Arrays) -> np.ndarray:
    """A hash for each example of a batch, whatever its weight."""
    total = np.zeros(len(next(iter(arrays.values()))), np.uint64)
    for name in arrays.keys() - {"weight"}:
        array = arrays[name].reshape(len(total), -1)
        if array.dtype.kind not in "iub":
            array = (array.astype(np.float32) + 0).view(np.uint32)  # Adding 0 turns -0 into 0.
        factors = mix(np.arange(array.shape[1], dtype=np.uint64) + hash_text(name)) | np.uint64(1)
        total += mix(array.astype(np.uint64) @ factors + hash_text(name))
    return total


def hash_text(text: str) -> np.uint64:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))
