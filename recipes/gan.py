"""A generative adversarial network (Goodfellow et al., 2014) for small images: two losses."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import trainer


class GAN(nnx.Module):
    def __init__(
        self, spec: trainer.DataSpec, rngs: nnx.Rngs, latent: int = 32, width: int = 256
    ) -> None:
        self.shape, self.latent = spec.example["x"].shape, latent
        self.generator = perceptron([latent, width, width, math.prod(self.shape)], rngs)
        self.critic = perceptron([math.prod(self.shape), width, width, 1], rngs)

    def generate(self, key: jax.Array, count: int) -> jax.Array:
        """Images with values from 0 to 1."""
        pixels = self.generator(jax.random.normal(key, (count, self.latent)))
        return nnx.sigmoid(pixels).reshape(count, *self.shape)

    def judge(self, images: jax.Array) -> jax.Array:
        """The log-odds that each image is real."""
        return self.critic(2 * images.reshape(len(images), -1) - 1)[:, 0]


def perceptron(widths: list[int], rngs: nnx.Rngs) -> nnx.Module:
    layers: list[Any] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nnx.Linear(inputs, outputs, rngs=rngs), lambda x: nnx.leaky_relu(x, 0.2)]
    return nnx.Sequential(*layers[:-1])


def critic_loss(
    model: GAN, batch: dict[str, jax.Array], key: jax.Array, penalty: float = 1.0
) -> trainer.Loss:
    """With the R1 penalty on its slope at real images (Mescheder et al., 2018), for stability."""
    images = batch["x"] / 255 if batch["x"].dtype == np.uint8 else batch["x"]
    real, pull_back = jax.vjp(model.judge, images)
    (slope,) = pull_back(jnp.ones_like(real))
    steepness = (slope**2).reshape(len(images), -1).sum(axis=1)
    fake = model.judge(model.generate(key, len(images)))
    values = nnx.softplus(-real) + nnx.softplus(fake) + penalty / 2 * steepness
    return trainer.Loss(values, metrics={"accuracy": jnp.stack([real > 0, fake < 0], axis=1)})


def generator_loss(model: GAN, batch: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    return nnx.softplus(-model.judge(model.generate(key, len(batch["x"]))))


def look(model: GAN, key: jax.Array) -> dict[str, Any]:
    return {"samples": trainer.Image(model.generate(key, 64))}
