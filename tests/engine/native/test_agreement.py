"""Each C++ kernel against the JAX code that it replaces, with every set of vector instructions.

test_sanitizers.py runs this file under the address sanitizer.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from trainer.core.engine.compile.lowering import lowered
from trainer.core.engine.learner.optimizer import UpdateContext
from trainer.core.engine.native import adam, library
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.sparse.lazy_ema import LazyEMA
from trainer.core.engine.sparse.native import NativeRowGroup
from trainer.core.engine.sparse.optimizer import RowGroup
from trainer.core.engine.sparse.rows import PADDING, ROW_RULES, Rows
from trainer.core.kits.language.models.attention import Positions, attend

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="There is no compiler.")
EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", 2))
NATIVE = Hardware(native=True)
SEEDS = st.integers(0, 2**16)


def with_each_width(work):
    results = []
    for lanes in (4, 8, 16):
        library.instructions(lanes)
        results.append(jax.device_get(work()))
    return results


def assert_agree(native, in_jax, *arrays, tolerance=1e-5):
    expected = jax.jit(in_jax)(*arrays)
    for result in with_each_width(partial(jax.jit(native), *arrays)):
        for ours, theirs in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
            assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def row_steps(kind, rule, bounded, table, ids, values, oks):
    """Steps with an average of the table, of which some may be skipped."""
    made = ROW_RULES[rule](0.1, weight_decay=0.1)
    limits = (0.5, (-1.0, 1.0)) if bounded else ()
    group = kind(rule, ("t",), lambda rate: made, 0.1, optax.constant_schedule(1), *limits)

    def step(carry, given):
        table, state, averages = carry
        ids, values, ok = given
        read = group.gather(table, ids)
        merged = group.merge(Rows(ids, values), len(table), "cpu")
        context = UpdateContext(0.0, ok, "cpu")
        table, state, averages, squares = group.apply(made, merged, state, table, averages, context)
        return (table, state, {"a": averages["a"].decayed(0.2)}), (read, merged, squares)

    start = table, group.init({"t": table})["rows"].get("t"), {"a": LazyEMA.none(table)}
    return jax.lax.scan(step, start, (ids, values, oks))


def row_inputs(rows, features, count, seed):
    random = np.random.default_rng(seed)
    ids = random.integers(0, rows + 1, (4, count), np.int32)  # The last is padding,
    ids[1] = rows  # as is the whole of this batch.
    table, values = (
        random.standard_normal(s, "f") for s in [(rows, features), (4, count, features)]
    )
    return table, ids, values, np.array([True, True, False, True])


@pytest.mark.parametrize("rule", ROW_RULES)
@settings(max_examples=EXAMPLES - 1)
@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 300), st.booleans(), SEEDS)
@example(rows=3000, features=19, count=2500, bounded=True, seed=0)
@pytest.mark.sampled(1)
def test_rows(rule, rows, features, count, bounded, seed):
    both = (partial(row_steps, kind, rule, bounded) for kind in (NativeRowGroup, RowGroup))
    assert_agree(*both, *row_inputs(rows, features, count, seed), tolerance=1e-4)


@pytest.mark.parametrize("ids", [[], [-1, 5, -(2**31), PADDING, 2**30, 6, -6]])
def test_an_id_outside_the_table_reads_zeros_and_changes_nothing(ids):
    ids = np.int32(ids)
    table, state, gaps, values = (np.ones(s, "f") for s in [(5, 3), (5, 8), (5, 5), (len(ids), 3)])

    @jax.jit
    def work():
        given = table, state, ids, values, jnp.ones(10)
        results = table, state, values, jnp.ones(2)
        return (
            library.call("update_rows", results, *given, in_place=2, rule="adam"),
            library.call("move_averages", gaps, gaps, jnp.ones(2), ids, values, in_place=1),
            library.call("gather_rows", values, table, ids),
            library.call("merge_rows", (ids, values), ids, values, rows=np.int64(5)),
        )

    for result in with_each_width(work):
        expected = table, state, 0, 0, gaps, 0, PADDING, 0
        for array, value in zip(jax.tree.leaves(result), expected, strict=True):
            assert_array_equal(array, value)


def test_a_state_that_is_shorter_than_its_table_is_refused():
    table, state, values = (jnp.ones(shape) for shape in [(5, 3), (4, 8), (1, 3)])
    given = table, state, jnp.int32([4]), values, jnp.ones(10)
    results = table, state, values, jnp.ones(2)
    with pytest.raises(Exception, match="do not fit"):
        jax.device_get(library.call("update_rows", results, *given, in_place=2, rule="adam"))


def mixed(hardware, window, segments, q, k, v):
    return attend(q, k, v, Positions(None, segments), None, hardware, window)[0]


def with_gradient(function, *arrays):
    result, backward = jax.vjp(function, *arrays)
    return result, backward(arrays[0])


def attention_inputs(length, size, heads, seed):
    random = np.random.default_rng(seed)
    segments = jnp.cumsum(random.random((2, length)) < 0.02, axis=1) if seed % 2 else None
    return segments, *(
        random.standard_normal((2, length, n, size), "f") for n in (*heads, heads[1])
    )


@settings(max_examples=EXAMPLES)
@given(
    st.integers(1, 150),
    st.integers(1, 50),
    st.sampled_from([(1, 1), (2, 2), (6, 2)]),
    st.none() | st.integers(1, 70),
    SEEDS,
)
@example(length=101, size=41, heads=(4, 2), window=35, seed=1)
def test_attention(length, size, heads, window, seed):
    segments, *arrays = attention_inputs(length, size, heads, seed)
    both = (partial(mixed, each, window, segments) for each in (NATIVE, Hardware()))
    assert_agree(*(partial(with_gradient, each) for each in both), *arrays, tolerance=1e-4)


def test_attention_has_every_other_derivative_and_passes_a_nan_on():
    def derivatives(hardware, q, k, v):
        def size(q):
            return (mixed(hardware, None, None, q, k, v) ** 2).sum()

        many = jnp.stack([q, 2 * q])
        return (
            jax.jvp(size, [q], [q]),
            jax.grad(lambda q: (jax.grad(size)(q) ** 2).sum())(q),
            jax.grad(lambda many: jax.vmap(size)(many).sum())(many),
            jax.vmap(jax.grad(size))(many),
            jax.grad(lambda q: jax.vmap(lambda scale: scale * size(q))(jnp.ones(2)).sum())(q),
            size(q.at[0, 1, 0, 0].set(jnp.nan)),
        )

    both = (partial(derivatives, each) for each in (NATIVE, Hardware()))
    assert_agree(*both, *attention_inputs(3, 2, (1, 1), 0)[1:], tolerance=1e-4)


def adam_steps(is_native, params):
    arguments = {"b1": 0.8, "b2": 0.999, "eps": 1e-3, "eps_root": 1e-4, "weight_decay": 0.1}
    rule = optax.adamw(0.1, **arguments)
    rule = adam.with_kernel(optax.adamw, rule, 0.1, arguments) if is_native else rule

    def step(_, carry):
        changes, state = rule.update(jax.tree.map(jnp.sin, carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], changes), state

    return jax.lax.fori_loop(0, 3, step, (params, rule.init(params)))


def adam_inputs():
    random = np.random.default_rng(0)
    return {str(s): random.standard_normal(s, "f") for s in [(), (0,), (17,), (301, 333)]}


def test_adam():
    assert_agree(partial(adam_steps, True), partial(adam_steps, False), adam_inputs())


@pytest.mark.parametrize("given", [{"mask": False}, {"nesterov": True}, {"mu_dtype": "bfloat16"}])
def test_other_kinds_of_adam_are_left_to_optax(given):
    rule = optax.adamw(0.1, **given)
    assert adam.with_kernel(optax.adamw, rule, 0.1, given) is rule


@pytest.mark.parametrize("in_loop", [False, True])
def test_random_bits_are_exactly_those_of_jax(in_loop):
    def draw(key):
        each = jax.vmap(partial(jax.random.bits, shape=(99,)))(jax.random.split(key, 3))
        return jax.random.bits(key, (70_001,)), each

    key = jax.random.key(5)
    program = lowered(jax.jit(draw).trace(key), NATIVE, in_loop)
    assert "trainer_threefry" in program.as_text()
    for result in with_each_width(partial(program.compile(), key)):
        jax.tree.map(assert_array_equal, result, jax.jit(draw)(key))


def digest():
    """Of results from which XLA's own sums, which depend on its threads, are absent."""
    segments, q, k, v = attention_inputs(90, 24, (4, 4), 1)
    results = jax.jit(
        lambda: (
            row_steps(NativeRowGroup, "sparse_adam", False, *row_inputs(9000, 19, 9000, 0)),
            with_gradient(partial(mixed, NATIVE, None, segments), q, 30 * k, v),
            adam_steps(True, adam_inputs()),
        )
    )()
    return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(results)))


@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit():
    for threads in ["1", "5", "3", "16"][:EXAMPLES]:
        found = subprocess.check_output(
            [sys.executable, __file__], env=os.environ | {"PJRT_NPROC": threads}, text=True
        )
        assert found.strip() == digest().hexdigest()


if __name__ == "__main__":
    print(digest().hexdigest())
