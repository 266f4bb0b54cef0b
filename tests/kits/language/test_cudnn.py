"""Each use of cuDNN gives what plain attention gives in float32.

On a CPU a stand-in reads the arguments that JAX would give cuDNN. With `-m gpu` it is cuDNN itself.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from trainer.core.engine.devices.sharding import hardware_of
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.kits.language.models import attention, cudnn
from trainer.core.kits.language.models.attention import Positions, attend

by_xla = jax.nn.dot_product_attention


def stand_in(q, k, v, q_seqlen, kv_seqlen, mask_type, scale, qkv_layout="BTNH", **offsets):
    if qkv_layout == "BNTH":
        assert mask_type.name == "PADDING"
        lengths = {"query_seq_lengths": q_seqlen, "key_value_seq_lengths": kv_seqlen}
        turned = (part.swapaxes(1, 2) for part in (q, k, v))
        return by_xla(*turned, scale=scale, **lengths).swapaxes(1, 2)
    assert mask_type.name == "PADDING_CAUSAL"
    assert q.shape == k.shape
    given = q_seqlen, kv_seqlen, offsets["q_offsets"], offsets["kv_offsets"]
    q_seqlen, kv_seqlen, q_offsets, kv_offsets = cudnn.fused._fix_seqlen_offsets(*given, q, k)

    def members(starts, lengths):
        """cuDNN gets one list for the whole batch, in which a start counts elements."""
        behind = jnp.arange(0, q.size, q[0, 0].size)[:, None] - starts.ravel()[: lengths.size]
        return jnp.float32((behind >= 0) & (behind < lengths.ravel() * q[0, 0].size))

    together = members(q_offsets, q_seqlen) @ members(kv_offsets, kv_seqlen).T
    one_row = (part.reshape(1, -1, *q.shape[2:]) for part in (q, k, v))
    return by_xla(*one_row, mask=together > 0, scale=scale, is_causal=True).reshape(q.shape)


@pytest.fixture(
    params=[
        pytest.param("stand-in", marks=pytest.mark.slow),
        pytest.param("cudnn", marks=pytest.mark.gpu),
    ]
)
def hardware(request, monkeypatch):
    monkeypatch.setattr(cudnn, "BLOCK", 256)
    if request.param == "cudnn":
        found = replace(hardware_of(jax.devices("gpu")[0]), is_deterministic=False)
        if found.compute_capability < 8:
            pytest.skip("cuDNN's attention needs an Ampere GPU")
        return found

    def public(*arrays, implementation, mask=None, **named):
        assert mask is None or mask.shape[-1] % 128 == mask.shape[-2] % 128 == 0
        return by_xla(*arrays, mask=mask, **named)

    monkeypatch.setattr(cudnn.fused, "dot_product_attention", stand_in)
    monkeypatch.setattr(jax.nn, "dot_product_attention", public)
    return Hardware("gpu", 9.0)


def drawn(*shapes):
    random = np.random.default_rng(0)
    return [jnp.bfloat16(random.normal(size=shape)) for shape in shapes]


def assert_near(ours, expected):
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        got, wanted = np.float32(got), np.float32(wanted)
        assert_allclose(got, wanted, atol=0.03 * np.abs(wanted).max(), equal_nan=False)


@pytest.mark.parametrize(
    ("length", "sequence", "window", "size", "changes"),
    [
        pytest.param(192, None, None, 64, {}, id="causal"),
        pytest.param(192, None, 50, 256, {}, id="wide heads in a window"),
        pytest.param(576, 100, None, 64, {}, id="packed"),
        pytest.param(191, 6, None, 128, {}, id="as many sequences as there is room for"),
        pytest.param(192, 5, None, 64, {}, id="too many sequences"),
        pytest.param(577, 300, 50, 64, {}, id="packed in a window"),
        pytest.param(576, 100, None, 64, {"compute_capability": 8.0}, id="packed before Hopper"),
        pytest.param(576, None, None, 64, {"is_deterministic": True}, id="deterministic"),
    ],
)
def test_whole_rows(monkeypatch, hardware, length, sequence, window, size, changes):
    hardware = replace(hardware, **changes)
    if hardware.is_deterministic:
        monkeypatch.setattr(cudnn, "_MOST_WORKSPACE", 0)
    *arrays, weights = drawn(*((2, length, heads, size) for heads in (4, 2, 2, 4)))
    segments = sequence and np.arange(length) // np.array([[sequence], [2 * sequence + 1]])

    def with_gradients(function, dtype):
        mixed, backward = jax.vjp(function, *(array.astype(dtype) for array in arrays))
        return mixed, backward(weights.astype(dtype))

    def ours(*arrays):
        return attend(*arrays, Positions.of(length, segments), None, hardware, window)[0]

    def in_blocks(*arrays):
        own = None if segments is None else jnp.asarray(segments)
        return attention._by_blocks(*arrays, own, window, 100, attention._masked)

    found = jax.jit(lambda: with_gradients(ours, "bfloat16"))()
    assert_near(found, jax.jit(lambda: with_gradients(in_blocks, "float32"))())


def test_decoding_reads_only_what_each_row_has_filled(hardware):
    arrays = drawn(*((3, 1, 1, heads, 64) for heads in (4, 2, 2)), *[(3, 1, 2, 96, 64)] * 2)

    def decoded(hardware, dtype):
        def one(start, q, k, v, *cache):
            return attend(q, k, v, Positions(start[None, None]), cache, hardware)

        return jax.jit(jax.vmap(one))(jnp.array([0, 40, 95]), *(a.astype(dtype) for a in arrays))

    assert_near(decoded(hardware, "bfloat16"), decoded(Hardware(), "float32"))
