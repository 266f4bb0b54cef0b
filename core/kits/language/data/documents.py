"""Documents end to end as one sequence of tokens, in which equal ones can be brought together."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from trainer.core.engine.data.hashing import counts_in
from trainer.core.engine.protocols.data import Arrays
from trainer.core.engine.protocols.lineage import Lineage


def joined(
    documents: Iterable[Iterable[np.ndarray]],
    opening: Sequence[int],
    between: Sequence[int],
    dtype: DTypeLike,
) -> Iterator[Arrays]:
    """In pieces: the `tokens`, the places of the `breaks`, and each document's `ends` and `hashes`.

    A document begins with the tokens that go before it.
    """
    count = 0
    yield {"tokens": np.zeros(0, dtype)}
    for number, pieces in enumerate(documents):
        before = np.array(between if number else opening, dtype)
        yield {"tokens": before, "breaks": count + np.arange(len(before))}
        count += len(before)
        digest = hashlib.blake2b(digest_size=8)
        for ids in pieces:
            tokens = ids.astype(dtype)
            digest.update(tokens.tobytes())
            count += len(tokens)
            yield {"tokens": tokens}
        yield {"ends": np.array([count]), "hashes": np.frombuffer(digest.digest(), np.uint64)}


def order_for_split(stored: Arrays, passages: Arrays, ancestors: Lineage) -> np.ndarray:
    """The documents' numbers, such that the end of the text can be held out.

    Each follows the first that is equal to it. If ancestors have trained on some, those come first.
    """
    _, firsts, groups = np.unique(stored["hashes"], return_index=True, return_inverse=True)
    owners = np.searchsorted(stored["ends"], passages["ends"] - 1)
    count = len(groups)
    is_seen = counts_in(ancestors.trained, passages["hashes"]) > 0
    is_mostly_seen = 2 * np.bincount(owners, is_seen, count) > np.bincount(owners, minlength=count)
    return np.lexsort((firsts[groups], ~is_mostly_seen))


def documents_of(stored: Arrays, order: np.ndarray) -> Iterator[list[np.ndarray]]:
    """The tokens of these documents, as `joined` takes them."""
    edges = np.append(0, stored["ends"])
    starts = edges[:-1] + np.diff(np.searchsorted(stored["breaks"], edges))
    for number in order.tolist():
        yield [stored["tokens"][starts[number] : edges[number + 1]]]


def between_groups(stored: Arrays, place: int) -> int:
    """The nearest place that parts no two equal documents that follow one another."""
    hashes = stored["hashes"]
    edges = np.append(0, stored["ends"])
    members = np.flatnonzero(hashes == hashes[np.searchsorted(stored["ends"], place, "right")])
    if len(members) == 1:
        return place
    inside = [edge for edge in edges[[members[0], members[-1] + 1]] if 0 < edge < edges[-1]]
    return int(min(inside, key=lambda edge: abs(edge - place), default=edges[-1]))
