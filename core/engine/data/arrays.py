"""`arrays` data: an .npz file, or a folder of .npy files, which may be larger than memory."""

import hashlib
import os
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError, listing
from trainer.core.engine.data import inputs
from trainer.core.engine.data.cache import cached_arrays
from trainer.core.engine.data.hashing import Hashes, are_draws, hash_arrays
from trainer.core.engine.data.labels import CATEGORICAL, check_labels, with_labels
from trainer.core.engine.data.npy import load_npy
from trainer.core.engine.data.sources import (
    ArraySource,
    as_in_training,
    example_of,
    for_device,
)
from trainer.core.engine.data.splitting import split
from trainer.core.engine.host import files
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inputs,
    Source,
)
from trainer.core.engine.protocols.spec import DataSpec


@dataclass(frozen=True)
class _LargeArrays(ArraySource):
    """Reading all of them to hash their rows is worth doing only once."""

    def hashes(self) -> Hashes:
        content = inputs.Fingerprint.of(self.path, _files)

        def compute() -> list[Arrays]:
            return [{"hashes": hash_arrays(self, example_of(self))}]

        stored = cached_arrays("hashes", content, compute, content.check)
        return Hashes(stored["hashes"], are_draws(example_of(self)))


def _source(arrays: Arrays, path: str) -> ArraySource:
    is_large = not all(isinstance(array, np.ndarray) for array in arrays.values())
    return (_LargeArrays if is_large else ArraySource)(arrays, path)


class ArrayData:
    """Named arrays with one example along the first axis of each."""

    def __init__(self, path: str) -> None:
        self._path = path

    def open(self, request: DataRequest) -> Dataset:
        arrays, fingerprint = self._load(request)
        schema = request.schema or self._fit(arrays, request, fingerprint)
        return split(self, _source(arrays, self._path), schema, request)

    def _load(self, request: DataRequest) -> tuple[Arrays, Mapping[str, str]]:
        fingerprint = inputs.fingerprints(request, self._path, _files)
        arrays = load_arrays(self._path)
        fingerprint["data.path"].check()
        return arrays, fingerprint

    def read(self, path: str, schema: DataSchema) -> Source:
        arrays = as_in_training(load_arrays(path), schema.spec.example, path)
        if schema.encoder.get("label") in CATEGORICAL:
            check_labels(np.asarray(arrays["y"]), schema.spec, path)
        return _source(arrays, path)

    def _fit(
        self, arrays: Arrays, request: DataRequest, fingerprint: Mapping[str, str]
    ) -> DataSchema:
        example = example_of(ArraySource(arrays))
        ids = np.asarray(arrays["ids"]) if "ids" in arrays else None
        vocabularies = {}
        if ids is not None and ids.ndim == 2 and ids.dtype.kind in "iu":
            if ids.min() < 0 and request.label:
                raise InputError(f"{self._path}: 'ids' holds {ids.min()}; categories count from 0.")
            vocabularies = {str(i): int(most) + 1 for i, most in enumerate(ids.max(axis=0))}
        spec = DataSpec(example, None, vocabularies)
        if "y" in arrays:
            spec = with_labels(spec, np.asarray(arrays["y"]), request, self._path)
        return DataSchema(spec, fingerprint, {"label": request.label})


def held_in_memory(arrays: Mapping[str, Any]) -> type[ArrayData]:
    """The kind of data that has these arrays, which were given from Python."""

    class HeldArrays(ArrayData):
        def __init__(self, path: str = "data") -> None:
            super().__init__(path)

        def _load(self, request: DataRequest) -> tuple[Arrays, Mapping[str, str]]:
            held = _aligned({name: np.asarray(array) for name, array in arrays.items()}, "data")
            fingerprint = {name: _fingerprint(name, a) for name, a in held.items()}
            inputs.check_unchanged(request, fingerprint)
            return held, fingerprint

    return HeldArrays


def array_inputs(data: Any, schema: DataSchema) -> Inputs:
    """An array `x`, a dict of arrays or a path to them, as rows to predict."""
    example = schema.spec.example
    if not (wanted := {name: example[name] for name in ("x", "ids") if name in example}):
        raise InputError(
            f"To predict, trainer calls model(x), but this run's arrays are {listing(example)}. "
            "Call trainer.load(RUN).model from Python instead."
        )
    if isinstance(data, str | os.PathLike):
        data = load_arrays(os.fspath(data))
    given = data.items() if hasattr(data, "items") else [("x", data)]
    arrays = {name: np.asarray(array) for name, array in given}
    wanted |= {n: example[n] for n in arrays if n in example and n not in ("y", "weight")}
    has_rows = all(array.size for array in arrays.values())
    return Inputs(
        [({}, as_in_training(arrays, wanted, "The input"))] if has_rows else [], [], Counter()
    )


def load_arrays(path: str) -> Arrays:
    try:
        if Path(path).is_dir():
            arrays = {file.stem: load_npy(file) for file in _files(path)}
        else:
            file = _files(path)[0]
            if not zipfile.is_zipfile(file):
                raise ValueError("not an .npz file or a folder of .npy files")
            with np.load(file) as archive:
                arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: cannot be read as arrays: {files.reason(error)}.") from None
    return _aligned(arrays, path)


def _aligned(arrays: Arrays, path: str) -> Arrays:
    # Taking rows from an array in Fortran order would copy all of it each time.
    arrays = {
        name: np.array(a, order="C", copy=None) if isinstance(a, np.ndarray) else a
        for name, a in arrays.items()
    }
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        found = listing(f"{name} {array.shape}" for name, array in arrays.items()) or "no arrays"
        raise InputError(
            f"{path}: every array needs the same first axis, one entry for each example; "
            f"it has {found}."
        )
    return arrays


def _fingerprint(name: str, array: np.ndarray) -> str:
    digest = hashlib.sha256(for_device(name, array).data).hexdigest()[:32]
    return f"{array.dtype}{list(array.shape)} with SHA-256 {digest}"


def _files(path: str) -> list[Path]:
    if Path(path).is_dir():
        return inputs.expand(f"{path}/*.npy")
    if len(found := inputs.expand(path)) > 1:
        raise InputError(f"{path}: arrays data is one .npz file or one folder, not several.")
    return found
