"""The plug-ins of these run folders."""

import equinox as eqx
import jax
import numpy as np

import trainer


class Normed(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self, key):
        self.linear = eqx.nn.Linear(2, 2, key=key)
        self.norm = eqx.nn.BatchNorm(2, "batch", mode="batch")

    def __call__(self, x, state):
        return self.norm(self.linear(x), state)


def normed(key):
    return eqx.nn.make_with_state(Normed)(key)


def points(path):
    import grain

    with np.load(path) as arrays:
        examples = [{"x": x, "y": y} for x, y in zip(arrays["x"], arrays["y"])]
    return grain.MapDataset.source(examples).to_iter_dataset()


def distil(model, batch, targets):
    return (model(batch["x"]) - targets["teacher"](batch["x"])) ** 2


def show(model):
    return {"picture": trainer.Image(jax.nn.sigmoid(model(np.eye(2, dtype="f")))), "words": "two"}
