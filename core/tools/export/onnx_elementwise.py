"""JAX's elementwise primitives in ONNX, with XLA's results at the edges of their ranges."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.tools.export.onnx_graph import Graph, Operand, UnsupportedError, Value

Form = jax.ShapeDtypeStruct


def _aligned(graph: Graph, form: Form, operand: Operand) -> Any:
    """One number for each row needs more axes, to be broadcast against the others."""
    is_short = isinstance(operand, Value) and len(operand.shape) < len(form.shape)
    return graph.reshape(operand, [1] * len(form.shape)) if is_short else operand


def _elementwise(kind: str, graph: Graph, form: Form, *operands: Operand, **_: Any) -> str:
    if kind in ("And", "Or", "Not", "Xor") and form.dtype != bool:
        kind = f"Bitwise{kind}"
    return graph.node(kind, *(_aligned(graph, form, each) for each in operands))


def _composed(build: Callable[..., str]) -> Callable[..., str]:
    def rule(graph: Graph, form: Form, *operands: Operand, **_: Any) -> str:
        return build(graph.node, *(_aligned(graph, form, each) for each in operands))

    return rule


def _divide(is_remainder: bool, graph: Graph, form: Form, *operands: Operand) -> str:
    """The integers that would make onnxruntime fail, 0 and -1, are not divided by."""
    node = graph.node
    operation = partial(node, "Mod", fmod=1) if is_remainder else partial(node, "Div")
    x, y = (_aligned(graph, form, each) for each in operands)
    if jnp.issubdtype(form.dtype, jnp.floating):
        return operation(x, y)
    zero, one, all_bits = np.array([0, 1, -1]).astype(form.dtype)
    is_zero = node("Equal", y, zero)
    is_unit = node("Equal", node("Abs", y), one)
    result = operation(x, node("Where", node("Or", is_zero, is_unit), one, y))
    if is_remainder:
        return node("Where", is_zero, x, result)
    return node("Where", is_zero, all_bits, node("Where", is_unit, node("Mul", x, y), result))


def _integer_pow(graph: Graph, form: Form, x: Value, y: int) -> str:
    if jnp.issubdtype(form.dtype, jnp.floating):
        return graph.node("Pow", x, np.array(y, x.dtype))
    product = graph.batched(np.ones(form.shape, form.dtype)).name
    for _ in range(y):  # ONNX's own does not wrap around.
        product = graph.node("Mul", product, x)
    return product


def _round(graph: Graph, form: Form, x: Value, rounding_method: int) -> str:
    node = graph.node
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return node("Round", x)
    half = np.float32(0.5)
    is_tie = node("Equal", node("Abs", node("Sub", x, node("Round", x))), half)
    return node(
        "Where", is_tie, node("Add", x, node("Mul", node("Sign", x), half)), node("Round", x)
    )


def _select(graph: Graph, form: Form, which: Operand, *cases: Operand) -> str:
    if which.dtype != bool:
        raise UnsupportedError("a choice among more than two values")
    condition, no, yes = (_aligned(graph, form, each) for each in (which, *cases))
    return graph.where(condition, yes, no, form.dtype)


def _convert(graph: Graph, form: Form, x: Value, **_: Any) -> str:
    """A float beyond an integer's range becomes the nearest end of it, and NaN becomes 0."""
    node = graph.node
    if not (jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(form.dtype, jnp.integer)):
        return graph.cast(x, form.dtype)
    limits = np.iinfo(form.dtype)
    number = node("Where", node("IsNaN", x), np.float32(0), x)
    # Only float64 holds the ends of a range of 32 bits exactly.
    wide = graph.cast(number, np.float64)
    clipped = node("Clip", wide, np.float64(limits.min), np.float64(limits.max))
    return graph.cast(clipped, form.dtype)


def _log1p(x: jax.Array, **_: Any) -> jax.Array:
    """The quotient makes up for what rounding `1 + x` has lost."""
    rounded = 1 + x
    factor = jnp.where(jnp.abs(x) < 0.5, x / (rounded - 1), 1)
    return jnp.where(rounded == 1, x, jnp.log(rounded) * factor)


def _expm1(x: jax.Array, **_: Any) -> jax.Array:
    """The quotient makes up for what rounding `exp(x)` has lost."""
    rounded = jnp.exp(x)
    factor = jnp.where(jnp.abs(x) < 0.5, x / jnp.log(rounded), 1)
    return jnp.where(rounded == 1, x, (rounded - 1) * factor)


def _erfc(x: jax.Array) -> jax.Array:
    """For x from 0 on, `erfc(x) exp(x^2)` is very nearly a polynomial in `1 / (x + 3)`."""
    points = 1 / (np.linspace(0, 10, 200) + 3)
    scaled = np.array([math.erfc(z) * math.exp(z * z) for z in 1 / points - 3])
    polynomial = 0.0
    t = 1 / (jnp.abs(x) + 3)
    for coefficient in np.polyfit(points - 0.2, scaled, 7, w=1 / scaled).tolist():
        polynomial = polynomial * (t - 0.2) + coefficient
    tail = jnp.exp(-x * x) * polynomial
    return jnp.where(x < 0, 2 - tail, tail)


_SAME = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "and": "And",
    "ceil": "Ceil",
    "cos": "Cos",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
    "xor": "Xor",
}
_COMPOSED: dict[str, Callable[..., str]] = {
    "clamp": lambda node, low, x, high: node("Min", node("Max", x, low), high),
    "is_finite": lambda node, x: node("Less", node("Abs", x), np.float32(np.inf)),
    "ne": lambda node, a, b: node("Not", node("Equal", a, b)),
    "rsqrt": lambda node, x: node("Reciprocal", node("Sqrt", x)),
    "square": lambda node, x: node("Mul", x, x),
}

RULES: dict[str, Callable[..., str]] = {
    **{name: partial(_elementwise, kind) for name, kind in _SAME.items()},
    **{name: _composed(build) for name, build in _COMPOSED.items()},
    "convert_element_type": _convert,
    "div": partial(_divide, False),
    "integer_pow": _integer_pow,
    "rem": partial(_divide, True),
    "round": _round,
    "select_n": _select,
}
# These are written with other primitives, as ONNX's nearest forms lose all of a small result.
REWRITES: dict[str, Callable[..., jax.Array]] = {
    "erfc": _erfc,
    "expm1": _expm1,
    "log1p": _log1p,
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
}
