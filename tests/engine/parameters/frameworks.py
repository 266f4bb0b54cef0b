"""One network in four ways of writing it, and models that use each framework's special parts."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

random = np.random.default_rng(0)
FIRST, SECOND = (random.normal(0, 0.5, shape).astype("f") for shape in ((4, 8), (8, 3)))


def constant(array):
    return lambda *_: jnp.asarray(array)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 8, kernel_init=constant(FIRST), rngs=rngs)
        self.second = nnx.Linear(8, 3, kernel_init=constant(SECOND), rngs=rngs)

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = jnp.tanh(linen.Dense(8, kernel_init=constant(FIRST), name="first")(x))
        return linen.Dense(3, kernel_init=constant(SECOND), name="second")(x)


class Equinox(eqx.Module):
    first: eqx.nn.Linear
    second: eqx.nn.Linear

    def __init__(self, key):
        def linear(kernel):
            layer = eqx.nn.Linear(*kernel.shape, key=key)
            values = jnp.asarray(kernel.T), jnp.zeros(kernel.shape[1])
            return eqx.tree_at(lambda each: (each.weight, each.bias), layer, values)

        self.first, self.second = linear(FIRST), linear(SECOND)

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


def plain():
    def apply(params, x):
        (w1, b1), (w2, b2) = params["first"], params["second"]
        return jnp.tanh(x @ w1 + b1) @ w2 + b2

    return {"first": (FIRST, jnp.zeros(8)), "second": (SECOND, jnp.zeros(3))}, apply


class Stateful(eqx.Module):
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    output: eqx.nn.Linear

    def __init__(self, key, rate=0.5):
        self.norm = eqx.nn.BatchNorm(4, "examples", momentum=0.5, mode="batch")
        self.dropout, self.output = eqx.nn.Dropout(rate), eqx.nn.Linear(4, 3, key=key)

    def __call__(self, x, state, *, key=None):
        x, state = self.norm(x, state)
        return self.output(self.dropout(x, key=key)), state


def with_state(key, rate=0.5):
    return eqx.nn.make_with_state(Stateful)(key, rate)


def stateful_loss(model, batch, state):
    mapped = jax.vmap(model, (0, None), (0, None), axis_name="examples")
    logits, state = mapped(batch["x"], state)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]), state


def forgetful_loss(model, batch, state):
    return stateful_loss(model, batch, state)[0]


def stale_loss(model, batch, state):
    return forgetful_loss(model, batch, state), state


class Busy(linen.Module):
    @linen.compact
    def __call__(self, x, mask):
        calls = self.variable("counters", "calls", jnp.zeros, ())
        calls.value += 0 if self.is_initializing() else 1
        hidden = linen.Dense(3, use_bias=False)(x * mask)
        self.sow("losses", "size", (hidden**2).mean())
        return hidden


def sown_loss(model, batch):
    model(batch["x"], batch["mask"])
    return model.sown["losses"]["size"][0]


class Timed(linen.Module):
    @linen.compact
    def __call__(self, x, time):
        return linen.Dense(4)(x * time[:, None])


def timed():
    return Timed(), (jnp.zeros((1, 4)), jnp.zeros(1))


class TakesRngs(nnx.Module):
    def __init__(self, rngs):
        self.dropout, self.output = nnx.Dropout(0.5), nnx.Linear(4, 3, rngs=rngs)

    def __call__(self, x, rngs):
        return self.output(self.dropout(x, rngs=rngs))


def noisy(key):
    def apply(params, x, key, training):
        return (x + training * jax.random.normal(key, x.shape)) @ params

    return jax.random.normal(key, (4, 3)), apply
