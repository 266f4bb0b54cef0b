"""Generation from the host: for `sample`, `predict`, `load(...).generate` and hooks."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, Fraction, NonNegative
from trainer.core.engine.protocols.hook import HookData
from trainer.core.engine.protocols.model import HasContext, Model
from trainer.core.engine.protocols.spec import PyTree
from trainer.core.engine.protocols.text import Prompt, TextCodec
from trainer.core.kits.language.tasks.generation import (
    PADDING,
    DecodeState,
    Generator,
    Sampler,
    compiled_with,
)

_ROWS = 16
_CAPACITY_STEP = (
    32  # Rows are so many tokens long or a multiple, so that few programs serve them all.
)


def generator_for(
    model: Model, codec: TextCodec, sampler: Sampler, is_pretrained: bool
) -> Generator:
    """A pretrained model has seen longer rows than the run's."""
    limits = [model.context] if isinstance(model, HasContext) else []
    limits += [] if is_pretrained and limits else [codec.context]
    return Generator(sampler, tuple(codec.end_tokens), min(limits))


def written(
    model: Model,
    generator: Generator,
    prompts: Sequence[Sequence[int]],
    keys: jax.Array,
    count: int,
    stride: int = 16,
) -> Iterator[list[list[int]]]:
    """The answers so far, after each `stride` of tokens. An end token is an answer's last."""
    longest = max(map(len, prompts)) + count
    capacity = -(-longest // _CAPACITY_STEP) * _CAPACITY_STEP
    if generator.context and longest <= generator.context:
        capacity = min(capacity, generator.context)
    rows = np.full((len(prompts), capacity), PADDING, np.int32)
    for row, prompt in zip(rows, prompts, strict=True):
        row[: len(prompt)] = prompt
    rebuild, arrays = compiled_with(model)
    state = _start(generator, rebuild, arrays, rows, keys)
    for done in range(0, max(count, 1), stride):
        state = _advance(generator, rebuild, arrays, state, min(done + stride, count))
        tokens, is_answer, _ = map(np.array, state.so_far)
        yield [row[own].tolist() for row, own in zip(tokens, is_answer, strict=True)]
        if not np.array(state.is_open).any():
            return


@partial(jax.jit, static_argnums=(0, 1))
def _start(
    generator: Generator, rebuild: Callable[..., Model], arrays: PyTree, *given: PyTree
) -> DecodeState:
    return generator.start(rebuild(arrays), *given)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _advance(
    generator: Generator,
    rebuild: Callable[..., Model],
    arrays: PyTree,
    state: DecodeState,
    until: int,
) -> DecodeState:
    return generator.advance(rebuild(arrays), state, until)


def answers(
    model: Model,
    generator: Generator,
    prompts: Sequence[Sequence[int]],
    key: jax.Array,
    count: int,
    done: Callable[[int], object] = int,
) -> list[list[int]]:
    """In batches of like length. A prompt's key comes from its tokens, and not from its place."""
    seen: Counter[int] = Counter()
    keys = []
    for prompt in prompts:
        seen[name := zlib.crc32(np.array(prompt, np.int32).tobytes())] += 1
        keys.append(jax.random.fold_in(jax.random.fold_in(key, name), seen[name]))
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    size = min(_ROWS, 1 << max(len(prompts) - 1, 0).bit_length())
    found: dict[int, list[int]] = {}
    for start in range(0, len(order), size):
        some = (order[start : start + size] * size)[:size]
        own = jnp.stack([keys[number] for number in some])
        *_, whole = written(model, generator, [prompts[number] for number in some], own, count)
        found |= dict(zip(some, whole, strict=True))
        done(len(found))
    return [found[number] for number in range(len(prompts))]


def complete(
    model: Model,
    tokenizer: TextCodec,
    prompts: Sequence[Prompt],
    key: jax.Array,
    tokens: int = 64,
    temperature: float = 1.0,
    top_p: float | None = None,
    chat: bool | None = None,
    is_pretrained: bool = False,
) -> list[str]:
    """What the model writes after each prompt. This runs on the host, as a hook does."""
    chat = tokenizer.is_chat if chat is None else chat
    generator = generator_for(
        model, tokenizer, Sampler(tokenizer.size, temperature, None, top_p), is_pretrained
    )
    ids = [tokenizer.ask(prompt, chat) for prompt in prompts]
    return list(map(tokenizer.answer, answers(model, generator, ids, key, tokens)))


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
    chat = codec.is_chat if chat is None else chat
    found = complete(model, codec, prompts, key, tokens, temperature, top_p, chat)
    pairs = zip(prompts, found, strict=True)
    return {"samples": "\n\n".join(f"> {p}\n{words}" if chat else p + words for p, words in pairs)}
