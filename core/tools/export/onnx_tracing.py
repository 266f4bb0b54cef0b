"""A walk through one example's jaxpr. What needs no input is computed, and the rest is ONNX."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from trainer.core.tools.export import onnx_elementwise
from trainer.core.tools.export.onnx_graph import Graph, UnsupportedError, Value
from trainer.core.tools.export.onnx_rules import RULES

_UNCHANGED = ("stop_gradient", "copy", "copy_p", "name", "optimization_barrier", "device_put")
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
)
_DRAWS = {"_normal": "normal", "_uniform": "uniform", "_gumbel": "gumbel"}


class Translator:
    """Adds a JAX function's operations to a graph. Loops are unrolled.

    Attributes:
        noise: ONNX cannot draw JAX's random numbers, so each draw becomes an input. These are the
            values that JAX drew for them.
    """

    def __init__(self, graph: Graph, is_seeded: bool) -> None:
        self._is_seeded = is_seeded
        self._graph = graph
        self.noise: dict[str, np.ndarray] = {}

    def call(self, function: Callable[..., Any], *operands: Any) -> Any:
        leaves, structure = jax.tree.flatten(operands)
        forms = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in leaves]
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(
            *jax.tree.unflatten(structure, forms)
        )
        return jax.tree.unflatten(jax.tree.structure(results), self._walk(jaxpr, leaves))

    def _walk(self, closed: Any, operands: Sequence[Any]) -> list[Any]:
        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(
            zip(jaxpr.constvars, map(_on_host, getattr(closed, "consts", ())), strict=True)
        )
        values |= zip(jaxpr.invars, operands, strict=True)
        for equation in _needed(jaxpr):
            results = self._translate(equation, [read(atom) for atom in equation.invars])
            values |= zip(equation.outvars, results, strict=True)
        return [read(atom) for atom in jaxpr.outvars]

    def _translate(self, equation: Any, operands: list[Any]) -> list[Any]:
        name = equation.primitive.name
        given = equation.params
        forms = [variable.aval for variable in equation.outvars]
        if name in _CALLS and given.get("name") in _DRAWS:
            return [self._draw(_DRAWS[given["name"]], equation, operands)]
        if name in _CALLS:
            return self._walk(given.get("jaxpr") or given["call_jaxpr"], operands)
        if name == "scan":
            return self._unroll(equation, operands)
        if name == "cond" and not isinstance(operands[0], Value):
            return self._walk(given["branches"][int(operands[0])], operands[1:])
        if name == "random_bits":
            raise UnsupportedError("a random draw that is not normal, uniform or categorical")
        if name in _UNCHANGED:
            return operands
        if not all(form.size for form in forms):
            return [np.zeros(form.shape, form.dtype) for form in forms]
        if not any(isinstance(each, Value) for each in operands):
            return _computed(equation, operands)
        if name in _REWRITES:
            return jax.tree.leaves(self.call(partial(_REWRITES[name], **given), *operands))
        if name not in RULES:
            raise UnsupportedError(f"the operation {name!r}")
        result = RULES[name](self._graph, forms[0], *operands, **given)
        return [Value(result, forms[0].shape, forms[0].dtype)]

    def _draw(self, kind: str, equation: Any, operands: list[Any]) -> Any:
        """Without a seed, a draw is a constant. A uniform input runs from 0 to 1."""
        if kind != "uniform":
            return self._noise(kind, equation, operands)
        key, low, high = operands
        ends = np.zeros(low.shape, low.dtype), np.ones(high.shape, high.dtype)
        unit = self._noise(kind, equation, [key, *ends])
        return self.call(lambda unit, low, high: unit * (high - low) + low, unit, low, high)

    def _noise(self, kind: str, equation: Any, operands: list[Any]) -> Any:
        (drawn,) = _computed(equation, operands)
        if not self._is_seeded:
            return drawn
        name = f"{kind}_{len(self.noise)}"
        self.noise[name] = drawn[0] if drawn.shape[:1] == (1,) else drawn
        given = self._graph.input(name, self.noise[name].shape, drawn.dtype)
        return Value(self._graph.reshape(given, drawn.shape), drawn.shape, drawn.dtype)

    def _unroll(self, equation: Any, operands: list[Any]) -> list[Any]:
        given = equation.params
        body = given["jaxpr"]
        whole = [a.shape == form.shape for a, form in zip(operands, body.in_avals, strict=True)]
        carried = sum(
            variable.aval.shape == form.shape
            for variable, form in zip(equation.outvars, body.out_avals, strict=True)
        )
        fixed = operands[: sum(whole) - carried]
        carry = operands[len(fixed) : sum(whole)]
        steps = {}
        for step in range(given["length"])[:: -1 if given["reverse"] else 1]:
            sliced = self.call(partial(_entries_at, step), *operands[sum(whole) :])
            results = self._walk(body, [*fixed, *carry, *sliced])
            carry = results[:carried]
            steps[step] = results[carried:]
        columns = zip(*(steps[step] for step in sorted(steps)), strict=True)
        return [*carry, *(self.call(jnp.stack, list(column)) for column in columns)]


def _needed(jaxpr: Any) -> list[Any]:
    """The equations on which its results depend."""
    wanted = set(map(id, jaxpr.outvars))
    needed = []
    for equation in reversed(jaxpr.eqns):
        if wanted & set(map(id, equation.outvars)):
            needed.append(equation)
            wanted |= set(map(id, equation.invars))
    return needed[::-1]


def _computed(equation: Any, operands: list[Any]) -> list[Any]:
    results = equation.primitive.bind(*operands, **equation.params)
    return list(map(_on_host, results if equation.primitive.multiple_results else [results]))


def _on_host(array: Any) -> Any:
    return array if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else np.asarray(array)


def _entries_at(step: int, *arrays: jax.Array) -> list[jax.Array]:
    return [jax.lax.index_in_dim(array, step, keepdims=False) for array in arrays]


def _split(x: jax.Array, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    ends = np.cumsum([0, *sizes]).tolist()
    return [jax.lax.slice_in_dim(x, ends[i], ends[i + 1], axis=axis) for i in range(len(sizes))]


def _unstack(x: jax.Array, axis: int) -> list[jax.Array]:
    return [jax.lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _tile(x: jax.Array, reps: Sequence[int]) -> jax.Array:
    for axis, count in enumerate(reps):
        x = jnp.concatenate([x] * count, axis)
    return x


def _reverse(x: jax.Array, dimensions: Sequence[int]) -> jax.Array:
    for axis in dimensions:
        x = jnp.take(x, np.arange(x.shape[axis])[::-1], axis, mode="clip")
    return x


def _dynamic_slice(x: jax.Array, *starts: jax.Array, slice_sizes: Sequence[int]) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = jax.lax.GatherDimensionNumbers(axes, (), axes)
    return jax.lax.gather(x, jnp.stack(starts), numbers, slice_sizes, mode="clip")


# These primitives are written with others.
_REWRITES: dict[str, Callable[..., Any]] = {
    **onnx_elementwise.REWRITES,
    "dynamic_slice": _dynamic_slice,
    "rev": _reverse,
    "split": _split,
    "tile": _tile,
    "unstack": _unstack,
}
