"""Drawing tokens from a language model, for `trainer sample` and for the hook `samples`."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, Fraction, NonNegative
from trainer.core.protocols.hook import HookData
from trainer.core.protocols.model import Cached, Model

_BLOCK = 32  # A prompt is read in blocks of this length, so that any needs the same two programs.


@dataclass(frozen=True)
class Sampler:
    """How to draw one of the first `size` tokens. A temperature of 0 always takes the likeliest."""

    size: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        logits = logits[: self.size].astype(jnp.float32)
        choices = jnp.arange(self.size)
        if self.temperature == 0:
            return logits.argmax()
        if self.top_k or self.top_p is not None:
            logits, choices = jax.lax.top_k(logits, min(self.top_k or self.size, self.size))
        logits /= self.temperature
        if self.top_p is not None:  # The fewest tokens that together are so likely.
            chances = jax.nn.softmax(logits)
            is_kept = (jnp.cumsum(chances) - chances < self.top_p).at[0].set(True)
            logits = jnp.where(is_kept, logits, -jnp.inf)
        return choices[jax.random.categorical(key, logits)]


def generate(
    model: Model,
    prompt: Sequence[int],
    count: int,
    context: int,
    sampler: Sampler,
    key: jax.Array,
    ends: Collection[int],
) -> Iterator[int]:
    """Up to `count` tokens, one of the `ends` being the last. The model sees the last `context`."""
    is_cached = isinstance(model, Cached) and isinstance(model, nnx.Module)
    room = min(context, -(-(len(prompt) + count) // (8 * _BLOCK)) * 8 * _BLOCK)
    read = (_with_cache if is_cached else _by_windows)(model, room)
    tokens = list(prompt)
    for index in range(count):
        tokens.append(int(_draw(sampler, read(tokens), key, index)))
        yield tokens[-1]
        if tokens[-1] in ends:
            return


@partial(jax.jit, static_argnums=0)
def _draw(sampler: Sampler, logits: jax.Array, key: jax.Array, index: jax.Array) -> jax.Array:
    return sampler(logits, jax.random.fold_in(key, index))


def _with_cache(model: Any, room: int) -> Callable[[list[int]], jax.Array]:
    """Gives the logits after a growing list of tokens, reading only those that are new."""
    graph, state = nnx.split(model)
    arrays, structure = jax.tree.flatten(state)
    cache = model.empty_cache(room)
    known = 0

    def read(tokens: list[int]) -> jax.Array:
        nonlocal cache, known
        if len(tokens) > room:  # The window slides, which changes every position in it.
            tokens = tokens[-room:]
            known = 0
        while known < len(tokens):
            size = 1 if len(tokens) - known == 1 else min(_BLOCK, room)
            start = min(known, room - size)
            some = tokens[start : start + size]
            padded = np.array(some + [0] * (size - len(some)), np.int32)
            logits, cache = _extend(graph, structure, arrays, cache, padded, start, len(some) - 1)
            known = start + len(some)
        return logits

    return read


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _extend(graph: Any, structure: Any, arrays: list[jax.Array], *given: Any) -> Any:
    return nnx.merge(graph, jax.tree.unflatten(structure, arrays), copy=True).extend(*given)


def _by_windows(model: Any, room: int) -> Callable[[list[int]], jax.Array]:
    """One window, padded on the right, serves every token: a causal model cannot see that."""
    is_nnx = isinstance(model, nnx.Module)
    graph, state = nnx.split(model) if is_nnx else (None, None)

    @jax.jit
    def logits(state: Any, window: jax.Array, last: jax.Array) -> jax.Array:
        return (nnx.merge(graph, state, copy=True) if graph else copy.copy(model))(window[None])[
            0, last
        ]

    def read(tokens: list[int]) -> jax.Array:
        recent = np.array(tokens[-room:], np.int32)
        return logits(state, np.pad(recent, (0, room - len(recent))), len(recent) - 1)

    return read


def samples(
    model: Model,
    data: HookData,
    key: jax.Array,
    prompts: Sequence[str] = ("",),
    tokens: Count = 64,
    temperature: NonNegative = 1.0,
    top_p: Fraction | None = None,
    chat: bool | None = None,
) -> dict[str, str]:
    """A hook that logs what the model writes after each of the `prompts`."""
    if (codec := data.text_codec) is None:
        raise RecipeError("eval.hooks: samples needs text or chat data.")
    tokenizer = codec.tokenizer
    chat = codec.is_chat if chat is None else chat
    sampler = Sampler(tokenizer.size, temperature, top_p=top_p)
    texts = []
    for index, prompt in enumerate(prompts):
        ids = codec.prompt(prompt, chat)
        own = jax.random.fold_in(key, index)
        written = generate(model, ids, tokens, codec.context, sampler, own, codec.end_tokens)
        words = tokenizer.decode([token for token in written if token not in codec.end_tokens])
        texts.append(f"> {prompt}\n{words}" if chat else prompt + words)
    return {"samples": "\n\n".join(texts)}
