"""A diffusion model in its flow-matching form (Lipman et al., 2023), for small images.

A noisy image at time `t` is `t * image + (1 - t) * noise`. The network guesses the clean image, and
sampling follows its guesses from noise at time 0 to an image at time 1.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import trainer


class Denoiser(nnx.Module):
    """A residual perceptron on the flattened image, told the time by sines and cosines."""

    def __init__(
        self, spec: trainer.DataSpec, rngs: nnx.Rngs, width: int = 384, blocks: int = 3
    ) -> None:
        self.shape = spec.example["x"].shape
        self.input = nnx.Linear(math.prod(self.shape) + 16, width, rngs=rngs)
        self.blocks = nnx.List([block(width, rngs) for _ in range(blocks)])
        self.output = nnx.Linear(width, math.prod(self.shape), rngs=rngs)

    def __call__(self, noisy: jax.Array, time: jax.Array) -> jax.Array:
        angles = time[:, None] * jnp.pi * jnp.arange(1, 9) / 2
        inputs = [noisy.reshape(len(noisy), -1), 4 * jnp.sin(angles), 4 * jnp.cos(angles)]
        hidden = self.input(jnp.concatenate(inputs, axis=1))
        for layers in self.blocks:
            hidden += layers(hidden)
        return jnp.tanh(self.output(hidden)).reshape(noisy.shape)


def block(width: int, rngs: nnx.Rngs) -> nnx.Module:
    inner, outer = (nnx.Linear(width, width, rngs=rngs) for _ in range(2))
    return nnx.Sequential(nnx.LayerNorm(width, rngs=rngs), inner, nnx.silu, outer)


def centred(images: Any) -> jax.Array:
    """Bytes, or values from 0 to 1, as values from -1 to 1."""
    return jnp.asarray(images) / (127.5 if images.dtype == np.uint8 else 0.5) - 1


def loss(model: Denoiser, batch: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    time_key, noise_key = jax.random.split(key)
    images = centred(batch["x"])
    time = jax.nn.sigmoid(jax.random.normal(time_key, (len(images),)) - 0.8)
    share = time.reshape(-1, *[1] * (images.ndim - 1))
    noisy = share * images + (1 - share) * jax.random.normal(noise_key, images.shape)
    return ((model(noisy, time) - images) / jnp.maximum(1 - share, 0.2)) ** 2


@nnx.jit(static_argnums=(2, 3))
def sample(model: Denoiser, key: jax.Array, count: int, steps: int = 24) -> jax.Array:
    """Images from 0 to 1, by Euler's method."""

    def advance(step: jax.Array, noisy: jax.Array) -> jax.Array:
        return noisy + (model(noisy, jnp.full(count, step / steps)) - noisy) / (steps - step)

    noise = jax.random.normal(key, (count, *model.shape))
    return (jax.lax.fori_loop(0, steps, advance, noise) + 1) / 2


def look(model: Denoiser, key: jax.Array, data: Any, samples: int = 2000) -> dict[str, Any]:
    """A grid of samples, and how far their distribution is from that of the held-out images."""
    made = np.asarray(sample(model, key, samples))
    real = np.asarray(centred(data.heldout[:samples]["x"]) + 1) / 2
    return {"samples": trainer.Image(made[:64]), "distance": sliced_wasserstein(made, real)}


def sliced_wasserstein(a: np.ndarray, b: np.ndarray) -> float:
    """The mean distance between the two sets' quantiles, along 512 fixed random directions."""
    directions = np.random.RandomState(0).randn(a[0].size, 512)
    directions /= np.linalg.norm(directions, axis=0)
    levels = np.linspace(0.01, 0.99, 50)
    first, second = (np.quantile(x.reshape(len(x), -1) @ directions, levels, 0) for x in (a, b))
    return float(np.abs(first - second).mean())
