"""Requests to stop: signals and the time limit. The driver answers them between chunks."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from trainer.core.engine.devices import cluster
from trainer.core.engine.host.background import Result, in_background


class Cause(NamedTuple):
    """Why a run stops before its end. A signal's number counts for more than the time."""

    signal: int = 0
    out_of_time: bool = False


class Interrupted(Exception):
    """Work was abandoned because the run was asked to stop."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class Stop:
    """Whether the run should stop, and why.

    Args:
        deadline: The `time.monotonic()` at which the run's time is up.
        timeout: The seconds to wait for other processes when agreeing.
    """

    def __init__(self, deadline: float | None = None, timeout: float = 120) -> None:
        self.timeout = timeout
        self._deadline = deadline
        self.signal = 0
        self.is_forced = False  # By a second Ctrl-C, after which nothing more is saved.

    def check(self) -> None:
        """Raise Interrupted, on every process, if any has a reason to stop."""
        if any(cause := self._agree(False)[1]):
            raise Interrupted(cause)

    def _agree(self, is_waiting: bool) -> tuple[bool, Cause]:
        """Whether any process is waiting, and the reason to stop that any has."""
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        waiting, number, late = cluster.greatest([is_waiting, self.signal, is_late], self.timeout)
        return bool(waiting), Cause(int(number), bool(late))

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take SIGINT, SIGTERM and SIGHUP to mean stop. A second Ctrl-C is KeyboardInterrupt."""

        def note(number: int, frame: FrameType | None) -> None:
            if number == signal.SIGINT and self.signal:
                self.is_forced = True
                raise KeyboardInterrupt
            self.signal = self.signal or number

        # Python lets only the main thread handle signals.
        on_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if on_main else []
        if on_main and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Not under nohup.
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def abandonable(self, work: Callable[[], Result]) -> Result:
        """The result of `work`, such as compiling, which a request to stop leaves behind."""
        result: Future[Result] = in_background(work)
        while True:
            waiting, cause = self._agree(bool(wait([result], timeout=0.05).not_done))
            if not waiting:
                return result.result()
            if any(cause):
                raise Interrupted(cause)
