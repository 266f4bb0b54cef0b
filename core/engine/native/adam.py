"""Optax's `adam` and `adamw`, with the same state, in one pass over each weight."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainer.core.engine.native.library import call

_TAKEN = {"b1", "b2", "eps", "eps_root", "weight_decay"}


def with_kernel(factory: Any, rule: Any, rate: Any, arguments: Mapping[str, Any]) -> Any:
    """The `rule` that `factory` made from these `arguments`, quicker if the kernel can do it."""
    if factory not in (optax.adam, optax.adamw):
        return rule
    defaults = {name: each.default for name, each in signature(factory).parameters.items()}
    if any(arguments[name] is not defaults[name] for name in arguments.keys() - _TAKEN):
        return rule
    arguments = {**defaults, **arguments}

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        moments, *rest = state
        count = optax.safe_increment(moments.count)
        settings = [rate, arguments.get("weight_decay", 0)]
        for decay in (arguments["b1"], arguments["b2"]):
            settings += [decay, 1 - decay, 1 / (1 - decay**count)]
        given = jnp.array([*settings, arguments["eps"], arguments["eps_root"]], jnp.float32)
        steps = {n: _step(given, moments.mu[n], moments.nu[n], grads[n], params[n]) for n in grads}
        mu, nu, changes = ({name: step[i] for name, step in steps.items()} for i in range(3))
        return changes, (optax.ScaleByAdamState(count, mu, nu), *rest)

    return optax.GradientTransformationExtraArgs(rule.init, update)


@jax.jit
def _step(settings: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    return call("adam_step", arrays[:3], *arrays, settings, in_place=2)
