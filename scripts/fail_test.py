"""Fail a start, its saves, a resume, a fork and a change of recipe at each file operation in turn.

    python scripts/fail_test.py

Each operation is failed in two ways. For a kill, the folder is copied as it stands just before the
operation. For an error, the command is given again and that operation raises. Either way, the
folder must then come to the digest, history, best step and checkpoints of a run that had no fault.
"""

import errno
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import trainer
from trainer.cli import process
from trainer.core.tools.commands.inspect import inspect_run

RECIPE = """
run = { steps = 6, batch_size = 4 }
data = { path = "points.npz" }
model = { kind = "net.py:make" }
task = { kind = "classification" }
optimizer = { kind = "sgd", learning_rate = 0.1 }
eval = { every = 2, metric = "loss", mode = "max" }
checkpoint = { keep = 1 }
log = { every = 1 }
"""
NET = "from flax import nnx\ndef make(rngs): return nnx.Linear(2, 2, rngs=rngs)\n"
CHANGE = {"eval.metric": "accuracy", "checkpoint.keep_every": 5}
# For each: whether it begins from the run "base", stopped at step 3, and its command.
SCENES: dict[str, tuple[bool, Callable[[], Any]]] = {
    "start": (False, partial(trainer.run, "r.toml", "run", resume=True, stop_at=2)),
    "resume": (True, partial(trainer.resume, "run")),
    "change": (True, partial(trainer.resume, "run", CHANGE, stop_at=4)),
    "fork": (False, partial(trainer.resume, "base", CHANGE, stop_at=3, dir="run")),
}
_CHANGING = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.chmod")
_watchers: list[Callable[[], None]] = []
_turn = threading.RLock()


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Opening a file to write it or to sync it is an operation too."""
    if _watchers and (event in _CHANGING or event == "open"):
        writes = event != "open" or arguments[1] is None or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes and "run" in Path(str(arguments[0])).parts:
            with _turn:
                if _watchers:
                    watcher = _watchers.pop()  # Its own operations do not count.
                    try:
                        watcher()
                    finally:
                        _watchers.append(watcher)


sys.addaudithook(_audit)


@contextmanager
def watching(watcher: Callable[[], None]) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        yield
    finally:
        with _turn:
            _watchers.clear()


def set_up() -> None:
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez("points.npz", x=x, y=(x[:, 0] > 0).astype(int))
    Path("net.py").write_text(NET)
    Path("r.toml").write_text(RECIPE)
    trainer.run("r.toml", "base", stop_at=3)


def reset(source: str | None) -> None:
    shutil.rmtree("run", ignore_errors=True)
    if source and Path(source).exists():
        shutil.copytree(source, "run")


def recovered(scene: str) -> dict[str, Any]:
    """What the folder comes to when the command is given again."""
    if scene == "fork" and Path("run/run.json").exists():
        trainer.resume("run", stop_at=3)  # The fork was made, and says so.
    else:
        SCENES[scene][1]()
    report = inspect_run(Path("run"), verify=True)
    records = map(json.loads, Path("run/metrics.jsonl").read_text().splitlines())
    return {key: report[key] for key in ("digest", "best_step", "checkpoints", "damaged")} | {
        "history": [
            {k: v for k, v in record.items() if "per_second" not in k} for record in records
        ],
        "files": sorted(set(os.listdir("run")) - {".staging"}),
    }


def essence() -> str:
    """All that recovery can depend on. What is staged or partial it only ever removes."""
    paths = [p for p in sorted(Path("run").rglob("*")) if not {".staging", "arrays"} & set(p.parts)]
    return str([(p, p.is_file() and p.stat().st_size) for p in paths if ".partial-" not in p.name])


def fail_each(scene: str, errors: bool) -> tuple[int, int]:
    """The number of the scene's operations, and of the different folders that a kill can leave."""
    from_base, command = SCENES[scene]
    operations, left = [], {}

    def note() -> None:
        operations.append(1)
        with suppress(OSError):  # There is no folder yet, or another thread has just changed it.
            if (state := essence()) not in left:
                left[state] = shutil.copytree("run", f"left/{scene}-{len(operations)}")

    reset("base" if from_base else None)
    with watching(note):
        command()
    expected = recovered(scene)
    assert expected["damaged"] == {}
    for copy in left.values():
        reset(copy)
        assert recovered(scene) == expected, copy

    for number in range(len(operations)) if errors else ():

        def fail(countdown: Iterator[int] = iter(range(number, -(10**6), -1))) -> None:  # noqa: B008
            if next(countdown) == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        reset("base" if from_base else None)
        with watching(fail), suppress(trainer.RunError):
            command()
        assert recovered(scene) == expected, f"{scene}: an error at operation {number}"
    return len(operations), len(left)


def main() -> None:
    process.prepare()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/compiled")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        set_up()
        for scene in SCENES:
            operations, folders = fail_each(scene, errors=True)
            print(
                f"{scene}: {operations} errors, and kills that left {folders} different folders",
                flush=True,
            )
    print("Nothing was lost.")


if __name__ == "__main__":
    main()
