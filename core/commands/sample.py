"""`sample`: text from a language model."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError
from trainer.core.assembly.stored import Step, StoredRun
from trainer.core.assembly.trained import rebuild
from trainer.core.data.tokenizer import load_tokenizer
from trainer.core.models.gpt import GPT
from trainer.core.network import Network, Weights


def sample_text(
    path: Path,
    prompt: str = "",
    tokens: int = 200,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    weights: str | None = None,
    step: Step = None,
) -> dict[str, Any]:
    """Continue `prompt` by `tokens` tokens. A temperature of 0 always takes the likeliest."""
    run = StoredRun.open(path)
    if run.recipe.data is None or run.recipe.data.kind != "text":
        raise InputError(f"{run.folder.path} was not trained on text, so it has no tokenizer.")
    tokenizer = load_tokenizer(run.fitted.encoder)
    ids = tokenizer.encode(prompt).tolist()
    rebuilt = rebuild(run)
    checkpoint, arrays = run.weights(weights, step)
    on_device = jax.device_put(rebuilt.check(arrays))
    (context,) = run.fitted.spec.example["x"].shape
    # One window, padded on the right, serves every token: a causal model cannot see the padding.
    length = min(context, max(len(ids), 1) + tokens)
    draw = jax.jit(partial(_next_token, rebuilt.network, tokenizer.size, temperature, top_k))
    key = jax.random.key(seed)
    written: list[int] = []
    for index in range(tokens):
        recent = ((ids or [tokenizer.separator]) + written)[-length:]
        window = np.pad(np.array(recent, np.int32), (0, length - len(recent)))
        written.append(int(draw(on_device, window, len(recent) - 1, key, index)))
    return {"text": tokenizer.decode(ids + written), "tokens": written, "step": checkpoint.step}


def _next_token(
    network: Network,
    vocabulary: int,
    temperature: float,
    top_k: int | None,
    weights: Weights,
    window: jax.Array,
    last: jax.Array,
    key: jax.Array,
    index: jax.Array,
) -> jax.Array:
    model = network.bind(weights, key)
    if isinstance(model, GPT):  # Its output layer, the largest, need only see the last position.
        logits = model.logits(model.features(window[None])[0, last])
    else:
        logits = model(window[None])[0, last]
    logits = logits[:vocabulary].astype(jnp.float32)
    if temperature == 0:
        return logits.argmax()
    choices = jnp.arange(vocabulary)
    if top_k is not None:
        logits, choices = jax.lax.top_k(logits, min(top_k, vocabulary))
    return choices[jax.random.categorical(jax.random.fold_in(key, index), logits / temperature)]
