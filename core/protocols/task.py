"""What a task may offer. It needs no base class, and a loss function is a task with one method."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from trainer.config.errors import RecipeError
from trainer.core.protocols.spec import Batch, definite


@dataclass(frozen=True)
class Loss:
    """What a loss function returns when it has weights or metrics of its own.

    Attributes:
        values: One loss per example or per token, or a scalar mean.
        weights: Weights for the leading axes of `values`; 0 masks an entry.
        metrics: Named values to average and log, each shaped like `values`, one per example,
            or a scalar mean.
        state: An Equinox model's new state.
    """

    values: ArrayLike
    weights: ArrayLike | None = None
    metrics: Mapping[str, ArrayLike] | None = None
    state: Any = None


class Context(NamedTuple):
    """What `prepare`, `loss` and `evaluate` may ask for, by having an argument of that name.

    Attributes:
        targets: Each target as a module in evaluation mode.
        key: A random key for this call alone.
        step: The number of updates so far.
        training: A Python bool, false in evaluation.
        carry: The task's state.
        state: An Equinox model's state.
    """

    targets: Mapping[str, Any]
    key: jax.Array
    step: jax.Array
    training: bool
    carry: Any
    state: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        offered = self._replace(targets=Targets(self.targets))._asdict()
        if self.state is None:
            del offered["state"]
        return call(function, *arguments, **offered)


def call(function: Callable[..., Any], *arguments: Any, **offered: Any) -> Any:
    """Call it with those `offered` values that it names, unless the recipe has given their like."""
    return function(
        *arguments, **{n: offered[n] for n in asked_for(function, len(arguments)) if n in offered}
    )


def asked_for(function: Callable[..., Any], positional: int) -> list[str]:
    names = list(inspect.signature(function).parameters)[positional:]
    return [name for name in names if name not in getattr(function, "keywords", ())]


class Targets(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise RecipeError(f"targets: your code reads the target {name!r}. Add [targets.{name}].")


class Task:
    """The object that [task] names, with a default for each part that it lacks, and the losses.

    Its constructor gets the table's keys, and may ask for the data's `spec` and the `batch_size`.
    It must not change afterwards. Beside the methods below, it may have:

    - `loss(model, batch)`, which it needs unless the recipe has [[losses]].
    - `label`, on the class: "classes", "tokens" or "values", for what the data's `y` should be.
    - `batched`: true to get even an Equinox model, and its targets, as a function of whole batches.
    - `modes`: whether "min" or "max" is best, for each metric.
    - `predict(model, batch)`: each class's probability, or the values, for `trainer predict`.
    - `spec` and `episodes`, if it needs no [data]: the form that the model is built for, and the
      number of examples to evaluate, each of which is just its number under "episode".
    - `tokens_per_example`, to log the speed in tokens too.

    Attributes:
        losses: Each loss by the prefix of its metrics: "" for the task's own, else "NAME/".
    """

    def __init__(self, own: Any, losses: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.own, self.losses = own, losses or {"": own.loss}
        self.modes = {f"{prefix}loss": "min" for prefix in self.losses} | getattr(own, "modes", {})
        self.batched: bool = getattr(own, "batched", False)
        self.tokens_per_example: int | None = getattr(own, "tokens_per_example", None)

    def init(self, key: jax.Array) -> Any:
        """The state that the task carries from step to step."""
        return self.own.init(key) if hasattr(self.own, "init") else {}

    def prepare(self, carry: Any, batch: Batch, model: Any, context: Context) -> tuple[Any, Batch]:
        """The new carry, and the batch to train on. `model` is in evaluation mode."""
        if not hasattr(self.own, "prepare"):
            return carry, batch
        result = context.call(self.own.prepare, carry, batch, model)
        if not (isinstance(result, tuple) and len(result) == 2 and jax.tree.leaves(result[1])):
            raise RecipeError("task.kind: prepare must return the new carry and a batch of arrays.")
        was, now = (jax.tree.map(_form, definite(each)) for each in (carry, result[0]))
        if was != now:
            raise RecipeError(
                f"task.kind: init made a carry of the form {was}, but prepare returns {now}."
            )
        return definite(result[0]), result[1]

    def loss(self, prefix: str, model: Any, batch: Batch, context: Context) -> Loss:
        """The only part that is differentiated."""
        result = context.call(self.losses[prefix], model, batch)
        if isinstance(result, tuple) and type(result[-1]) is type(context.state):
            return replace(_as_loss(result[0]), state=result[-1])
        return _as_loss(result)

    def evaluate(self, model: Any, batch: Batch, context: Context) -> tuple[Loss | Batch, Batch]:
        """A held-out batch's Loss or dict of metrics and, if it gives a pair, arrays to keep."""
        result = context.call(self.own.evaluate, model, batch)
        scores, kept = result if isinstance(result, tuple) else (result, {})
        return scores if isinstance(scores, dict) else _as_loss(scores), kept

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The whole set's metrics, on the host, from the means and the arrays of `evaluate`."""
        return self.own.summarize(means, kept) if hasattr(self.own, "summarize") else means


def _form(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _as_loss(result: Any) -> Loss:
    if not isinstance(result, Loss | jax.Array | np.ndarray | float):
        raise RecipeError(
            f"task.kind: the loss returned {type(result).__name__}. It must return one loss "
            "for each example, a scalar mean, or trainer.Loss(values, weights, metrics)."
        )
    return result if isinstance(result, Loss) else Loss(result)
