"""What an accelerator runs in place of the plain code gives the plain code's loss and gradients."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.kits.language.models import attention, decoder
from trainer.core.kits.language.models.gpt import GPT
from trainer.core.kits.language.models.llama import Llama
from trainer.core.kits.language.tasks.language import token_losses

SIZES = {"layers": 3, "heads": 4, "width": 16, "context": 21, "vocabulary": 37}
FORMS = {GPT: {}, Llama: {"family": "mistral", "kv_heads": 2, "window": 6, "tied": False}}
X, Y = np.random.default_rng(0).integers(0, 37, (2, 3, 21))
SEGMENTS = np.arange(63).reshape(3, 21) // 8


def descend(loss, kind, **settings):
    def build():
        return kind(**SIZES, **FORMS[kind], **settings, rngs=nnx.Rngs(0))

    graph, shapes = nnx.split(nnx.eval_shape(build))
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda a: random.normal(0, 0.3, a.shape).astype("f"), shapes)
    value, grads = jax.jit(jax.value_and_grad(lambda w: loss(nnx.merge(graph, w)).mean()))(weights)
    return [value, *jax.tree.leaves(grads)]


@cache
def plain(kind):
    return descend(
        lambda model: optax.softmax_cross_entropy_with_integer_labels(model(X, SEGMENTS), Y), kind
    )


@pytest.mark.parametrize(
    ("kind", "scan", "remat"),
    [(GPT, True, False), (GPT, False, "mlp"), (Llama, True, True), (Llama, False, "elementwise")],
)
@pytest.mark.slow
def test_chunked_scanned_and_blocked_code_equals_the_plain_code(monkeypatch, kind, scan, remat):
    monkeypatch.setattr(decoder, "_MOST_LOGITS", 500)
    monkeypatch.setattr(decoder, "_LOGITS_A_CHUNK", 500)
    monkeypatch.setattr(attention, "_BLOCK", 4)
    ours = descend(
        lambda model: model.map_logits(token_losses, X, Y, SEGMENTS),
        kind,
        scan=scan,
        remat=remat,
        hardware=Hardware("gpu"),
    )
    for got, expected in zip(ours, plain(kind), strict=True):
        assert_allclose(got, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_a_large_model_lowers_to_one_layer_and_holds_neither_all_logits_nor_all_scores():
    def lowered(layers):
        sizes = {"layers": layers, "width": 64, "context": 4096, "vocabulary": 128_256}
        model = nnx.eval_shape(lambda: Llama(**sizes, hardware=Hardware("gpu"), rngs=nnx.Rngs(0)))
        graph, weights = nnx.split(model)

        def loss(weights, x):
            return nnx.merge(graph, weights).map_logits(token_losses, x, x).mean()

        tokens = jax.ShapeDtypeStruct((8, 4096), jnp.int32)
        return jax.jit(jax.grad(loss)).lower(weights, tokens).as_text()

    text = lowered(16)
    assert text.count("dot_general") == lowered(13).count("dot_general")
    assert not any(shape in text for shape in ("32768x128256", "4096x128256", "4096x4096"))


@pytest.mark.parametrize("window", [None, 6])
def test_packed_rows_in_blocks_equal_jaxs_attention_under_a_whole_mask(monkeypatch, window):
    """A number that comes again in a row is another sequence."""
    monkeypatch.setattr(attention, "_BLOCK", 4)
    random = np.random.default_rng(0)
    arrays = [random.normal(size=(3, 21, heads, 8)).astype("f") for heads in (4, 2, 2)]
    mask = (SEGMENTS[:, :, None] == SEGMENTS[:, None])[:, None]

    def ours(*arrays):
        positions = attention.Positions.of(21, SEGMENTS % 2)
        return attention.attend(*arrays, positions, None, Hardware(), window)[0]

    def masked(*arrays):
        sides = window and (window - 1, 0)
        return jax.nn.dot_product_attention(
            *arrays, mask=mask, is_causal=True, local_window_size=sides
        )

    def results(function):
        both = jax.value_and_grad(lambda arrays: jnp.sin(function(*arrays)).sum())
        return jax.tree.leaves(jax.jit(both)(arrays))

    assert "21,21" not in str(jax.make_jaxpr(ours)(*arrays))
    for got, expected in zip(results(ours), results(masked), strict=True):
        assert_allclose(got, expected, rtol=1e-4, atol=1e-5, equal_nan=False)
