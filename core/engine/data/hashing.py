"""Hashes of examples' contents, by which the same example is known in another file or run."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from trainer.core.engine.data.order import mix
from trainer.core.engine.data.sources import ArraySource, Subset, example_of
from trainer.core.engine.protocols.data import Arrays, Source
from trainer.core.engine.protocols.lineage import Lineage

Example = Mapping[str, jax.ShapeDtypeStruct]

MOST_READ = 2**18  # Reading a user's source whole could take as long as training on it.
_MOST_BYTES_READ = 2**28
_BYTES_AT_ONCE = 2**22


class Hashes(NamedTuple):
    """One for each of the user's examples.

    Attributes:
        are_draws: Whether equal ones are independent draws, as rows of a few categories are.
            Equal documents, conversations and images are one example.
        are_contents: False if they stand for places in the source, which could not be read whole.
        implied: Those of other examples that these give away, as a conversation does its prompt.
        aliases: Those that the same examples have in another form.
    """

    values: np.ndarray
    are_draws: bool = False
    are_contents: bool = True
    implied: np.ndarray | None = None
    aliases: np.ndarray | None = None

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


@dataclass(frozen=True)
class Part(Subset):
    """Some of a source's examples, whose hashes are known."""

    contents: Hashes

    def hashes(self) -> Hashes:
        return self.contents


def hashes_of(source: Source) -> Hashes:
    if isinstance(source, HasHashes):
        return source.hashes()
    if isinstance(source, Subset):
        return hashes_of(source.source).of(source.rows)
    example = example_of(source)
    if isinstance(source, ArraySource) or is_small(len(source), example):
        return Hashes(hash_arrays(source, example), are_draws(example))
    return hashes_of_places(len(source), hash_rows(source[np.array([len(source) - 1])])[0])


def is_small(count: int, example: Example) -> bool:
    return count <= min(MOST_READ, _MOST_BYTES_READ // _bytes_of(example))


def hashes_of_places(count: int, source: np.uint64) -> Hashes:
    return Hashes(mix(np.arange(count, dtype=np.uint64) + source), are_contents=False)


def only(source: Source, wanted: np.ndarray) -> Source:
    if isinstance(source, Packs):
        return source.only(wanted)
    return Subset(source, np.flatnonzero(wanted))


def hash_arrays(source: Source, example: Example) -> np.ndarray:
    count = max(_BYTES_AT_ONCE // _bytes_of(example), 1)
    starts = range(0, len(source), count)
    parts = (source[np.arange(start, min(start + count, len(source)))] for start in starts)
    return np.concatenate(list(map(hash_rows, parts)))


def are_draws(example: Example) -> bool:
    """Rows of numbers are, but not images or sequences of tokens."""
    has_sequences = "y" in example and example["y"].ndim > 0 and example["y"].dtype.kind in "iu"
    return not has_sequences and all(array.ndim < 2 for array in example.values())


def _bytes_of(example: Example) -> int:
    return max(sum(array.size * array.dtype.itemsize for array in example.values()), 1)


def hash_rows(arrays: Arrays) -> np.ndarray:
    """A hash for each example of a batch, whatever its weight.

    One that has `x` and `y` is the same whatever else, such as its number, is put beside those.
    """
    names = arrays.keys() - {"weight"}
    if {"x", "y"} <= names:
        names &= {"x", "y", "ids", "words"}
    total = np.zeros(len(next(iter(arrays.values()))), np.uint64)
    for name in names:
        array = arrays[name].reshape(len(total), -1)
        if array.dtype.kind not in "iub":
            array = (array.astype(np.float32) + 0).view(np.uint32)  # Adding 0 turns -0 into 0.
        factors = mix(np.arange(array.shape[1], dtype=np.uint64) + hash_text(name)) | np.uint64(1)
        total += mix(array.astype(np.uint64) @ factors + hash_text(name))
    return total


def hash_text(text: str) -> np.uint64:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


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


def merged(*lineages: Lineage) -> Lineage:
    roles = ([each.trained, each.validated, each.held_out] for each in (Lineage(), *lineages))
    trained, validated, held_out = (reduce(union, role) for role in zip(*roles, strict=True))
    return Lineage(trained, validated, held_out, all(each.is_complete for each in lineages))
