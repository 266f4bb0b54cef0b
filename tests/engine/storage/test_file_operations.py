"""A start, its saves, a resume, a fork and a change of recipe, failed at each file operation.

The folder must then come to the digest, history, best step and checkpoints of a run with no fault.
"""

import errno
import itertools
import os
import shutil
import sys
import threading
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import trainer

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
SCENES = {
    "start": (False, partial(trainer.run, "r.toml", "run", resume=True, stop_at=2)),
    "resume": (True, partial(trainer.resume, "run")),
    "change": (True, partial(trainer.resume, "run", CHANGE, stop_at=4)),
    "fork": (False, partial(trainer.resume, "base", CHANGE, stop_at=3, dir="run")),
}
CHANGING = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "os.chmod")
watchers, turn = [], threading.RLock()


def audit(event, arguments):
    """Opening a file to write it or to sync it is an operation too."""
    if watchers and (event in CHANGING or event == "open"):
        writes = event != "open" or arguments[1] is None or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes and "run" in Path(str(arguments[0])).parts:
            with turn:
                if watchers:
                    watcher = watchers.pop()  # Its own operations do not count.
                    try:
                        watcher()
                    finally:
                        watchers.append(watcher)


add_hook_once = cache(sys.addaudithook)


@contextmanager
def watching(watcher):
    add_hook_once(audit)
    watchers.append(watcher)
    try:
        yield
    finally:
        with turn:
            watchers.clear()


@pytest.fixture(params=SCENES)
def scene(request, sh):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez("points.npz", x=x, y=(x[:, 0] > 0).astype(int))
    Path("net.py").write_text(NET)
    Path("r.toml").write_text(RECIPE)
    trainer.run("r.toml", "base", stop_at=3)
    return request.param


def reset(source):
    shutil.rmtree("run", ignore_errors=True)
    if source:
        shutil.copytree(source, "run")


def play(scene, watcher):
    from_base, command = SCENES[scene]
    reset("base" if from_base else None)
    with watching(watcher):
        command()


def recovered(sh, scene):
    """What the folder comes to when the command is given again."""
    if scene == "fork" and Path("run/run.json").exists():
        trainer.resume("run", stop_at=3)  # The fork was made, and says so.
    else:
        SCENES[scene][1]()
    report = sh.json("inspect", "run", "--verify")
    assert report["damaged"] == {}
    files = set(os.listdir("run")) - {".staging"}
    return report["digest"], report["best_step"], report["checkpoints"], sh.history("run"), files


def essence():
    """All that recovery can depend on. What is staged or partial it only ever removes."""
    paths = [p for p in sorted(Path("run").rglob("*")) if not {".staging", "arrays"} & set(p.parts)]
    return str([(p, p.is_file() and p.stat().st_size) for p in paths if ".partial-" not in p.name])


@pytest.mark.sampled(1)
def test_a_kill_at_any_file_operation_loses_nothing(sh, scene):
    """What a kill would leave is a copy of the folder, made just before the operation."""
    numbers, left = itertools.count(), {}

    def copy():
        number = next(numbers)
        with suppress(OSError):  # There is no folder yet, or another thread has just changed it.
            if (state := essence()) not in left:
                left[state] = shutil.copytree("run", f"left/{number}")

    play(scene, copy)
    expected = recovered(sh, scene)
    assert next(numbers) > 20 and len(left) > 3
    for folder in left.values():
        reset(folder)
        assert recovered(sh, scene) == expected, folder


def fail_at(number, numbers):
    if next(numbers) == number:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.faults
def test_an_error_at_any_file_operation_loses_nothing(sh, scene):
    numbers = itertools.count()
    play(scene, partial(next, numbers))
    expected = recovered(sh, scene)
    operations = next(numbers)
    assert operations > 20
    for number in range(operations):
        with suppress(trainer.RunError):
            play(scene, partial(fail_at, number, itertools.count()))
        assert recovered(sh, scene) == expected, number
