"""Shuffles that are pure functions of a seed, need no memory, and can start anywhere."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_ROUNDS = 6
_ODD = np.array([0xFF51AFD785EBCA6B, 0xC4CEB9FEC2B2AE35, 0xD1B54A329E3779B1], np.uint64)


def mix(values: ArrayLike) -> np.ndarray:
    """Well-spread 64-bit hashes of integers (the finalizer of SplitMix64)."""
    x = np.atleast_1d(values).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def permute(positions: np.ndarray, length: ArrayLike, keys: ArrayLike) -> np.ndarray:
    """Where each position goes in the permutation of `range(length)` that its key picks.

    `length` and `keys` are scalars or one per position. This is a Feistel network on the smallest
    square that holds `length`, applied again to any result that falls outside. It uses no random
    generator, so the order cannot change with NumPy's version.
    """
    values = positions.ravel()
    lengths = np.ravel(length)
    keys = np.broadcast_to(mix(keys), positions.shape).ravel()
    values = _scramble(values, lengths, keys)
    outside = np.flatnonzero(values >= lengths)
    while outside.size:
        limits = lengths[outside] if lengths.size > 1 else lengths
        values[outside] = _scramble(values[outside], limits, keys[outside])
        outside = outside[values[outside] >= limits]
    return values.reshape(positions.shape)


def _scramble(values: np.ndarray, lengths: np.ndarray, keys: np.ndarray) -> np.ndarray:
    sides = np.sqrt(lengths).astype(np.int64) + 2
    # Words of 32 bits are several times as quick, and serve up to four billion examples.
    word: Any
    word, half = (np.uint32, 16) if sides.max(initial=0) < 2**16 else (np.uint64, 32)
    first, second, stride = _ODD.astype(word)
    side = sides.astype(word)
    key = keys.astype(word)
    left, right = np.divmod(values.astype(word), side)
    for _ in range(_ROUNDS):
        key = (key ^ (key >> half)) * stride
        noise = (right + key) * first
        noise = (noise ^ (noise >> half)) * second
        total = left + ((noise >> half) * side >> half)
        # Modulo side, as it wraps.
        left = right
        right = np.minimum(total, total - side)
    return (left * side + right).astype(np.int64)


def examples_at(positions: np.ndarray, length: int, seed: int | None) -> np.ndarray:
    """The example at each position of endless epochs, shuffled unless `seed` is None."""
    epochs = positions // length
    places = positions - epochs * length
    if seed is None:
        return places
    return permute(places, length, epochs.astype(np.uint64) + mix(seed))
