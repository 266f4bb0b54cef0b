"""The works that are measured. Each yields rows of: what, against what, ours, theirs, unit."""

import shutil
import string
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from benchmarks import feeding, language, sweeps
from benchmarks.harness import HERE, TRAINER, Bench, Row, steps_a_second

MLP = """
run = { steps = 20000, batch_size = 64 }
data = { path = "mlp.npz", holdout = 0 }
model = { kind = "mlp", hidden = [128, 128] }
task = { kind = "classification" }
optimizer = { kind = "adamw", learning_rate = 1e-3 }
targets = { ema = { kind = "ema", decay = 0.999 } }
"""
ROWS = f"""
run = {{ steps = 500, batch_size = 1024 }}
data = {{ kind = "arrays", holdout = 0 }}
model = {{ kind = '{HERE}/plugins.py:Bags' }}
task = {{ kind = "regression" }}
optimizer = {{ kind = "adam" }}
"""
TABLE = """
run = { steps = 1 }
data = { label = "y", holdout = 0.01, hashed = { user = 1000 } }
model = { kind = "mlp" }
task = { kind = "classification" }
"""


def _write_mlp(bench: Bench) -> None:
    random = np.random.default_rng(0)
    np.savez(
        bench.folder / "mlp.npz",
        x=random.random((32_000, 64), np.float32),
        y=random.integers(0, 10, 32_000, np.int32),
    )
    (bench.folder / "mlp.toml").write_text(MLP)


def mlp(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Each runs on one thread and on all, and counts with the quicker."""
    _write_mlp(bench)
    peers = {
        "a hand-written JAX loop": ("mlp_jax",),
        "Keras, steps_per_execution=100": ("mlp_keras", 100),
        "Keras by default": ("mlp_keras", 1),
        "PyTorch Lightning": ("mlp_lightning",),
    }
    counts, contenders = sorted({1, machine["cores"]}), {}
    for count in counts:
        threads = dict.fromkeys(("PJRT_NPROC", "OMP_NUM_THREADS"), str(count))
        contenders[f"ours/{count}"] = partial(bench.speed, "mlp.toml", f"devices.threads={count}")
        for name, arguments in peers.items():
            contenders[f"{name}/{count}"] = partial(bench.peer_figure, *arguments, **threads)
    found = bench.medians(contenders)
    best = {name: max(found[f"{name}/{count}"] for count in counts) for name in ("ours", *peers)}
    for peer in peers:
        yield "MLP 64-128-128-10", peer, best["ours"], best[peer], "steps/s"
    yield (
        "The same on all threads",
        "itself on one",
        found[f"ours/{counts[-1]}"],
        found["ours/1"],
        "steps/s",
    )


def mlp_default(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    _write_mlp(bench)
    found = bench.medians(
        {"ours": partial(bench.speed, "mlp.toml"), "hand": partial(bench.peer_figure, "mlp_jax")}
    )
    yield (
        "MLP, at default settings",
        "a hand-written JAX loop",
        found["ours"],
        found["hand"],
        "steps/s",
    )


def _gpt(
    bench: Bench, machine: dict[str, Any], shape: tuple[int, ...], dtype: str, modes: list[str]
) -> Iterator[Row]:
    layers, heads, width, context, vocabulary, batch = shape
    letters = np.random.default_rng(0).choice(list(string.printable[:65]), 100_000)
    (bench.folder / "text.txt").write_text("".join(letters))
    keys = {
        "layers": layers,
        "heads": heads,
        "width": width,
        "context": context,
        "vocabulary": vocabulary,
    }
    settings = [f"model.{key}={value}" for key, value in keys.items()]
    settings += ["data.path=text.txt", "data.holdout=0", "run.steps=150", "log.every=10"]
    settings += [f"run.batch_size={batch}", f"run.precision={dtype}"]
    peers = {
        mode: partial(bench.peer_figure, "gpt_torch", mode, dtype, ",".join(map(str, shape)))
        for mode in modes
    }
    found = bench.medians(
        {"ours": lambda: batch * context * bench.speed("shakespeare", *settings), **peers}
    )
    best = max(modes, key=lambda mode: found[mode])
    work = f"GPT, {layers} layers of {width}, {dtype}"
    yield work, f"PyTorch, {best}", found["ours"], found[best], "tokens/s"
    operations = 6 * (12 * layers * width**2 + vocabulary * width) + 12 * layers * context * width
    yield (
        work,
        "the matrix-product rate",
        found["ours"] * operations / 1e9,
        machine["gflops"][dtype],
        "GFLOP/s",
    )


def gpt(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    return _gpt(bench, machine, (4, 4, 128, 64, 65, 12), "float32", ["eager", "compiled"])


def gpt_bfloat16(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    return _gpt(bench, machine, (4, 4, 128, 64, 65, 12), "bfloat16", ["eager", "compiled"])


def gpt_124m(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    if machine["devices"][0]["platform"] == "gpu":
        yield from _gpt(bench, machine, (12, 12, 768, 1024, 50304, 16), "bfloat16", ["compiled"])


def _write_rows(bench: Bench) -> Callable[..., float]:
    """26 ids in each of 1,024 examples, by Zipf's law with exponent 1.1, spread over the table."""
    random = np.random.default_rng(0)
    ranks = random.zipf(1.1, (32 * 1024, 26)).astype(np.uint64)
    for size in (10**5, 10**7):
        (bench.folder / f"rows{size}").mkdir(exist_ok=True)
        np.save(
            bench.folder / f"rows{size}/x.npy",
            (ranks * np.uint64(2654435761) % size).astype(np.int32),
        )
        np.save(bench.folder / f"rows{size}/y.npy", random.standard_normal(len(ranks), np.float32))
    (bench.folder / "rows.toml").write_text(ROWS)

    def ours(size: int, *more: str) -> float:
        return bench.speed("rows.toml", f"data.path=rows{size}", f"model.rows={size}", *more)

    return ours


def rows(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    ours = _write_rows(bench)
    dense = "optimizer.groups=[{match='table', kind='adam'}]", "run.steps=4", "log.every=1"
    others = {
        "PyTorch SparseAdam": partial(bench.peer_figure, "rows_torch", 10**7),
        "dense Optax Adam": partial(ours, 10**7, *dense),
        "itself on 100k rows": partial(ours, 10**5),
    }
    found = bench.medians({"ours": partial(ours, 10**7), **others})
    for other in others:
        yield "Row Adam, 10M x 16", other, found["ours"], found[other], "steps/s"


def dqn(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """rejax steps ten environments side by side and evaluates once; so does the first of ours.

    Both use one thread, which is quicker here than one for each core.
    """
    alike = "task.envs=10", "task.steps_per_update=1", "eval.every=49000", "task.eval_episodes=128"
    found = bench.medians(
        {
            "ours": lambda: bench.run("cartpole", *alike)[0].seconds,
            "shipped": lambda: bench.run("cartpole")[0].seconds,
            "rejax": lambda: bench.peer("dqn_rejax", PJRT_NPROC="1").seconds,
        }
    )
    yield (
        "CartPole DQN, whole process",
        "rejax",
        60 / found["ours"],
        60 / found["rejax"],
        "runs/min",
    )
    yield "The same, as shipped", "rejax", 60 / found["shipped"], 60 / found["rejax"], "runs/min"


def rows_ema(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    ours = partial(_write_rows(bench), 10**7)
    found = bench.medians({"with": partial(ours, "targets.ema.kind=ema"), "without": ours})
    yield (
        "Row Adam with an EMA",
        "without",
        1e3 / found["with"],
        1e3 / found["without"],
        "ms a step",
    )


def sac(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Each trains on one thread with a warm compilation cache, and evaluates once."""
    contenders = {
        "ours": lambda: bench.run("sac", "eval.every=20000")[0].seconds,
        "rejax": lambda: bench.peer("sac_rejax", PJRT_NPROC="1").seconds,
    }
    found = bench.medians(contenders)
    yield (
        "Pendulum SAC, whole process",
        "rejax",
        60 / found["ours"],
        60 / found["rejax"],
        "runs/min",
    )


def startup(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    _write_mlp(bench)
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
    _write_mlp(bench)
    before, after, batch = 11, 10, 8
    settings = [f"model.hidden={[2500] * 17}", f"run.batch_size={batch}", "log.every=1"]
    settings += [f"run.steps={before + after}", f"checkpoint.every={before}"]

    def ours() -> tuple[float, float, int]:
        ended, arrivals = bench.run("mlp.toml", *settings)
        earlier, later = np.split(np.diff(arrivals[:, 1]), [before - 1])
        stall = later[0] - batch / arrivals[before, 2]
        return stall, later.sum() - after * np.median(earlier), ended.peak

    found = bench.medians({"ours": ours, "orbax": partial(bench.peer_figure, "save_orbax")})
    (stall, cost, peak), peer = found["ours"], "a synchronous Orbax save"
    yield "Stall to save 100M parameters", peer, stall, found["orbax"], "s"
    yield "With the slowing of the next ten steps", peer, cost, found["orbax"], "s"
    yield "Peak memory of that run", "weights, gradients, moments, EMA", peak / 1e9, 5 * 0.4, "GB"


def ema(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """What 100M parameters add to the peak of `trainer ema`, with 16 snapshots and two widths."""
    _write_mlp(bench)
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
    _write_mlp(bench)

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


WORKS = {
    work.__name__: work
    for work in (
        mlp,
        mlp_default,
        gpt,
        gpt_bfloat16,
        gpt_124m,
        language.to_loss,
        language.lora,
        language.sampling,
        feeding.jpegs,
        feeding.stream,
        sweeps.fused,
        sweeps.fused_dqn,
        rows,
        rows_ema,
        dqn,
        sac,
        startup,
        saving,
        ema,
        length,
        tables,
    )
}
