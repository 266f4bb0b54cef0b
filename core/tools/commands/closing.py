"""Explaining a run that has just gone wrong, if that takes only a moment."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trainer.config.errors import DivergedError
from trainer.core.engine.devices import cluster
from trainer.core.engine.host import notices
from trainer.core.engine.loop import diagnostics
from trainer.core.engine.loop.listeners import ChunkEnded
from trainer.core.engine.runs.outcome import Controls, Outcome
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.commands.explain import explain_run, step_of_trouble
from trainer.core.tools.explain.replay import LEAD, start_for

_PATIENCE = 30


def with_diagnosis(
    launch: Callable[[Controls], Outcome], folder: RunFolder, controls: Controls
) -> Outcome:
    """The launch's outcome or its divergence, with the cause of any trouble put first."""
    times: list[tuple[int, float]] = []

    def watch(event: object) -> None:
        if isinstance(event, ChunkEnded):
            times[1:] = [(event.step, time.monotonic())]
        controls.watch(event)

    def cause() -> list[str]:
        steps, seconds = np.subtract(times[-1], times[0]) if times else (0, 0)
        return _cause(folder, seconds / max(steps, 1))

    try:
        ended = launch(replace(controls, watch=watch))
    except DivergedError as error:
        problems = error.problems  # Its traceback holds the run's state, which can now go.
    else:
        has_failed = any(diagnostics.NO_BETTER in doubt for doubt in ended.doubts)
        return replace(ended, doubts=[*cause(), *ended.doubts]) if has_failed else ended
    raise DivergedError(*cause(), *problems)


def _cause(folder: RunFolder, seconds_a_step: float) -> list[str]:
    if not cluster.is_alone():
        return []
    with suppress(Exception), notices.hushed():  # Nothing may hide how the run has ended.
        run = StoredRun.open(folder.path)
        step = step_of_trouble(run)
        start = start_for(run, step)
        steps = step - (start.step if start else 0) + 3 * LEAD
        if steps * seconds_a_step < _PATIENCE:
            found = explain_run(folder.path)
            if found["cause"] != "none":
                return [f"At step {found['step']}: {found['finding']}", found["advice"]]
    return []
