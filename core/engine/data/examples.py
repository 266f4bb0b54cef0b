"""`examples` data: anything with `__len__` and `__getitem__(int)`, such as a PyTorch data set."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trainer.config.errors import InputError, RecipeError
from trainer.config.schema import Count, Natural
from trainer.core.engine.data.collating import choose_fields, example_at
from trainer.core.engine.data.plugin import (
    UserSource,
    check_fingerprint,
    fingerprint_of,
    fit_schema,
    indexable,
    split_own,
)
from trainer.core.engine.protocols.data import DataRequest, DataSchema, Dataset, Factory, Source


class ExampleData:
    """`source` and `eval_source` make the data sets."""

    def __init__(
        self,
        source: Factory,
        eval_source: Factory | None = None,
        rename: dict[str, str] | None = None,
        outputs: Count | None = None,
        workers: Natural = 0,
    ) -> None:
        self._source = source
        self._eval_source = eval_source
        self._rename = rename or {}
        self._outputs = outputs
        self._workers = workers

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.holdout": 0.0} if "eval_source" in arguments else {}

    def open(self, request: DataRequest) -> Dataset:
        examples = _one_set(self._source(), "data.source")
        fields = choose_fields(example_at(examples, 0), self._rename, request)
        classes = _classes(examples)
        outputs = self._outputs or getattr(examples, "outputs", len(classes) or None)
        source = UserSource(examples, fields)
        fingerprint = fingerprint_of(source)
        held = None
        if self._eval_source:
            if request.holdout or request.eval_path:
                raise RecipeError("data.eval_source: give it without holdout and eval_path.")
            held = UserSource(_one_set(self._eval_source(), "data.eval_source"), fields)
            fingerprint |= {f"held-out {k}": v for k, v in fingerprint_of(held).items()}
        check_fingerprint(source, fingerprint, request)
        schema = request.schema or fit_schema(source, outputs, request, fingerprint)
        if classes and not request.schema:
            schema = replace(schema, encoder={**schema.encoder, "classes": classes})
        data = replace(split_own(self, source, schema, request), workers=self._workers)
        if held is None:
            return data
        return replace(data, heldout=replace(held, schema=schema), is_heldout_apart=True)

    def read(self, path: str, schema: DataSchema) -> Source:
        examples = _one_set(self._source_at(path), "data.source")
        return UserSource(examples, schema.encoder["fields"], schema)

    def _source_at(self, path: str, **offered: object) -> Any:
        if not self._source.asks_for("path"):
            raise InputError(f"{path}: this run's data.source has no `path` to be given another.")
        return self._source(path=path, **offered)


def _one_set(examples: Any, key: str) -> Any:
    if isinstance(examples, Mapping):
        name = type(examples).__name__
        raise RecipeError(f"{key}: {name} has the parts {list(examples)}. Return one of them.")
    return indexable(examples, key)


def _classes(examples: Any) -> list[str]:
    """The names of the classes as torchvision's or Hugging Face's data sets declare them."""
    features = getattr(examples, "features", None)
    label = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(label, "names", getattr(examples, "classes", None))
    return list(map(str, names)) if isinstance(names, list | tuple) else []
