"""Keeping convolutions quick inside a loop, on a CPU.

XLA has a quick kernel only for channels that come last. It rearranges other convolutions, which
include every gradient, but not inside a loop: there they take ten times as long. So we do it.
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir


def rules_for(traced: jax.stages.Traced) -> list[tuple[core.Primitive, Any]]:
    convolves = _convolves(traced.jaxpr.jaxpr, set())
    return [(lax.conv_general_dilated_p, _with_channels_last)] if convolves else []


def _convolves(program: core.Jaxpr, seen: set[int]) -> bool:
    seen.add(id(program))
    return any(
        equation.primitive is lax.conv_general_dilated_p
        or any(
            _convolves(p, seen) for p in core.jaxprs_in_params(equation.params) if id(p) not in seen
        )
        for equation in program.eqns
    )


def _with_channels_last(context: Any, *operands: Any, dimension_numbers: Any, **params: Any) -> Any:
    from jax._src.lax.convolution import _conv_general_dilated_lower

    images, kernel, output = dimension_numbers
    last = len(images) - 1
    usual = (0, last, *range(1, last))
    wanted = lax.ConvDimensionNumbers(usual, (last, last - 1, *range(last - 1)), usual)
    if dimension_numbers == wanted:
        return _conv_general_dilated_lower(context, *operands, dimension_numbers=wanted, **params)

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        x = x.transpose(images[0], *images[2:], images[1])
        w = w.transpose(*kernel[2:], kernel[1], kernel[0])
        y = lax.conv_general_dilated_p.bind(x, w, dimension_numbers=wanted, **params)
        # Without the barrier, XLA may fold the transposition back in.
        return lax.optimization_barrier(y).transpose(
            np.argsort((output[0], *output[2:], output[1]))
        )

    return mlir.lower_fun(convolve, multiple_results=False)(context, *operands)
