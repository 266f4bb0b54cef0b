"""For each of JAX's primitives, the ONNX operators that do the same to each row of a batch.

A rule gets the graph, the shape and dtype of one example's result, the operands, of which at least
one is no constant, and the primitive's parameters. It returns the result's name.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.tools.export import onnx_elementwise
from trainer.core.tools.export.onnx_elementwise import Form
from trainer.core.tools.export.onnx_graph import Graph, Operand, UnsupportedError, Value


def _reshape(graph: Graph, form: Form, x: Value, dimensions: Any = None, **_: Any) -> str:
    return graph.reshape(graph.transpose(x, dimensions or ()), form.shape)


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
    def reduced(kind: str, numbers: Any) -> str:
        shifted = [int(axis) + 1 for axis in axes]
        return graph.node(kind, numbers, shifted, keepdims=0, noop_with_empty_axes=1)

    if not jnp.issubdtype(x.dtype, jnp.floating):
        if kind == "ReduceProd":
            raise UnsupportedError("a product of integers")
        # A sum wraps around when it is cast back.
        numbers = graph.cast(x, np.int64 if kind == "ReduceSum" else np.float64)
        return graph.cast(reduced(kind, numbers), form.dtype)
    if kind in ("ReduceMax", "ReduceMin"):
        return graph.node("Add", reduced(kind, x), reduced("ReduceSum", _only_nan(graph, x)))
    return reduced(kind, x)


def _only_nan(graph: Graph, x: Any) -> str:
    """0 for every number. onnxruntime's maxima pass over NaN, and a sum of these restores it."""
    return graph.node("Where", graph.node("IsNaN", x), x, np.float32(0))


def _bitwise(kind: str, graph: Graph, form: Form, x: Value, **given: Any) -> str:
    if x.dtype != bool:
        raise UnsupportedError("a reduction of integers' bits")
    return _reduce(kind, graph, form, x, **given)


def _arg(kind: str, graph: Graph, form: Form, x: Value, axes: Sequence[int], **_: Any) -> str:
    """The first NaN, if there is one."""
    along: dict[str, Any] = {"axis": axes[0] + 1, "keepdims": 0}
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return graph.cast(graph.node(kind, graph.cast(x, np.float64), **along), form.dtype)
    is_nan = graph.cast(graph.node("IsNaN", x), np.int32)
    has_nan = graph.cast(graph.node("ReduceMax", is_nan, [axes[0] + 1], keepdims=0), bool)
    places = graph.node("ArgMax", is_nan, **along), graph.node(kind, x, **along)
    return graph.cast(graph.node("Where", has_nan, *places), form.dtype)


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
        return graph.cast(graph.reshape(moved, shape), form.dtype)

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
            images = graph.node("Where", is_own, spread, np.float32(0))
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
    images = graph.reshape(graph.transpose(padded, order), [1, *sizes])
    pool = partial(
        graph.node,
        kernel_shape=[window[axis] for axis in pooled],
        strides=[strides[axis] for axis in pooled],
    )
    if is_max:
        nan = pool("AveragePool", _only_nan(graph, images))
        output = graph.node("Add", pool("MaxPool", images), nan)
    else:
        output = graph.node("Mul", pool("AveragePool", images), np.float32(math.prod(window)))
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
    given_indices = graph.cast(graph.batched(indices), np.int64)
    clipped = graph.node("Min", graph.node("Max", given_indices, np.int64(0)), last)
    ranked = [1 if axis in numbers.offset_dims else n for axis, n in enumerate(form.shape)]
    offsets = graph.node("ReduceSum", graph.node("Mul", clipped, steps), [-1])
    places = graph.node("Add", graph.reshape(offsets, ranked), np.asarray(first, np.int64))
    if isinstance(table, Value):
        flat = graph.reshape(table, [size]), graph.reshape(places, [math.prod(form.shape)])
        found = graph.reshape(graph.node("GatherElements", *flat, axis=1), form.shape)
    else:
        found = graph.node("Gather", table.ravel(), places)
    if given["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return found
    excess = graph.node("Abs", graph.node("Sub", clipped, given_indices))
    total = graph.reshape(graph.node("ReduceSum", excess, [-1]), ranked)
    fill = np.array(given["fill_value"], form.dtype)
    return graph.where(graph.node("Equal", total, np.int64(0)), found, fill, form.dtype)


_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min"}

RULES: dict[str, Callable[..., str]] = {
    **onnx_elementwise.RULES,
    **{f"reduce_{name}": partial(_reduce, f"Reduce{kind}") for name, kind in _REDUCTIONS.items()},
    "argmax": partial(_arg, "ArgMax"),
    "argmin": partial(_arg, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "cumsum": _cumsum,
    "dot_general": _dot,
    "gather": _gather,
    "pad": _pad,
    "reduce_and": partial(_bitwise, "ReduceMin"),
    "reduce_or": partial(_bitwise, "ReduceMax"),
    "reduce_window_max": partial(_pool, True),
    "reduce_window_sum": partial(_pool, False),
    "reshape": _reshape,
    "slice": _slice,
    "squeeze": lambda graph, form, x, **_: graph.reshape(x, form.shape),
    "stack": _stack,
    "transpose": _transpose,
}
