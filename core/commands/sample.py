"""`sample`: text from a language model."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError
from trainer.core.parameters.network import Weights
from trainer.core.protocols.model import QuickToSample
from trainer.core.runs.stored import Step, StoredRun
from trainer.core.runs.trained import TrainedModel, data_kind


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
    if not hasattr(data := data_kind(run), "tokenizer"):
        raise InputError(f"{run.folder.path} was not trained on text, so it has no tokenizer.")
    tokenizer = data.tokenizer(run.data_schema)
    ids = tokenizer.encode(prompt).tolist()
    trained, on_device = TrainedModel.load(run, weights, step)
    (context,) = run.data_schema.spec.example["x"].shape
    # One window, padded on the right, serves every token: a causal model cannot see the padding.
    length = min(context, max(len(ids), 1) + tokens)

    @jax.jit
    def draw(weights: Weights, window: jax.Array, last: jax.Array, index: jax.Array) -> jax.Array:
        logits = _next_logits(trained.network.bind(weights, key, batched=True), window[None], last)[
            0
        ]
        logits, choices = logits[: tokenizer.size].astype(jnp.float32), jnp.arange(tokenizer.size)
        if temperature == 0:
            return logits.argmax()
        if top_k is not None:
            logits, choices = jax.lax.top_k(logits, min(top_k, tokenizer.size))
        return choices[jax.random.categorical(jax.random.fold_in(key, index), logits / temperature)]

    key = jax.random.key(seed)
    written: list[int] = []
    for index in range(tokens):
        recent = ((ids or [tokenizer.separator]) + written)[-length:]
        window = np.pad(np.array(recent, np.int32), (0, length - len(recent)))
        written.append(int(draw(on_device, window, len(recent) - 1, index)))
    return {"text": tokenizer.decode(ids + written), "tokens": written, "step": trained.step}


def _next_logits(model: Any, tokens: jax.Array, position: jax.Array) -> jax.Array:
    quick = isinstance(model, QuickToSample)
    return model.next_token_logits(tokens, position) if quick else model(tokens)[:, position]
