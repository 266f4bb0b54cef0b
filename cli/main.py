"""The `trainer` process: signals before training starts, and how it ends."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from trainer.cli import process

BEGAN = time.monotonic()


def main() -> NoReturn:
    _fill_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    process.restart_with_tuned_allocator()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _leave_on_signal)
    threading.Thread(target=_watch_signals, args=[_signal_pipe()], daemon=True).start()
    process.prepare()
    from trainer.cli.app import app

    try:
        app(obj=BEGAN)
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        _leave(end.code if isinstance(end.code, int) else int(end.code is not None), tidy=True)
    except BaseException:
        traceback.print_exc()
    _leave(1, tidy=True)


def _fill_closed_streams() -> None:
    """Otherwise the next file to be opened, perhaps a run's, would get what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def _leave_on_signal(number: int, frame: FrameType | None) -> None:
    """Outside the training loop there is nothing to save, and every write is atomic."""
    _leave(128 + number)


def _signal_pipe() -> int:
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    return reading


def _watch_signals(pipe: int) -> None:
    """Python runs handlers only between calls into XLA, but writes to this pipe at once."""
    terminals = [stream for stream in (1, 2) if os.isatty(stream)]
    stopping = False
    while number := os.read(pipe, 1)[0]:
        if number == signal.SIGINT and stopping:
            _leave(128 + signal.SIGINT)
        stopping = True
        for stream in terminals:
            if not os.isatty(stream):  # It has been closed, and every write to it would fail.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def _leave(status: int, tidy: bool = False) -> NoReturn:
    """End the process without waiting for an abandoned compilation, or for a peer that has died."""
    with suppress(OSError, ValueError, RuntimeError):
        if tidy:
            sys.stdout.flush()
            sys.stderr.flush()
            if cluster := sys.modules.get("trainer.core.engine.devices.cluster"):
                cluster.leave()
            if status == 0:
                atexit._run_exitfuncs()  # Such as those of a user's logger.
        elif os.isatty(2):
            os.write(2, b"\x1b[?25h\n")  # The progress display may have hidden the cursor.
    os._exit(status)
