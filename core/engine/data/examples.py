"""`examples` data: anything with `__len__` and `__getitem__(int)`, such as a PyTorch data set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer.config.errors import InputError, RecipeError, TrainerError
from trainer.config.schema import Count, Natural
from trainer.core.engine.data.collating import choose_fields, collate
from trainer.core.engine.data.labels import IGNORED
from trainer.core.engine.data.plugin import (
    Checked,
    check_fingerprint,
    fingerprint_of,
    fit_schema,
    split_own,
)
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Factory,
    Source,
)


@dataclass(frozen=True)
class Collated:
    """A data set that gives one example at a time, as one that gives batches."""

    examples: Any
    fields: Mapping[str, str]
    outputs: int | None = None
    most_read = 2**13  # Each example is read on its own, perhaps from a file.

    @property
    def shown_as(self) -> str:
        return "The stream" if type(self.examples) is list else type(self.examples).__name__

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        numbers = indices.tolist()
        return collate([example_at(self.examples, n) for n in numbers], numbers, self.fields)


def example_at(examples: Any, number: int) -> Any:
    try:
        return examples[number]
    except TrainerError:
        raise
    except Exception as error:
        raise InputError(
            f"Example {number} of {type(examples).__name__} could not be read: {error!r}"
        ) from error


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
        examples = _made(self._source, "data.source")
        fields = choose_fields(example_at(examples, 0), self._rename, request)
        classes = _classes(examples)
        outputs = self._outputs or getattr(examples, "outputs", len(classes) or None)
        source = Collated(examples, fields, outputs)
        parts = {"": source}
        if self._eval_source:
            if request.holdout or request.eval_path:
                raise RecipeError("data.eval_source: give it without holdout and eval_path.")
            parts["held-out "] = Collated(_made(self._eval_source, "data.eval_source"), fields)
        fingerprint = {
            prefix + name: value
            for prefix, part in parts.items()
            for name, value in fingerprint_of(Checked(part)).items()
        }
        check_fingerprint(source, fingerprint, request)
        schema = request.schema or schema_of(source, request, fingerprint)
        if classes and not request.schema:
            schema = replace(schema, encoder={**schema.encoder, "classes": classes})
        data = replace(split_own(self, source, schema, request), workers=self._workers)
        if not self._eval_source:
            return data
        return replace(data, heldout=Checked(parts["held-out "], schema), is_heldout_apart=True)

    def read(self, path: str, schema: DataSchema) -> Source:
        if not self._source.asks_for("path"):
            raise InputError(f"{path}: this run's data.source has no `path` to be given another.")
        examples = _made(lambda: self._source(path=path), "data.source")
        return Checked(Collated(examples, schema.encoder["fields"]), schema)


def schema_of(source: Collated, request: DataRequest, fingerprint: dict[str, str]) -> DataSchema:
    """Only some labels are looked at, so any of the others may be the one that means "none"."""
    ignored = IGNORED if request.ignored_label is None else request.ignored_label
    schema = fit_schema(source, replace(request, ignored_label=ignored), fingerprint)
    return replace(schema, encoder={**schema.encoder, "fields": source.fields})


def _made(make: Callable[[], Any], key: str) -> Any:
    examples = make()
    name = type(examples).__name__
    if isinstance(examples, Mapping):
        raise RecipeError(f"{key}: {name} has the parts {list(examples)}. Return one of them.")
    if not (hasattr(examples, "__len__") and hasattr(examples, "__getitem__")):
        raise RecipeError(f'{key}: {name} lacks __len__ or __getitem__. Use data.kind = "stream".')
    if not len(examples):
        raise RecipeError(f"{key}: {name} has no examples.")
    return examples


def _classes(examples: Any) -> list[str]:
    """The names of the classes as torchvision's or Hugging Face's data sets declare them."""
    features = getattr(examples, "features", None)
    label = features.get("label") if isinstance(features, Mapping) else None
    names = getattr(label, "names", getattr(examples, "classes", None))
    return list(map(str, names)) if isinstance(names, list | tuple) else []
