"""A kernel and its backward kernel, as a function that JAX can differentiate in every way.

A plain gradient runs the two kernels. Forward mode and higher derivatives run the JAX code.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Kernel(NamedTuple):
    """Three forms of a function of float arrays, whose result has the shape of the first.

    Attributes:
        backward: From the result's gradient and the arrays, to the gradient of each.
    """

    in_jax: Callable[..., jax.Array]
    forward: Callable[..., jax.Array]
    backward: Callable[..., Sequence[jax.Array]]

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return _apply(self, *arrays)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _apply(kernel: Kernel, *arrays: jax.Array) -> jax.Array:
    return kernel.forward(*arrays)


@_apply.defjvp
def _apply_with_tangent(kernel: Kernel, arrays: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return kernel(*arrays), _tangent.bind(*arrays, *tangents, kernel=kernel)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(kernel: Kernel, *operands: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(kernel.backward(*operands))


@_backward.defjvp
def _backward_with_tangent(kernel: Kernel, operands: Any, tangents: Any) -> Any:
    def in_jax(gradient: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, ...]:
        return jax.vjp(kernel.in_jax, *arrays)[1](gradient)

    return jax.jvp(in_jax, operands, tangents)


def _tangent_in_jax(*operands: jax.Array, kernel: Kernel) -> jax.Array:
    count = len(operands) // 2
    return jax.jvp(kernel.in_jax, operands[:count], operands[count:])[1]


def _transposed(gradient: Any, *operands: Any, kernel: Kernel) -> list[jax.Array | None]:
    count = len(operands) // 2
    gradients = _backward(kernel, ad.instantiate_zeros(gradient), *operands[:count])
    pairs = zip(gradients, operands[count:], strict=True)
    return [None] * count + [g if ad.is_undefined_primal(each) else None for g, each in pairs]


def _differentiated(operands: Any, tangents: Any, kernel: Kernel) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_tangent_in_jax, kernel=kernel), tuple(operands), tangents)


def _mapped(_: Any, operands: Any, axes: Any, kernel: Kernel) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in axes):
        return _tangent.bind(*operands, kernel=kernel), None
    return jax.vmap(partial(_tangent_in_jax, kernel=kernel), tuple(axes))(*operands), 0


# From the arrays and then their tangents, to the result's tangent. A gradient transposes it.
_tangent = Primitive("kernel_tangent")
_tangent.def_impl(_tangent_in_jax)
_tangent.def_abstract_eval(lambda first, *others, kernel: first)
mlir.register_lowering(_tangent, mlir.lower_fun(_tangent_in_jax, multiple_results=False))
ad.primitive_transposes[_tangent] = _transposed
ad.primitive_jvps[_tangent] = _differentiated
batching.fancy_primitive_batchers[_tangent] = _mapped
