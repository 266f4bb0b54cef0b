"""Progress on standard error: live bars on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from trainer.cli import sweeps
from trainer.cli.text import number, tell
from trainer.config.errors import printable
from trainer.core.engine.host.notices import size_text

if TYPE_CHECKING:
    from rich.progress import Progress

    from trainer.core.engine.loop.listeners import ChunkEnded
    from trainer.core.engine.runs.outcome import Started

# Work quicker than this shows no bar, and plain lines about training come no faster.
_PATIENCE = 1.0


def is_training_loss(key: str) -> bool:
    return key.startswith("train/") and key.endswith("/loss")


@contextmanager
def meter(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """A bar for reading or encoding a file, which appears once that has proved slow."""
    shown: list[Any] = []
    last = time.monotonic()

    def update(done: float) -> None:
        nonlocal last
        waited = time.monotonic() - last
        if shown:
            shown[0].update(shown[1], completed=done)
        elif sys.stderr.isatty() and waited > _PATIENCE:
            bar = _bar("{task.percentage:>3.0f}%")
            shown.extend([bar, bar.add_task(printable(label), total=total)])
        elif waited > 10 * _PATIENCE:
            last = time.monotonic()
            tell(f"{label}: {done / total:.0%}")

    try:
        yield update
    finally:
        if shown:
            shown[0].stop()


class TrainingDisplay:
    """Shows the events of one run after another."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._steps = 0
        self._last_line = 0.0
        self._latest: dict[str, Any] = {}
        self._standings: Any = None

    def __enter__(self) -> "TrainingDisplay":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def __call__(self, event: Any) -> None:
        from trainer.core.engine.loop.listeners import ChunkEnded
        from trainer.core.engine.runs.outcome import Started
        from trainer.core.tools.sweeps.worker import Standings

        if isinstance(event, Standings):
            self._stand(event)
        elif isinstance(event, Started):
            self._start(event)
        elif isinstance(event, ChunkEnded):
            self._advance(event)

    def _advance(self, event: "ChunkEnded") -> None:
        for record in event.records:
            self._latest |= record
            scores = [
                f"{key} {number(value)}" for key, value in record.items() if key.startswith("eval/")
            ]
            due = time.monotonic() - self._last_line > _PATIENCE or record["step"] == self._steps
            losses = {k.removeprefix("train/"): v for k, v in record.items() if is_training_loss(k)}
            trains = losses and not self._bar
            if (scores and not (self._bar and self._standings)) or (trains and due):
                self._last_line = time.monotonic()
                where = f"step {record['step']:>{len(str(self._steps))}}/{self._steps}"
                status = [self._status(losses)] if trains else []
                tell("  ".join([where, *status, *scores]))
        if self._bar and event.losses:
            task = self._bar.task_ids[0]
            self._bar.update(
                task,
                completed=event.step,
                description="training",
                status=self._status(event.losses),
            )

    def _start(self, event: "Started") -> None:
        self.__exit__()
        self._steps = event.steps
        self._latest = {}
        start = f" from step {event.step:,}" if event.step else ""
        tell(
            f"Training {event.parameters:,} parameters{start} to step {event.steps:,} on "
            f"{event.devices}, in {event.folder}"
        )
        if sys.stderr.isatty():
            self._bar = _bar("{task.completed}/{task.total}  {task.fields[status]}")
            self._bar.add_task("compiling", total=event.steps, completed=event.step, status="")
            self._bar.above = self._table  # type: ignore[attr-defined]

    def _stand(self, standings: Any) -> None:
        """A sweep's trials: a live table on a terminal, and elsewhere a line now and then."""
        was_fused = self._standings is not None and self._standings.is_fused
        self._standings = standings
        best = standings.rows[0]
        if standings.is_fused and sys.stderr.isatty() and not (self._bar and was_fused):
            self.__exit__()
            self._bar = _bar("")
            self._bar.above = self._table  # type: ignore[attr-defined]
        elif (
            standings.is_fused
            and not self._bar
            and time.monotonic() - self._last_line > 5 * _PATIENCE
        ):
            self._last_line = time.monotonic()
            tell(
                f"{sweeps.summary(standings)}; best {standings.metric} {number(best.value)} in "
                f"{best.name}"
            )

    def _table(self) -> list[Any]:
        return [sweeps.table(self._standings)] if self._standings else []

    def _status(self, losses: dict[str, Any]) -> str:
        parts = [f"{name} {number(loss)}" for name, loss in losses.items()]
        if (rate := self._latest.get("train/learning_rate")) is not None:
            parts.append(f"lr {rate:.3g}")
        for unit in ("tokens", "examples"):
            if speed := self._latest.get(f"train/{unit}_per_second"):
                parts.append(f"{speed:,.0f} {unit}/s")
                break
        if share := self._latest.get("train/mfu"):
            parts.append(f"MFU {share:.0%}")
        if memory := self._latest.get("train/peak_memory"):
            parts.append(f"peak {size_text(memory)}")
        return "  ".join(parts)


def _bar(text: str) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    class Bar(Progress):
        above: Callable[[], list[Any]] = staticmethod(list)

        def get_renderables(self) -> Iterator[Any]:
            yield from self.above()
            yield from super().get_renderables()

    bar = Bar(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TextColumn(text, markup=False),
        TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.start()
    return bar
