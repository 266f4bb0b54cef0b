"""Progress on standard error: live bars on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from trainer.config.errors import printable
from trainer.core.engine.host import notices

if TYPE_CHECKING:
    from rich.progress import Progress

    from trainer.core.engine.loop.listeners import ChunkEnded
    from trainer.core.engine.runs.outcome import Started
    from trainer.core.tools.sweeps.worker import Standings

# Work quicker than this shows no bar, and plain lines about training come no faster.
_PATIENCE = 1.0
_MOST_TRIALS = 12
_BESIDE_THE_STATUS = 30  # Columns for the label, a short bar and the time left.


def tell(message: str, label: str = "", end: str = "\n") -> None:
    """A line on standard error, which a live bar takes over while it runs."""
    with suppress(OSError):  # A closed terminal or pipe must not end a run.
        print(label + printable(message), end=end, file=sys.stderr, flush=True)


def number(value: Any) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else f"{value:,}"


@contextmanager
def showing_notices(show: Callable[[str], None] = tell) -> Iterator[None]:
    """Show what the core says meanwhile, and the progress of its slow work."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    logger = notices.logger
    level, propagates = logger.level, logger.propagate
    token = notices.meter.set(_meter)
    logger.addHandler(handler := Handler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
        notices.meter.reset(token)


@contextmanager
def _meter(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """A bar for reading or encoding a file, which appears once that has proved slow."""
    bar = None
    last = time.monotonic()

    def update(done: float) -> None:
        nonlocal bar, last
        waited = time.monotonic() - last
        if bar:
            bar.update(bar.task_ids[0], completed=done)
        elif sys.stderr.isatty() and waited > _PATIENCE:
            bar = _bar("{task.percentage:>3.0f}%")
            bar.add_task(printable(label), total=total)
        elif waited > 10 * _PATIENCE:
            last = time.monotonic()
            tell(f"{label}: {done / total:.0%}")

    try:
        yield update
    finally:
        if bar:
            bar.stop()


class TrainingDisplay:
    """Shows the events of one run after another.

    Args:
        redraws: Whether each plain line replaces the last, as a notebook allows.
    """

    def __init__(self, redraws: bool = False) -> None:
        self._redraws = redraws
        self._drawn = 0
        self._bar: Progress | None = None
        self._last_line = 0.0
        self._latest: dict[str, Any] = {}
        self._standings: Standings | None = None

    def __enter__(self) -> "TrainingDisplay":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
        self._end_line()

    def __call__(self, event: Any) -> None:
        from trainer.core.engine.loop.listeners import ChunkEnded
        from trainer.core.engine.runs.outcome import Ended, Started

        if isinstance(event, Started):
            self._start(event)
        elif isinstance(event, ChunkEnded):
            self._advance(event)
        elif not isinstance(event, Ended):
            self._stand(event)

    def say(self, message: str) -> None:
        self._end_line()
        tell(message)

    def _end_line(self) -> None:
        if self._drawn:
            tell("")
        self._drawn = 0

    def _start(self, event: "Started") -> None:
        self.__exit__()
        self._run = event
        self._latest = {}
        start = f" from step {event.step:,}" if event.step else ""
        tell(
            f"Training {event.parameters:,} parameters{start} to step {event.steps:,} on "
            f"{event.devices}, in {event.folder}"
        )
        if sys.stderr.isatty():
            self._bar = _bar("{task.fields[status]}", self._table)
            self._bar.add_task("compiling", total=event.steps, completed=event.step, status="")

    def _advance(self, event: "ChunkEnded") -> None:
        for record in event.records:
            self._latest |= record
            if not (self._redraws or (self._bar and self._standings)):
                self._print(record)
        self._latest |= {f"train/{name}": loss for name, loss in event.losses.items()}
        status = [f"{event.step:,}/{self._run.steps:,}", *self._status(self._run.metric)]
        if self._bar:
            while (
                status[2:] and len("  ".join(status)) + _BESIDE_THE_STATUS > self._bar.console.width
            ):
                status.pop()
            shown = {"description": "training", "status": printable("  ".join(status))}
            self._bar.update(self._bar.task_ids[0], completed=event.step, **shown)  # type: ignore[arg-type]
        elif self._redraws and self._is_due(event.step):
            line = f"step {'  '.join(status)}"
            tell(line.ljust(self._drawn), "\r", end="")
            self._drawn = len(line)
            self._last_line = time.monotonic()

    def _print(self, record: dict[str, Any]) -> None:
        """Every evaluation gets a line. Where there is no bar, so does training now and then."""
        others = tuple(f"eval/{name}/" for name in self._run.also)
        scores = [
            f"{key} {number(value)}"
            for key, value in record.items()
            if key.startswith("eval/") and (key == self._run.metric or not key.startswith(others))
        ]
        trains = not self._bar and any(key.startswith("train/") for key in record)
        if scores or (trains and self._is_due(record["step"])):
            self._last_line = time.monotonic()
            steps = self._run.steps
            where = f"step {record['step']:>{len(str(steps))}}/{steps}"
            tell("  ".join([where, *(self._status() if trains else ()), *scores]))

    def _is_due(self, step: int) -> bool:
        return time.monotonic() - self._last_line > _PATIENCE or step == self._run.steps

    def _status(self, metric: str | None = None) -> list[str]:
        """What matters most comes first, as a narrow terminal loses the rest."""
        latest = self._latest
        figures = [key for key in self._run.figures if key in latest]
        figures = figures or [key for key in latest if is_training_loss(key)]
        figures += [metric] if metric in latest else []
        parts = [f"{key.removeprefix('train/')} {number(latest[key])}" for key in figures]
        for unit in ("tokens", "examples"):
            if speed := latest.get(f"train/{unit}_per_second"):
                parts.append(f"{speed:,.0f} {unit}/s")
                break
        if (rate := latest.get("train/learning_rate")) is not None:
            parts.append(f"lr {rate:.3g}")
        if share := latest.get("train/mfu"):
            parts.append(f"MFU {share:.0%}")
        if memory := latest.get("train/peak_memory"):
            parts.append(f"peak {notices.size_text(memory)}")
        return parts

    def _stand(self, standings: "Standings") -> None:
        """A sweep's trials: a live table on a terminal, and elsewhere a line now and then."""
        was_fused = self._standings is not None and self._standings.is_fused
        self._standings = standings
        best = standings.rows[0]
        is_due = time.monotonic() - self._last_line > 5 * _PATIENCE
        if standings.is_fused and sys.stderr.isatty() and not (self._bar and was_fused):
            self.__exit__()
            self._bar = _bar("", self._table)
        elif standings.is_fused and not self._bar and is_due:
            self._last_line = time.monotonic()
            leader = f"best {standings.metric} {number(best.value)} in {best.name}"
            tell(f"{_summary(standings)}; {leader}")

    def _table(self) -> Iterator[Any]:
        """The best trials, and always one that is running."""
        from rich import box
        from rich.table import Table
        from rich.text import Text

        if not (standings := self._standings):
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("trial")
        table.add_column("state", no_wrap=True)
        for name in ("step", standings.metric):
            table.add_column(Text(printable(name)), justify="right", no_wrap=True)
        running = [row for row in standings.rows if row.state == "running"]
        for row in dict.fromkeys([*standings.rows[:_MOST_TRIALS], *running[:1]]):
            trial = Text(printable(row.name), no_wrap=True)
            table.add_row(trial, row.state, f"{row.step:,}", number(row.value))
        yield table
        yield _summary(standings)


def is_training_loss(key: str) -> bool:
    return key.startswith("train/") and key.endswith("/loss")


def _summary(standings: "Standings") -> str:
    counts = Counter(row.state for row in standings.rows)
    counts["waiting"] += standings.total - len(standings.rows)
    step = min((row.step for row in standings.rows if row.state == "running"), default=None)
    states = ", ".join(f"{count} {state}" for state, count in counts.items() if count > 0)
    return states if step is None else f"step {step:,}: {states}"


def _bar(text: str, above: Callable[[], Any] = list) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    class Bar(Progress):
        def get_renderables(self) -> Iterator[Any]:
            yield from above()
            yield from super().get_renderables()

    bar = Bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn(text, markup=False),
        TimeRemainingColumn(compact=True),
        console=Console(stderr=True, highlight=False),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.start()
    return bar
