"""Each of JAX's primitives that has an ONNX form, against JAX itself, at the edges of its range."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from trainer.core.tools.export import onnx_rules, onnx_tracing
from trainer.core.tools.export.onnx_graph import Graph, onnx, type_code

SMALL = [0, 1e-30, 1e-10, 1e-7, 1e-4, 0.01, 0.3, 0.49999997, 0.5, 0.9999, 1, 1.5, 2.5, 3.7, 5, 9]
LARGE = [20, 80, 100, 255.5, 256, 7e4, 2**23 + 1, 2**31 - 128, 2**31, 2**32, 1e30, np.inf]
FLOATS = np.array([*SMALL, *LARGE, *np.negative([*SMALL[1:], *LARGE]), np.nan], np.float32)
INTEGERS = np.array([0, 1, -1, 2, -2, 7, -7, 255, 256, 2**24 + 1, 2**31 - 1, -(2**31)], np.int32)
FLAGS = np.array([False, True])
BLOCKS = np.random.default_rng(0).normal(size=(6, 4, 6, 2)).astype(np.float32)
BLOCKS[1] = np.sign(BLOCKS[1])  # With ties.
BLOCKS[2, 1, 2, 0] = np.inf
BLOCKS[3, 1, 2, 0] = np.nan
BLOCKS[4] = -np.inf
BLOCKS[5, 0, 0] = BLOCKS[5, 3, 5] = np.nan
KERNEL = np.random.default_rng(1).normal(size=(2, 3, 1, 4)).astype(np.float32)
TABLE = np.arange(5, dtype=np.float32)


def pairs(values):
    return np.array(list(itertools.product(values, values)), values.dtype)[None]


def one(function, *kinds):
    return [(function, values[None]) for values in kinds]


def two(function, *kinds):
    return [(lambda x: function(x[:, 0], x[:, 1]), pairs(values)) for values in kinds]


def blocks(*functions):
    return [(function, BLOCKS) for function in functions]


def reductions(function):
    return [(lambda x: function(x, (0, 2)), BLOCKS), (lambda x: function(x, 1), pairs(INTEGERS))]


def window(start, operation):
    return lambda x: lax.reduce_window(x, start, operation, (2, 3, 1), (2, 1, 1), "SAME")


def convolve(x):
    return lax.conv_general_dilated(
        x[None], KERNEL, (1, 2), [(1, 0), (2, 1)], (2, 1), (1, 2), ("NHWC", "HWIO", "NCHW"), 2
    )


OF_FLOATS = "ceil cos erf erfc exp expm1 floor is_finite log log1p logistic rsqrt sin sqrt tanh"
OF_NUMBERS = "abs neg sign square"
OF_PAIRS = "add div eq ge gt le lt max min mul ne rem sub"
CASES = {
    **{name: one(getattr(lax, name), FLOATS) for name in OF_FLOATS.split()},
    **{name: one(getattr(lax, name), FLOATS, INTEGERS) for name in OF_NUMBERS.split()},
    **{name: two(getattr(lax, name), FLOATS, INTEGERS) for name in OF_PAIRS.split()},
    **{
        name: two(getattr(lax, f"bitwise_{name}"), FLAGS, INTEGERS) for name in ("and", "or", "xor")
    },
    "not": one(lax.bitwise_not, FLAGS, INTEGERS),
    "add_any": one(jax.grad(lambda x: (x * x).sum()), FLOATS),
    "pow": two(lax.pow, FLOATS),
    "integer_pow": one(lambda x: x**3, FLOATS, INTEGERS) + one(lambda x: x**-2, FLOATS),
    "round": one(lax.round, FLOATS) + one(jnp.round, FLOATS),
    "clamp": two(lambda x, high: lax.clamp(x.dtype.type(-2), x, high), FLOATS, INTEGERS),
    "select_n": two(lambda a, b: lax.select(a != b, a, b), FLOATS, INTEGERS, FLAGS),
    "convert_element_type": [
        (lambda x, dtype=dtype: x.astype(dtype), values[None])
        for dtype in ("int32", "uint32", "uint8", "int8", "bool", "float32")
        for values in (FLOATS, INTEGERS)
    ],
    "reduce_sum": reductions(jnp.sum),
    "reduce_max": reductions(jnp.max),
    "reduce_min": reductions(jnp.min),
    "reduce_prod": blocks(lambda x: x.prod((0, 2))),
    "reduce_and": blocks(lambda x: (x > -1).all(1)),
    "reduce_or": blocks(lambda x: (x > 1).any(1)),
    "argmax": blocks(lambda x: x.argmax(1), lambda x: (x > 0).argmax(0)),
    "argmin": blocks(lambda x: x.argmin(1)),
    "cumsum": blocks(lambda x: lax.cumsum(x, 1), lambda x: lax.cumsum(x, 0, reverse=True)),
    "reduce_window_max": blocks(window(-np.inf, lax.max)),
    "reduce_window_sum": blocks(window(0.0, lax.add)),
    "dot_general": blocks(
        lambda x: jnp.einsum("abc,dbc->bda", x, x), lambda x: x @ KERNEL[:, 0, 0]
    ),
    "conv_general_dilated": [(convolve, BLOCKS[:2])],
    "broadcast_in_dim": blocks(lambda x: lax.broadcast_in_dim(x[:, :1], (4, 3, 5, 2), (0, 2, 3))),
    "concatenate": blocks(lambda x: lax.concatenate([x, x[:, :0], jnp.ones((4, 1, 2))], 1)),
    "pad": blocks(lambda x: lax.pad(x, 7.0, [(1, -1, 0), (-2, 3, 0), (0, 0, 0)])),
    "reshape": blocks(lambda x: lax.reshape(x, (6, 8)), lambda x: lax.reshape(x, (48,), (2, 0, 1))),
    "slice": blocks(lambda x: lax.slice(x, (1, 0, 1), (4, 6, 2), (2, 4, 1))),
    "squeeze": blocks(lambda x: lax.squeeze(x[:, :1], (1,))),
    "transpose": blocks(lambda x: x.transpose(2, 0, 1)),
    "rev": blocks(lambda x: lax.rev(x, (0, 2))),
    "split": blocks(lambda x: lax.split(x, (1, 5), 1)[1]),
    "stack": blocks(lambda x: jnp.stack([x, -x], 2)),
    "tile": blocks(lambda x: jnp.tile(x, (2, 1, 3))),
    "unstack": blocks(lambda x: jnp.unstack(x, axis=1)[4]),
    "dynamic_slice": one(lambda i: lax.dynamic_slice(i, (i[7] - i[5],), (3,)), INTEGERS, -INTEGERS),
    "gather": one(lambda i: jnp.take(TABLE, i, mode="clip"), INTEGERS)
    + one(lambda i: jnp.take(TABLE, i), INTEGERS)
    + one(lambda i: jnp.take(TABLE > 9, i), INTEGERS)
    + blocks(lambda x: jnp.take_along_axis(x, (x[:, :2] > 0) * 9 - 2, 1)),
}


def by_onnx(function, rows):
    graph = Graph()
    given = graph.input("x", rows.shape[1:], rows.dtype)
    result = onnx_tracing.Translator(graph, False).call(function, given)
    graph.node("Identity", result, output="y")
    output = onnx.helper.make_tensor_value_info("y", type_code(result.dtype), None)
    content = onnx.helper.make_graph(
        graph.nodes, "rule", graph.inputs, [output], list(graph.constants.values())
    )
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(content, opset_imports=opsets, ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": rows})[0]


@pytest.mark.parametrize("name", [*onnx_rules.RULES, *onnx_tracing._REWRITES])
def test_a_rule_gives_what_jax_does(name):
    for function, rows in CASES[name]:
        expected = np.asarray(jax.jit(jax.vmap(function))(rows))
        found = by_onnx(function, rows)
        if expected.dtype.kind == "f":  # XLA flushes subnormal numbers to 0.
            assert_allclose(found, expected, rtol=1e-5, atol=1e-37, strict=True)
        else:
            assert_array_equal(found, expected, strict=True)
