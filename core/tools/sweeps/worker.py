"""One process's part in a sweep: it trains whatever has not ended and no other worker holds."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from trainer.config.errors import DivergedError
from trainer.core.engine.host import notices
from trainer.core.engine.loop.listeners import ChunkEnded
from trainer.core.engine.runs.launch import launch
from trainer.core.engine.runs.outcome import Controls, Ended
from trainer.core.tools.sweeps.fusing import train_fused
from trainer.core.tools.sweeps.grouping import Lane
from trainer.core.tools.sweeps.scores import Ranking, RunSummary
from trainer.core.tools.sweeps.trials import Sweep, Trial

Work = list[Lane] | Trial


class Standing(NamedTuple):
    name: str
    state: str
    step: int
    value: float | None


class Standings(NamedTuple):
    """How the sweep's trials stand, the best first. `is_fused` if no one run is being shown."""

    metric: str
    rows: list[Standing]
    total: int
    is_fused: bool


class Signalled(Exception):
    pass


class Worker:
    def __init__(self, sweep: Sweep, controls: Controls, ranking: Ranking, total: int) -> None:
        self._sweep = sweep
        self._controls = controls
        self._ranking = ranking
        self._total = total
        self._rows: dict[str, Standing] = {}
        self._tried: set[str] = set()
        self._shown = 0.0

    def work(self, known: Callable[[], list[Work]], more: Callable[[], bool]) -> None:
        """Train the `known` work, asking for `more` when none is free. Raises Signalled."""
        is_waiting = False
        while True:
            left = [each for each in known() if sum(map(self._is_open, _trials(each)))]
            if sum(map(self._take, left)) or more():
                is_waiting = False
            elif not left:
                return
            else:
                if not is_waiting:
                    notices.say(
                        "Waiting for other workers, in case one of them leaves a trial unfinished."
                    )
                is_waiting = True
                time.sleep(1)

    def _is_open(self, trial: Trial) -> bool:
        """One that this worker has left unfinished has run out of time."""
        row = self._rows.get(trial.name)
        if row is None or (row.state in ("waiting", "running") and trial.name not in self._tried):
            row = self._look(trial)
            if row.state != "waiting":
                state = "been pruned" if row.state == "pruned" else row.state
                notices.say(f"{self._title(trial)} has already {state}.")
        return row.state == "waiting" and trial.name not in self._tried

    def _take(self, work: Work) -> bool:
        trials = _trials(work)
        with self._sweep.claim([trial.name for trial in trials]) as is_ours:
            if not (is_ours and any(map(self._is_open, trials))):
                return False
            self._tried |= {trial.name for trial in trials}
            controls = replace(self._controls, began=time.monotonic())
            if isinstance(work, Trial):
                signal = self._train(work, controls)
            else:
                signal = train_fused(self._sweep, work, controls, self._watch_fused)
        if signal:
            raise Signalled(signal)
        return True

    def _train(self, trial: Trial, controls: Controls) -> int | None:
        def watch(event: Any) -> None:
            self._controls.watch(event)
            self._watch(trial, event, is_fused=False)

        notices.say(self._title(trial))
        controls = replace(controls, watch=watch)
        try:
            ended = launch(trial.recipe, self._sweep.source, trial.folder, controls, trial.run)
        except DivergedError as error:
            notices.say(str(error))
            return None
        finally:
            self._look(trial)
        if trial.ending == "pruned":
            notices.say(f"Pruned at step {ended.step:,}.")
        return ended.signal

    def _title(self, trial: Trial) -> str:
        return f"Trial {list(self._rows).index(trial.name) + 1} of {self._total}: {trial.name}"

    def _look(self, trial: Trial) -> Standing:
        row = Standing(trial.name, trial.ending or "waiting", 0, None)
        if row.state != "waiting" and (run := RunSummary.read(trial.folder)).history:
            score = run.score(self._ranking)
            row = row._replace(step=run.history[-1]["step"], value=score.value if score else None)
        self._rows[trial.name] = row
        return row

    def _note(self, trial: Trial, step: int, record: dict[str, Any]) -> None:
        points = [(step, self._rows[trial.name].value), (step, record.get(self._ranking.metric))]
        known = [(step, value) for step, value in points if value is not None]
        value = self._ranking.pick(known)[1] if known else None
        self._rows[trial.name] = Standing(trial.name, "running", step, value)

    def _watch_fused(self, trial: Trial, event: object) -> None:
        if isinstance(event, Ended) and event.divergence:
            notices.say(f"{trial.name}: {event.divergence}")
        self._watch(trial, event, is_fused=True)

    def _watch(self, trial: Trial, event: object, is_fused: bool) -> None:
        if isinstance(event, Ended):
            self._look(trial)
            self._show(is_fused)
        elif isinstance(event, ChunkEnded):
            for record in event.records or [{}]:
                self._note(trial, event.step, record)
            if event.step > 1 and time.monotonic() - self._shown > 0.25:
                self._show(is_fused)

    def _show(self, is_fused: bool) -> None:
        def place(row: Standing) -> tuple[bool, float, str]:
            is_last = row.value is None or row.state == "diverged"
            return is_last, self._ranking.cost(row.value or 0), row.name

        self._shown = time.monotonic()
        rows = sorted(self._rows.values(), key=place)
        self._controls.watch(Standings(self._ranking.metric, rows, self._total, is_fused))


def _trials(work: Work) -> list[Trial]:
    return [work] if isinstance(work, Trial) else [lane.trial for lane in work]
