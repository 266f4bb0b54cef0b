"""Processes that compile side by side, and are then timed one at a time.

Each job holds a shared lock on one file from its start. When it is warm it asks for that lock
alone, which it gets once every other job has asked too, or has ended.
"""

import fcntl
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any


class Failure(Exception):
    pass


@dataclass
class Jobs:
    """They run in `folder` until `deadline`, and their figures and failures are kept by name."""

    folder: Path
    deadline: float
    environment: dict[str, str]
    figures: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    def output(self, *command: object, lock: int | None = None, **variables: str) -> str:
        """What a command prints. It starts with an empty cache, as on a new machine."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise Failure("no time was left")
        variables |= {"TRAINER_CACHE": tempfile.mkdtemp(dir=self.folder)}
        if lock is not None:
            variables["BENCHMARK_LOCK"] = str(lock)
        child = subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            pass_fds=[] if lock is None else [lock],
            process_group=0,
        )
        try:
            out, err = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            raise Failure(f"ran out of time\n{child.communicate()[1][-2000:]}") from None
        if child.returncode:
            raise Failure(f"ended with status {child.returncode}\n{out[-2000:]}{err[-2000:]}")
        return out

    def side_by_side(self, works: Mapping[str, Callable[[], Any]], width: int = 0) -> None:
        def attempt(name: str) -> None:
            try:
                self.figures[name] = works[name]()
            except Failure as failure:
                self.failures[name] = str(failure)

        with ThreadPoolExecutor(width or min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(attempt, works))

    def in_turn(self, commands: Mapping[str, list[Any]]) -> None:
        """Each command's figure is the last line that it prints."""

        def figure(command: list[Any], lock: Any) -> float:
            with lock:
                return json.loads(self.output(*command, lock=lock.fileno()).splitlines()[-1])

        with ExitStack() as held:
            works = {}
            for name, command in commands.items():
                lock = held.enter_context((self.folder / "lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_SH)
                works[name] = partial(figure, command, lock)
            self.side_by_side(works, len(works))
