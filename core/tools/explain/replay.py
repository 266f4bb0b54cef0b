"""Taking a stored run's steps again, from the checkpoint before them. Nothing is written."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import jax
import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.assembly.amending import on_fewer_devices, with_device_count
from trainer.core.engine.assembly.cadence import Cadence
from trainer.core.engine.assembly.settings import start_jax
from trainer.core.engine.host import notices
from trainer.core.engine.loop.chunks import Chunks
from trainer.core.engine.loop.layers import Probe
from trainer.core.engine.loop.progress import Progress, Record
from trainer.core.engine.loop.rewinding import Skips, passed_over
from trainer.core.engine.protocols.spec import Batch
from trainer.core.engine.restoring.state import state_at
from trainer.core.engine.runs.building import build
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.metadata import Rewind
from trainer.core.engine.storage.stored import StoredRun

LEAD = 8  # So many steps before the one in question are looked at too.
_SAMPLES = 5
_QUICK = 1000


class Look(NamedTuple):
    """What a step's batch gives with the weights before that step.

    Attributes:
        control: The loss that those weights have on an ordinary batch.
        parameters: The statistics of each, in the order in which they are used.
    """

    step: int
    loss: float
    control: float
    parameters: list[Record]


def start_for(stored: StoredRun, step: int) -> Checkpoint | None:
    """The checkpoint from which to replay `step`, or None for the run's first weights."""
    since = stored.metadata.since
    undone = stored.metadata.rewinds[len(_rewinds_before(stored, step)) :]
    step = min([step, *(each.first for each in undone)])
    start = next(stored.folder.sound_before(step - LEAD), None)
    if start is None and (since or step > _QUICK):
        start = next(stored.folder.sound_before(step), None)
    if start is None and since:
        raise InputError(
            f"Step {step} cannot be replayed: the recipe was changed at step {since}, and no "
            "checkpoint lies between the two."
        )
    return start


class Replay:
    """A run on its way to one `step`.

    Attributes:
        losses: Each loss of the last step taken.
        records: The history that the replay has made.
    """

    def __init__(self, stored: StoredRun, step: int) -> None:
        start_jax(stored.recipe, stored)
        recipe = with_device_count(on_fewer_devices(stored.recipe), stored)
        self.run = run = build(recipe, stored)
        self.learner = run.learner
        self.step = step
        self.start = stored.folder.retrying(partial(self._restore, stored))
        self.progress = Progress(**self.start.progress) if self.start else Progress()
        run.feed.go_on_from(self.progress.step, self.progress.position)
        self.skips = Skips(run.settings.skip_steps, _rewinds_before(stored, step))
        self.records: list[Record] = []
        self.losses: dict[str, float] = {}
        self._stepper = run.programs.compile_stepper()
        self._probe = Probe(self.learner, run.programs.compile_other)

    def _restore(self, stored: StoredRun) -> Checkpoint | None:
        start = start_for(stored, self.step)
        self.state = state_at(self.run, start)
        return start

    def approach(self, name: str) -> tuple[Look, list[Look]]:
        """Stop just before the step. Gives an ordinary look, and those up to and at the step."""
        self.advance(self.step - 1 - LEAD)
        feeds = [self.run.feed.sample(n * 7) for n in range(_SAMPLES)]
        samples = [self._probe(self.state, feed) for feed in feeds]
        losses = [np.nan_to_num(each[name], nan=math.inf) for each, _ in samples]
        middle = int(np.argsort(losses)[_SAMPLES // 2])
        usual = [_median(each) for each in zip(*(each for _, each in samples), strict=True)]
        ordinary = Look(self.progress.step, losses[middle], losses[middle], usual)
        return ordinary, list(self._looks(name, feeds[middle]))

    def _looks(self, name: str, control: Batch) -> Iterator[Look]:
        ordinary_step = np.int32(self.progress.step)
        for step in range(self.progress.step + 1, self.step + 1):
            self.advance(step - 1)
            if step not in self.skips or step == self.step:
                feed = self.run.feed.take(step - 1, 1)
                state = self.learner.rollouts.on_host(self.state, step - 1, feed)
                losses, parameters = self._probe(state, feed)
                number = jax.device_put(ordinary_step, self.state.step.sharding)
                controls, _ = self._probe(self.state._replace(step=number), control)
                yield Look(step, losses[name], controls[name], parameters)

    def advance(self, until: int) -> None:
        progress = self.progress
        cadence = self.run.settings.cadence
        cadence = Cadence(
            cadence.steps, cadence.log_every, stop_at=until, collect_every=cadence.collect_every
        )
        feed = self.run.feed
        chunks = Chunks(feed, cadence, math.inf, lambda: self.skips.edges)
        start = progress.step
        with notices.progress("Replaying", max(until - start, 1)) as done:
            while progress.step < cadence.end:
                chunk = chunks.after(progress.step)
                if progress.step + 1 in self.skips:
                    self.state, metrics = passed_over(self.state, chunk.length)
                else:
                    state = self.learner.rollouts.on_host(self.state, progress.step, chunk.batches)
                    wait = self._stepper.start(
                        {0: state}, chunk.batches, chunk.is_logged, chunk.length
                    )
                    self.state, metrics = wait()[0]
                    chunks.resize(1, 0)
                metrics = metrics._replace(square_gains={})
                self.records += progress.absorb(metrics, chunk.is_logged[: chunk.length], {})
                sums = {name: rows[-1].astype(float) for name, rows in metrics.sums.items()}
                self.losses = {
                    name: total / (weight or 1) for name, (total, weight) in sums.items()
                }
                done(progress.step - start)


def _rewinds_before(stored: StoredRun, step: int) -> list[Rewind]:
    """Those that were in force when the step was last trained on."""
    rewinds = stored.metadata.rewinds
    undoing = [number for number, each in enumerate(rewinds) if each.step == step]
    undoing += [number for number, each in enumerate(rewinds) if each.first <= step <= each.last]
    return rewinds[: undoing[0]] if undoing else rewinds


def _median(records: tuple[Record, ...]) -> Record:
    norms = [record["grad_norm"] for record in records if record["grad_norm"] is not None]
    return records[0] | {"grad_norm": median(norms) if norms else None}
