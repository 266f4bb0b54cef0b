"""Sampling tokens from a language model for a batch of prompts, as one compiled loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.errors import InputError
from trainer.core.engine.protocols.model import Cached, HasContext, Model, Prefills
from trainer.core.engine.protocols.spec import PyTree
from trainer.core.kits.language.tasks.language import without_dropout

PADDING = -1
_PREFILL = 8192  # The most tokens of a batch's prompts that are read at once.
_TURNS_A_CHECK = 8  # An accelerator waits for the host each time that it tests a loop's condition.


@dataclass(frozen=True)
class Sampler:
    """How to draw one of the first `size` tokens. A temperature of 0 always takes the likeliest."""

    size: int | None = None
    temperature: float | jax.Array = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        ranges = {"temperature": (0, math.inf), "top_k": (0, math.inf), "top_p": (0, 1)}
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if isinstance(value, Real) and not low <= float(value) <= high:
                raise InputError(f"{name} must be from {low} to {high}, not {value}.")

    def tempered(self, logits: jax.Array) -> jax.Array:
        return logits.astype(jnp.float32) / jnp.where(self.temperature == 0, 1, self.temperature)

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        logits = logits[: self.size].astype(jnp.float32)
        choices = jnp.arange(len(logits))
        likeliest = logits.argmax()
        if not isinstance(self.temperature, jax.Array) and self.temperature == 0:
            return likeliest
        if self.top_k:
            logits, choices = jax.lax.top_k(logits, min(self.top_k, len(logits)))
        logits = self.tempered(logits)
        noisy = logits + jax.random.gumbel(key, logits.shape)
        drawn = noisy.argmax() if self.top_p is None else _in_nucleus(logits, noisy, self.top_p)
        return jnp.where(self.temperature == 0, likeliest, choices[drawn])


def _in_nucleus(logits: jax.Array, noisy: jax.Array, top_p: float) -> jax.Array:
    """The greatest of `noisy` among the fewest tokens that together are as likely as `top_p`.

    A token is outside them if the likelier ones suffice, and then so is every less likely one.
    So nothing is sorted, and the expected number of rounds is at most 1 / top_p.
    """
    chances = jax.nn.softmax(logits)

    def is_outside(token: jax.Array) -> jax.Array:
        likelier = jnp.where(logits > logits[token], chances, 0).sum()
        return (likelier >= top_p) & (likelier > 0)

    def among_likelier(token: jax.Array) -> jax.Array:
        return jnp.where(logits > logits[token], noisy, -jnp.inf).argmax()

    return jax.lax.while_loop(is_outside, among_likelier, noisy.argmax())


class Generated(NamedTuple):
    """Each row is a prompt, its answer straight after it, and then -1.

    Attributes:
        is_answer: Which of the `tokens` were drawn. An end token is the last of them.
        log_probabilities: Theirs, at the temperature and before top-k or top-p; 0 elsewhere.
    """

    tokens: jax.Array
    is_answer: jax.Array
    log_probabilities: jax.Array


class DecodeState(NamedTuple):
    """The loop's state, after `drawn` turns. A row is open until it ends or has `limit` tokens."""

    so_far: Generated
    lengths: jax.Array
    is_open: jax.Array
    drawn: jax.Array
    limit: jax.Array
    keys: jax.Array
    cache: PyTree


def generate(
    model: Model,
    prompts: jax.Array,
    key: jax.Array,
    tokens: int,
    end_tokens: Sequence[int] = (),
    temperature: float | jax.Array = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    vocabulary: int | None = None,
    copies: int = 1,
) -> Generated:
    """Up to so many `tokens` after each prompt. This is JAX code, which a loss may call.

    Args:
        prompts: (batch, length) token ids, with -1 after each prompt's end.
        key: One random key, or one for each answer. No prompt's result depends on the others.
        vocabulary: Only ids below this are drawn, as a model may have more than its tokenizer.
        copies: Each prompt is read once, and gets so many answers in adjacent rows.
    """
    sampler = Sampler(vocabulary, temperature, top_k, top_p)
    context = model.context if isinstance(model, HasContext) else None
    generator = Generator(sampler, tuple(end_tokens), context, keeps_log_probabilities=True)
    numbers = jnp.arange(len(prompts) * copies)
    keys = key if key.ndim else jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    state = generator.start(model, prompts, keys, prompts.shape[1] + tokens, tokens)
    return generator.advance(model, state, tokens).so_far


@dataclass(frozen=True)
class Generator:
    """The model sees the last `context` tokens of a row, or all of them if that is None."""

    sampler: Sampler
    end_tokens: tuple[int, ...]
    context: int | None
    keeps_log_probabilities: bool = False

    def start(
        self,
        model: Model,
        prompts: jax.Array,
        keys: jax.Array,
        capacity: int,
        limit: jax.Array | int,
    ) -> DecodeState:
        """Read the prompts, and draw a first token for each key into rows of this `capacity`."""
        rows = jnp.pad(prompts, [(0, 0), (0, capacity - prompts.shape[1])], constant_values=PADDING)
        lengths = (rows != PADDING).sum(axis=1)
        if self.is_cached(model, capacity):
            logits, cache = _prefill(model, prompts, lengths, capacity)
        else:
            logits, cache = self._read_windows(model, rows, lengths), None
        rows, lengths, logits, cache = jax.tree.map(
            lambda array: jnp.repeat(array, len(keys) // len(prompts), axis=0),
            (rows, lengths, logits, cache),
        )
        so_far = Generated(rows, jnp.zeros(rows.shape, bool), jnp.zeros(rows.shape))
        is_open = (lengths > 0) & (limit > 0)
        state = DecodeState(so_far, lengths, is_open, jnp.int32(0), jnp.int32(limit), keys, cache)
        return self._draw(state, logits)

    def advance(self, model: Model, state: DecodeState, turns: jax.Array | int) -> DecodeState:
        """Go on for at least so many turns, or until every row has ended."""
        until = state.drawn + turns

        def turn(_: jax.Array, state: DecodeState) -> DecodeState:
            rows = state.so_far.tokens
            if not self.is_cached(model, rows.shape[1]):
                return self._draw(state, self._read_windows(model, rows, state.lengths))
            positions = jnp.maximum(state.lengths - 1, 0)
            latest = jnp.take_along_axis(rows, positions[:, None], axis=1)
            logits, cache = _extend(model, state.cache, latest, positions, 0 * positions)
            return self._draw(state._replace(cache=cache), logits)

        def some_turns(state: DecodeState) -> DecodeState:
            count = jax.lax.platform_dependent(cpu=lambda: 1, default=lambda: _TURNS_A_CHECK)
            return jax.lax.fori_loop(0, count, turn, state)

        return jax.lax.while_loop(lambda s: (s.drawn < until) & s.is_open.any(), some_turns, state)

    def is_cached(self, model: Model, capacity: int) -> bool:
        """A window that slides changes every position in it, so no cache serves it."""
        return isinstance(model, Cached) and capacity <= (self.context or capacity)

    def _draw(self, state: DecodeState, logits: jax.Array) -> DecodeState:
        keys = jax.vmap(jax.random.fold_in, (0, None))(state.keys, state.drawn)
        chosen = jax.vmap(self.sampler)(logits, keys).astype(jnp.int32)
        tokens, is_answer, log_probabilities = state.so_far
        is_next = jnp.arange(tokens.shape[1]) == state.lengths[:, None]
        is_next &= state.is_open[:, None]
        tokens = jnp.where(is_next, chosen[:, None], tokens)
        if self.keeps_log_probabilities:
            every = jax.nn.log_softmax(self.sampler.tempered(logits))
            own = jnp.take_along_axis(every, chosen[:, None], axis=1)
            log_probabilities = jnp.where(is_next, own, log_probabilities)
        has_ended = jnp.isin(chosen, jnp.array(self.end_tokens, jnp.int32))
        return state._replace(
            so_far=Generated(tokens, is_answer | is_next, log_probabilities),
            lengths=state.lengths + state.is_open,
            is_open=state.is_open & ~has_ended & (state.drawn + 1 < state.limit),
            drawn=state.drawn + 1,
        )

    def _read_windows(self, model: Model, rows: jax.Array, lengths: jax.Array) -> jax.Array:
        """A causal model cannot see the padding on a window's right."""
        width = min(self.context or rows.shape[1], rows.shape[1])
        starts = jnp.maximum(lengths - width, 0)
        windows = jnp.take_along_axis(rows, starts[:, None] + jnp.arange(width), axis=1)
        logits = without_dropout(model)(jnp.maximum(windows, 0))
        return logits[jnp.arange(len(rows)), lengths - starts - 1]


def _prefill(
    model: PyTree, prompts: jax.Array, lengths: jax.Array, capacity: int
) -> tuple[jax.Array, PyTree]:
    """What the padding leaves in the cache is overwritten before any token can see it."""
    count, width = prompts.shape
    if isinstance(model, Prefills):
        return jax.vmap(lambda prompt: _encode(model, prompt, capacity - width + 1))(prompts)
    size = math.ceil(width / math.ceil(prompts.size / _PREFILL))
    empty = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (count, *a.shape)), model.empty_cache(capacity)
    )

    def read(block: jax.Array, cache: PyTree) -> tuple[jax.Array, PyTree]:
        start = jnp.minimum(block * size, width - size)
        tokens = jax.lax.dynamic_slice_in_dim(prompts, start, size, axis=1)
        return _extend(model, cache, tokens, jnp.full(count, start), (lengths - 1 - start) % size)

    if size == width:
        return read(jnp.int32(0), empty)

    def add(block: jax.Array, so_far: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        logits, cache = read(block, so_far[1])
        return jnp.where((lengths[:, None] - 1) // size == block, logits, so_far[0]), cache

    read = jax.jit(read)  # Finding its shapes and calling it then share one trace.
    form = jax.eval_shape(read, jnp.int32(0), empty)[0]
    blocks = -(-lengths.max() // size)
    return jax.lax.fori_loop(jnp.int32(0), blocks, add, (jnp.zeros(form.shape, form.dtype), empty))


def _encode(model: PyTree, prompt: jax.Array, capacity: int) -> PyTree:
    return without_dropout(model).prefill(prompt, capacity)


def _extend(model: Model, cache: PyTree, tokens: jax.Array, *positions: jax.Array) -> PyTree:
    def one(*given: PyTree) -> PyTree:
        return without_dropout(model).extend(*given)

    return jax.vmap(one)(cache, jnp.maximum(tokens, 0), *positions)


def compiled_with(model: Model) -> tuple[Callable[..., Model], PyTree]:
    """The model as a static part, which is equal for models of one form, and its arrays."""
    if isinstance(model, nnx.Module):
        graph, state = nnx.split(model)
        arrays, structure = jax.tree.flatten(state)
        return _Rebuild(graph, structure), arrays
    arrays, structure = jax.tree.flatten(model)
    if all(isinstance(each, jax.Array) for each in arrays):
        return _Rebuild(None, structure), arrays
    return lambda _: model, []


@dataclass(frozen=True)
class _Rebuild:
    graph: PyTree
    structure: PyTree

    def __call__(self, arrays: PyTree) -> PyTree:
        tree = jax.tree.unflatten(self.structure, arrays)
        return nnx.merge(self.graph, tree, copy=True) if self.graph else tree
