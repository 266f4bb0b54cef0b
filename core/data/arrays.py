"""`arrays` data: an .npz file, or a folder of .npy files, which are mapped and not loaded."""

import zipfile
from pathlib import Path

import numpy as np

from trainer.config.errors import InputError, listing
from trainer.core import files
from trainer.core.data import inputs
from trainer.core.data.request import Request
from trainer.core.data.sources import (
    ArraySource,
    as_in_training,
    check_classes,
    count_outputs,
    example_of,
)
from trainer.core.source import Arrays, Dataset, Fitted, Source
from trainer.core.spec import DataSpec


class ArrayData:
    """Named arrays with one example along the first axis of each."""

    def __init__(self, path: str) -> None:
        self._path = path

    def open(self, request: Request) -> Dataset:
        fingerprint = request.fingerprint(self._path, _files)
        arrays = load_arrays(self._path)
        fitted = request.fitted or self._fit(arrays, request, fingerprint)
        return request.dataset(self, ArraySource(arrays), fitted)

    def read(self, path: str, fitted: Fitted) -> Source:
        arrays = as_in_training(load_arrays(path), fitted.spec.example, path)
        if fitted.encoder.get("label") == "classes":
            check_classes(arrays["y"], fitted.spec.outputs or 0, path)
        return ArraySource(arrays)

    def _fit(self, arrays: Arrays, request: Request, fingerprint: dict[str, str]) -> Fitted:
        example = example_of(ArraySource(arrays))
        outputs = count_outputs(arrays["y"], request.label, self._path) if "y" in arrays else None
        ids = arrays.get("ids")
        vocabularies = {}
        if ids is not None and ids.ndim == 2 and ids.dtype.kind in "iu":
            if ids.min() < 0 and request.label:
                raise InputError(f"{self._path}: 'ids' holds {ids.min()}; categories count from 0.")
            vocabularies = {str(i): int(most) + 1 for i, most in enumerate(ids.max(axis=0))}
        return Fitted(
            DataSpec(example, outputs, vocabularies), fingerprint, {"label": request.label}
        )


def load_arrays(path: str) -> Arrays:
    try:
        if Path(path).is_dir():
            arrays = {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in _files(path)}
        else:
            file = _files(path)[0]
            if not zipfile.is_zipfile(file):
                raise ValueError("not an .npz file or a folder of .npy files")
            with np.load(file) as archive:
                arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: cannot be read as arrays: {files.reason(error)}.") from None
    # Taking rows from an array in Fortran order would copy all of it each time.
    arrays = {name: np.array(array, order="C", copy=None) for name, array in arrays.items()}
    lengths = {array.shape[:1] for array in arrays.values()}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        found = listing(f"{name} {array.shape}" for name, array in arrays.items()) or "no arrays"
        raise InputError(
            f"{path}: every array needs the same first axis, one entry for each example; "
            f"it has {found}."
        )
    return arrays


def _files(path: str) -> list[Path]:
    if Path(path).is_dir():
        return inputs.expand(f"{path}/*.npy")
    if len(found := inputs.expand(path)) > 1:
        raise InputError(f"{path}: arrays data is one .npz file or one folder, not several.")
    return found
