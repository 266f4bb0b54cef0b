"""Progress for a run that was started from Python, on one line that a notebook redraws too."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer.core.engine.host import notices
from trainer.core.engine.loop.listeners import ChunkEnded
from trainer.core.engine.runs.outcome import Ended, Started

_WIDTH = 24


class _Bar(logging.Handler):
    """It also shows the run's notices, each on a line of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._steps = 1
        self._drawn = 0
        self._when = 0.0
        self._values: dict[str, float] = {}

    def __call__(self, event: Started | ChunkEnded | Ended) -> None:
        if isinstance(event, Ended):
            return
        if isinstance(event, Started):
            self._steps = event.steps
            notices.say(
                f"Training {event.parameters:,} parameters on {event.devices}, in {event.folder}"
            )
            return
        scores = {
            k: v
            for r in event.records
            for k, v in r.items()
            if k.startswith("eval/") and v is not None
        }
        self._values |= event.losses | dict(list(scores.items())[:3])
        if scores or event.step == self._steps or time.monotonic() - self._when > 0.2:
            done = _WIDTH * event.step // self._steps
            values = "  ".join(f"{name} {value:.4g}" for name, value in self._values.items())
            line = f"[{'#' * done:<{_WIDTH}}] {event.step:,}/{self._steps:,}  {values}"
            print(f"\r{line:<{self._drawn}}", end="", file=sys.stderr, flush=True)
            self._drawn = len(line)
            self._when = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            self.end_line()
            print(record.getMessage(), file=sys.stderr)

    def end_line(self) -> None:
        if self._drawn:
            print(file=sys.stderr)
        self._drawn = 0


@contextmanager
def progress_bar() -> Iterator[Callable[[Started | ChunkEnded | Ended], None]]:
    bar = _Bar()
    level = notices.logger.level
    notices.logger.addHandler(bar)
    notices.logger.setLevel(logging.INFO)
    try:
        yield bar
    finally:
        bar.end_line()
        notices.logger.removeHandler(bar)
        notices.logger.setLevel(level)
