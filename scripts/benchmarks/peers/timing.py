"""The rate of a piece of work."""

import fcntl
import os
import time
from collections.abc import Callable
from typing import Any


def wait_for_turn() -> None:
    """Among the jobs of ../jobs.py, have the machine alone from now until this process ends."""
    if lock := os.environ.get("BENCHMARK_LOCK"):
        fcntl.flock(int(lock), fcntl.LOCK_EX)


def rate(work: Callable[[], Any], count: float, seconds: float = 3) -> float:
    """How many a second, where each call of `work` does `count`. The first calls warm up."""
    work()
    wait_for_turn()
    work()
    calls, began = 0, time.perf_counter()
    while calls < 2 or time.perf_counter() - began < seconds:
        work()
        calls += 1
    return calls * count / (time.perf_counter() - began)
