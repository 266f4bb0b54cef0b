"""A text's examples are its passages, which are cut where the tokens themselves say.

A passage ends with its document, or where a hash of the last 32 tokens is a multiple of 256. So the
same words make the same passages wherever they stand in a file. A long line counts as a document.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from trainer.core.engine.data.cache import cached_arrays
from trainer.core.engine.data.order import mix
from trainer.core.engine.protocols.data import Arrays
from trainer.core.engine.protocols.spec import Json

_WINDOW = 32
_MEAN_LENGTH = np.uint64(256)
_PIECE = 2**15
_BREAK = np.uint64(2**32 - 1)


def cached_passages(
    key: Json,
    tokens: Any,
    breaks: np.ndarray,
    end_token: int | None = None,
    newlines: Callable[[], Sequence[int]] = tuple,
) -> Callable[[], Arrays]:
    """What gives the passages of the tokens that `key` stands for, once they are needed."""

    def find() -> Iterator[Arrays]:
        around_lines = _around_long_lines(tokens, breaks, newlines())
        return find_passages(tokens, np.union1d(breaks, around_lines), end_token)

    return cache(lambda: cached_arrays("passages", [key, end_token], find, check=lambda: None))


def _around_long_lines(tokens: Any, breaks: np.ndarray, newlines: Sequence[int]) -> np.ndarray:
    """The line ends before and after each line that is too long to recur by chance."""
    if not newlines:
        return breaks[:0]
    starts = range(0, len(tokens), _PIECE)
    found = [s + np.flatnonzero(np.isin(tokens[s : s + _PIECE], newlines)) for s in starts]
    ends = np.concatenate(found)
    is_long = np.diff(ends, prepend=-1, append=len(tokens)) > _WINDOW
    return ends[is_long[:-1] | is_long[1:]]


def find_passages(tokens: Any, breaks: np.ndarray, end_token: int | None) -> Iterator[Arrays]:
    """The `ends` and `hashes` of some passages at a time.

    Args:
        breaks: The sorted places of the tokens between documents, apart from any `end_token`.
    """
    total = np.zeros(1, np.uint64)  # That of the passage so far, with the window before it.
    for start in range(0, len(tokens) + 1, _PIECE):
        first = start - _WINDOW - 1
        ids = _padded(tokens, first, min(start + _PIECE, len(tokens) + 1))
        ids[breaks[slice(*np.searchsorted(breaks, [first, first + len(ids)]))] - first] = _BREAK
        ids[ids == end_token] = _BREAK
        is_break = ids == _BREAK
        pairs = mix(ids[1:] + (ids[:-1] << np.uint64(32)))
        pairs[is_break[1:] & is_break[:-1]] = 0
        sums = np.cumsum(pairs)
        windows = sums[_WINDOW:] - sums[:-_WINDOW]
        breaks_so_far = np.cumsum(is_break[1:])
        is_inside = breaks_so_far[_WINDOW:] == breaks_so_far[:-_WINDOW]
        ends_document = is_break[_WINDOW + 1 :] & ~is_break[_WINDOW:-1]
        cuts = np.flatnonzero(ends_document | (is_inside & (windows % _MEAN_LENGTH == 0)))
        edges = np.concatenate([sums[_WINDOW - 1 : _WINDOW], sums[_WINDOW:][cuts], sums[-1:]])
        before = np.concatenate([total, np.where(ends_document[cuts], np.uint64(0), windows[cuts])])
        totals = before + np.diff(edges)
        total = totals[-1:]
        yield {"ends": start + cuts + 1, "hashes": mix(totals[:-1])}


def _padded(tokens: Any, start: int, stop: int) -> np.ndarray:
    """These tokens, with a break at each place outside the text."""
    ids = np.full(stop - start, _BREAK)
    places = np.arange(max(start, 0), min(stop, len(tokens)))
    if places.size:
        ids[places - start] = tokens.take(places, mode="clip")
    return ids
