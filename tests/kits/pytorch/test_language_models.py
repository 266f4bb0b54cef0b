"""A transformers language model with packed rows, remat, its loss in chunks, and a cache."""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from trainer.config.validation import validate
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.resolve import resolve_model
from trainer.core.engine.protocols.model import Cached
from trainer.core.kits.language.models import decoder
from trainer.core.kits.language.tasks.generation import generate
from trainer.core.kits.language.tasks.language import token_losses

pytestmark = pytest.mark.parity
torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from tiny import published  # noqa: E402

from trainer.core.kits.pytorch.tensors import arrays_of  # noqa: E402

TOKENS = np.random.default_rng(0).integers(5, 20, (2, 11), np.int32)
KEY = jax.random.key(0)


def built(module, **arguments):
    model = {"kind": "transformers", "pretrained": str(Path("base").absolute()), **arguments}
    network = components.build_network(resolve_model(validate({"model": model}))[1], None)
    arrays = arrays_of(module)
    return network, {p.name: arrays[p.name] for p in network.parameters}


def loss_of(network, x, y, segments=None):
    def loss(weights):
        model = network.bind(weights, KEY, training=True)
        return model.map_logits(token_losses, x, y, segments).mean()

    return loss


def check_gradient(module, found, expected):
    expected.backward()
    assert_allclose(found[0], expected.item(), rtol=1e-5)
    for name, weight in module.named_parameters():
        if (ours := found[1].get(name.replace(".", "/"))) is not None:
            assert_allclose(ours, weight.grad, atol=1e-5, rtol=1e-3, err_msg=name)


def test_packed_rows_in_chunks_give_each_sequences_own_loss(sh, monkeypatch):
    """This model has a window, and caps its logits after its output layer."""
    monkeypatch.setattr(decoder, "_MOST_LOGITS", 100)
    monkeypatch.setattr(decoder, "_LOGITS_A_CHUNK", 150)
    module, _ = published("gemma2", "AutoModelForCausalLM")
    network, weights = built(module)
    x, y = (part.reshape(1, -1) for part in (TOKENS[:, :-1], TOKENS[:, 1:]))
    loss = loss_of(network, x, y, np.repeat([[1, 2]], 10, axis=1))
    given = torch.tensor(TOKENS).long()
    found = jax.jit(jax.value_and_grad(loss))(weights)
    check_gradient(module, found, module(given, labels=given).loss)


def test_a_routers_loss_counts_under_remat(sh):
    routed = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_hidden_layers": 1}
    module, _ = published("mixtral", "AutoModelForCausalLM", **routed)
    network, weights = built(module, remat=True)
    x, y = (torch.tensor(part).long() for part in (TOKENS[:, :-1], TOKENS[:, 1:]))
    found = jax.jit(jax.value_and_grad(loss_of(network, TOKENS[:, :-1], TOKENS[:, 1:])))(weights)
    check_gradient(module, found, module(x, labels=y, shift_labels=y).loss)


def test_remat_drops_the_same_units_again(sh):
    module, _ = published("gpt2", "AutoModelForCausalLM", n_layer=4)
    x = np.tile(TOKENS, (4, 5))
    found = []
    for remat in (False, True):
        network, weights = built(module, remat=remat)
        lowered = jax.jit(jax.grad(loss_of(network, x, x))).lower(weights)
        assert lowered.as_text().count("optimization_barrier") == (4 if remat else 0)
        found.append(lowered.compile()(weights))
    for name in weights:
        assert_allclose(found[0][name], found[1][name], atol=1e-6, err_msg=name)


def test_generation_with_a_cache_is_the_librarys(sh):
    module, _ = published("gemma2", "AutoModelForCausalLM", tie_word_embeddings=False)
    network, weights = built(module)
    prompts = TOKENS[:, :6].copy()
    prompts[1, 4:] = -1
    assert isinstance(network.bind(weights, KEY), Cached)
    write = jax.jit(lambda w: generate(network.bind(w, KEY), prompts, KEY, 6, temperature=0))
    for prompt, ours in zip(prompts, write(weights).tokens, strict=True):
        given = torch.tensor(prompt[prompt >= 0][None]).long()
        theirs = module.generate(given, max_new_tokens=6, do_sample=False, eos_token_id=None)
        assert ours[ours >= 0].tolist() == theirs[0].tolist()
