"""Shuffles that are pure functions of a seed, need no memory, and can start anywhere."""

import numpy as np
from numpy.typing import ArrayLike

_ROUNDS = 6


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
    values = positions.astype(np.uint64).ravel()
    lengths = np.broadcast_to(length, positions.shape).astype(np.uint64).ravel()
    keys = np.broadcast_to(mix(keys), positions.shape).ravel()
    sides = np.sqrt(lengths).astype(np.uint64) + np.uint64(2)
    outside = np.arange(values.size)
    while outside.size:
        side, key = sides[outside], keys[outside]
        left, right = np.divmod(values[outside], side)
        for _ in range(_ROUNDS):
            key = key + np.uint64(0xD1B54A32D192ED03)
            total = left + ((mix(right + key) >> np.uint64(32)) * side >> np.uint64(32))
            left, right = right, np.minimum(total, total - side)  # Modulo side, as it wraps.
        values[outside] = left * side + right
        outside = outside[values[outside] >= lengths[outside]]
    return values.astype(np.int64).reshape(positions.shape)


def examples_at(positions: np.ndarray, length: int, seed: int | None) -> np.ndarray:
    """The example at each position of endless epochs, shuffled unless `seed` is None."""
    epochs, places = np.divmod(positions, length)
    if seed is None:
        return places
    return permute(places, length, epochs.astype(np.uint64) + mix(seed))
