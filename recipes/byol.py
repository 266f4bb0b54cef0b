"""BYOL (Grill et al., 2020): learn features with no labels, by predicting from one view of an image
what a moving average of the network makes of another.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.scipy.ndimage import map_coordinates

import trainer


class Network(nnx.Module):
    def __init__(self, spec: trainer.DataSpec, rngs: nnx.Rngs, width: int = 256) -> None:
        def layers(inputs: int, outputs: int) -> nnx.Module:
            first, second = (
                nnx.Linear(inputs, width, rngs=rngs),
                nnx.Linear(width, outputs, rngs=rngs),
            )
            return nnx.Sequential(
                first, nnx.BatchNorm(width, momentum=0.9, rngs=rngs), nnx.relu, second
            )

        self.encoder = layers(math.prod(spec.example["x"].shape), 128)
        self.projector, self.predictor = layers(128, 64), layers(64, 64)

    def __call__(self, images: jax.Array) -> jax.Array:
        """The features, which are what the run is for."""
        return self.encoder(as_float(images).reshape(len(images), -1))


def as_float(images: jax.Array) -> jax.Array:
    return images / 255 if images.dtype == np.uint8 else images


def view(image: jax.Array, key: jax.Array, strength: float) -> jax.Array:
    """The image, a little turned, sheared, stretched and shifted."""
    size = jnp.array(image.shape[:2])[:, None, None]
    noise = strength * jax.random.uniform(key, (2, 3), minval=-1)
    grid = jnp.indices(image.shape[:2]) - (size - 1) / 2
    moved = jnp.tensordot(jnp.eye(2) + noise[:, :2], grid, 1) + noise[:, 2, None, None] * size / 3
    warp = jax.vmap(lambda plane: map_coordinates(plane, list(moved + (size - 1) / 2), 1), 2, 2)
    return warp(jnp.atleast_3d(image)).reshape(image.shape)


def loss(
    model: Network,
    batch: dict[str, jax.Array],
    targets: Any,
    key: jax.Array,
    strength: float = 0.25,
) -> jax.Array:
    images, teacher = as_float(batch["x"]), targets["teacher"]
    keys = jax.random.split(key, (2, len(images)))
    first, second = (jax.vmap(view, (0, 0, None))(images, each, strength) for each in keys)

    def distance(seen: jax.Array, other: jax.Array) -> jax.Array:
        guess = model.predictor(model.projector(model(seen)))
        return 2 * optax.cosine_distance(guess, teacher.projector(teacher(other)), epsilon=1e-6)

    return distance(first, second) + distance(second, first)


def probe(model: Network, targets: Any, data: Any) -> dict[str, float]:
    """How often a held-out image's nearest training image has its label, now and untrained."""
    known, asked = data.train[:10_000], data.heldout[:10_000]

    def accuracy(encoder: Network) -> float:
        if "y" not in known:
            return math.nan
        there, here = (encoder(part["x"]) for part in (known, asked))
        centre = there.mean(axis=0)
        directions = (there - centre) / jnp.linalg.norm(there - centre, axis=1, keepdims=True)
        nearest = ((here - centre) @ directions.T).argmax(axis=1)
        return float((known["y"][nearest] == asked["y"]).mean())

    return {
        "neighbour_accuracy": accuracy(model),
        "untrained_accuracy": accuracy(targets["untrained"]),
    }
