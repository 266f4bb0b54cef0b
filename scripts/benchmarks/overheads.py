"""The works that measure what surrounds the steps: starting, saving, encoding and growth."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from benchmarks.harness import TRAINER, Bench, Row, steps_a_second
from benchmarks.training import MLP, write_mlp

TABLE = """
run = { steps = 1 }
data = { label = "y", holdout = 0.01, hashed = { user = 1000 } }
model = { kind = "mlp" }
task = { kind = "classification" }
"""


def startup(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    write_mlp(bench)
    (bench.folder / "typo.toml").write_text(MLP.replace("optimizer", "optimiser"))

    def importing(modules: str) -> float:
        return bench.process([sys.executable, "-c", f"import {modules}, os; os._exit(0)"]).seconds

    def first_step() -> float:
        ended, arrivals = bench.run("mlp.toml", "run.steps=2", "log.every=1")
        return arrivals[0, 1] - ended.began

    first_step()
    contenders = {
        "help": lambda: bench.process([*TRAINER, "--help"]).seconds,
        "typo": lambda: bench.process([*TRAINER, "run", "typo.toml"], status=2).seconds,
        "step": first_step,
        "jax": partial(importing, "jax"),
        "all": partial(importing, "jax, flax.nnx, optax, orbax.checkpoint"),
    }
    found = bench.medians(contenders, repeats=max(bench.repeats, 5))
    yield "--help", "import jax", found["help"], found["jax"], "s"
    yield "A misspelt table", "import jax", found["typo"], found["jax"], "s"
    yield (
        "Launch to first step",
        "importing jax, flax, optax, Orbax",
        found["step"],
        found["all"],
        "s",
    )


def saving(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """100M parameters, AdamW and an EMA, at the run's first save, which is its slowest.

    The stall is the time between two steps. The cost adds what the next ten steps lose to the
    writing and hashing that go on beside them.
    """
    write_mlp(bench)
    before, after, batch = 11, 10, 8
    settings = [f"model.hidden={[2500] * 17}", f"run.batch_size={batch}", "log.every=1"]
    settings += [f"run.steps={before + after}", f"checkpoint.every={before}"]

    def ours() -> tuple[float, float, int]:
        ended, arrivals = bench.run("mlp.toml", *settings)
        earlier, later = np.split(np.diff(arrivals[:, 1]), [before - 1])
        stall = later[0] - batch / arrivals[before, 2]
        return stall, later.sum() - after * np.median(earlier), ended.peak

    found = bench.medians({"ours": ours, "orbax": partial(bench.peer_figure, "files.save_orbax")})
    stall, cost, peak = found["ours"]
    their_stall, their_whole = found["orbax"]
    yield "Stall to save 100M parameters", "Orbax, in the background", stall, their_stall, "s"
    yield "With the slowing of the next ten steps", "all of that save", cost, their_whole, "s"
    yield "Peak memory of that run", "weights, gradients, moments, EMA", peak / 1e9, 5 * 0.4, "GB"


def ema(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """What 100M parameters add to the peak of `trainer ema`, with 16 snapshots and two widths."""
    write_mlp(bench)
    settings = ["run.steps=8", "run.batch_size=8", "data.holdout=0.002"]
    for name, width in (("short", 0.05), ("long", 0.1)):
        settings.append(f'targets.{name}={{kind="power", width={width}, snapshot_every=1}}')

    def peak(size: int) -> int:
        chosen = [f"--set={setting}" for setting in (*settings, f"model.hidden={[size] * 17}")]
        bench.process([*TRAINER, "run", "mlp.toml", "--dir", "run", *chosen])
        ended = bench.process(
            [*TRAINER, "ema", "run", "--width=0.06", "--width=0.08", "--out=ema.safetensors"]
        )
        shutil.rmtree(bench.folder / "run")
        return ended.peak

    found = bench.medians({"large": partial(peak, 2500), "tiny": partial(peak, 8)})
    yield (
        "Memory for `trainer ema`",
        "the weights",
        (found["large"] - found["tiny"]) / 1e9,
        0.4,
        "GB",
    )


def length(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    write_mlp(bench)

    def ours(steps: int) -> tuple[float, int]:
        ended, arrivals = bench.run("mlp.toml", f"run.steps={steps}")
        return 1e6 / steps_a_second(arrivals), ended.peak

    found = bench.medians({"short": partial(ours, 10_000), "long": partial(ours, 100_000)})
    yield "Step time over 100,000 steps", "10,000 steps", found["long"][0], found["short"][0], "us"
    yield (
        "Memory over 100,000 steps",
        "10,000 steps",
        found["long"][1] / 1e6,
        found["short"][1] / 1e6,
        "MB",
    )


def tables(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Encoding a CSV of four numbers, a category, a hashed id and a label, from an empty cache."""
    import pyarrow as pa
    import pyarrow.csv

    random, count = np.random.default_rng(0), 10**6
    columns = {name: random.normal(size=count).round(3) for name in "abcd"}
    columns |= {
        name: random.integers(0, size, count).astype(str)
        for name, size in (("user", 10**5), ("y", 2))
    }
    table = pa.table(
        columns | {"town": np.char.add("t", random.integers(0, 50, count).astype(str))}
    )
    for millions in (1, 10):
        pyarrow.csv.write_csv(
            pa.concat_tables([table] * millions),
            bench.folder / f"{millions}.csv",
            pyarrow.csv.WriteOptions(quoting_style="none"),
        )
    (bench.folder / "table.toml").write_text(TABLE)

    def encode(millions: int) -> tuple[float, int]:
        shutil.rmtree(bench.folder / "cache/data", ignore_errors=True)
        command = [*TRAINER, "count-params", "table.toml", f"--set=data.path={millions}.csv"]
        cold, cached = bench.process(command), bench.process(command)
        return cold.seconds - cached.seconds, cold.unmapped

    found = bench.medians({"1M": partial(encode, 1), "10M": partial(encode, 10)})
    yield "Encoding 10M rows", "1M rows", found["10M"][0], found["1M"][0], "s"
    yield "Memory beside the cache", "1M rows", found["10M"][1] / 1e6, found["1M"][1] / 1e6, "MB"
