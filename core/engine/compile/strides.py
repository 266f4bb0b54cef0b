"""How a chunk of steps becomes calls of compiled programs.

A CPU or a TPU runs a loop of any length by itself, so one program serves every chunk. A GPU asks
the host before each turn of such a loop, and at each `cond`. So it gets programs in which the
number of steps, and whether they are logged, are constants.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.compile.lowering import lowered
from trainer.core.engine.host.background import in_background
from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.spec import Batch, PyTree

Step = Callable[[TrainState, Batch, jax.Array | bool], tuple[TrainState, StepMetrics]]
Advance = Callable[[TrainState, Batch, np.ndarray, int], tuple[TrainState, list[StepMetrics]]]
Compile = Callable[[jax.stages.Lowered], jax.stages.Compiled]
Results = dict[int, tuple[TrainState, StepMetrics]]
BASE = "/base"  # In a feed, the arrays that every step gets whole, and that are never donated.


class Stepper(Protocol):
    """Advances the states of one or more runs, which it knows by number.

    Attributes:
        chunk_seconds: How long a chunk should take. A signal waits for the chunk's end.
    """

    @property
    def chunk_seconds(self) -> float: ...

    def start(
        self, states: Mapping[int, TrainState], batches: Batch, is_logged: np.ndarray, count: int
    ) -> Callable[[], Results]:
        """Begin `count` steps, which may consume the states. Returns the wait for the results."""


class SingleStepper(NamedTuple):
    advance: Advance
    chunk_seconds: float = 0.3

    def start(
        self, states: Mapping[int, TrainState], batches: Batch, is_logged: np.ndarray, count: int
    ) -> Callable[[], Results]:
        ((run, state),) = states.items()
        state, parts = self.advance(state, batches, is_logged, count)
        return lambda: {run: (state, joined(parts, count))}


class Shapes(NamedTuple):
    """What steps are traced for: a state and a feed with their shardings, and the metrics' one."""

    state: TrainState
    feed: PyTree
    capacity: int
    replicated: jax.sharding.Sharding

    def trace(self, steps: Callable[..., PyTree], *more: PyTree) -> jax.stages.Traced:
        outputs = jax.tree.map(lambda array: array.sharding, self.state), self.replicated
        return jax.jit(steps, donate_argnums=0, out_shardings=outputs).trace(
            self.state, self.feed, *more
        )


class DynamicLoop:
    """A loop whose count is a run-time value, which gives the same bits however a run is cut up.

    Attributes:
        traced: The program that most steps run.
        programs: All that are compiled before the first step, that one first.
    """

    def __init__(self, step: Step, shapes: Shapes, hardware: Hardware) -> None:
        is_logged = np.zeros(shapes.capacity, bool)
        self.traced = shapes.trace(partial(_loop, step), is_logged, np.int32(0))
        self.programs = [lowered(self.traced, hardware, in_loop=True)]

    def compiled(self, compile: Compile) -> Advance:
        steps = compile(self.programs[0])

        def advance(state: TrainState, feed: Batch, is_logged: np.ndarray, count: int) -> PyTree:
            state, metrics = steps(state, feed, *jax.device_put((is_logged, np.int32(count))))
            return state, [metrics]

        return advance


def _loop(
    step: Step, state: TrainState, batches: Batch, is_logged: jax.Array, count: jax.Array
) -> tuple[TrainState, StepMetrics]:
    step, batches = _with_base(step, batches)
    step = jax.jit(step)  # Finding its shapes and looping over it then share one trace.

    def body(index: jax.Array, so_far: PyTree) -> PyTree:
        state, metrics = so_far
        state, row = step(state, *jax.tree.map(lambda a: a[index], (batches, is_logged)))
        return state, jax.tree.map(lambda rows, row: rows.at[index].set(row), metrics, row)

    _, row = jax.eval_shape(step, state, *jax.tree.map(lambda a: a[0], (batches, is_logged)))
    metrics = jax.tree.map(lambda a: jnp.zeros((len(is_logged), *a.shape), a.dtype), row)
    return jax.lax.fori_loop(0, count, body, (state, metrics))


class FixedScan:
    """The same steps in calls that never wait for the host.

    Each `stride` unlogged steps in a row are one call, and every other step is a call of its own.
    With a `stride` of 0, every step runs the program of a logged one.
    """

    def __init__(self, step: Step, shapes: Shapes, stride: int) -> None:
        self._step = step
        self._shapes = shapes
        self._stride = stride
        single = [self.trace(1, is_logged) for is_logged in ([False, True] if stride else [True])]
        self.traced = single[0]
        self.programs = [each.lower() for each in single]

    def trace(self, length: int, is_logged: bool) -> jax.stages.Traced:
        return self._shapes.trace(partial(_stride, self._step, length, is_logged), np.int32(0))

    def compiled(self, compile: Compile) -> Advance:
        single = compile_all(compile, self.programs)
        position = cache(lambda at: jax.device_put(np.int32(at)))
        # Slow steps never need this one.
        many = cache(lambda: compile(self.trace(self._stride, False).lower()))

        def advance(state: TrainState, feed: Batch, is_logged: np.ndarray, count: int) -> PyTree:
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
    step: Step, length: int, is_logged: bool, state: TrainState, feed: Batch, start: jax.Array
) -> tuple[TrainState, StepMetrics]:
    step, feed = _with_base(step, feed)
    batches = {n: jax.lax.dynamic_slice_in_dim(array, start, length) for n, array in feed.items()}
    if length == 1:  # XLA would remove this loop too, but slowly.
        state, metrics = step(state, {n: a[0] for n, a in batches.items()}, is_logged)
        return state, jax.tree.map(lambda array: jnp.asarray(array)[None], metrics)
    return jax.lax.scan(lambda state, batch: step(state, batch, is_logged), state, batches, length)


def _with_base(step: Step, feed: Batch) -> tuple[Step, Batch]:
    """The step, whose batch always has the feed's base, and the rest of the feed."""
    if BASE not in feed:
        return step, feed
    rest = {name: array for name, array in feed.items() if name != BASE}
    return lambda state, batch, is_logged: step(state, batch | {BASE: feed[BASE]}, is_logged), rest


def compile_all(compile: Compile, programs: list[jax.stages.Lowered]) -> list[jax.stages.Compiled]:
    """Side by side, as much of compiling one program takes only one core."""
    compiling = [in_background(partial(compile, program)) for program in programs]
    return [each.result() for each in compiling]


def joined(parts: list[StepMetrics], count: int) -> StepMetrics:
    """The metrics of a chunk's `count` steps, on the host."""
    return jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *jax.device_get(parts))
