"""Single examples, as PyTorch, Hugging Face and Grain give them, made into batches of arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.config.errors import InputError, RecipeError, TrainerError, listing
from trainer.core.engine.data.sources import for_device
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import Arrays, DataRequest

_LABELS = ("y", "label", "labels", "target")


def example_at(examples: Any, number: int) -> Any:
    try:
        return examples[number]
    except TrainerError:
        raise
    except Exception as error:
        raise InputError(
            f"Example {number} of {type(examples).__name__} could not be read: {error!r}"
        ) from error


def fields_of(example: Any) -> Mapping[str, Any]:
    if isinstance(example, Mapping):
        return example
    if isinstance(example, tuple | list) and len(example) == 2:
        return {"x": example[0], "y": example[1]}
    if isinstance(example, tuple | list) and len(example) != 1:
        raise InputError(f"An example has {len(example)} parts. Give it as a dict, or as a pair.")
    return {"x": example[0] if isinstance(example, tuple | list) else example}


def choose_fields(example: Any, rename: Mapping[str, str], request: DataRequest) -> dict[str, str]:
    """For each array of a batch, the field that it comes from. Only numbers are taken."""
    if request.schema:
        return request.schema.encoder["fields"]
    fields = fields_of(example)
    if absent := [name for name in rename if name not in fields]:
        raise RecipeError(f"data.rename: an example has no {absent[0]!r}, only {listing(fields)}.")
    numeric = [name for name, value in fields.items() if _is_numeric(value)]
    if not numeric:
        raise RecipeError(
            f"data.source: none of an example's fields holds numbers: {listing(fields)}."
        )
    if others := [name for name in fields if name not in numeric]:
        notices.say(f"Leaving out the fields that are not arrays of numbers: {listing(others)}.")
    labels = [n for n in numeric if n in _LABELS]
    inputs = [n for n in numeric if n not in _LABELS]
    if request.scale_label and not rename and len(labels) == len(inputs) == 1:  # A built-in task.
        return {"x": inputs[0], "y": labels[0]}
    return {rename.get(name, name): name for name in numeric}


def collate(examples: Sequence[Any], numbers: Sequence[int], fields: Mapping[str, str]) -> Arrays:
    """The examples stacked. `numbers` serve to name one that does not fit."""
    columns: dict[str, list[np.ndarray]] = {name: [] for name in fields}
    for number, example in zip(numbers, map(fields_of, examples), strict=True):
        for name, field in fields.items():
            if not _is_numeric(example.get(field)):
                found = f"is {example[field]!r:.60}" if field in example else "is missing"
                raise InputError(f"Example {number}: its {field!r} {found}, but must hold numbers.")
            columns[name].append(array := np.asarray(example[field]))
            if array.shape != columns[name][0].shape:
                raise InputError(
                    f"Example {number}: its {field!r} has shape {array.shape}, but that of example "
                    f"{numbers[0]} has {columns[name][0].shape}. Pad or resize them to one shape."
                )
    return {name: for_device(name, np.stack(arrays)) for name, arrays in columns.items()}


def _is_numeric(value: Any) -> bool:
    try:
        return np.asarray(value).dtype.kind not in "USOMm"
    except (ValueError, TypeError):
        return False
