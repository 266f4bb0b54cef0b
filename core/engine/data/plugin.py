"""A user's own batches or single examples, checked, split and shuffled like built-in data."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, RecipeError
from trainer.core.engine.data import inputs
from trainer.core.engine.data.cache import cached_arrays
from trainer.core.engine.data.collating import collate, example_at
from trainer.core.engine.data.hashing import (
    MOST_READ,
    Hashes,
    are_draws,
    hash_arrays,
    hash_text,
    hashes_of_places,
    is_small,
)
from trainer.core.engine.data.labels import CATEGORICAL, IGNORED, check_labels, with_labels
from trainer.core.engine.data.seeding import random_state, seed_for, seeded
from trainer.core.engine.data.sources import check_example, example_of, for_device
from trainer.core.engine.data.splitting import split
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    ReadsFiles,
    Source,
)
from trainer.core.engine.protocols.spec import DataSpec

_LABEL_SAMPLE = 4096
_PROBE = 8
_MOST_READ_SINGLY = 2**13  # Each may come from a file.
UNSTEADY = "different at each read"


@dataclass(frozen=True)
class UserSource:
    """A user's data set as a Source. It is read a batch at a time, whatever the size of a chunk.

    Attributes:
        fields: If it gives one example at a time, the field that each array comes from. Otherwise
            it takes an array of indices, and gives a batch.
        key: That of its hashes in the cache, so that a resume need not read it.
    """

    own: Any
    fields: Mapping[str, str] | None = None
    schema: DataSchema | None = None
    key: str | None = None

    def __str__(self) -> str:
        return "The stream" if type(self.own) is list else type(self.own).__name__

    def declared(self, name: str, default: Any) -> Any:
        """An attribute that a source of batches may have. A data set's may mean anything."""
        return default if self.fields else getattr(self.own, name, default)

    def __len__(self) -> int:
        return len(self.own)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        if indices.ndim == 1:
            return self._batch(indices, 0)
        batches = [self._batch(row, number) for number, row in enumerate(indices)]
        return {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}

    def hashes(self) -> Hashes:
        assert self.schema is not None
        example = self.schema.spec.example
        is_quick = len(self) <= (_MOST_READ_SINGLY if self.fields else MOST_READ)
        if self.is_random or not (is_quick and is_small(len(self), example)):
            return hashes_of_places(len(self), hash_text(str(fingerprint_of(self))))

        def read() -> list[Arrays]:
            return [{"hashes": hash_arrays(self, example)}]

        arrays = cached_arrays("hashes", self.key, read, lambda: None) if self.key else read()[0]
        return Hashes(arrays["hashes"], are_draws(example))

    @cached_property
    def is_random(self) -> bool:
        with seeded(self.own, 0):
            before = random_state(self.own)
            self._read(np.arange(max(len(self) - _PROBE, 0), len(self)))
            return random_state(self.own) != before

    def _read(self, indices: np.ndarray) -> Any:
        if not self.fields:
            return self.own[indices]
        numbers = indices.tolist()
        return collate([example_at(self.own, n) for n in numbers], numbers, self.fields)

    def _batch(self, indices: np.ndarray, number: int) -> Arrays:
        with seeded(self.own, seed_for(indices, number)) if self.is_random else nullcontext():
            batch = self._read(indices)
        where = str(self)
        if not isinstance(batch, Mapping) or not batch:
            raise InputError(f"{where} must return a dict of arrays, not {type(batch).__name__}.")
        arrays = {name: for_device(name, np.asarray(array)) for name, array in batch.items()}
        for name, array in arrays.items():
            if array.shape[:1] != indices.shape:
                raise InputError(
                    f"{where} was given {len(indices)} indices but returned {name!r} in shape "
                    f"{array.shape}. Its first axis must have one entry for each index."
                )
        return conformed(arrays, self.schema, where, indices) if self.schema else arrays


def conformed(arrays: Arrays, schema: DataSchema, where: str, numbers: np.ndarray) -> Arrays:
    """A batch of the examples with these `numbers`, checked to be like those that were fitted."""
    spec = schema.spec
    found = {name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in arrays.items()}
    check_example(found, spec.example, f"{where}, at example {numbers[0]}")
    if schema.encoder.get("label") in CATEGORICAL and spec.outputs:
        check_labels(arrays["y"], spec, f"{where} (which may set `outputs`)", numbers)
    return {name: arrays[name].astype(a.dtype, copy=False) for name, a in spec.example.items()}


class PluginData:
    """Wraps `make`, which builds the user's source and may be given another `path`."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def open(self, request: DataRequest) -> Dataset:
        source = UserSource(indexable(self._make(), "data.kind"))
        fingerprint = fingerprint_of(source)
        check_fingerprint(source, fingerprint, request)
        outputs = source.declared("outputs", None)
        schema = request.schema or fit_schema(source, outputs, request, fingerprint)
        return split_own(self, source, schema, request)

    def read(self, path: str, schema: DataSchema) -> Source:
        return UserSource(indexable(self._make(path=path), "data.kind"), schema=schema)


def indexable(own: Any, key: str) -> Any:
    name = type(own).__name__
    if not (hasattr(own, "__len__") and hasattr(own, "__getitem__")):
        raise RecipeError(f'{key}: {name} lacks __len__ or __getitem__. Use data.kind = "stream".')
    if not len(own):
        raise RecipeError(f"{key}: {name} has no examples.")
    return own


def split_own(
    kind: ReadsFiles, source: UserSource, schema: DataSchema, request: DataRequest
) -> Dataset:
    if request.ancestors and not request.schema:
        values = replace(source, schema=schema).hashes().values
        key = hashlib.sha256(values.tobytes()).hexdigest()
        cached_arrays("hashes", key, lambda: [{"hashes": values}], lambda: None)
        schema = replace(schema, encoder={**schema.encoder, "contents": key})
    source = replace(source, schema=schema, key=schema.encoder.get("contents"))
    return split(kind, source, schema, request)


def fingerprint_of(source: UserSource) -> dict[str, str]:
    """The length and the last few examples; reading them all could take as long as training."""
    last = np.arange(max(len(source) - _PROBE, 0), len(source))
    probes = [source[last] for _ in range(2)]
    hashes = {
        hashlib.sha256(b"".join(probe[name].tobytes() for name in sorted(probe))).hexdigest()[:32]
        for probe in probes
    }
    forms = (f"{name} {a.dtype}{list(a.shape[1:])}" for name, a in sorted(probes[0].items()))
    return {
        "examples": f"{len(source):,}",
        "arrays": ", ".join(forms),
        "last examples": f"SHA-256 {hashes.pop()}" if len(hashes) == 1 else UNSTEADY,
        "fingerprint": str(source.declared("fingerprint", "not given")),
    }


def check_fingerprint(
    source: UserSource, fingerprint: Mapping[str, str], request: DataRequest
) -> None:
    was = request.schema.fingerprint if request.schema else {}
    unknown = {name: value for name, value in was.items() if value == UNSTEADY}
    inputs.check_unchanged(request, {**fingerprint, **unknown})
    if UNSTEADY in fingerprint.values():
        notices.warn(
            f"The data source {source} draws from a generator that trainer cannot seed, "
            "so a resumed run will get other random transforms than an unbroken one. Draw from "
            "np.random or a generator that the source holds, or use [[augment]]."
        )


def fit_schema(
    source: UserSource, outputs: int | None, request: DataRequest, fingerprint: dict[str, str]
) -> DataSchema:
    encoder: dict[str, Any] = {"label": request.label}
    if source.fields:
        encoder["fields"] = source.fields
        if request.ignored_label is None:  # A label that is not looked at may mean "none".
            request = replace(request, ignored_label=IGNORED)
    example = example_of(source, len(source) - 1)
    spec = DataSpec(example, outputs and int(outputs), dict(source.declared("vocabularies", {})))
    if "y" in example and (outputs is None or request.label in CATEGORICAL):
        counts_classes = request.label in CATEGORICAL or (
            request.label is None and example["y"].dtype.kind in "iub"
        )
        most = _LABEL_SAMPLE if outputs is None else _PROBE * 8
        count = min(most, len(source)) if counts_classes else 1
        sample = np.linspace(len(source) - 1, 0, count).astype(np.int64)
        labels = [source[part]["y"] for part in np.array_split(sample, -(-count // 128))]
        spec = with_labels(spec, np.concatenate(labels), request, str(source), sample)
    return DataSchema(spec, fingerprint, encoder)
