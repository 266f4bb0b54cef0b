"""The works that measure how fast a run trains."""

import string
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from benchmarks.harness import HERE, Bench, Row

MLP = """
run = { steps = 20000, batch_size = 64 }
data = { path = "mlp.npz", holdout = 0 }
model = { kind = "mlp", hidden = [128, 128] }
task = { kind = "classification" }
optimizer = { kind = "adamw", learning_rate = 1e-3 }
targets = { ema = { kind = "ema", decay = 0.999 } }
"""
ROWS = f"""
run = {{ steps = 1500, batch_size = 1024 }}
data = {{ kind = "arrays", holdout = 0 }}
model = {{ kind = '{HERE}/plugins.py:Bags' }}
task = {{ kind = "regression" }}
optimizer = {{ kind = "adam" }}
"""


def write_mlp(bench: Bench) -> None:
    random = np.random.default_rng(0)
    np.savez(
        bench.folder / "mlp.npz",
        x=random.random((32_000, 64), np.float32),
        y=random.integers(0, 10, 32_000, np.int32),
    )
    (bench.folder / "mlp.toml").write_text(MLP)


def mlp(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Each runs on one thread and on all, and counts with the quicker."""
    write_mlp(bench)
    peers = {
        "a hand-written JAX loop": ("mlp.mlp_jax",),
        "Keras, steps_per_execution=100": ("mlp.mlp_keras", 100),
        "Keras by default": ("mlp.mlp_keras", 1),
        "PyTorch Lightning": ("mlp.mlp_lightning",),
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
    write_mlp(bench)
    hand = partial(bench.peer_figure, "mlp.mlp_jax")
    ours = partial(bench.speed, "mlp.toml")
    found = bench.medians({"ours": ours, "hand": hand, "one": partial(hand, PJRT_NPROC="1")})
    yield (
        "MLP, at default settings",
        "a hand-written JAX loop",
        found["ours"],
        max(found["hand"], found["one"]),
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
        mode: partial(
            bench.peer_figure, "language.gpt_torch", mode, dtype, ",".join(map(str, shape))
        )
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
    others = {
        "PyTorch SparseAdam": partial(bench.peer_figure, "rows.rows_torch", 10**7),
        "dense Optax Adam": partial(bench.peer_figure, "rows.rows_optax", 10**7),
        "itself on 100k rows": partial(ours, 10**5),
        "itself without the C++ kernels": partial(ours, 10**7, "devices.kernels=jax"),
    }
    found = bench.medians({"ours": partial(ours, 10**7), **others})
    for other in others:
        yield "Row Adam, 10M x 16", other, found["ours"], found[other], "steps/s"


def rows_adagrad(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """FBGEMM has no Adam on a CPU. Its row-wise Adagrad has the state of ours, one number a row."""
    rule = 'optimizer.groups=[{match="table", kind="sparse_adagrad"}]'
    ours = partial(_write_rows(bench), 10**7, rule)
    peer = partial(bench.peer_figure, "rows.rows_fbgemm", 10**7, "EXACT_ROWWISE_ADAGRAD")
    found = bench.medians({"ours": ours, "fbgemm": peer})
    yield "Row Adagrad, 10M x 16", "FBGEMM, fused", found["ours"], found["fbgemm"], "steps/s"


def rows_limit(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """A step reads each distinct row, of one line of the cache, and its state, of three."""
    ours = partial(_write_rows(bench), 10**7)
    batches = np.load(bench.folder / f"rows{10**7}/x.npy").reshape(32, -1)
    lines = 4 * np.mean([len(np.unique(ids)) for ids in batches])
    found = bench.medians({"ours": ours, "reads": partial(bench.peer_figure, "rows.random_reads")})
    yield "Row Adam", "random reads", found["ours"] * lines / 1e6, found["reads"] / 1e6, "M lines/s"


def dqn(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """rejax steps ten environments side by side and evaluates once; so does the first of ours.

    Both use one thread, which is quicker here than one for each core.
    """
    alike = "task.envs=10", "task.steps_per_update=1", "eval.every=49000", "task.eval_episodes=128"
    found = bench.medians(
        {
            "ours": lambda: bench.run("cartpole", *alike)[0].seconds,
            "shipped": lambda: bench.run("cartpole")[0].seconds,
            "rejax": lambda: bench.peer("agents.dqn_rejax", PJRT_NPROC="1").seconds,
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


def ppo(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    found = bench.medians(
        {
            "ours": lambda: bench.run("ppo")[0].seconds,
            "rejax": lambda: bench.peer("agents.ppo_rejax", PJRT_NPROC="1").seconds,
        }
    )
    yield (
        "CartPole PPO, whole process",
        "rejax",
        60 / found["ours"],
        60 / found["rejax"],
        "runs/min",
    )


def sac(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Each trains on one thread with a warm compilation cache, and evaluates once."""
    contenders = {
        "ours": lambda: bench.run("sac", "eval.every=20000")[0].seconds,
        "rejax": lambda: bench.peer("agents.sac_rejax", PJRT_NPROC="1").seconds,
    }
    found = bench.medians(contenders)
    yield (
        "Pendulum SAC, whole process",
        "rejax",
        60 / found["ours"],
        60 / found["rejax"],
        "runs/min",
    )
