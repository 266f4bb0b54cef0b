"""One loop for many trials, each of which keeps its own account in its own Loop."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import DivergedError, RunError
from trainer.core.compile.strides import Advance, joined
from trainer.core.devices.sharding import Layout
from trainer.core.devices.stopping import Interrupted
from trainer.core.learner import fused
from trainer.core.learner.state import TrainState
from trainer.core.loop.feed import Feed
from trainer.core.loop.loop import ChunkEnded, Loop

_CHUNK_SECONDS = 1.0


@dataclass
class FusedLoop:
    """The lanes never change, so that the program's bits do not. An idle lane's work is dropped.

    A trial that resumes from a later step than the others takes its lane when they get there.

    Attributes:
        loops: The trials that are still training, by lane.
        ended: Told of each trial that has ended and saved, with the error if it diverged.
    """

    advance: Advance
    feeds: list[Feed]
    layout: Layout
    shardings: TrainState
    lanes: int
    loops: dict[int, Loop]
    ended: Callable[[int, DivergedError | None], None]

    def run(self) -> Generator[tuple[int, ChunkEnded], None, None]:
        """Each lane's events. Whatever ends this, all that is sound has been saved."""
        try:
            yield from self._train()
        except Interrupted as interruption:
            for lane, loop in list(self.loops.items()):
                loop.cause = interruption.cause
                self._end(lane)
        finally:
            for loop in self.loops.values():
                with suppress(RunError):
                    loop.save_held()
                    if loop.accounted:
                        loop.save()
                loop.checkpoints.settle()

    def _train(self) -> Iterator[tuple[int, ChunkEnded]]:
        for lane, loop in list(self.loops.items()):
            yield from self._attend(lane, loop.evaluations())
        if not self.loops:
            return
        first, pace = next(iter(self.loops.values())), 1
        spread = partial(jax.device_put, device=self.layout.replicated)
        fill = jax.jit(partial(fused.stacked, lanes=self.lanes), out_shardings=self.shardings)
        enter = jax.jit(fused.with_lane, donate_argnums=0, out_shardings=self.shardings)
        leave, home = (
            jax.jit(fused.lane_of, out_shardings=self.layout.replicated),
            first.state.step.sharding,
        )
        state, cadence = fill(spread(first.state)), first.cadence
        riding: set[int] = set()
        while self.loops:
            step, *later = sorted({loop.progress.step for loop in self.loops.values()})
            now = {lane: loop for lane, loop in self.loops.items() if loop.progress.step == step}
            for lane in now.keys() - riding:
                state = enter(state, lane, spread(now[lane].state))
            riding, began = set(now), time.monotonic()
            count = min(pace, cadence.until_pause(step), *(each - step for each in later))
            is_logged = cadence.logs(step + 1 + np.arange(self.feeds[0].capacity))
            feed = spread(_stacked([each.take(step, count) for each in self.feeds]))
            state, parts = self.advance(state, feed, is_logged, count)
            metrics, seconds = joined(parts, count), (time.monotonic() - began) / count
            for lane, loop in now.items():
                loop.accounted, loop.state = False, jax.device_put(leave(state, lane), home)
                own = jax.tree.map(lambda rows, lane=lane: rows[:, lane], metrics)
                yield from self._attend(lane, _after_chunk(loop, own, is_logged[:count], seconds))
            pace = int(np.clip(_CHUNK_SECONDS / seconds, 1, min(8 * pace, len(is_logged))))

    def _attend(self, lane: int, events: Iterator[ChunkEnded]) -> Iterator[tuple[int, ChunkEnded]]:
        loop = self.loops[lane]
        try:
            for event in events:
                yield lane, event
            if loop.is_over:
                self._end(lane)
        except RunError as error:  # This lane's state is not to be saved.
            self.loops.pop(lane, None)
            loop.save_held()
            loop.checkpoints.wait()
            if not isinstance(error, DivergedError):
                raise
            self.ended(lane, error)

    def _end(self, lane: int) -> None:
        self.loops[lane].save()
        self.loops[lane].checkpoints.wait()
        del self.loops[lane]
        self.ended(lane, None)


def _after_chunk(
    loop: Loop, metrics: Any, is_logged: np.ndarray, seconds: float
) -> Iterator[ChunkEnded]:
    yield loop.account(metrics, is_logged, seconds)
    yield from loop.evaluations()
    loop.between_chunks(seconds)


@jax.jit
def _stacked(feeds: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *feeds)
