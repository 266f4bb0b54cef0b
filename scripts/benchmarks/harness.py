"""Running our command and the peers as processes, in turn, and taking medians."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.cli.process import ALLOCATOR

HERE = Path(__file__).resolve().parent
TRAINER = [sys.executable, "-m", "trainer"]
# What our command sets for itself, which helps the peers too.
_MALLOC = {"GLIBC_TUNABLES": ALLOCATOR}

Row = tuple[str, str, float, float, str]


@dataclass
class Ended:
    """A process that has ended. `peak` and `unmapped` are bytes; the second leaves out files."""

    began: float
    seconds: float
    peak: int
    unmapped: int
    output: str


@dataclass
class Bench:
    folder: Path
    peers: str
    repeats: int

    def process(self, command: list[Any], status: int = 0, **environment: str) -> Ended:
        environment |= {"TRAINER_CACHE": str(self.folder / "cache")}
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            began = time.time()
            child = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                stdout=out,
                stderr=err,
                env=os.environ | environment,
            )
            samples = [0]
            threading.Thread(target=_sample_memory, args=(child.pid, samples), daemon=True).start()
            _, code, usage = os.wait4(child.pid, 0)
            seconds, child.returncode = time.time() - began, os.waitstatus_to_exitcode(code)
            out.seek(0)
            err.seek(0)
            if child.returncode != status:
                sys.exit(f"{command} ended with {child.returncode}:\n{err.read()[-3000:]}")
            return Ended(began, seconds, usage.ru_maxrss * 1024, max(samples), out.read())

    def peer(self, name: str, *arguments: object, **environment: str) -> Ended:
        cache = {
            "JAX_COMPILATION_CACHE_DIR": str(self.folder / "peer-cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return self.process(
            [self.peers, HERE / "peers", name, self.folder, *arguments],
            **_MALLOC,
            **cache,
            **environment,
        )

    def peer_figure(self, name: str, *arguments: object, **environment: str) -> float:
        return json.loads(self.peer(name, *arguments, **environment).output.splitlines()[-1])

    def run(self, recipe: str, *overrides: str) -> tuple[Ended, np.ndarray]:
        """`trainer run`, and the step, time and speed of each record."""
        settings = [f"log.logger={HERE}/plugins.py:Clock", *overrides]
        ended = self.process(
            [*TRAINER, "run", recipe, "--dir", "run", *(f"--set={s}" for s in settings)]
        )
        shutil.rmtree(self.folder / "run")
        return ended, np.array(json.loads((self.folder / "arrivals.json").read_text()))

    def speed(self, recipe: str, *overrides: str) -> float:
        return steps_a_second(self.run(recipe, *overrides)[1])

    def medians(
        self, contenders: Mapping[str, Callable[[], Any]], repeats: int = 0
    ) -> dict[str, Any]:
        """Each contender's median figure, or figures, taking turns so that drift affects all."""
        figures: dict[str, list[Any]] = {name: [] for name in contenders}
        for _ in range(repeats or self.repeats):
            for name, measure in contenders.items():
                figures[name].append(measure())
        for name, values in figures.items():
            print(f"  {name}: {np.array2string(np.array(values).T, precision=3)}", file=sys.stderr)
        return {name: np.median(values, axis=0) for name, values in figures.items()}


def steps_a_second(arrivals: np.ndarray) -> float:
    """The slope of steps against time, after the first fifth."""
    steps, times, _ = arrivals[len(arrivals) // 5 :].T
    return 1 / statistics.linear_regression(steps, times - times[0]).slope


def _sample_memory(pid: int, samples: list[int]) -> None:
    try:
        while True:
            words = Path(f"/proc/{pid}/status").read_text().split()
            samples.append(int(words[words.index("RssAnon:") + 1]) * 1024)
            time.sleep(0.1)
    except (OSError, ValueError):
        return
