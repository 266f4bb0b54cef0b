"""Calling a task: with what it asks for by name, and with a default for each part that it lacks."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from trainer.config.errors import RecipeError, listing
from trainer.core.engine.learner.curves import values_at
from trainer.core.engine.protocols import task as parts
from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import Batch, PyTree, strip_weak_types
from trainer.core.engine.protocols.task import Loss, LossFunction, Metrics

Result = TypeVar("Result")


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

    targets: Mapping[str, Model]
    key: jax.Array
    step: jax.Array
    training: bool
    carry: PyTree
    state: PyTree = None

    def call(self, function: Callable[..., Result], *arguments: object, **more: object) -> Result:
        offered = self._replace(targets=Targets(self.targets))._asdict() | more
        if self.state is None:
            del offered["state"]
        return call(function, *arguments, **offered)


def call(function: Callable[..., Result], *arguments: object, **offered: object) -> Result:
    """Call it with those `offered` values that it names, unless the recipe has given their like."""
    asked = {n: offered[n] for n in asked_for(function, len(arguments)) if n in offered}
    return (_at_step(function, offered["step"]) if "step" in offered else function)(
        *arguments, **asked
    )


def _at_step(function: Callable[..., Result], step: PyTree) -> Callable[..., Result]:
    """The function with this step's value for each argument that follows a curve."""
    if not (isinstance(function, partial) and (values := values_at(function.keywords, step))):
        return function

    def scheduled(*arguments: object, **named: object) -> Result:
        try:
            return function(*arguments, **named, **values)
        except jax.errors.ConcretizationTypeError as error:
            raise RecipeError(
                f"schedules: {listing(function.keywords[name].key for name in values)} changes "
                "inside the compiled step, so Python cannot branch on it or convert it. "
                f"Use jnp.where. ({str(error).splitlines()[0]})"
            ) from None

    return scheduled


def asked_for(function: Callable[..., object], positional: int) -> list[str]:
    names = list(inspect.signature(function).parameters)[positional:]
    given = function.keywords if isinstance(function, partial) else {}
    return [name for name in names if name not in given]


class Targets(dict[str, Model]):
    def __missing__(self, name: str) -> Model:
        raise RecipeError(f"targets: your code reads the target {name!r}. Add [targets.{name}].")


class FullTask:
    """The object that [task] names, which is its `own`, together with the losses.

    Attributes:
        losses: Each loss by the prefix of its metrics: "" for the task's own, else "NAME/".

    Args:
        remake: If any of its arguments follows a curve, its class with all of them.
    """

    def __init__(
        self,
        own: object,
        losses: Mapping[str, LossFunction],
        remake: Callable[[], object] | None = None,
    ) -> None:
        self.own = own
        self._remake = remake
        self._has_own_loss = not losses
        self.losses = {"": own.loss} if not losses and isinstance(own, parts.Task) else losses
        self.modes = {f"{prefix}loss": "min" for prefix in self.losses}
        self.modes |= own.modes if isinstance(own, parts.HasModes) else {}
        self.label = own.label if isinstance(own, parts.HasLabel) else None
        self.batched = isinstance(own, parts.Batched) and own.batched
        self.updates = _updates_of(own)
        self.evaluates = isinstance(own, parts.Evaluates)
        self.episodes = own.episodes if isinstance(own, parts.HasEpisodes) else 1
        self.tokens_per_example = (
            own.tokens_per_example if isinstance(own, parts.CountsTokens) else None
        )

    @property
    def is_stationary(self) -> bool:
        """Whether its loss should fall. A GAN's or an agent's chases a moving goal."""
        return len(self.losses) == 1 and not isinstance(self.own, parts.HasCarry)

    def promises(self, metric: str) -> bool:
        """Whether its evaluation can be taken to give this, without tracing that."""
        may_lack_loss = self.evaluates and not isinstance(self.own, parts.Summarizes)
        return metric in self.modes and not (metric == "loss" and may_lack_loss)

    @property
    def reads_targets(self) -> bool:
        functions: list[Callable[..., object]] = [*self.losses.values()]
        functions += [self.own.prepare] if isinstance(self.own, parts.Prepares) else []
        functions += [self.own.evaluate] if isinstance(self.own, parts.Evaluates) else []
        return any("targets" in asked_for(function, 0) for function in functions)

    def init(self, key: jax.Array) -> PyTree:
        return self.own.init(key) if isinstance(self.own, parts.HasCarry) else {}

    def prepare(
        self, carry: PyTree, batch: Batch, model: Model, context: Context
    ) -> tuple[PyTree, Batch]:
        if not isinstance(self.own, parts.Prepares):
            return carry, batch
        result = context.call(self._own_at(context.step).prepare, carry, batch, model)
        if not (isinstance(result, tuple) and len(result) == 2 and jax.tree.leaves(result[1])):
            raise RecipeError("task.kind: prepare must return the new carry and a batch of arrays.")
        return _like(carry, result[0], "prepare"), result[1]

    def collect(self, carry: PyTree, model: Model, batch: Batch, context: Context) -> PyTree:
        own = jax.tree.map(lambda array: array, carry)  # `collect` may change a dict.
        collect = self._own_at(context.step).collect
        return _like(carry, context.call(collect, own, model, batch=batch), "collect")

    def loss(self, prefix: str, model: Model, batch: Batch, context: Context) -> Loss:
        function = self._own_at(context.step).loss if self._has_own_loss else self.losses[prefix]
        result = context.call(function, model, batch)
        if isinstance(result, tuple) and type(result[-1]) is type(context.state):
            return replace(_as_loss(result[0]), state=result[-1])
        return _as_loss(result)

    def evaluate(self, model: Model, batch: Batch, context: Context) -> tuple[Loss | Batch, Batch]:
        assert isinstance(self.own, parts.Evaluates)
        result = context.call(self._own_at(context.step).evaluate, model, batch)
        scores, kept = result if isinstance(result, tuple) else (result, {})
        return scores if isinstance(scores, dict) else _as_loss(scores), kept

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> Metrics:
        return self.own.summarize(means, kept) if isinstance(self.own, parts.Summarizes) else means

    def _own_at(self, step: jax.Array) -> PyTree:
        return _at_step(self._remake, step)() if self._remake else self.own


def _like(old: PyTree, new: PyTree, maker: str) -> PyTree:
    was, now = (jax.tree.map(_form, strip_weak_types(each)) for each in (old, new))
    if was != now:
        raise RecipeError(
            f"task.kind: init made a carry of the form {was}, but {maker} returns {now}."
        )
    return strip_weak_types(new)


def _updates_of(own: object) -> int | None:
    """A method called `collect` is the task's own affair unless it has `updates` too."""
    if not isinstance(own, parts.Collects):
        return None
    if not (isinstance(own.updates, int) and own.updates > 0 and isinstance(own, parts.HasCarry)):
        raise RecipeError("task.kind: `collect` needs `init`, and a whole number of `updates`.")
    return own.updates


def _form(array: jax.Array) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _as_loss(result: object) -> Loss:
    if not isinstance(result, Loss | jax.Array | np.ndarray | float):
        raise RecipeError(
            f"task.kind: the loss returned {type(result).__name__}. It must return one loss "
            "for each example, a scalar mean, or trainer.Loss(values, weights, metrics)."
        )
    return result if isinstance(result, Loss) else Loss(result)
