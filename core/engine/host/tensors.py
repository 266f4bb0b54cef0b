"""Safetensors files."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy as np
import safetensors.numpy

from trainer.config.errors import InputError, RunError
from trainer.core.engine.host import files


@dataclass(frozen=True)
class Tensor:
    """An array that stays on disk until NumPy is asked for it, and is not kept afterwards."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)

    def astype(self, dtype: Any, copy: bool = False) -> "Tensor":
        return Tensor(self.shape, lambda: np.asarray(self, dtype))

    @property
    def T(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda: self.read().T)


def open_safetensors(path: Path) -> dict[str, Any]:
    """The file's arrays, each as a Tensor."""

    def read(name: str) -> np.ndarray:
        with _opened(path) as file:  # Anew each time, so that its pages do not pile up in memory.
            return file.get_tensor(name)

    with _opened(path) as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    return {name: Tensor(shape, partial(read, name)) for name, shape in shapes.items()}


def metadata_of(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        cause = files.reason(error) if path.exists() else "no such file"
        raise InputError(f"{path}: cannot be read as safetensors: {cause}.") from None


def write_safetensors(path: Path, weights: Mapping[str, np.ndarray], /, **metadata: str) -> None:
    contiguous = {name: np.array(array, order="C", copy=None) for name, array in weights.items()}
    with files.replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # The library puts a file of mode 0600 in this one's place.
        try:
            safetensors.numpy.save_file(contiguous, draft, metadata)
            draft.chmod(mode)
        except safetensors.SafetensorError as error:
            raise RunError(f"Could not write {path}: {files.reason(error)}.") from None
