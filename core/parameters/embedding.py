"""An embedding whose gradient is a few rows, never an array the size of its table.

While the step differentiates a loss, each lookup records its ids on a tape and adds an array of
zeros to the rows that it gathered. The gradient with respect to those zeros is the gradient of
the rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from trainer.config.errors import RecipeError

NO_STRAY = np.iinfo(np.int32).min
DENSE_REMEDY = (
    "To train it like any other weight, add an optimizer group that matches it and names a "
    'dense kind, such as kind = "adam".'
)


class SparseEmbed(nnx.Module):
    """A table of `rows` vectors of which a step updates only those that it looks up.

    Args:
        rows: The number of ids, which run from 0 to `rows - 1`.
        features: The length of each vector.
        init_range: Vectors start uniform in plus or minus this.
        padding_id: An id, such as -1, that gives a vector of zeros and updates no row.
    """

    def __init__(
        self,
        rows: int,
        features: int,
        init_range: float = 0.01,
        *,
        padding_id: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if not 0 < rows < 2**31 - 1 or features < 1 or init_range < 0:
            raise ValueError(
                "SparseEmbed needs 1 to 2**31 - 2 rows, at least 1 feature and an init_range of "
                f"at least 0, not {rows}, {features} and {init_range}."
            )
        self.rows, self.features, self.padding_id = rows, features, padding_id
        # Set by the runner: this table's parameter name, whether the model is being trained and,
        # in a target, a way to its rows that does not work out the whole table.
        self.table_name, self.learning, self.dtype = "table", False, None
        self.quick_rows: Callable[[jax.Array], jax.Array] | None = None
        self.table = nnx.Param(
            jax.random.uniform(
                rngs.params(), (rows, features), jnp.float32, -init_range, init_range
            )
        )

    def __call__(self, ids: ArrayLike) -> jax.Array:
        """The vectors of integer `ids` of any shape, along a new last axis.

        An id outside the table stops a run. Outside a run it raises IndexError or, under
        `jax.jit`, gives a vector of NaN.
        """
        ids = jnp.asarray(ids)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"SparseEmbed takes integer ids, not {ids.dtype}.")
        ids = ids.astype(jnp.int32)
        padding = jnp.zeros(ids.shape, bool) if self.padding_id is None else ids == self.padding_id
        stray = ((ids < 0) | (ids >= self.rows)) & ~padding
        worst = jnp.where(stray, jnp.maximum(ids, NO_STRAY + 1), NO_STRAY).max(initial=NO_STRAY)
        # One past the end: reading it gives zeros and writing it is dropped.
        ids = jnp.where(padding | stray, self.rows, ids)
        if (tape := _tape.get()) is not None:
            vectors = tape.look_up(self, ids, worst)
        elif not isinstance(worst, jax.core.Tracer) and worst != NO_STRAY:
            raise IndexError(stray_message(self.table_name, int(worst), self.rows))
        else:
            vectors = self.stored_rows(ids)
        return jnp.where(stray[..., None], jnp.nan, vectors).astype(self.dtype or vectors.dtype)

    def stored_rows(self, ids: jax.Array) -> jax.Array:
        return self.quick_rows(ids) if self.quick_rows else gather(self.table[...], ids)


class Tape:
    """The lookups of one forward pass.

    Attributes:
        ids: For each table that is trained by rows, the ids of each lookup.
        strays: For each table, the largest id that lay outside it, or NO_STRAY.
    """

    def __init__(
        self, tables: Mapping[str, jax.Array], probes: Mapping[str, Sequence[jax.Array]] | None
    ) -> None:
        self.ids: dict[str, list[jax.Array]] = {name: [] for name in tables}
        self.strays: dict[str, jax.Array] = {}
        self._tables, self._probes = tables, probes
        self._trace = get_opaque_trace_state()

    @property
    def _reachable(self) -> bool:
        """Values cannot leave a transformation that the model applied, such as vmap or scan."""
        return get_opaque_trace_state() == self._trace

    def note_stray(self, name: str, stray: jax.Array) -> None:
        if self._reachable:
            self.strays[name] = jnp.maximum(self.strays.get(name, NO_STRAY), stray)

    def look_up(self, embed: SparseEmbed, ids: jax.Array, stray: jax.Array) -> jax.Array:
        name = embed.table_name
        self.note_stray(name, stray)
        if not (embed.learning and name in self._tables):
            return embed.stored_rows(ids)
        if not self._reachable:
            raise RecipeError(
                f"model: {name} is looked up inside vmap, scan, remat or jit, where its rows "
                "cannot be recorded. Look the ids up outside (they may have any shape) and pass "
                f"the vectors in. {DENSE_REMEDY}"
            )
        vectors = gather(self._tables[name], ids)
        if self._probes is not None:
            vectors += self._probes[name][len(self.ids[name])].reshape(vectors.shape)
        self.ids[name].append(ids.reshape(-1))
        return vectors


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


@contextmanager
def recording(
    tables: Mapping[str, jax.Array] | None = None,
    probes: Mapping[str, Sequence[jax.Array]] | None = None,
) -> Iterator[Tape]:
    """Record lookups. Those of `tables` read the arrays given here, and add `probes` in order."""
    tape = Tape(tables or {}, probes)
    token = _tape.set(tape)
    try:
        yield tape
    finally:
        _tape.reset(token)


def watch(name: str, ids: jax.Array, rows: int) -> None:
    """Have the run report any of `ids` that lies beyond the dense table `name`."""
    if (tape := _tape.get()) is not None:
        tape.note_stray(name, jnp.where(ids >= rows, ids, NO_STRAY).max(initial=NO_STRAY))


def stray_message(name: str, stray: int, rows: int) -> str:
    return (
        f"The id {stray} is outside {name}, whose rows are 0 to {rows - 1}. Enlarge the table or "
        "correct the id; if it pads a list, give SparseEmbed that padding_id."
    )


def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.asarray(table).at[ids].get(mode="fill", fill_value=0)
