"""One process's part in a sweep: it trains whatever has not ended and no other worker holds."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trainer.config.errors import DivergedError
from trainer.core.host import notices
from trainer.core.loop.loop import ChunkEnded
from trainer.core.runs.launch import launch
from trainer.core.runs.ranking import Ranking
from trainer.core.runs.training import Controls
from trainer.core.storage.history import read_history
from trainer.core.sweeps.fusing import train_fused
from trainer.core.sweeps.grouping import Lane
from trainer.core.sweeps.trials import Entry, Sweep

Work = list[Lane] | Entry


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
        self._sweep, self._controls, self._ranking, self._total = sweep, controls, ranking, total
        self._rows: dict[str, Standing] = {}
        self._tried: set[str] = set()
        self._shown = 0.0

    def work(self, known: Callable[[], list[Work]], more: Callable[[], bool]) -> None:
        """Train the `known` work, asking for `more` when none is free. Raises Signalled."""
        is_waiting = False
        while True:
            left = [each for each in known() if sum(map(self._is_open, _entries(each)))]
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

    def _is_open(self, entry: Entry) -> bool:
        """One that this worker has left unfinished has run out of time."""
        row = self._rows.get(entry.name)
        if row is None or (row.state in ("waiting", "running") and entry.name not in self._tried):
            row = self._look(entry)
            if row.state != "waiting":
                notices.say(
                    f"{self._title(entry)} has already "
                    f"{'been ' * (row.state == 'pruned')}{row.state}."
                )
        return row.state == "waiting" and entry.name not in self._tried

    def _take(self, work: Work) -> bool:
        entries = _entries(work)
        with self._sweep.claim([entry.name for entry in entries]) as is_ours:
            if not (is_ours and any(map(self._is_open, entries))):
                return False
            self._tried |= {entry.name for entry in entries}
            controls = replace(self._controls, began=time.monotonic())
            if isinstance(work, Entry):
                signal = self._train(work, controls)
            else:
                signal = train_fused(
                    self._sweep, work, controls, partial(self._watch, is_fused=True)
                )
        if signal:
            raise Signalled(signal)
        return True

    def _train(self, entry: Entry, controls: Controls) -> int | None:
        def watch(event: Any) -> None:
            self._controls.watch(event)
            if isinstance(event, ChunkEnded):
                self._watch(entry, event)

        notices.say(self._title(entry))
        run = entry.run
        try:
            folder = run.folder if run else entry.folder
            ended = launch(
                entry.recipe, self._sweep.source, folder, replace(controls, watch=watch), run
            )
        except DivergedError as error:
            notices.say(str(error))
            return None
        finally:
            self._watch(entry, None)
        if entry.ending == "pruned":
            notices.say(f"Pruned at step {ended.step:,}.")
        return ended.signal

    def _title(self, entry: Entry) -> str:
        return f"Trial {list(self._rows).index(entry.name) + 1} of {self._total}: {entry.name}"

    def _look(self, entry: Entry) -> Standing:
        self._rows[entry.name] = Standing(entry.name, "waiting", 0, None)
        ending = entry.ending
        for record in read_history(entry.folder.history) if ending else ():
            self._note(entry, record["step"], record)
        self._rows[entry.name] = self._rows[entry.name]._replace(state=ending or "waiting")
        return self._rows[entry.name]

    def _note(self, entry: Entry, step: int, record: dict[str, Any]) -> None:
        values = [self._rows[entry.name].value, record.get(self._ranking.key)]
        known = [value for value in values if value is not None]
        pick = (
            (min if self._ranking.mode == "min" else max) if self._ranking.best else lambda v: v[-1]
        )
        self._rows[entry.name] = Standing(
            entry.name, "running", step, pick(known) if known else None
        )

    def _watch(self, entry: Entry, event: ChunkEnded | None, is_fused: bool = False) -> None:
        if event is None:
            self._look(entry)
        for record in (event.records or [{}]) if event else ():
            self._note(entry, event.step if event else 0, record)
        if event is None or (event.step > 1 and time.monotonic() - self._shown > 0.25):
            self._shown, sign = time.monotonic(), 1 if self._ranking.mode == "min" else -1
            rows = sorted(
                sorted(self._rows.values(), key=lambda r: r.name),
                key=lambda r: (r.value is None or r.state == "diverged", sign * (r.value or 0)),
            )
            self._controls.watch(Standings(self._ranking.key, rows, self._total, is_fused))


def _entries(work: Work) -> list[Entry]:
    return [work] if isinstance(work, Entry) else [lane.entry for lane in work]
