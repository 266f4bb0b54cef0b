"""The plug-ins of these run folders."""

import jax
from flax import linen, nnx

import trainer


class Net(nnx.Module):
    def __init__(self, width: int, spec: trainer.DataSpec, rngs: nnx.Rngs):
        self.hidden = nnx.Linear(spec.example["x"].shape[0], width, rngs=rngs)
        self.output = nnx.Linear(width, spec.outputs, rngs=rngs)

    def __call__(self, x):
        return self.output(nnx.tanh(self.hidden(x)))


def loss(model, batch, targets, key, noise: float = 0.1):
    x = batch["x"] + noise * jax.random.normal(key, batch["x"].shape)
    gap = ((model(x) - targets["ema"](batch["x"])) ** 2).sum(axis=1)
    return trainer.Loss((model(x)[:, 0] - batch["y"]) ** 2 + gap, metrics={"gap": gap})


class Old(linen.Module):
    @linen.compact
    def __call__(self, x, train: bool):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(3)(x))
        return linen.Dense(2)(linen.Dropout(0.1, deterministic=not train)(linen.relu(x)))
