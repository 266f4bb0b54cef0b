"""How a chunk of steps becomes calls of compiled programs.

A CPU or a TPU runs a loop of any length by itself, so one program serves every chunk. A GPU asks
the host before each turn of such a loop, and at each `cond`. So it gets programs in which the
number of steps, and whether they are logged, are constants.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.compile import convolutions
from trainer.core.host.background import in_background
from trainer.core.learner.metrics import StepMetrics
from trainer.core.learner.state import TrainState
from trainer.core.learner.step import Learner
from trainer.core.protocols.spec import Batch

Advance = Callable[[TrainState, Batch, np.ndarray, int], tuple[TrainState, list[StepMetrics]]]
Compile = Callable[[jax.stages.Lowered], Any]


class OneLoop:
    """`Learner.steps`, traced for a state and a feed of these shapes.

    Attributes:
        traced: The program that most steps run.
        programs: All that are compiled before the first step, that one first.
    """

    def __init__(
        self,
        learner: Any,
        state: TrainState,
        feed: Any,
        capacity: int,
        out_shardings: Any,
        platform: str,
    ) -> None:
        steps = jax.jit(learner.steps, donate_argnums=0, out_shardings=out_shardings)
        self.traced = steps.trace(state, feed, np.zeros(capacity, bool), np.int32(0))
        self.programs = [convolutions.lower(self.traced, platform)]

    def compiled(self, compile: Compile) -> Advance:
        steps = compile(self.programs[0])

        def advance(state: TrainState, feed: Batch, is_logged: np.ndarray, count: int) -> Any:
            state, metrics = steps(state, feed, *jax.device_put((is_logged, np.int32(count))))
            return state, [metrics]

        return advance


class Strides:
    """The same steps in calls that never wait for the host.

    Each `stride` unlogged steps in a row are one call, and every other step is a call of its own.
    With a `stride` of 0, every step runs the program of a logged one.
    """

    def __init__(
        self, learner: Any, state: TrainState, feed: Any, stride: int, out_shardings: Any
    ) -> None:
        def trace(length: int, is_logged: bool) -> jax.stages.Traced:
            steps = partial(_stride, learner, length, is_logged)
            compiled = jax.jit(steps, donate_argnums=0, out_shardings=out_shardings)
            return compiled.trace(state, feed, np.int32(0))

        self.trace = trace
        self._stride = stride
        single = [trace(1, False), trace(1, True)] if stride else [trace(1, True)]
        self.traced = single[0]
        self.programs = [each.lower() for each in single]

    def compiled(self, compile: Compile) -> Advance:
        single = compile_all(compile, self.programs)
        position = cache(lambda at: jax.device_put(np.int32(at)))
        # Slow steps never need this one.
        many = cache(lambda: compile(self.trace(self._stride, False).lower()))

        def advance(state: TrainState, feed: Batch, is_logged: np.ndarray, count: int) -> Any:
            parts = []
            at = 0
            while at < count:
                end = at + self._stride
                strides = self._stride > 1 and end <= count and not is_logged[at:end].any()
                steps = many() if strides else single[-1 if is_logged[at] else 0]
                state, metrics = steps(state, feed, position(at))
                parts.append(metrics)
                at = end if strides else at + 1
            return state, parts

        return advance


def _stride(
    learner: Learner, length: int, is_logged: bool, state: TrainState, feed: Batch, start: jax.Array
) -> tuple[TrainState, StepMetrics]:
    batches = {n: jax.lax.dynamic_slice_in_dim(array, start, length) for n, array in feed.items()}
    if length == 1:  # XLA would remove this loop too, but slowly.
        state, metrics = learner.step(state, {n: a[0] for n, a in batches.items()}, is_logged)
        return state, jax.tree.map(lambda array: jnp.asarray(array)[None], metrics)
    return jax.lax.scan(partial(learner.step, is_logged=is_logged), state, batches, length)


def compile_all(compile: Compile, programs: list[jax.stages.Lowered]) -> list[Any]:
    """Side by side, as much of compiling one program takes only one core."""
    compiling = [in_background(partial(compile, program)) for program in programs]
    return [each.result() for each in compiling]


def joined(parts: list[StepMetrics], count: int) -> StepMetrics:
    """The metrics of a chunk's `count` steps, on the host."""
    return jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *jax.device_get(parts))
