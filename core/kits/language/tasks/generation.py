"""SamplingParams tokens from a language model for a batch of prompts, as one compiled loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.core.engine.protocols.model import Cached, HasContext, Model
from trainer.core.engine.protocols.spec import PyTree
from trainer.core.kits.language.tasks.language import without_dropout

PADDING = -1
_BLOCK = 32  # Prompts are read in blocks of this length, as far as the longest goes.


@dataclass(frozen=True)
class Sampler:
    """How to draw one of the first `size` tokens. A temperature of 0 always takes the likeliest."""

    size: int | None = None
    temperature: float | jax.Array = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def tempered(self, logits: jax.Array) -> jax.Array:
        return logits.astype(jnp.float32) / jnp.where(self.temperature == 0, 1, self.temperature)

    def __call__(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        logits = logits[: self.size].astype(jnp.float32)
        choices = jnp.arange(len(logits))
        likeliest = logits.argmax()
        if not isinstance(self.temperature, jax.Array) and self.temperature == 0:
            return likeliest
        if self.top_k or self.top_p is not None:
            logits, choices = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        logits = self.tempered(logits)
        if self.top_p is not None:  # The fewest tokens that together are so likely.
            chances = jax.nn.softmax(logits)
            is_kept = (jnp.cumsum(chances) - chances < self.top_p).at[0].set(True)
            logits = jnp.where(is_kept, logits, -jnp.inf)
        drawn = choices[jax.random.categorical(key, logits)]
        return jnp.where(self.temperature == 0, likeliest, drawn)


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
    """The loop's state, after `drawn` turns. `logits` are those of each row's next token."""

    so_far: Generated
    lengths: jax.Array
    is_open: jax.Array
    drawn: jax.Array
    keys: jax.Array
    logits: jax.Array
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
) -> Generated:
    """Up to so many `tokens` after each prompt. This is JAX code, which a loss may call.

    Args:
        prompts: (batch, length) token ids, with -1 after each prompt's end.
        key: One random key, or one for each prompt. No prompt's result depends on the others.
        vocabulary: Only ids below this are drawn, as a model may have more than its tokenizer.
    """
    sampler = Sampler(vocabulary, temperature, top_k, top_p)
    context = model.context if isinstance(model, HasContext) else None
    generator = Generator(sampler, tuple(end_tokens), context)
    keys = (
        key if key.ndim else jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(prompts)))
    )
    rows = jnp.pad(prompts, [(0, 0), (0, tokens)], constant_values=PADDING)
    return generator.advance(model, generator.start(model, rows, keys), tokens).so_far


@dataclass(frozen=True)
class Generator:
    """The model sees the last `context` tokens of a row, or all of them if that is None."""

    sampler: Sampler
    end_tokens: tuple[int, ...]
    context: int | None

    def start(self, model: Model, rows: jax.Array, keys: jax.Array) -> DecodeState:
        """Read the prompts. The `rows` are padded to have room for the answers."""
        lengths = (rows != PADDING).sum(axis=1)
        so_far = Generated(rows, jnp.zeros(rows.shape, bool), jnp.zeros(rows.shape))
        if self._is_cached(model, rows):
            logits, cache = _read_prompts(model, rows, lengths)
        else:
            logits, cache = self._read_windows(model, rows, lengths), None
        return DecodeState(so_far, lengths, lengths > 0, jnp.int32(0), keys, logits, cache)

    def advance(self, model: Model, state: DecodeState, until: jax.Array | int) -> DecodeState:
        """Go on until so many turns are done, or every row has ended."""

        def turn(state: DecodeState) -> DecodeState:
            state = self._draw(state)
            rows = state.so_far.tokens
            if not self._is_cached(model, rows):
                return state._replace(logits=self._read_windows(model, rows, state.lengths))
            places = jnp.maximum(state.lengths - 1, 0)
            latest = jnp.take_along_axis(rows, places[:, None], axis=1)
            logits, cache = _extend(model, state.cache, latest, places, 0 * places)
            return state._replace(logits=logits, cache=cache)

        return jax.lax.while_loop(lambda w: (w.drawn < until) & w.is_open.any(), turn, state)

    def _is_cached(self, model: Model, rows: jax.Array) -> bool:
        """A window that slides changes every position in it, so no cache serves it."""
        return isinstance(model, Cached) and rows.shape[1] <= (self.context or rows.shape[1])

    def _draw(self, state: DecodeState) -> DecodeState:
        keys = jax.vmap(jax.random.fold_in, (0, None))(state.keys, state.drawn)
        chosen = jax.vmap(self.sampler)(state.logits, keys).astype(jnp.int32)
        tempered = self.sampler.tempered(state.logits)
        chances = jnp.take_along_axis(jax.nn.log_softmax(tempered), chosen[:, None], axis=1)
        tokens, is_answer, log_probabilities = state.so_far
        is_next = jnp.arange(tokens.shape[1]) == state.lengths[:, None]
        is_next &= state.is_open[:, None]
        so_far = Generated(
            jnp.where(is_next, chosen[:, None], tokens),
            is_answer | is_next,
            jnp.where(is_next, chances, log_probabilities),
        )
        return state._replace(
            so_far=so_far,
            lengths=state.lengths + state.is_open,
            is_open=state.is_open & ~jnp.isin(chosen, jnp.array(self.end_tokens, jnp.int32)),
            drawn=state.drawn + 1,
        )

    def _read_windows(self, model: Model, rows: jax.Array, lengths: jax.Array) -> jax.Array:
        """A causal model cannot see the padding on a window's right."""
        width = min(self.context or rows.shape[1], rows.shape[1])
        starts = jnp.maximum(lengths - width, 0)
        windows = jnp.take_along_axis(rows, starts[:, None] + jnp.arange(width), axis=1)
        logits = without_dropout(model)(jnp.maximum(windows, 0))
        return logits[jnp.arange(len(rows)), lengths - starts - 1]


def _read_prompts(model: PyTree, rows: jax.Array, lengths: jax.Array) -> tuple[jax.Array, PyTree]:
    """What the padding leaves in the cache is overwritten before any token can see it."""
    count, capacity = rows.shape
    size = min(_BLOCK, capacity)
    empty = jax.tree.map(
        lambda a: jnp.broadcast_to(a, (count, *a.shape)), model.empty_cache(capacity)
    )

    def read(block: jax.Array, cache: PyTree) -> tuple[jax.Array, PyTree]:
        start = jnp.minimum(block * size, capacity - size)
        tokens = jax.lax.dynamic_slice_in_dim(rows, start, size, axis=1)
        return _extend(model, cache, tokens, jnp.full(count, start), (lengths - 1 - start) % size)

    def add(block: jax.Array, so_far: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        logits, cache = read(block, so_far[1])
        return jnp.where((lengths[:, None] - 1) // size == block, logits, so_far[0]), cache

    read = jax.jit(read)  # Finding its shapes and calling it then share one trace.
    form = jax.eval_shape(read, jnp.int32(0), empty)[0]
    blocks = -(-lengths.max() // size)
    return jax.lax.fori_loop(jnp.int32(0), blocks, add, (jnp.zeros(form.shape, form.dtype), empty))


def _extend(model: Model, cache: PyTree, tokens: jax.Array, *places: jax.Array) -> PyTree:
    def one(*given: PyTree) -> PyTree:
        return without_dropout(model).extend(*given)

    return jax.vmap(one)(cache, jnp.maximum(tokens, 0), *places)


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
