"""[data] and the tables like it, found and checked: a mixture's sources, and [[eval.sets]]."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.config import schema
from trainer.config.errors import RecipeError
from trainer.config.validation import dotted, unknown_key, wrong_value
from trainer.core.engine.assembly import components, plugins
from trainer.core.engine.assembly.arguments import Bound, bind, parameters_of
from trainer.core.engine.data.balance import balanced
from trainer.core.engine.data.inheriting import inherit
from trainer.core.engine.data.mixture import Ingredient, Mixture
from trainer.core.engine.data.plugin import PluginData
from trainer.core.engine.data.unseen import keep_unseen, without_trained
from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.protocols.data import (
    DataKind,
    DataRequest,
    Dataset,
    Factory,
    ReadsFiles,
)

_RUNNERS = {*schema.Data.model_fields} - {"kind"}


def data_defaults(data: schema.Data, suggested: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, with the `suggested` of the model and the task."""
    kind = data.kind or _guess_kind(data, suggested.get("data.kind"))
    factory = components.find("data", kind)
    if factory is Mixture:
        return {"data.kind": kind} | _mixtures_defaults(data, suggested)
    defaults = {"data.kind": kind, "data.holdout": 0.2, "data.split": "random"}
    if is_data_kind(factory):  # A plain source's keys may mean anything.
        keys = [f"data.{name}" for name in parameters_of(factory)]
        defaults |= components.defaults_from(factory, data)
        defaults |= {key: suggested[key] for key in keys if key in suggested}
    return defaults | ({"data.holdout": None} if data.eval_path else {})


def read_data(
    data: schema.Data, suggested: Mapping[str, Any], curves: Mapping[str, Curve], key: str = "data"
) -> Bound:
    factory = components.find("data", str(data.kind))
    if factory is Mixture:
        return Bound(Mixture, {"sources": _ingredients(data, suggested, curves)}, {})
    arguments = dict(data.arguments)
    if _is_ours(factory, "balance") and type(arguments.pop("balance", False)) is not bool:
        raise RecipeError(f"{key}.balance: must be true or false.")
    bound = bind(factory, arguments, key, fields=schema.Data.model_fields)
    names = [n for n in ("source", "eval_source") if components.is_annotated(factory, n, Factory)]
    names = names if is_data_kind(factory) else []
    inner = {
        n: _read_inner(bound.arguments[n], f"{key}.{n}") for n in names if n in bound.arguments
    }
    if data.eval_path and not any(b.asks_for("path") for b in (bound, *inner.values())):
        raise RecipeError(
            f"{key}.eval_path: it is given to the source as `path`, which it does not take."
        )
    return replace(bound, arguments=bound.arguments | inner)


def is_data_kind(factory: Any) -> bool:
    """Whether it opens and splits its own data, unlike a plain source of examples."""
    return isinstance(factory, DataKind) and not hasattr(factory, "__getitem__")


def build_data(data: Bound) -> DataKind:
    return data() if is_data_kind(data.factory) else PluginData(data)


def serving_kind(data: Bound) -> DataKind:
    """The kind that reads new files for a trained model."""
    kind = build_data(data)
    return kind.lead if isinstance(kind, Mixture) else kind


def open_as(table: schema.Data, bound: Bound, request: DataRequest) -> Dataset:
    """The data, split and drawn as its `table` says."""
    if bound.factory is Mixture:
        return build_data(bound).open(request)
    request = replace(request, **table.model_dump(include=_RUNNERS, exclude_none=True))
    data = keep_unseen(inherit(build_data(bound).open(request), request), request)
    is_balanced = _is_ours(bound.factory, "balance") and table.arguments.get("balance")
    return balanced(data) if is_balanced else data


def with_sets(recipe: schema.Recipe, suggested: Mapping[str, Any], data: Dataset) -> Dataset:
    """Each is read as the data is, or the mixture's nearest source, but for its own keys."""
    sets: dict[str, Any] = {}
    questions: dict[str, Any] = {}
    for index, own in enumerate(recipe.eval.sets or ()):
        key = f"eval.sets.{index}"
        if own.name in (*sets, *questions, *data.parts, *(recipe.eval.also or ())):
            raise RecipeError(f"{key}.name: {own.name!r} is taken. Choose another.")
        assert recipe.data is not None
        like = _table_like(own, recipe.data, suggested)
        if own.score == "loss":
            table = schema.Data.model_validate(like | dict(own.arguments))
            kind = build_data(read_data(table, {}, {}, key))
            if not isinstance(kind, ReadsFiles):
                raise RecipeError(f"{key}: this kind of data cannot read another file.")
            source = kind.read(own.path, data.schema)
        else:
            source = _questions(own, like, data, key)
        if data.lineage:
            source = without_trained(source, data.lineage, f"{key}.path")
        (sets if own.score == "loss" else questions)[own.name] = source
    return replace(data, sets=sets, questions=questions)


def _questions(own: schema.EvalSet, like: Mapping[str, Any], data: Dataset, key: str) -> Any:
    if own.kind:
        raise RecipeError(f"{key}.kind: the score {own.score!r} reads its file itself. Remove it.")
    if data.text_codec is None:
        raise RecipeError(f"{key}.score: {own.score!r} needs a run on text, with a tokenizer.")
    arguments = {name: like[name] for name in ("fields", "encoding") if name in like}
    arguments |= {"path": own.path, **own.arguments}
    factory = components.find("score", own.score)
    bound = bind(factory, arguments, key, supplied=["tokenizer"], fields=type(own).model_fields)
    metric = own.arguments.get("metric")
    functions = {"metric": components.rewards_at(metric, f"{key}.metric")} if metric else {}
    questions = bound(tokenizer=data.text_codec, **functions)
    if "fields" in own.arguments:  # The data's own names need not occur in this file.
        questions.check_fields(f"{key}.fields")
    return questions


def _table_like(
    own: schema.EvalSet, data: schema.Data, suggested: Mapping[str, Any]
) -> dict[str, Any]:
    is_mixture = components.find("data", str(data.kind)) is Mixture
    tables = list(_source_tables(data, suggested).values()) if is_mixture else [data]
    ending = Path(own.path).suffix

    def likeness(table: schema.Data) -> tuple[bool, bool, bool]:
        path = str(table.arguments.get("path", ""))
        return table.kind == own.kind, bool(path) and path.endswith(ending), bool(path)

    nearest = max(tables, key=likeness)
    if own.kind in (None, nearest.kind):
        return {"kind": nearest.kind, **nearest.arguments}
    taken = parameters_of(components.find("data", str(own.kind)))
    return {"kind": own.kind} | {k: v for k, v in nearest.arguments.items() if k in taken}


def _is_ours(factory: Any, key: str) -> bool:
    """Whether this key of its table is left to the runner, as the component does not take it."""
    parameters = parameters_of(factory) if callable(factory) else {}
    return key not in parameters and all(p.kind is not p.VAR_KEYWORD for p in parameters.values())


def _read_inner(table: Any, key: str) -> Bound:
    """A component that is another's argument. Its `kind` may also name a finished object."""
    if not (isinstance(table, Mapping) and isinstance(table.get("kind"), str)):
        raise RecipeError(
            f'{key}: must be a table with a kind, such as {{ kind = "data.py:Pairs" }}.'
        )
    found = plugins.resolve(table["kind"], f"{key}.kind")
    arguments = {name: value for name, value in table.items() if name != "kind"}
    if isinstance(found, Iterator):
        raise RecipeError(
            f"{key}: an iterator can be read only once. Name a function that makes it."
        )
    return bind(
        found if callable(found) else lambda: found, arguments, key, supplied=["shard", "shards"]
    )


def _guess_kind(data: schema.Data, preferred: str | None) -> str:
    """The kind that the model or task prefers, unless a `label` or the path says otherwise."""
    path = Path(str(data.arguments.get("path", "")))
    if "sources" in data.arguments:
        return "mixture"
    if preferred == "text" and ("dtype" in data.arguments or path.suffix == ".npy"):
        return "tokens"
    if preferred == "records" or (preferred and "label" not in data.arguments):
        return preferred
    is_folder = "path" in data.arguments and path.is_dir()
    if "source" in data.arguments:
        return "examples"
    if is_folder and not any(path.glob("*.npy")) and any(p.is_dir() for p in path.iterdir()):
        return "images"
    return "arrays" if path.suffix == ".npz" or is_folder else "table"


def _mixtures_defaults(data: schema.Data, suggested: Mapping[str, Any]) -> dict[str, Any]:
    """The suggested that any source takes, and the task that the first of them asks for."""
    defaults: dict[str, Any] = {}
    for table in _source_tables(data, suggested).values():
        own = data_defaults(table, suggested)
        shared = {"task.kind", *suggested}
        shared |= {"data.truncate"} if "data.context" in suggested else set()
        defaults = {k: v for k, v in own.items() if k in shared} | defaults
    defaults.pop("data.kind", None)
    return defaults


def _source_tables(data: schema.Data, suggested: Mapping[str, Any]) -> dict[str, schema.Data]:
    """Each source's table by its name, with those keys of [data] that its kind takes."""
    given = data.arguments.get("sources")
    if not (isinstance(given, list) and given and all(isinstance(each, dict) for each in given)):
        raise RecipeError("data.sources: a mixture needs at least one [[data.sources]] table.")
    shared = data.model_dump(exclude={"kind", "sources"}, exclude_none=True)
    unused = set(shared) - _RUNNERS - {"balance"}
    tables = {}
    for index, source in enumerate(given):
        key = f"data.sources.{index}"
        name = source.get("name")
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)) or name in tables:
            raise RecipeError(f'{key}.name: each source needs one of its own, such as "web".')
        own = {
            k: v for k, v in source.items() if k != "name" and (k != "weight" or isinstance(v, str))
        }
        kind = own.get("kind") or _guess_kind(
            _checked(shared | own, key), suggested.get("data.kind")
        )
        if (factory := components.find("data", str(kind))) is Mixture:
            raise RecipeError(f"{key}.kind: a source cannot be a mixture. List its sources here.")
        taken = {*parameters_of(factory), *_RUNNERS, "balance"}
        if not data_defaults(_checked(own | {"kind": kind}, key), suggested)["data.holdout"]:
            taken -= {"holdout"}
        tables[name] = _checked(
            {k: v for k, v in shared.items() if k in taken} | own | {"kind": kind}, key
        )
        unused -= taken
    for name in unused:
        raise RecipeError(f"data.{name}: no source takes it. {unknown_key(name, 'data', taken)}")
    return tables


def _checked(raw: dict[str, Any], key: str) -> schema.Data:
    try:
        return schema.Data.model_validate(raw)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise RecipeError(f"{key}.{dotted(error['loc'])}: {wrong_value(error)}") from None


def _ingredients(
    data: schema.Data, suggested: Mapping[str, Any], curves: Mapping[str, Curve]
) -> list[Ingredient]:
    found = []
    for index, (name, table) in enumerate(_source_tables(data, suggested).items()):
        key = f"data.sources.{index}"
        defaults = {
            k[5:]: v for k, v in data_defaults(table, suggested).items() if k.startswith("data.")
        }
        table = _checked(defaults | table.model_dump(exclude_none=True), key)
        weight = data.arguments["sources"][index].get("weight", 1)
        weight = 1 if isinstance(weight, str) and "weight" in table.arguments else weight
        if type(weight) not in (int, float) or not weight >= 0:
            raise RecipeError(f"{key}.weight: must be a number, 0 or more.")
        curve = curves.get(f"{key}.weight") or Curve(key, [(0, weight)])
        bound = read_data(table, {}, {}, key)
        found.append(
            Ingredient(
                name, curve.at, build_data(bound), partial(open_as, table, bound), table.shuffle
            )
        )
    return found
