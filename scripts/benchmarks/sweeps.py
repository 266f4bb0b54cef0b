"""The works that measure fused sweeps, as whole commands."""

import shutil
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.harness import TRAINER, Bench, Row


def _sweep(bench: Bench, *words: object, is_new: bool = False) -> float:
    """Its seconds. A sweep that `is_new` finds none of its programs in the cache."""
    for folder in ["sweep", *["cache"] * is_new]:
        shutil.rmtree(bench.folder / folder, ignore_errors=True)
    return bench.process([*TRAINER, "sweep", *words, "--dir", "sweep"]).seconds


def fused(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    rates = 8 if machine["devices"][0]["platform"] == "cpu" else 16
    grid = f"optimizer.learning_rate=logspace(3e-4,1e-2,{rates})", "model.dropout=0.1,0.2,0.3,0.4"
    sweep = partial(_sweep, bench, "digits", *grid, is_new=True)
    found = bench.medians({"fused": partial(sweep, "--fuse"), "single": sweep})
    yield (
        f"{4 * rates} trials of digits, fused",
        "one by one",
        60 / found["fused"],
        60 / found["single"],
        "sweeps/min",
    )


def fused_dqn(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """With rejax's ten environments, as in `dqn`. Both make a device of each core."""
    alike = "task.envs=10", "task.steps_per_update=1", "eval.every=49000", "task.eval_episodes=128"
    devices = {"JAX_NUM_CPU_DEVICES": str(machine["cores"])}
    keys = [f"--set={key}" for key in alike]
    found = bench.medians(
        {
            "ours": partial(_sweep, bench, "cartpole", "--seeds", 16, "--fuse", *keys),
            "rejax": lambda: bench.peer("agents.dqn_rejax", 16, **devices).seconds,
        }
    )
    yield (
        "16 seeds of CartPole",
        "rejax under vmap",
        60 / found["ours"],
        60 / found["rejax"],
        "sweeps/min",
    )
