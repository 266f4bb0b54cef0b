"""The steps that a run passes over: those that its recipe names, and those around its spikes."""

from collections.abc import Iterable, Sequence

import numpy as np

from trainer.core.engine.assembly.settings import REACH
from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.loop.spikes import Spike
from trainer.core.engine.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.metadata import Rewind

_SHORTEST = 10
_MOST_IN_A_ROW = 6


class Skips:
    def __init__(self, given: Iterable[Sequence[int]], rewinds: Iterable[Rewind]) -> None:
        self._given = list(given)
        self.rewinds = list(rewinds)

    @property
    def ranges(self) -> list[Sequence[int]]:
        return [*self._given, *((each.first, each.last) for each in self.rewinds)]

    @property
    def edges(self) -> list[int]:
        """The steps after which skipping begins or ends."""
        return [edge for first, last in self.ranges for edge in (first - 1, last)]

    def __contains__(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.ranges)


def passed_over(state: TrainState, count: int) -> tuple[TrainState, StepMetrics]:
    """The result of steps that change nothing in the state but its number."""
    return state._replace(step=state.step + count), StepMetrics(
        {}, {}, {}, np.zeros(count, bool), {}
    )


def steps_to_skip(spike: Spike, earlier: Sequence[Rewind], steps: int) -> tuple[int, int] | None:
    """A stretch that doubles whenever a spike follows close on the last, or None to give up."""
    in_a_row = 0
    step = spike.step
    for rewind in reversed(earlier):
        if step > rewind.last + REACH:
            break
        in_a_row += 1
        step = rewind.step
    length = _SHORTEST * 2**in_a_row
    first = max(spike.onset - length // 5, 1)
    last = spike.step + length - length // 5
    stretches = [*((each.first, each.last) for each in earlier), (first, last)]
    skipped = {step for start, end in stretches for step in range(start, end + 1)}
    if in_a_row == _MOST_IN_A_ROW or (len(earlier) > 1 and len(skipped) > steps / 2):
        return None
    return first, last


def plan_rewind(folder: RunFolder, spike: Spike, first: int, last: int) -> Rewind | None:
    """None if no checkpoint is left from before those steps, and the run cannot begin again."""
    since = folder.read_metadata().since
    first = max(first, since + 1)
    usable = (each.step for each in folder.sound_before(first) if _has_its_best(folder, each))
    to = next(usable, None)
    return None if to is None and since else Rewind(step=spike.step, first=first, last=last, to=to)


def _has_its_best(folder: RunFolder, checkpoint: Checkpoint) -> bool:
    best = folder.progress_at(checkpoint)["best_step"]
    try:
        return best in (None, checkpoint.step) or bool(folder.verified(best))
    except DamagedError:
        return False
