"""JAX's random bits, exactly, from a kernel that is several times as quick as XLA's loop.

It takes over as a program is lowered, so it serves any model's dropout and any task's noise.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from trainer.core.engine.native.library import call

_FEWEST_IN_LOOP = 256


def _bits(*keys_and_counts: jax.Array) -> list[jax.Array]:
    arrays = jnp.broadcast_arrays(*keys_and_counts)
    return call("threefry", arrays[:2], *arrays)


def _lower(context: Any, *operands: Any) -> Any:
    return mlir.lower_fun(_bits)(context, *operands)


def _lower_in_loop(context: Any, *operands: Any) -> Any:
    """XLA compiles a small loop, such as an environment's, whole, unless it calls a kernel."""
    if context.avals_out[0].size >= _FEWEST_IN_LOOP:
        return _lower(context, *operands)
    module = context.module_context
    usual = replace(module.lowering_parameters, override_lowering_rules=None)
    context = context.replace(module_context=module.replace(lowering_parameters=usual))
    return mlir.lower_fun(threefry2x32_p.bind)(context, *operands)


def rule(in_loop: bool) -> tuple[Any, Any]:
    return threefry2x32_p, _lower_in_loop if in_loop else _lower
