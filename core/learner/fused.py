"""The steps of many trials as one step, under `vmap`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.learner.metrics import StepMetrics
from trainer.core.learner.programs import Program, run_one
from trainer.core.learner.state import TrainState
from trainer.core.learner.step import Learner
from trainer.core.protocols.spec import Batch

# All trials are at one step, so a branch on its number is still a branch under vmap.
_MAPPED: Any = TrainState(None, 0, 0, 0, 0, 0, 0)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Fused:
    """A Learner whose state has a lane for each trial along the first axis of each array.

    Attributes:
        traces: For each lane, from `is_logged` (None for a traced one) to its step and its result.
        feeds: For each lane, which of the stacked batches is its own.
    """

    traces: Sequence[Callable[[bool | None], tuple[Program, Any]]]
    feeds: Sequence[int]
    steps = Learner.steps

    def step(
        self, state: TrainState, batches: Batch, is_logged: Any
    ) -> tuple[TrainState, StepMetrics]:
        fixed = is_logged if isinstance(is_logged, bool) else None
        programs, (result, *_) = zip(*(trace(fixed) for trace in self.traces), strict=True)
        distinct = list({program.numbers: program for program in programs}.values())
        numbers = [program.numbers for program in distinct]

        def lane(state: TrainState, setting: Any, feed: Any) -> Any:
            batch = {name: array[feed if len(array) > 1 else 0] for name, array in batches.items()}
            arguments = jax.tree.leaves((state, batch, is_logged if fixed is None else None))
            return jax.tree.unflatten(
                jax.tree.structure(result), run_one(distinct, setting, *arguments)
            )

        settings = np.array([numbers.index(program.numbers) for program in programs])
        return jax.vmap(lane, (_MAPPED, 0, 0), (_MAPPED, 0))(state, settings, np.array(self.feeds))


def stacked(state: TrainState, lanes: int) -> TrainState:
    """A state with this one in every lane."""
    whole = jax.tree.map(lambda a: jnp.broadcast_to(a, (lanes, *a.shape)), state)
    return whole._replace(step=state.step)


def lane_of(whole: TrainState, lane: jax.Array) -> TrainState:
    return jax.tree.map(lambda a: a[lane], whole._replace(step=None))._replace(step=whole.step)  # type: ignore[arg-type]


def with_lane(whole: TrainState, lane: jax.Array, state: TrainState) -> TrainState:
    others, own = (each._replace(step=None) for each in (whole, state))  # type: ignore[arg-type]
    return jax.tree.map(lambda a, b: a.at[lane].set(b), others, own)._replace(step=state.step)
