"""Generation from the host: for `sample`, `predict`, `load(...).generate` and hooks."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import numpy as np

from trainer.config.errors import RecipeError
from trainer.config.schema import Count, Fraction, NonNegative
from trainer.core.engine.host.memory import memory_of
from trainer.core.engine.protocols.hook import HookData
from trainer.core.engine.protocols.model import HasContext, Model, Prefills
from trainer.core.engine.protocols.spec import PyTree
from trainer.core.engine.protocols.text import Prompt, TextCodec
from trainer.core.kits.language.models.decoder import Decoder
from trainer.core.kits.language.tasks.generation import (
    PADDING,
    DecodeState,
    Generator,
    Sampler,
    compiled_with,
)

_MOST_ROWS = 512
_MOST_ROWS_ON_A_CPU = 64  # More are no quicker, and all wait for the longest answer.
_FEW_ROWS = 32
_SHORTEST = 32
_LARGE_VOCABULARY = 2**18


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
    stride: int = 64,
) -> Iterator[list[list[int]]]:
    """The answers so far, after each `stride` or more of tokens. An end token is the last."""
    width, capacity = _shape(generator, max(map(len, prompts)), count)
    rows = np.full((len(prompts), width), PADDING, np.int32)
    for row, prompt in zip(rows, prompts, strict=True):
        row[: len(prompt)] = prompt
    rebuild, arrays = compiled_with(model)
    state = _start(generator, rebuild, arrays, rows, keys, capacity, count)
    is_thin = (
        isinstance(model, Decoder) and model.hardware.is_one_cpu and 1 < len(rows) <= _FEW_ROWS
    )
    advance = _advance_by_eigen if is_thin else _advance
    while True:
        (tokens, is_answer, _), is_open = jax.tree.map(np.array, (state.so_far, state.is_open))
        yield [row[own].tolist() for row, own in zip(tokens, is_answer, strict=True)]
        if not is_open.any():
            return
        state = advance(generator, rebuild, arrays, state, stride)


def _rounded(size: int) -> int:
    """Up to one of 1, 2, 3, 4, 6, 8, 12 and so on, so that few programs serve all sizes."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return -(-size // unit) * unit


def _shape(generator: Generator, longest: int, count: int) -> tuple[int, int]:
    """The width of a batch of prompts, and of its rows with their answers."""
    width = _rounded(max(longest, _SHORTEST))
    capacity = width + _rounded(max(count, _SHORTEST))
    if generator.context and longest + count <= generator.context:
        capacity = min(capacity, generator.context)
    return min(width, capacity - count), capacity


def _rows_that_fit(model: PyTree, generator: Generator, capacity: int) -> int:
    """In a quarter of what the weights leave, as a run's other state may be there too.

    What is free at the moment would differ between processes, and between equal runs.
    """
    logits = 4 * (generator.sampler.size or _LARGE_VOCABULARY)
    if generator.is_cached(model, capacity):
        row = 4 * logits + _bytes(jax.eval_shape(lambda: model.empty_cache(capacity)))
    else:
        row = 2 * logits * min(capacity, generator.context or capacity)
    device = jax.local_devices()[0]
    room = (memory_of(device) or 2**33) - _bytes(compiled_with(model)[1])
    most = _MOST_ROWS_ON_A_CPU if device.platform == "cpu" else _MOST_ROWS
    return min(1 << (max(room // 4 // row, 1).bit_length() - 1), most)


def _bytes(arrays: PyTree) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


@partial(jax.jit, static_argnums=(0, 1, 5))
def _start(
    generator: Generator, rebuild: Callable[..., Model], arrays: PyTree, *given: PyTree
) -> DecodeState:
    return generator.start(rebuild(arrays), *given)


def _advanced(
    generator: Generator,
    rebuild: Callable[..., Model],
    arrays: PyTree,
    state: DecodeState,
    turns: int,
) -> DecodeState:
    return generator.advance(rebuild(arrays), state, turns)


_advance = jax.jit(_advanced, static_argnums=(0, 1), donate_argnums=3)
# YNNPACK rearranges a layer's weights at each product, which for few rows takes as long as that.
# Eigen does not, but is slow with the transposed weights that other models may have.
_advance_by_eigen = jax.jit(
    _advanced,
    static_argnums=(0, 1),
    donate_argnums=3,
    compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""},
)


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
    names = []
    for prompt in prompts:
        seen[name := zlib.crc32(np.array(prompt, np.int32).tobytes())] += 1
        names.append((name, seen[name]))
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    found: dict[int, list[int]] = {}
    while left := order[len(found) :]:
        _, capacity = _shape(generator, len(prompts[left[0]]), count)
        size = min(_rows_that_fit(model, generator, capacity), _rounded(len(left)))
        some = (left[:size] * 2)[:size]
        keys = _keys(key, np.array([names[number] for number in some], np.uint32))
        *_, whole = written(model, generator, [prompts[number] for number in some], keys, count)
        found |= dict(zip(some, whole, strict=True))
        done(len(found))
    return [found[number] for number in range(len(prompts))]


@jax.jit
@partial(jax.vmap, in_axes=(None, 0))
def _keys(key: jax.Array, name: jax.Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, name[0]), name[1])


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
    return as_texts(model, tokenizer, ids, answers(model, generator, ids, key, tokens), chat)


def as_texts(
    model: Model, codec: TextCodec, prompts: Sequence[list[int]], found: list[list[int]], chat: bool
) -> list[str]:
    """A continuation is decoded after its prompt, as SentencePiece drops a text's first space."""
    if chat or isinstance(model, Prefills):
        return list(map(codec.answer, found))
    pairs = zip(prompts, found, strict=True)
    return [codec.answer(prompt + answer)[len(codec.answer(prompt)) :] for prompt, answer in pairs]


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
