"""Calling a model on a batch, with the arrays and the mode that it asks for by name."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

from trainer.config.errors import RecipeError, listing
from trainer.core.engine.protocols.model import KEY_NAMES, Model, call_parameters, mode_arguments
from trainer.core.engine.protocols.spec import Batch

_SUPPLIED = ("rngs", "state", *KEY_NAMES)  # By the runner, to a model that asks.


def takes(model: type | object, argument: str) -> bool:
    return argument in inspect.signature(model.__call__).parameters  # type: ignore[operator]


def forward(model: Model, batch: Batch, training: bool = False) -> jax.Array:
    """The model's output in float32."""
    return output_of(model, batch, training).astype(jnp.float32)


def output_of(model: Model, batch: Batch, training: bool) -> jax.Array:
    asked = call_parameters(model)
    first, *rest = [*asked, "x"]
    given: dict[str, Any] = mode_arguments(rest, training)
    for name in set(rest) & set(batch) - {"x"}:
        if name in ("ids", "segments", "words") or asked[name].default is asked[name].empty:
            given[name] = batch[name]
    if "words" in batch and "words" not in asked and batch["words"].ndim == 3:
        raise RecipeError('data.text: the model takes no `words`. Use "tabular" or "mlp".')
    if not {"x", "ids", first} & set(batch):
        raise RecipeError(
            f"task.kind: the built-in tasks give the model the array 'x', but the data has "
            f"{listing(batch)}. Rename it, or write a loss of your own."
        )
    is_named = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    required = [
        n for n in rest[:-1] if asked[n].default is asked[n].empty and asked[n].kind in is_named
    ]
    if lacking := [name for name in required if name not in {*given, *_SUPPLIED}]:
        raise RecipeError(
            f"model.kind: the model also needs {listing(map(repr, lacking))}, but the data has "
            f"only {listing(batch)}. Add such an array, or call the model from code of your own."
        )
    output = model(batch.get("x", batch.get(first)), **given)
    if not isinstance(output, jax.Array):
        raise RecipeError(
            f"model.kind: the built-in tasks need the model to return one array, not "
            f"{type(output).__name__}. For other outputs, write a loss of your own."
        )
    return output
