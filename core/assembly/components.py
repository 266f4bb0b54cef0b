"""The components that [model], [data] and [task] name, found and checked but not yet built."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flax import linen, nnx

from trainer.config.errors import RecipeError
from trainer.config.schema import Component, Model, Recipe
from trainer.core.assembly import plugins
from trainer.core.assembly.arguments import Bound, bind, parameters_of
from trainer.core.data.plugin import PluginData
from trainer.core.loop import hooks
from trainer.core.parameters.linen import LinenModel
from trainer.core.parameters.network import Network
from trainer.core.protocols.data import DataKind
from trainer.core.protocols.model import HasDefaults
from trainer.core.protocols.spec import DataSpec
from trainer.core.protocols.task import Context, Task

# A built-in's name is only short for its import path.
BUILT_IN = {
    "data": {
        "table": "trainer.core.data.table.data:TableData",
        "arrays": "trainer.core.data.arrays:ArrayData",
        "text": "trainer.core.data.text:TextData",
    },
    "model": {
        "mlp": "trainer.core.models.mlp:MLP",
        "cnn": "trainer.core.models.cnn:CNN",
        "deepfm": "trainer.core.models.deepfm:DeepFM",
        "gpt": "trainer.core.models.gpt:GPT",
    },
    "task": {
        "classification": "trainer.core.tasks.supervised:Classification",
        "regression": "trainer.core.tasks.supervised:Regression",
        "language": "trainer.core.tasks.language:Language",
        "dqn": "trainer.core.tasks.dqn:DQN",
    },
}


def find(table: str, kind: str) -> Any:
    return plugins.resolve(kind, f"{table}.kind", BUILT_IN[table])


def defaults_from(factory: Any, table: Component) -> dict[str, Any]:
    """What a component would have the recipe say, by dotted key."""
    return (
        dict(factory.recipe_defaults(table.arguments)) if isinstance(factory, HasDefaults) else {}
    )


def read_model(table: Model, key: str = "model") -> Bound:
    factory = plugins.resolve(table.kind, f"{key}.kind", BUILT_IN["model"])
    supplied = ["rngs", "spec", *(("parent", "name") if _is_linen(factory) else ())]
    return _bind(factory, table, key, supplied)


def read_data(recipe: Recipe) -> Bound | None:
    if recipe.data is None or recipe.data.kind is None:
        return None
    bound = _bind(find("data", recipe.data.kind), recipe.data, "data", [])
    if recipe.data.eval_path and not bound.asks_for("path"):
        raise RecipeError(
            "data.eval_path: it is given to the source as `path`, which it does not take."
        )
    return bound


def read_task(recipe: Recipe) -> Bound | None:
    """The task, or None if it is left for the data's label to decide."""
    task = recipe.task
    if task.kind is None:
        if task.arguments:
            raise RecipeError(f"task.kind: is required, to go with {next(iter(task.arguments))!r}.")
        return None
    factory = find("task", task.kind)
    if inspect.isclass(factory):
        if not (hasattr(factory, "loss") or recipe.losses):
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
            plugins.resolve(hook.kind, f"{key}.kind"), hook, key, ["model"], hooks.OFFERED
        )
        for key, hook in keys.items()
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


def guess_data_kind(data: Component, preferred: str | None) -> str:
    """The kind that the model or task prefers, unless a `label` or the path says otherwise."""
    if preferred and "label" not in data.arguments:
        return preferred
    path = Path(str(data.arguments.get("path", "")))
    is_folder = "path" in data.arguments and path.is_dir()
    return "arrays" if path.suffix == ".npz" or is_folder else "table"


def is_data_kind(factory: Any) -> bool:
    """Whether it opens and splits its own data, unlike a plain source of examples."""
    return hasattr(factory, "open") and not hasattr(factory, "__getitem__")


def build_data(data: Bound) -> DataKind:
    return data() if is_data_kind(data.factory) else PluginData(data)


def build_task(
    task: Bound | None, losses: Mapping[str, Bound], spec: DataSpec | None, batch_size: int
) -> Task:
    functions = {prefix: loss.partial for prefix, loss in losses.items()}
    if task is None or not inspect.isclass(task.factory):
        return Task(None, {"": task.partial} if task else functions)
    offered: dict[str, Any] = {"spec": spec, "batch_size": batch_size}
    if isinstance(env := task.arguments.get("env"), str) and ":" in env:
        found = plugins.resolve(env, "task.env")
        offered["env"] = found() if callable(found) else found
    return Task(task(**offered), functions)


def needs_data(model: Bound) -> bool:
    return model.asks_for("spec") or _is_linen(model.factory)


def build_network(model: Bound, spec: DataSpec | None, precision: str = "float32") -> Network:
    def build(rngs: nnx.Rngs) -> nnx.Module:
        module = model(rngs=rngs, spec=spec)
        if isinstance(module, linen.Module):
            if spec is None or "x" not in spec.example:
                raise RecipeError("data: a Linen model is initialized on the data's array 'x'.")
            return LinenModel(module, spec, rngs)
        if not isinstance(module, nnx.Module):
            raise RecipeError(f"model.kind: must make a Flax module, not {type(module).__name__}.")
        return module

    if spec is None and model.requires("spec"):
        raise RecipeError("data: is required, because the model's form depends on it.")
    return Network(build, precision)


def _bind(factory: Any, table: Component, key: str, supplied: list[str]) -> Bound:
    return bind(factory, table.arguments, key, supplied=supplied, fields=type(table).model_fields)


def _is_linen(factory: Any) -> bool:
    return inspect.isclass(factory) and issubclass(factory, linen.Module)
