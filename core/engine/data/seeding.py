"""Seeding the random transforms of a user's source, so that equal runs get equal batches."""

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trainer.core.engine.data.order import mix

# The run's seed, and the step of each batch that is being read. Evaluation keeps the default.
_reading: ContextVar[tuple[int, ArrayLike]] = ContextVar("reading", default=(0, -1))


@contextmanager
def for_steps(seed: int | None, steps: ArrayLike) -> Iterator[None]:
    token = _reading.set((seed or 0, steps))
    try:
        yield
    finally:
        _reading.reset(token)


def seed_for(indices: np.ndarray, batch: int = 0) -> int:
    """That of these examples, which are number `batch` of the batches that are being read."""
    seed, steps = _reading.get()
    step = np.ravel(steps).take(batch, mode="clip")
    return int(mix(mix(mix(seed) + mix(step)) + mix(indices).sum())[0]) % 2**32


class GlobalGenerators:
    """States of NumPy's, Python's and PyTorch's global generators, for one user's use alone."""

    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**32
        self._states: list[Any] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        others = _get_states()
        if self._states:
            _set_states(self._states)
        else:
            np.random.seed(self._seed)
            random.seed(self._seed)
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(self._seed)
        try:
            yield
        finally:
            self._states = _get_states()
            _set_states(others)


def _get_states() -> list[Any]:
    torch = sys.modules.get("torch")
    return [np.random.get_state(), random.getstate(), torch and torch.get_rng_state().numpy()]


def _set_states(states: list[Any]) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])
    if states[2] is not None:
        torch = sys.modules["torch"]
        torch.set_rng_state(torch.from_numpy(states[2]))


def seeded(source: object, seed: int) -> AbstractContextManager[None]:
    """Seed the generators that the source or its parts hold and, meanwhile, the global ones."""
    for number, generator in enumerate(_generators_of(source), seed + 1):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(number).state
        else:
            generator.seed(number % 2**32)
    return GlobalGenerators(seed).in_use()


def random_state(source: object) -> bytes:
    """What changes whenever one of those generators is drawn from."""
    states = _get_states()
    for generator in _generators_of(source):
        states.append(getattr(generator, "bit_generator", generator).__getstate__())
    return pickle.dumps(states)


def _generators_of(source: object) -> list[Any]:
    holders = [source, *getattr(source, "__dict__", {}).values()]
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    kinds = np.random.Generator | np.random.RandomState | random.Random
    return [value for value in values if isinstance(value, kinds)]
