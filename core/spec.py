"""What a model may ask about its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

Batch = dict[str, jax.Array]


@dataclass(frozen=True)
class DataSpec:
    """The form of the data, given to any constructor that has a `spec` argument.

    Attributes:
        example: The shape and dtype of each array of one example, without the batch axis.
        outputs: The number of classes, values, tokens or actions; None without a label.
        vocabularies: The size of each categorical column, in the order of the batch's `ids`.
    """

    example: Mapping[str, jax.ShapeDtypeStruct]
    outputs: int | None = None
    vocabularies: Mapping[str, int] = field(default_factory=dict)


def spec_to_json(spec: DataSpec) -> dict[str, Any]:
    return {
        "example": {
            name: {"shape": list(array.shape), "dtype": array.dtype.name}
            for name, array in spec.example.items()
        },
        "outputs": spec.outputs,
        "vocabularies": dict(spec.vocabularies),
    }


def spec_from_json(stored: Mapping[str, Any]) -> DataSpec:
    example = {
        name: jax.ShapeDtypeStruct(tuple(array["shape"]), np.dtype(array["dtype"]))
        for name, array in stored["example"].items()
    }
    return DataSpec(example, stored["outputs"], stored["vocabularies"])


def batch_of(spec: DataSpec, *leading: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of examples stacked along the `leading` axes."""
    return {
        name: jax.ShapeDtypeStruct((*leading, *array.shape), array.dtype)
        for name, array in spec.example.items()
    }
