"""The examples of a step's batch, each with its own loss, as the user knows them."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from trainer.core.engine.data.sources import origins_of
from trainer.core.engine.learner import probe
from trainer.core.engine.loop.layers import first_batch
from trainer.core.engine.protocols.data import Arrays, Origin
from trainer.core.tools.explain.replay import Replay

_HELD_OUT_BATCHES = 64
_HUGE = 100  # Times the largest value of an ordinary example.


class Example(NamedTuple):
    """`flaw` says where its arrays hold an odd value, and which, if they do."""

    origin: Origin
    loss: float
    flaw: tuple[str, float] | None

    @property
    def is_spoilt(self) -> bool:
        return self.flaw is not None and not np.isfinite(self.flaw[1])


def ranked_examples(replay: Replay, prefix: str) -> list[Example]:
    """Those of the coming step, the worst first. A task that makes its own batches has none."""
    data = replay.run.data
    feed = replay.run.feed
    if data.train is None:
        return []
    batch = jax.device_get(first_batch(feed.take(replay.step - 1, 1)))
    return _ranked(replay, prefix, batch, feed.origins(replay.step - 1))


def ranked_held_out(replay: Replay, prefix: str) -> list[Example]:
    """As many as would be trained on in some dozens of steps."""
    data = replay.run.data
    if not (data.train and data.heldout):
        return []
    rows = np.arange(min(len(data.heldout), _HELD_OUT_BATCHES * replay.run.feed.batch_size))
    return _ranked(replay, prefix, data.heldout[rows], origins_of(data.heldout, rows))


def _ranked(replay: Replay, prefix: str, batch: Arrays, found: list[list[Origin]]) -> list[Example]:
    pairs = [
        (origin, origin.arrays or {name: array[row : row + 1] for name, array in batch.items()})
        for row, origins in enumerate(found)
        for origin in origins
    ]
    alone = {name: np.concatenate([arrays[name] for _, arrays in pairs]) for name in batch}
    try:
        losses = jax.jit(partial(probe.example_losses, replay.learner, prefix))(replay.state, alone)
    except (TypeError, ValueError, IndexError, AssertionError):  # It needs whole batches.
        losses = np.zeros(len(pairs))
    examples = {
        (origin.position, loss if np.isfinite(loss) else None): Example(origin, loss, flaw)
        for (origin, _), loss, flaw in zip(pairs, losses.tolist(), _flaws(alone), strict=True)
    }
    return sorted(examples.values(), key=_badness, reverse=True)


def _badness(example: Example) -> tuple[bool, bool, float]:
    is_finite = bool(np.isfinite(example.loss))
    return example.is_spoilt, not is_finite, example.loss if is_finite else 0


def _flaws(arrays: Arrays) -> list[tuple[str, float] | None]:
    flaws: list[tuple[str, float] | None] = [None] * len(next(iter(arrays.values())))
    for name, array in arrays.items():
        if array.dtype.kind == "f" and array.size:
            rows = array.reshape(len(array), -1)
            sizes = np.nan_to_num(np.abs(rows), nan=np.inf, posinf=np.inf)
            limit = _HUGE * max(np.median(sizes.max(axis=1)), 1)
            for row in np.flatnonzero(~(sizes.max(axis=1) < limit)):
                place = sizes[row].argmax()
                where = f"{name!r} at position {place}" if rows.shape[1] > 1 else repr(name)
                flaws[row] = where, float(rows[row, place])
    return flaws
