"""Plain JAX: a pytree of parameters, and a function `apply(params, ...)`."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.parameters.adapters.base import (
    Adapter,
    Weights,
    lowered,
    name_of,
    parameter_of,
)
from trainer.core.engine.protocols.model import KEY_NAMES, mode_arguments


@dataclass
class PlainModel:
    """`model(x)` is `apply(model.params, x)`, with the key and the mode if it asks for them."""

    params: Any
    apply: Callable[..., Any]
    key: jax.Array
    training: bool
    dtype: Any

    @property
    def call_parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.apply).parameters.items())[1:])

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        asked = list(self.call_parameters)[len(arguments) :]
        given: dict[str, Any] = mode_arguments(asked, self.training)
        for name in set(asked) & set(KEY_NAMES) - set(named):
            self.key, given[name] = jax.random.split(self.key)
        first = lowered(arguments[:1], self.dtype)
        return self.apply(self.params, *first, *arguments[1:], **given | named)


class PlainAdapter(Adapter):
    def __init__(self, model: tuple[Any, Callable[..., Any]], dtype: Any) -> None:
        params, self._apply = model
        self._dtype = dtype
        self._structure = jax.tree.structure(params)
        arrays = self.read(model)
        for name, array in arrays.items():
            if not isinstance(array, jax.Array | np.ndarray | np.generic | float | int):
                raise RecipeError(f"model.kind: the parameter {name} is not an array: {array!r}.")
        if len(arrays) < len(jax.tree.leaves(params)):
            raise RecipeError("model.kind: two parameters have one name. Take the / out of keys.")
        self.parameters = [parameter_of(name, array, "weight") for name, array in arrays.items()]

    def bind(self, values: Weights, key: jax.Array, training: bool, held: Collection[str]) -> Any:
        params = jax.tree.unflatten(self._structure, [values[p.name] for p in self.parameters])
        return PlainModel(params, self._apply, key, training, self._dtype)

    def read(self, model: Any) -> dict[str, Any]:
        params = model.params if isinstance(model, PlainModel) else model[0]
        return {name_of(path) or "params": a for path, a in jax.tree.leaves_with_path(params)}
