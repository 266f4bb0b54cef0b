"""Requests to stop: signals and the time limit. The driver answers them between chunks."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from types import FrameType

from trainer.core.engine.devices import cluster
from trainer.core.engine.host.background import Result, in_background

OUT_OF_TIME = 0.5  # Below every signal's number, so that a signal wins when both apply.


class Interrupted(Exception):
    """Work was abandoned because the run was asked to stop."""

    def __init__(self, cause: float) -> None:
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

    @property
    def cause(self) -> float:
        """This process's reason to stop: a signal's number, OUT_OF_TIME, or 0 for none."""
        late = self._deadline is not None and time.monotonic() >= self._deadline
        return self.signal or (OUT_OF_TIME if late else 0)

    def check(self) -> None:
        """Raise Interrupted, on every process, if any has a reason to stop."""
        (cause,) = cluster.greatest([self.cause], self.timeout)
        if cause:
            raise Interrupted(cause)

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
            waiting = bool(wait([result], timeout=0.05).not_done)
            waiting, cause = cluster.greatest([waiting, self.cause], self.timeout)  # type: ignore[assignment]
            if not waiting:
                return result.result()
            if cause:
                raise Interrupted(cause)
