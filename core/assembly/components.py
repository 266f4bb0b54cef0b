"""From [data], [model] and [task] to objects. Each fills its table's defaults into the recipe."""

import inspect
import json
from pathlib import Path
from typing import Any

from flax import nnx

from trainer.config import schema
from trainer.config.errors import Problems, RecipeError
from trainer.core import hub
from trainer.core.assembly import plugins
from trainer.core.assembly.arguments import Bound, bind, parameters_of
from trainer.core.data.plugin import PluginData
from trainer.core.data.request import DataKind, Request
from trainer.core.models import gpt2_format
from trainer.core.network import Network
from trainer.core.source import Fitted
from trainer.core.spec import DataSpec
from trainer.core.task import Context, Task
from trainer.core.tasks.function import LossFunction
from trainer.core.tasks.supervised import takes_ids

DATA = {
    "table": "trainer.core.data.table.data:TableData",
    "arrays": "trainer.core.data.arrays:ArrayData",
    "text": "trainer.core.data.text:TextData",
}
MODELS = {
    "mlp": "trainer.core.models.mlp:MLP",
    "cnn": "trainer.core.models.cnn:CNN",
    "deepfm": "trainer.core.models.deepfm:DeepFM",
    "gpt": "trainer.core.models.gpt:GPT",
}
TASKS = {
    "classification": "trainer.core.tasks.supervised:Classification",
    "regression": "trainer.core.tasks.supervised:Regression",
    "language": "trainer.core.tasks.language:Language",
    "dqn": "trainer.core.tasks.dqn:DQN",
}


def read_model(recipe: schema.Recipe) -> Bound:
    model = recipe.model
    factory = plugins.resolve(model.kind, "model.kind", MODELS)
    if model.kind == "gpt":
        _read_pretrained(model.arguments)
    supplied = ["rngs", "spec", *(("parent", "name") if _is_linen(factory) else ())]
    return _bind(factory, model, "model", supplied)


def read_data(recipe: schema.Recipe) -> DataKind | None:
    data = recipe.data
    if data is None:
        return None
    data.kind = data.kind or _guess_data_kind(recipe, data.arguments)
    is_text = data.kind == "text"
    if data.holdout is None and data.eval_path is None:
        data.holdout = 0.1 if is_text else 0.2
    grouped = data.kind == "table" and "group" in data.arguments
    data.split = data.split or ("order" if is_text else "group" if grouped else "random")
    if is_text and recipe.model.kind == "gpt":
        for ours, theirs in (("context", "context"), ("tokenizer", "pretrained")):
            if theirs in recipe.model.arguments:
                data.arguments.setdefault(ours, recipe.model.arguments[theirs])
    bound = _bind(plugins.resolve(data.kind, "data.kind", DATA), data, "data")
    if data.kind in DATA:
        return bound()
    if data.eval_path and not bound.asks_for("path"):
        raise RecipeError(
            "data.eval_path: it is given to the source as `path`, which it does not take."
        )
    return PluginData(bound)


def read_task(recipe: schema.Recipe) -> Task | None:
    """The task, or None if it is left for the data's label to decide."""
    task = recipe.task
    if task.kind is None and recipe.data and recipe.data.kind == "text":
        task.kind = "language"
    if task.kind is None:
        if task.arguments:
            raise RecipeError(f"task.kind: is required, to go with {next(iter(task.arguments))!r}.")
        return None
    factory = plugins.resolve(task.kind, "task.kind", TASKS)
    if task.kind not in TASKS:
        positional = list(parameters_of(factory))[:2] if callable(factory) else ["", ""]
        if len(positional) < 2 or inspect.isclass(factory):
            raise RecipeError("task.kind: a loss must be a function of (model, batch, ...).")
        bound = _bind(factory, task, "task", [*positional, *Context._fields])
        return LossFunction(factory, bound.arguments)
    bound = _bind(factory, task, "task")
    env = bound.arguments.get("env")
    if isinstance(env, str) and ":" in env:
        found = plugins.resolve(env, "task.env")
        return bound(env=found() if callable(found) else found)
    return bound()


def read_all(recipe: schema.Recipe, problems: Problems) -> tuple[Any, Any, Any]:
    """The model, data and task. What is wrong with any goes to `problems`, and leaves None."""
    found: list[Any] = []
    for read in (read_model, read_data, read_task):
        found.append(None)
        with problems.collect():
            found[-1] = read(recipe)
    return found[0], found[1], found[2]


def data_request(
    recipe: schema.Recipe, model: Bound, task: Task | None, fitted: Fitted | None
) -> Request:
    data = recipe.data
    assert data is not None and data.split is not None
    return Request(
        holdout=data.holdout or 0.0,
        eval_path=data.eval_path,
        split=data.split,
        split_seed=data.split_seed,
        shuffle=data.shuffle,
        label=task.label if task else None,
        scale_label=not isinstance(task, LossFunction),
        # What a function will build cannot be known before it has the data's form.
        takes_ids=inspect.isclass(model.factory) and takes_ids(model.factory),
        fitted=fitted,
    )


def needs_data(model: Bound) -> bool:
    return model.asks_for("spec") or _is_linen(model.factory)


def build_network(model: Bound, spec: DataSpec | None, precision: str = "float32") -> Network:
    def build(rngs: nnx.Rngs) -> nnx.Module:
        module = model(rngs=rngs, spec=spec)
        if _is_linen(type(module)):
            from trainer.core.models.linen import LinenModel

            if spec is None or "x" not in spec.example:
                raise RecipeError("data: a Linen model is initialized on the data's array 'x'.")
            return LinenModel(module, spec, rngs)
        if not isinstance(module, nnx.Module):
            raise RecipeError(f"model.kind: must make a Flax module, not {type(module).__name__}.")
        return module

    wanted = parameters_of(model.factory).get("spec")
    if spec is None and wanted and wanted.default is wanted.empty:
        raise RecipeError("data: is required, because the model's form depends on it.")
    return Network(build, precision)


def _bind(
    factory: Any, table: schema.Component, key: str, supplied: list[str] | None = None
) -> Bound:
    bound = bind(
        factory, table.arguments, key, supplied=supplied or (), fields=type(table).model_fields
    )
    table.arguments.update(bound.defaults)
    return bound


def _is_linen(factory: Any) -> bool:
    from flax import linen

    return inspect.isclass(factory) and issubclass(factory, linen.Module)


def _guess_data_kind(recipe: schema.Recipe, arguments: dict[str, Any]) -> str:
    path = Path(str(arguments.get("path", "")))
    if "label" not in arguments and (recipe.model.kind == "gpt" or recipe.task.kind == "language"):
        return "text"
    return "arrays" if path.suffix == ".npz" or ("path" in arguments and path.is_dir()) else "table"


def _read_pretrained(arguments: dict[str, Any]) -> None:
    """Fill in a pretrained model's form. A run's stored recipe has it, and so needs no network."""
    source = arguments.get("pretrained")
    if not isinstance(source, str) or set(gpt2_format.FORM) <= set(arguments):
        return
    try:
        config = json.loads(hub.fetch(source, "config.json", "model.pretrained").read_bytes())
    except ValueError as error:
        raise RecipeError(f"model.pretrained: its config.json is not JSON ({error}).") from None
    for key, value in gpt2_format.arguments_from(config).items():
        if arguments.setdefault(key, value) != value:
            hint = " For shorter windows, set data.context." if key == "context" else ""
            raise RecipeError(
                f"model.{key}: the pretrained model has {value}. Remove the key.{hint}"
            )
