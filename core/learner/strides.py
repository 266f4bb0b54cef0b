"""How a chunk of steps becomes calls of compiled programs.

A CPU or a TPU runs a loop of any length by itself, so one program serves every chunk. A GPU asks
the host before each turn of such a loop, and at each `cond`. So it gets programs in which the
number of steps, and whether they are logged, are constants.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from trainer.core.learner import convolutions
from trainer.core.learner.metrics import StepMetrics
from trainer.core.learner.state import TrainState
from trainer.core.learner.step import Learner
from trainer.core.protocols.spec import Batch

Advance = Callable[[TrainState, Batch, np.ndarray, int], tuple[TrainState, list[StepMetrics]]]
Compile = Callable[[jax.stages.Lowered], Any]


class OneLoop:
    """`Learner.steps`, traced for a state and a feed of these shapes.

    Attributes:
        traced, program: What is compiled before the first step.
    """

    def __init__(
        self, learner: Any, state: TrainState, feed: Any, capacity: int, out_shardings: Any
    ) -> None:
        steps = jax.jit(learner.steps, donate_argnums=0, out_shardings=out_shardings)
        self.traced = steps.trace(state, feed, np.zeros(capacity, bool), np.int32(0))
        self.program = convolutions.lower(self.traced)

    def compiled(self, compile: Compile) -> Advance:
        steps = compile(self.program)

        def advance(state: TrainState, feed: Batch, is_logged: np.ndarray, count: int) -> Any:
            state, metrics = steps(state, feed, *jax.device_put((is_logged, np.int32(count))))
            return state, [metrics]

        return advance


class Strides:
    """The same steps in calls that never wait for the host.

    Each `stride` unlogged steps in a row are one call, and every other step is a call of its own.
    The two programs may round differently, so a run that must resume exactly has no stride.
    """

    def __init__(
        self, learner: Any, state: TrainState, feed: Any, stride: int, out_shardings: Any
    ) -> None:
        def trace(length: int) -> Any:
            steps = partial(_stride, learner, length)
            compiled = jax.jit(steps, donate_argnums=0, out_shardings=out_shardings)
            return compiled.trace(state, feed, np.int32(0))

        self.trace, self._stride = trace, stride
        self.traced = trace(1)
        self.program = self.traced.lower()

    def compiled(self, compile: Compile) -> Advance:
        single, position = compile(self.program), cache(lambda at: jax.device_put(np.int32(at)))
        many = cache(lambda: compile(self.trace(self._stride).lower()))  # Slow steps never need it.

        def advance(state: TrainState, feed: Batch, is_logged: np.ndarray, count: int) -> Any:
            parts, at = [], 0
            while at < count:
                end = at + self._stride
                strides = self._stride > 1 and end <= count and not is_logged[at:end].any()
                state, metrics = (many() if strides else single)(state, feed, position(at))
                parts.append(metrics)
                at = end if strides else at + 1
            return state, parts

        return advance


def _stride(
    learner: Learner, length: int, state: TrainState, feed: Batch, start: jax.Array
) -> tuple[TrainState, StepMetrics]:
    batches = {n: jax.lax.dynamic_slice_in_dim(array, start, length) for n, array in feed.items()}
    step = partial(learner.step, is_logged=length == 1)
    return jax.lax.scan(step, state, batches, length)


def joined(parts: list[StepMetrics], count: int) -> StepMetrics:
    """The metrics of a chunk's `count` steps, on the host."""
    return jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *jax.device_get(parts))
