"""The small MLP, by hand and in other trainers."""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from timing import rate


def mlp_jax(folder: Path) -> float:
    """A hand-written loop: a scan over 100 batches gathered beforehand, donated state, an EMA."""
    import jax
    import optax

    x, y = (np.load(folder / "mlp.npz")[name] for name in "xy")
    random, sizes = np.random.default_rng(0), [(64, 128), (128, 128), (128, 10)]
    params = [(random.normal(0, a**-0.5, (a, b)).astype("f"), np.zeros(b, "f")) for a, b in sizes]
    optimizer = optax.adamw(1e-3)

    def loss(params: Any, hidden: jax.Array, labels: jax.Array) -> jax.Array:
        for w, b in params[:-1]:
            hidden = jax.nn.relu(hidden @ w + b)
        logits = hidden @ params[-1][0] + params[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, moments, ema = state
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, moments = optimizer.update(grads, moments, params)
        params = optax.apply_updates(params, updates)
        return (params, moments, optax.incremental_update(params, ema, 0.001)), value

    chunk = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches), donate_argnums=0)
    state = params, optimizer.init(params), params

    def work() -> None:
        nonlocal state
        for _ in range(20):  # Each call's batches are gathered while the one before it runs.
            rows = random.integers(0, len(y), (100, 64))
            state, losses = chunk(state, (x[rows], y[rows]))
        np.asarray(losses).mean()

    return rate(work, 2000)


def mlp_keras(folder: Path, steps_per_execution: str) -> float:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    data = np.load(folder / "mlp.npz")
    x, y = np.tile(data["x"], (4, 1)), np.tile(data["y"], 4)
    hidden = [keras.layers.Dense(128, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10)])
    model.compile(
        keras.optimizers.AdamW(1e-3, weight_decay=1e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=int(steps_per_execution),
    )
    return rate(lambda: model.fit(x, y, batch_size=64, verbose=0), len(y) / 64)


def mlp_lightning(folder: Path) -> float:
    """Batches are made beforehand, and the logger, bar and checkpoints are off."""
    import lightning
    import torch
    from torch import nn

    data = np.load(folder / "mlp.npz")
    batches = list(
        zip(
            torch.tensor(data["x"]).split(64), torch.tensor(data["y"]).long().split(64), strict=True
        )
    )
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    times = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
            )

        def training_step(self, batch: Any) -> torch.Tensor:
            times.append(time.perf_counter())
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 1e-3, weight_decay=1e-4, fused=True)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    lightning.Trainer(max_steps=1500, devices=1, **quiet).fit(Module(), loader)
    return (len(times) - 201) / (times[-1] - times[200])
