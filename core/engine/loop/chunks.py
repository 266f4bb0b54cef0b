"""Cutting a run into chunks: steps that the devices take without coming back to the host."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trainer.core.engine.assembly.cadence import Cadence
from trainer.core.engine.assembly.feed import Feed, StackedFeed
from trainer.core.engine.devices import cluster
from trainer.core.engine.protocols.spec import Batch


class Chunk(NamedTuple):
    """The `length` steps that follow `start` earlier ones. Its arrays have the feed's capacity."""

    start: int
    length: int
    batches: Batch
    is_logged: np.ndarray


class Chunks:
    """A chunk takes about `seconds`, and ends at any step where the host needs the state.

    Args:
        edges: Gives other steps at which a chunk ends, such as where another run stands.
    """

    def __init__(
        self,
        feed: Feed | StackedFeed,
        cadence: Cadence,
        seconds: float,
        edges: Callable[[], list[int]],
    ) -> None:
        self._feed = feed
        self._cadence = cadence
        self._seconds = seconds
        self._edges = edges
        self._most_steps = 1
        self._next: Chunk | None = None

    def after(self, step: int) -> Chunk:
        chunk = self._next
        self._next = None
        return chunk if chunk and chunk.start == step else self._read(step)

    def prefetch(self, step: int) -> None:
        """Do the work of `after` early. An error comes again there, when it costs no steps."""
        if step < self._cadence.end:
            with suppress(Exception):
                self._next = self._read(step)

    def resize(self, seconds_a_step: float, timeout: float) -> None:
        """Size the coming chunks by the last one's speed on the slowest process."""
        (slowest,) = cluster.greatest([seconds_a_step], timeout)
        most = min(8 * self._most_steps, self._feed.capacity)
        self._most_steps = int(np.clip(self._seconds / slowest, 1, most))

    def _read(self, step: int) -> Chunk:
        until_edges = [edge - step for edge in self._edges() if edge > step]
        count = min(self._most_steps, self._cadence.until_pause(step), *until_edges)
        is_logged = self._cadence.logs(step + 1 + np.arange(self._feed.capacity))
        return Chunk(step, count, self._feed.take(step, count), is_logged)
