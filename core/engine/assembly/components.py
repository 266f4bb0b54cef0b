"""The components that [model], [data] and [task] name, found and checked but not yet built."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import linen, nnx

from trainer.config.errors import RecipeError
from trainer.config.schema import Component, Lora, Model, Recipe
from trainer.core.built_in import BUILT_IN
from trainer.core.engine.assembly import plugins
from trainer.core.engine.assembly.arguments import Bound, bind, parameters_of
from trainer.core.engine.evaluation import hooks
from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.learner.task import Context, FullTask, call
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.adapters.base import TorchSource
from trainer.core.engine.parameters.adapters.linen import LinenModel
from trainer.core.engine.parameters.lora import add_adapters
from trainer.core.engine.parameters.network import Network, is_pytorch
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.model import HasDefaults, Quantized
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.protocols.task import Reward, Task
from trainer.core.engine.protocols.text import TextCodec


def find(table: str, kind: str) -> Any:
    return plugins.resolve(kind, f"{table}.kind", BUILT_IN[table])


def defaults_from(factory: Any, table: Component, **offered: Any) -> dict[str, Any]:
    """What a component would have the recipe say, by dotted key."""
    if not isinstance(factory, HasDefaults):
        return {}
    return dict(call(factory.recipe_defaults, table.arguments, **offered))


def read_model(table: Model, key: str = "model") -> Bound:
    factory = plugins.resolve(table.kind, f"{key}.kind", BUILT_IN["model"])
    supplied = ["rngs", "spec", *(("parent", "name") if _is_linen(factory) else ())]
    if _takes_key(factory, table.arguments):
        supplied.append("key")
    if is_annotated(factory, "hardware", Hardware):
        supplied.append("hardware")
    return _bind(factory, table, key, supplied)


def is_annotated(factory: Any, argument: str, kind: type) -> bool:
    """Whether it has this argument with one of our types, so that it is no plain setting."""
    wanted = parameters_of(factory).get(argument) if callable(factory) else None
    return wanted is not None and bool(re.search(rf"\b{kind.__name__}\b", str(wanted.annotation)))


def _takes_key(factory: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether its `key` is for a random key, rather than a setting with a default."""
    wanted = parameters_of(factory).get("key") if callable(factory) else None
    return wanted is not None and wanted.default in (wanted.empty, None) and "key" not in arguments


def read_task(recipe: Recipe) -> Bound | None:
    """The task, or None if it is left for the data's label to decide."""
    task = recipe.task
    if task.kind is None:
        if task.arguments:
            raise RecipeError(f"task.kind: is required, to go with {next(iter(task.arguments))!r}.")
        return None
    factory = find("task", task.kind)
    if inspect.isclass(factory):
        if not (isinstance(factory, Task) or recipe.losses):
            raise RecipeError(
                f"task.kind: {factory.__name__} has no loss, and there are no [[losses]]."
            )
        return _bind(factory, task, "task", ["spec", "batch_size"])
    if recipe.losses:
        raise RecipeError(
            "task.kind: beside [[losses]] it must be a class. Make this loss one of them."
        )
    return _read_function(factory, task, "task", ["model", "batch"], Context._fields)


def read_losses(recipe: Recipe) -> dict[str, Bound]:
    """Those of [[losses]], by the prefix of their metrics."""
    found = {}
    for index, loss in enumerate(recipe.losses or ()):
        function = plugins.resolve(loss.kind, f"losses.{index}.kind")
        found[f"{loss.name}/"] = _read_function(
            function, loss, f"losses.{index}", ["model", "batch"], Context._fields
        )
    return found


def read_hooks(recipe: Recipe) -> list[Bound]:
    keys = {f"eval.hooks.{index}": hook for index, hook in enumerate(recipe.eval.hooks or ())}
    return [
        _read_function(
            plugins.resolve(hook.kind, f"{key}.kind", BUILT_IN["hook"]),
            hook,
            key,
            ["model"],
            hooks.OFFERED,
        )
        for key, hook in keys.items()
    ]


def read_augment(recipe: Recipe) -> list[Bound]:
    keys = {f"augment.{index}": table for index, table in enumerate(recipe.augment or ())}
    if keys and not recipe.data:
        raise RecipeError("augment: it changes the batches of [data], and there is none.")
    return [
        _read_function(
            plugins.resolve(table.kind, f"{key}.kind", BUILT_IN["augment"]),
            table,
            key,
            ["batch", "key"],
            ["spec", "step"],
        )
        for key, table in keys.items()
    ]


def _read_function(
    function: Any, table: Component, key: str, first: list[str], offered: Sequence[str]
) -> Bound:
    """A function that gets the `first` arguments by position, and may ask for those `offered`."""
    names = list(parameters_of(function)) if callable(function) else []
    if len(names) < len(first) or inspect.isclass(function):
        raise RecipeError(f"{key}.kind: must name a function of ({', '.join(first)}, ...).")
    # A key of the table wins over what is offered under its name.
    supplied = [*names[: len(first)], *(name for name in offered if name not in table.arguments)]
    return _bind(function, table, key, supplied)


def build_task(
    task: Bound | None, losses: Mapping[str, Bound], spec: DataSpec | None, batch_size: int
) -> FullTask:
    functions = {prefix: loss.partial for prefix, loss in losses.items()}
    if task is None or not inspect.isclass(task.factory):
        return FullTask(None, {"": task.partial} if task else functions)
    offered: dict[str, Any] = {"spec": spec, "batch_size": batch_size}
    if isinstance(env := task.arguments.get("env"), str) and ":" in env:
        found = plugins.resolve(env, "task.env")
        offered["env"] = found() if callable(found) else found
    if is_annotated(task.factory, "reward", Reward):
        offered["reward"] = rewards_at(task.arguments["reward"], "task.reward")
    curves = {name: each for name, each in task.arguments.items() if isinstance(each, Curve)}
    offered = {name: value for name, value in offered.items() if task.asks_for(name)}
    make = partial(task.factory, **task.arguments | offered)
    first = make(**{name: curve.at(0) for name, curve in curves.items()})
    return FullTask(first, functions, make if curves else None)


def rewards_at(given: Any, key: str) -> Any:
    if isinstance(given, list) and key == "task.reward":
        return [rewards_at(each, key) for each in given]
    found = plugins.resolve(given, key) if isinstance(given, str) else None
    if not (callable(found) and len(parameters_of(found)) >= 2):
        raise RecipeError(f"{key}: must name a function of (prompts, completions, ...).")
    return found


def with_tokenizer(part: Bound, codec: Callable[[], TextCodec | None]) -> Bound:
    if not part.requires("tokenizer") or "tokenizer" in part.arguments:
        return part
    if (tokenizer := codec()) is None:
        name = getattr(part.factory, "__name__", "your code")
        raise RecipeError(f"data.kind: {name} asks for `tokenizer`, but this data has none.")
    return replace(part, arguments=part.arguments | {"tokenizer": tokenizer})


def needs_data(model: Bound) -> bool:
    return model.asks_for("spec") or _is_linen(model.factory)


def build_network(
    model: Bound,
    spec: DataSpec | None,
    precision: str = "float32",
    lora: Lora | None = None,
    hardware: Hardware | None = None,
) -> Network:
    def build(key: jax.Array) -> Any:
        rngs = nnx.Rngs(key)
        offered: dict[str, Any] = {"key": key} if _takes_key(model.factory, model.arguments) else {}
        if is_annotated(model.factory, "hardware", Hardware):
            offered["hardware"] = hardware or Hardware()
        make = partial(model, rngs=rngs, spec=spec, **offered)
        made = make()
        if is_pytorch(made):
            return TorchSource(made, make, key, lora, hardware or Hardware())
        if isinstance(made, nnx.Module) and isinstance(made, Quantized) and made.quantized_layers:
            nf4.quantize_layers(made, made.quantized_layers, lora)
        if lora:
            add_adapters(made, lora, key)
        module, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, spec)
        if not isinstance(module, linen.Module):
            return made
        if inputs is None:
            raise RecipeError("data: is required, as a Linen model is initialized on its arrays.")
        return LinenModel(module, inputs, rngs)

    if spec is None and model.requires("spec"):
        raise RecipeError("data: is required, because the model's form depends on it.")
    return Network(build, precision)


def _bind(factory: Any, table: Component, key: str, supplied: list[str]) -> Bound:
    wanted = parameters_of(factory).get("tokenizer") if callable(factory) else None
    is_model = isinstance(table, Model)
    if (
        wanted
        and wanted.default is wanted.empty
        and not (is_model or "tokenizer" in table.arguments)
    ):
        supplied = [*supplied, "tokenizer"]
    return bind(factory, table.arguments, key, supplied=supplied, fields=type(table).model_fields)


def _is_linen(factory: Any) -> bool:
    return inspect.isclass(factory) and issubclass(factory, linen.Module)
