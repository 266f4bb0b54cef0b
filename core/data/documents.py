"""Documents end to end as one sequence of tokens, in which equal ones can be brought together."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from trainer.core.protocols.data import Arrays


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


def has_equal_documents(stored: Arrays) -> bool:
    return len(np.unique(stored["hashes"])) < len(stored["hashes"])


def grouped(stored: Arrays) -> Iterator[Arrays]:
    """The same, with each document straight after the first that is equal to it."""
    _, firsts, groups = np.unique(stored["hashes"], return_index=True, return_inverse=True)
    edges = np.append(0, stored["ends"])
    first_breaks = np.searchsorted(stored["breaks"], edges)
    count = 0
    for number in np.argsort(firsts[groups], kind="stable").tolist():
        start, end = edges[number : number + 2]
        breaks = stored["breaks"][first_breaks[number] : first_breaks[number + 1]]
        yield {"tokens": stored["tokens"][start:end], "breaks": breaks - start + count}
        count += end - start
        yield {"ends": np.array([count]), "hashes": stored["hashes"][number : number + 1]}


def between_groups(stored: Arrays, place: int) -> int:
    """The nearest place that parts no two equal documents of those that are grouped."""
    hashes = stored["hashes"]
    edges = np.append(0, stored["ends"])
    members = np.flatnonzero(hashes == hashes[np.searchsorted(stored["ends"], place, "right")])
    if len(members) == 1:
        return place
    inside = [edge for edge in edges[[members[0], members[-1] + 1]] if 0 < edge < edges[-1]]
    return int(min(inside, key=lambda edge: abs(edge - place), default=edges[-1]))
