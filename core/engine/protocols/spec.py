"""What a model may ask about its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

Batch = dict[str, jax.Array]
# Python's types cannot describe these two recursive structures in a way that can be indexed.
PyTree = Any
Json = Any


@dataclass(frozen=True)
class DataSpec:
    """The form of the data, given to any constructor that has a `spec` argument.

    Attributes:
        example: The shape and dtype of each array of one example, without the batch axis.
        outputs: The number of classes, values, tokens or actions; None without a label.
        vocabularies: The size of each categorical column, in the order of the batch's `ids`.
        label_form: For classes, "shares" if `y` gives each a share of 1, and "flags" if it says of
            each on its own whether it applies. None if `y` holds class numbers.
        ignored_label: The value of `y` that means "no label", if the data may hold one.
        class_counts: The examples of each class, where they are known.
        knots: For each entry of a table's `x`, rising values that cut its range into useful bins.
        word_buckets: The number of ids in `words`, a table's hashed text. -1 pads it.
        label_scale: What one unit of `y` is in the label's own units.
        earlier_vocabularies: Their sizes before each time that they grew, as in a fork.
        usual_length: For prompts, the most tokens in one that is not unusually long.
        tags: For sentences to tag, the tags' names by their numbers.
    """

    example: Mapping[str, jax.ShapeDtypeStruct]
    outputs: int | None = None
    vocabularies: Mapping[str, int] = field(default_factory=dict)
    label_scale: float = 1.0
    label_form: str | None = None
    ignored_label: int | None = None
    class_counts: Sequence[int] = ()
    knots: Sequence[Sequence[float]] = ()
    word_buckets: int | None = None
    earlier_vocabularies: Sequence[Sequence[int]] = ()
    usual_length: int | None = None
    tags: Sequence[str] = ()

    @property
    def generations(self) -> tuple[tuple[int, ...], ...]:
        """The vocabularies' sizes from the first to the present ones."""
        return *map(tuple, self.earlier_vocabularies), tuple(self.vocabularies.values())


def batch_of(spec: DataSpec, *leading: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of examples stacked along the `leading` axes."""
    return {
        name: jax.ShapeDtypeStruct((*leading, *array.shape), array.dtype)
        for name, array in spec.example.items()
    }


def strip_weak_types(tree: PyTree) -> PyTree:
    """The tree with arrays of fixed dtypes in place of Python numbers and weakly typed arrays.

    Those promote differently from the same values read back from a checkpoint.
    """
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda a: a.astype(a.dtype) if jax.typeof(a).weak_type else a, arrays)
