"""A user's loss function as a task."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.metrics import Loss
from trainer.core.spec import Batch
from trainer.core.task import Context, Task


class LossFunction(Task):
    """Calls `function(model, batch)`, with whichever of `targets`, `key` and `step` it names."""

    knows_its_metrics = False

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        self._function, self._arguments = function, arguments
        self._wanted = [
            name for name in inspect.signature(function).parameters if name in Context._fields
        ]

    def loss(self, model: Any, batch: Batch, context: Context) -> Loss:
        offered = context._replace(targets=_Targets(context.targets))._asdict()
        given = {name: offered[name] for name in self._wanted}
        result = self._function(model, batch, **given, **self._arguments)
        if not isinstance(result, Loss | jax.Array | np.ndarray | float):
            raise RecipeError(
                f"task.kind: the loss returned {type(result).__name__}. It must return one loss "
                "for each example, a scalar mean, or trainer.Loss(values, weights, metrics)."
            )
        return result if isinstance(result, Loss) else Loss(result)


class _Targets(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise RecipeError(f"targets: the loss reads the target {name!r}. Add [targets.{name}].")
