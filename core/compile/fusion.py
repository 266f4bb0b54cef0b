"""The steps of many trials as one step, under `vmap`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.compile.programs import Program, run_one
from trainer.core.compile.strides import Advance, Results, Shapes, joined
from trainer.core.learner.metrics import StepMetrics
from trainer.core.learner.state import TrainState
from trainer.core.protocols.spec import Batch, PyTree

# All trials are at one step, so a branch on its number is still a branch under vmap.
_MAPPED: PyTree = TrainState(None, 0, 0, 0, 0, 0, 0, 0)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class FusedStep:
    """A step whose state has a lane for each trial along the first axis of each array.

    Attributes:
        traces: For each lane, from `is_logged` (None for a traced one) to its step and its result.
        feeds: For each lane, which of the stacked batches is its own.
    """

    traces: Sequence[Callable[[bool | None], tuple[Program, PyTree]]]
    feeds: Sequence[int]

    def __call__(
        self, state: TrainState, batches: Batch, is_logged: jax.Array | bool
    ) -> tuple[TrainState, StepMetrics]:
        fixed = is_logged if isinstance(is_logged, bool) else None
        programs, (result, *_) = zip(*(trace(fixed) for trace in self.traces), strict=True)
        distinct = list({program.numbers: program for program in programs}.values())
        numbers = [program.numbers for program in distinct]

        def lane(state: TrainState, setting: PyTree, feed: PyTree) -> PyTree:
            batch = {name: array[feed if len(array) > 1 else 0] for name, array in batches.items()}
            arguments = jax.tree.leaves((state, batch, is_logged if fixed is None else None))
            return jax.tree.unflatten(
                jax.tree.structure(result), run_one(distinct, setting, *arguments)
            )

        settings = np.array([numbers.index(program.numbers) for program in programs])
        return jax.vmap(lane, (_MAPPED, 0, 0), (_MAPPED, 0))(state, settings, np.array(self.feeds))


class FusedStepper:
    """Run number i has lane i. The lanes never change, so that the program's bits do not.

    The work of a lane whose run has ended, or stands at a later step, is dropped.
    """

    chunk_seconds = 1.0  # Each run's account of a chunk takes the host some time.

    def __init__(self, advance: Advance, shapes: Shapes) -> None:
        shardings = jax.tree.map(lambda array: array.sharding, shapes.state)
        self._advance = advance
        self._spread = partial(jax.device_put, device=shapes.replicated)
        self._fill = jax.jit(partial(stacked, lanes=len(shapes.state.key)), out_shardings=shardings)
        self._enter = jax.jit(_with_lane, donate_argnums=0, out_shardings=shardings)
        self._leave = jax.jit(_lane_of, out_shardings=shapes.replicated)
        self._whole: TrainState | None = None
        self._in_lanes: dict[int, TrainState] = {}

    def start(
        self, states: Mapping[int, TrainState], batches: Batch, is_logged: np.ndarray, count: int
    ) -> Callable[[], Results]:
        first = next(iter(states.values()))
        whole = self._whole or self._fill(self._spread(first))
        for lane, state in states.items():
            if state is not self._in_lanes.get(lane):
                whole = self._enter(whole, lane, self._spread(state))
        self._whole, parts = self._advance(whole, self._spread(batches), is_logged, count)

        def results() -> Results:
            metrics = joined(parts, count)
            self._in_lanes = {
                lane: jax.device_put(self._leave(self._whole, lane), first.step.sharding)
                for lane in states
            }
            return {
                lane: (state, jax.tree.map(lambda rows, lane=lane: rows[:, lane], metrics))
                for lane, state in self._in_lanes.items()
            }

        return results


def stacked(state: TrainState, lanes: int) -> TrainState:
    """A state with this one in every lane."""
    whole = jax.tree.map(lambda a: jnp.broadcast_to(a, (lanes, *a.shape)), state)
    return whole._replace(step=state.step)


def _lane_of(whole: TrainState, lane: jax.Array) -> TrainState:
    return jax.tree.map(lambda a: a[lane], whole._replace(step=None))._replace(step=whole.step)  # type: ignore[arg-type]


def _with_lane(whole: TrainState, lane: jax.Array, state: TrainState) -> TrainState:
    others, own = (each._replace(step=None) for each in (whole, state))  # type: ignore[arg-type]
    return jax.tree.map(lambda a, b: a.at[lane].set(b), others, own)._replace(step=state.step)
