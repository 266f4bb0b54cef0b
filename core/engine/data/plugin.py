"""A user's own data source, checked, split and shuffled like the built-in ones."""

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
from trainer.core.engine.data.hashing import (
    MOST_READ,
    Hashes,
    are_draws,
    hash_arrays,
    hash_text,
    hashes_of_places,
    is_small,
)
from trainer.core.engine.data.labels import CATEGORICAL, check_labels, with_labels
from trainer.core.engine.data.seeding import random_state, seed_for, seeded
from trainer.core.engine.data.sources import (
    check_example,
    example_of,
    for_device,
)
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
UNSTEADY = "different at each read"


@dataclass(frozen=True)
class Checked:
    """Calls a user's source one batch at a time, however the batches are grouped into chunks."""

    source: Any
    schema: DataSchema | None = None
    key: str | None = None  # That of its hashes in the cache, so that a resume need not read it.

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        if indices.ndim == 1:
            return self._batch(indices, 0)
        batches = [self._batch(row, number) for number, row in enumerate(indices)]
        return {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}

    def hashes(self) -> Hashes:
        assert self.schema is not None
        example = self.schema.spec.example
        is_quick = len(self) <= getattr(self.source, "most_read", MOST_READ)
        if self.is_random or not (is_quick and is_small(len(self), example)):
            return hashes_of_places(len(self), hash_text(str(fingerprint_of(self))))

        def read() -> list[Arrays]:
            return [{"hashes": hash_arrays(self, example)}]

        arrays = cached_arrays("hashes", self.key, read, lambda: None) if self.key else read()[0]
        return Hashes(arrays["hashes"], are_draws(example))

    @cached_property
    def is_random(self) -> bool:
        holder = getattr(self.source, "examples", self.source)
        with seeded(holder, 0):
            before = random_state(holder)
            self.source[np.arange(max(len(self) - _PROBE, 0), len(self))]
            return random_state(holder) != before

    def _batch(self, indices: np.ndarray, number: int) -> Arrays:
        holder = getattr(self.source, "examples", self.source)
        with seeded(holder, seed_for(indices, number)) if self.is_random else nullcontext():
            batch = self.source[indices]
        where = name_of(self.source)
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
        source = self._source()
        fingerprint = fingerprint_of(Checked(source))
        check_fingerprint(source, fingerprint, request)
        schema = request.schema or fit_schema(source, request, fingerprint)
        return split_own(self, source, schema, request)

    def read(self, path: str, schema: DataSchema) -> Source:
        return Checked(self._source(path=path), schema)

    def _source(self, **changes: str) -> Any:
        source = self._make(**changes)
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise RecipeError(
                f"data.kind: a data source needs __len__ and __getitem__, which "
                f"{type(source).__name__} lacks."
            )
        if not len(source):
            raise RecipeError(f"data.kind: {type(source).__name__} has no examples.")
        return source


def split_own(kind: ReadsFiles, source: Any, schema: DataSchema, request: DataRequest) -> Dataset:
    if request.ancestors and not request.schema:
        values = Checked(source, schema).hashes().values
        key = hashlib.sha256(values.tobytes()).hexdigest()
        cached_arrays("hashes", key, lambda: [{"hashes": values}], lambda: None)
        schema = replace(schema, encoder={**schema.encoder, "contents": key})
    return split(kind, Checked(source, schema, schema.encoder.get("contents")), schema, request)


def fingerprint_of(source: Checked) -> dict[str, str]:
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
        "fingerprint": str(getattr(source.source, "fingerprint", "not given")),
    }


def check_fingerprint(source: Any, fingerprint: Mapping[str, str], request: DataRequest) -> None:
    was = request.schema.fingerprint if request.schema else {}
    unknown = {name: value for name, value in was.items() if value == UNSTEADY}
    inputs.check_unchanged(request, {**fingerprint, **unknown})
    if UNSTEADY in fingerprint.values():
        notices.warn(
            f"The data source {name_of(source)} draws from a generator that trainer cannot seed, "
            "so a resumed run will get other random transforms than an unbroken one. Draw from "
            "np.random or a generator that the source holds, or use [[augment]]."
        )


def fit_schema(source: Any, request: DataRequest, fingerprint: dict[str, str]) -> DataSchema:
    checked = Checked(source)
    example = example_of(checked, len(source) - 1)
    outputs = getattr(source, "outputs", None)
    spec = DataSpec(example, outputs and int(outputs), dict(getattr(source, "vocabularies", {})))
    if "y" in example and (outputs is None or request.label in CATEGORICAL):
        counts_classes = request.label in CATEGORICAL or (
            request.label is None and example["y"].dtype.kind in "iub"
        )
        most = _LABEL_SAMPLE if outputs is None else _PROBE * 8
        count = min(most, len(source)) if counts_classes else 1
        sample = np.linspace(len(source) - 1, 0, count).astype(np.int64)
        labels = [checked[part]["y"] for part in np.array_split(sample, -(-count // 128))]
        spec = with_labels(spec, np.concatenate(labels), request, name_of(source), sample)
    return DataSchema(spec, fingerprint, {"label": request.label})


def name_of(source: Any) -> str:
    return getattr(source, "shown_as", type(source).__name__)
