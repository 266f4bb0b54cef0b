"""Models, data and a logger for the benchmarks' recipes."""

import json
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import trainer


class Bags(nnx.Module):
    """The sum of an example's rows, and one dense layer."""

    def __init__(self, rows: int, rngs: nnx.Rngs) -> None:
        self.embed = trainer.SparseEmbed(rows, 16, rngs=rngs)
        self.head = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.embed(x).sum(axis=1))


class Glance(nnx.Module):
    """It reads one pixel, so that a run goes as fast as its images come."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(x[:, 0, 0] / 255)


def noise() -> Iterator[tuple[np.ndarray, int]]:
    random = np.random.default_rng(0)
    while True:
        yield from zip(random.random((64, 1024), np.float32), [0, 1] * 32, strict=True)


class Clock:
    """Notes when each record arrives, so that speeds are by the wall clock and omit nothing.

    Beside that goes the record's own speed, which covers only the time inside the steps.
    """

    def __init__(self) -> None:
        self.arrivals: list[tuple[int, float, float]] = []

    def __call__(self, record: dict[str, Any]) -> None:
        self.arrivals.append((record["step"], time.time(), record["train/examples_per_second"]))

    def close(self) -> None:
        with open("arrivals.json", "w") as file:
            json.dump(self.arrivals, file)
