"""Sources over arrays, and the checks and conversions that any user's arrays go through."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.protocols.data import Arrays, HasOrigins, Origin, Source


@dataclass(frozen=True)
class ArraySource:
    """Arrays of one length, in memory or on disk."""

    arrays: Mapping[str, np.ndarray]
    path: str = "the data"

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        return numbered(self.path, indices)

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return {
            name: for_device(name, array.take(indices, axis=0))
            for name, array in self.arrays.items()
        }


@dataclass(frozen=True)
class Subset:
    """Some of a source's examples."""

    source: Source
    rows: np.ndarray | range

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return self.source[self._rows(indices)]

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        return origins_of(self.source, self._rows(indices))

    def _rows(self, indices: np.ndarray) -> np.ndarray:
        return self.rows.start + indices if isinstance(self.rows, range) else self.rows[indices]


def origins_of(source: Source, indices: np.ndarray) -> list[list[Origin]]:
    return (
        source.origins(indices) if isinstance(source, HasOrigins) else numbered("the data", indices)
    )


def numbered(name: str, indices: np.ndarray) -> list[list[Origin]]:
    return [
        [Origin(n, partial(dict, source=f"{name}, example {n} (from 0)"))] for n in indices.tolist()
    ]


def for_device(name: str, array: np.ndarray) -> np.ndarray:
    """The array in the 32 bits that JAX computes with. An integer never wraps on the way."""
    if array.dtype.kind in "USOMm":
        raise InputError(f"The data's {name!r} has dtype {array.dtype}; it must hold numbers.")
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")), copy=False)
    if narrow is not array and array.dtype.kind in "iu" and (narrow != array).any():
        raise InputError(
            f"The data's {name!r} holds {array[narrow != array][0]}, which does not fit in 32 bits."
        )
    return narrow


def example_of(source: Source, index: int = 0) -> dict[str, jax.ShapeDtypeStruct]:
    arrays = source[np.array([index])]
    return {name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in arrays.items()}


def check_example(
    found: Mapping[str, jax.ShapeDtypeStruct],
    expected: Mapping[str, jax.ShapeDtypeStruct],
    where: str,
) -> None:
    """Refuse examples that lack one of the training data's arrays, or have it in another shape."""
    for name, array in expected.items():
        shape = found[name].shape if name in found else "missing"
        if shape != array.shape:
            raise InputError(
                f"{where}: an example's {name!r} is {shape}, but in training it is {array.shape}."
            )


def as_in_training(
    arrays: Arrays, expected: Mapping[str, jax.ShapeDtypeStruct], where: str
) -> Arrays:
    """The `expected` arrays, checked, in dtypes that a model reads as it did in training.

    The built-in models scale bytes, and only bytes, to run from 0 to 1.
    """
    check_example(example_of(ArraySource(arrays)), expected, where)
    alike = {}
    for name, form in expected.items():
        array = alike[name] = arrays[name]
        as_floats = form.dtype.kind == "f" and array.dtype.kind != "f"
        if as_floats or (form.dtype == np.uint8) != (array.dtype == np.uint8):
            array = np.asarray(array)
            with np.errstate(invalid="ignore"):
                alike[name] = array.astype(form.dtype)
            if not as_floats and (changed := alike[name] != array).any():
                raise InputError(
                    f"{where}: {name!r} holds {array[changed][0]}, but in training it is "
                    f"{form.dtype}. Give it in the training data's units."
                )
    return alike
