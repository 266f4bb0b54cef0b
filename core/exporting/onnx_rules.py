"""For each of JAX's primitives, the ONNX operators that do the same to each row of a batch.

A rule gets the graph, the shape and dtype of one example's result, the operands, of which at least
one is no constant, and the primitive's parameters. It returns the result's name.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from trainer.core.exporting.onnx_graph import Graph, Operand, Value, type_code

Form = jax.ShapeDtypeStruct


class UnsupportedError(Exception):
    """Its message is the case that no rule covers."""


def _aligned(graph: Graph, form: Form, operand: Operand) -> Any:
    """One number for each row needs more axes, to be broadcast against the others."""
    is_short = isinstance(operand, Value) and len(operand.shape) < len(form.shape)
    return graph.reshape(operand, [1] * len(form.shape)) if is_short else operand


def _elementwise(kind: str, graph: Graph, form: Form, *operands: Operand, **_: Any) -> str:
    if kind in ("And", "Or", "Not", "Xor") and form.dtype != bool:
        kind = f"Bitwise{kind}"
    attributes: dict[str, Any] = {"fmod": 1} if kind == "Mod" else {}
    return graph.node(kind, *(_aligned(graph, form, each) for each in operands), **attributes)


def _composed(build: Callable[..., str]) -> Callable[..., str]:
    def rule(graph: Graph, form: Form, *operands: Operand, **_: Any) -> str:
        aligned = [_aligned(graph, form, each) for each in operands]
        return build(graph.node, np.ones((), operands[0].dtype), *aligned)

    return rule


def _integer_pow(graph: Graph, form: Form, x: Value, y: int) -> str:
    return graph.node("Pow", x, np.array(y, x.dtype))


def _select(graph: Graph, form: Form, which: Operand, *cases: Operand) -> str:
    if which.dtype != bool:
        raise UnsupportedError("a choice among more than two values")
    condition, no, yes = (_aligned(graph, form, each) for each in (which, *cases))
    if form.dtype != bool:
        return graph.node("Where", condition, yes, no)
    otherwise = graph.node("And", graph.node("Not", condition), no)
    return graph.node("Or", graph.node("And", condition, yes), otherwise)


def _cast(graph: Graph, form: Form, x: Any, **_: Any) -> str:
    return graph.node("Cast", x, to=type_code(form.dtype))


def _reshape(graph: Graph, form: Form, x: Value, **_: Any) -> str:
    return graph.reshape(x, form.shape)


def _broadcast(
    graph: Graph, form: Form, x: Value, broadcast_dimensions: Sequence[int], **_: Any
) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ranked = graph.reshape(x, [sizes.get(axis, 1) for axis in range(len(form.shape))])
    return graph.node("Expand", ranked, [1, *form.shape])


def _transpose(graph: Graph, form: Form, x: Value, permutation: Sequence[int]) -> str:
    return graph.node("Identity", graph.transpose(x, permutation))


def _slice(
    graph: Graph, form: Form, x: Value, start_indices: Any, limit_indices: Any, strides: Any
) -> str:
    axes = list(range(1, len(x.shape) + 1))
    steps = list(strides or [1] * len(axes))
    return graph.node("Slice", x, list(start_indices), list(limit_indices), axes, steps)


def _concatenate(graph: Graph, form: Form, *parts: Operand, dimension: int) -> str:
    filled = [graph.batched(part) for part in parts if math.prod(part.shape)]
    return graph.node("Concat", *filled, axis=dimension + 1)


def _stack(graph: Graph, form: Form, *parts: Operand, axis: int) -> str:
    layers = [graph.node("Unsqueeze", graph.batched(part), [axis + 1]) for part in parts]
    return graph.node("Concat", *layers, axis=axis + 1)


def _pad(graph: Graph, form: Form, x: Operand, value: Operand, padding_config: Any) -> str:
    before, after, between = zip(*padding_config, strict=True)
    if any(between) or isinstance(value, Value):
        raise UnsupportedError("padding between entries")
    return graph.node("Pad", x, [0, *before, 0, *after], value)


def _reduce(kind: str, graph: Graph, form: Form, x: Value, axes: Sequence[int], **_: Any) -> str:
    numbers = graph.node("Cast", x, to=type_code(np.int32)) if x.dtype == bool else x
    shifted = [int(axis) + 1 for axis in axes]
    return _cast(
        graph, form, graph.node(kind, numbers, shifted, keepdims=0, noop_with_empty_axes=1)
    )


def _arg(kind: str, graph: Graph, form: Form, x: Value, axes: Sequence[int], **_: Any) -> str:
    numbers = graph.node("Cast", x, to=type_code(np.int32)) if x.dtype == bool else x
    return _cast(graph, form, graph.node(kind, numbers, axis=axes[0] + 1, keepdims=0))


def _cumsum(graph: Graph, form: Form, x: Value, axis: int, reverse: bool) -> str:
    return graph.node("CumSum", x, np.int64(axis + 1), reverse=int(reverse))


def _dot(graph: Graph, form: Form, a: Operand, b: Operand, dimension_numbers: Any, **_: Any) -> str:
    def matrices(x: Operand, batch: Sequence[int], summed: Sequence[int], is_left: bool) -> Any:
        free = [axis for axis in range(len(x.shape)) if axis not in (*batch, *summed)]
        groups = [batch, free, summed] if is_left else [batch, summed, free]
        moved = graph.transpose(x, [axis for group in groups for axis in group])
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups[not batch :]]
        if isinstance(moved, np.ndarray):
            return moved.reshape(shape).astype(form.dtype)
        return _cast(graph, form, graph.reshape(moved, shape))

    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    left = matrices(a, a_batch, a_summed, True)
    right = matrices(b, b_batch, b_summed, False)
    return graph.reshape(graph.node("MatMul", left, right), form.shape)


def _convolve(graph: Graph, form: Form, x: Value, kernel: Operand, **given: Any) -> str:
    if isinstance(kernel, Value) or given["batch_group_count"] > 1:
        raise UnsupportedError("a convolution whose kernel depends on the input")
    input_axes, kernel_axes, output_axes = given["dimension_numbers"]
    shape = [x.shape[axis] for axis in input_axes[1:]]
    images = graph.reshape(graph.transpose(x, input_axes), shape)
    for axis, gap in enumerate(given["lhs_dilation"], 1):  # As in a transposed convolution.
        if gap > 1:
            places = np.arange((shape[axis] - 1) * gap + 1)
            spread = graph.node("Gather", images, places // gap, axis=axis + 1)
            is_own = (places % gap == 0).reshape(-1, *[1] * (len(shape) - axis - 1))
            images = graph.node("Mul", spread, is_own.astype(np.float32))
    output = graph.node(
        "Conv",
        images,
        kernel.transpose(kernel_axes),
        strides=list(given["window_strides"]),
        pads=[int(pair[side]) for side in (0, 1) for pair in given["padding"]],
        dilations=list(given["rhs_dilation"]),
        group=given["feature_group_count"],
    )
    ordered = graph.reshape(output, [form.shape[axis] for axis in output_axes])
    return graph.node("Identity", graph.transpose(ordered, np.argsort(output_axes).tolist()))


def _pool(is_max: bool, graph: Graph, form: Form, x: Value, **given: Any) -> str:
    window = given["window_dimensions"]
    strides = given["window_strides"]
    if {*given["base_dilation"], *given["window_dilation"]} != {1}:
        raise UnsupportedError("a dilated pooling")
    before, after = zip(*given["padding"], strict=True)
    blank = np.array(-np.inf if is_max else 0, np.float32)
    padded = graph.node("Pad", x, [0, *before, 0, *after], blank)
    pooled = [axis for axis, size in enumerate(window) if size > 1 or strides[axis] > 1]
    order = [axis for axis in range(len(window)) if axis not in pooled] + pooled
    sizes = [x.shape[axis] + before[axis] + after[axis] for axis in pooled]
    output = graph.node(
        "MaxPool" if is_max else "AveragePool",
        graph.reshape(graph.transpose(padded, order), [1, *sizes]),
        kernel_shape=[window[axis] for axis in pooled],
        strides=[strides[axis] for axis in pooled],
    )
    output = graph.node("Mul", output, np.float32(1 if is_max else math.prod(window)))
    ordered = graph.reshape(output, [form.shape[axis] for axis in order])
    return graph.node("Identity", graph.transpose(ordered, np.argsort(order).tolist()))


def _gather(graph: Graph, form: Form, table: Operand, indices: Operand, **given: Any) -> str:
    """An entry's place in the flat table is its place at index 0, plus a step for each index."""
    numbers = given["dimension_numbers"]
    slices = given["slice_sizes"]
    size = math.prod(table.shape)
    if size >= 2**31:
        raise UnsupportedError("a table of over 2**31 entries")
    first = jax.lax.gather(
        np.arange(size, dtype=np.int32).reshape(table.shape),
        np.zeros(indices.shape, np.int32),
        numbers,
        slices,
        mode="clip",
    )
    steps = np.array([math.prod(table.shape[axis + 1 :]) for axis in numbers.start_index_map])
    last = np.array([table.shape[axis] - slices[axis] for axis in numbers.start_index_map])
    given_indices = graph.node("Cast", graph.batched(indices), to=type_code(np.int64))
    clipped = graph.node("Min", graph.node("Max", given_indices, np.int64(0)), last)
    ranked = [1 if axis in numbers.offset_dims else n for axis, n in enumerate(form.shape)]
    offsets = graph.node("ReduceSum", graph.node("Mul", clipped, steps), [-1])
    places = graph.node("Add", graph.reshape(offsets, ranked), np.asarray(first, np.int64))
    if isinstance(table, Value):
        flat = graph.reshape(table, [size]), graph.reshape(places, [math.prod(form.shape)])
        found = graph.reshape(graph.node("GatherElements", *flat, axis=1), form.shape)
    else:
        found = graph.node("Gather", table.ravel(), places)
    if given["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP or form.dtype == bool:
        return found
    excess = graph.node("Abs", graph.node("Sub", clipped, given_indices))
    total = graph.reshape(graph.node("ReduceSum", excess, [-1]), ranked)
    fill = np.array(given["fill_value"], form.dtype)
    return graph.node("Where", graph.node("Equal", total, np.int64(0)), found, fill)


_SAME = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "and": "And",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "rem": "Mod",
    "round": "Round",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
    "xor": "Xor",
}
_COMPOSED: dict[str, Callable[..., str]] = {
    "clamp": lambda node, one, low, x, high: node("Min", node("Max", x, low), high),
    "erfc": lambda node, one, x: node("Sub", one, node("Erf", x)),
    "expm1": lambda node, one, x: node("Sub", node("Exp", x), one),
    "is_finite": lambda node, one, x: node("Less", node("Abs", x), one * np.float32(np.inf)),
    "log1p": lambda node, one, x: node("Log", node("Add", x, one)),
    "ne": lambda node, one, a, b: node("Not", node("Equal", a, b)),
    "rsqrt": lambda node, one, x: node("Reciprocal", node("Sqrt", x)),
    "square": lambda node, one, x: node("Mul", x, x),
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}

RULES: dict[str, Callable[..., str]] = {
    **{name: partial(_elementwise, kind) for name, kind in _SAME.items()},
    **{name: _composed(build) for name, build in _COMPOSED.items()},
    **{f"reduce_{name}": partial(_reduce, f"Reduce{kind}") for name, kind in _REDUCTIONS.items()},
    "argmax": partial(_arg, "ArgMax"),
    "argmin": partial(_arg, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": _cast,
    "cumsum": _cumsum,
    "dot_general": _dot,
    "gather": _gather,
    "integer_pow": _integer_pow,
    "pad": _pad,
    "reduce_window_max": partial(_pool, True),
    "reduce_window_sum": partial(_pool, False),
    "reshape": _reshape,
    "select_n": _select,
    "slice": _slice,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
}
