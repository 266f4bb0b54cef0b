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
from flax import nnx
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from trainer.config.errors import RecipeError
from trainer.core.engine.parameters.tables import RowLookup
from trainer.core.engine.protocols import checks

Read = Callable[[jax.Array], jax.Array]  # From ids to their rows.

DENSE_REMEDY = (
    "To train it like any other weight, add an optimizer group that matches it and names a "
    'dense kind, such as kind = "adam".'
)


class SparseEmbed(RowLookup):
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
        self.rows = rows
        self.features = features
        self.padding_id = padding_id
        self.table_name = "table"
        self.learning = False
        self.dtype = None
        # In a target, a way to its rows that does not work out the whole table.
        self.quick_rows: Read | None = None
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
        is_outside = ((ids < 0) | (ids >= self.rows)) & ~padding
        check_ids(self.table_name, self.rows, ids, is_outside)
        # One past the end: reading it gives zeros and writing it is dropped.
        ids = jnp.where(padding | is_outside, self.rows, ids)
        tape = _tape.get()
        vectors = tape.look_up(self, ids) if tape else self.stored_rows(ids)
        vectors = jnp.where(is_outside[..., None], jnp.nan, vectors)
        return vectors.astype(self.dtype or vectors.dtype)

    def stored_rows(self, ids: jax.Array) -> jax.Array:
        return self.quick_rows(ids) if self.quick_rows else gather(self.table[...], ids)


class Tape:
    """One forward pass. `ids` has, for each table that is trained by rows, each lookup's ids."""

    def __init__(
        self, tables: Mapping[str, Read], probes: Mapping[str, Sequence[jax.Array]] | None
    ) -> None:
        self.ids: dict[str, list[jax.Array]] = {name: [] for name in tables}
        self._tables = tables
        self._probes = probes
        self._trace = get_opaque_trace_state()

    def look_up(self, embed: SparseEmbed, ids: jax.Array) -> jax.Array:
        name = embed.table_name
        if not (embed.learning and name in self._tables):
            return embed.stored_rows(ids)
        if get_opaque_trace_state() != self._trace:
            raise RecipeError(
                f"model: {name} is looked up inside vmap, scan, remat or jit, where its rows "
                "cannot be recorded. Look the ids up outside (they may have any shape) and pass "
                f"the vectors in. {DENSE_REMEDY}"
            )
        vectors = self._tables[name](ids)
        if self._probes is not None:
            probe = self._probes[name][len(self.ids[name])]
            vectors = jnp.float32(vectors) + probe.reshape(vectors.shape)
        self.ids[name].append(ids.reshape(-1))
        return vectors


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


@contextmanager
def recording(
    tables: Mapping[str, Read],
    probes: Mapping[str, Sequence[jax.Array]] | None = None,
) -> Iterator[Tape]:
    """Record lookups. Those of `tables` are read as given here, and add `probes` in order."""
    tape = Tape(tables, probes)
    token = _tape.set(tape)
    try:
        yield tape
    finally:
        _tape.reset(token)


def check_ids(name: str, rows: int, ids: jax.Array, is_outside: jax.Array) -> None:
    """Have the run report the largest id that is outside a table, or raise if that is known now."""
    out_of_range_ids = jnp.where(is_outside, jnp.maximum(ids, checks.PASSED + 1), checks.PASSED)
    largest = out_of_range_ids.max(initial=checks.PASSED)
    message = (
        f"The id {{}} is outside {name}, whose rows are 0 to {rows - 1}. Enlarge the table or "
        "correct the id; if it pads a list, give SparseEmbed that padding_id."
    )
    if isinstance(largest, jax.core.Tracer):
        checks.report(message, largest)
    elif largest != checks.PASSED:
        raise IndexError(message.replace("{}", str(largest), 1))


def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.asarray(table).at[ids].get(mode="fill", fill_value=0)
