"""Safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import jax.numpy  # noqa: F401  It teaches NumPy the name "bfloat16".
import numpy as np
import safetensors.numpy

from trainer.config.errors import InputError, RunError
from trainer.core.host import files


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        cause = files.reason(error) if path.exists() else "no such file"
        raise InputError(f"{path}: cannot be read as safetensors: {cause}.") from None


def write_safetensors(path: Path, weights: Mapping[str, np.ndarray], /, **metadata: str) -> None:
    contiguous = {name: np.array(array, order="C", copy=None) for name, array in weights.items()}
    with files.replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # The library puts a file of mode 0600 in this one's place.
        try:
            safetensors.numpy.save_file(contiguous, partial, metadata)
            partial.chmod(mode)
        except safetensors.SafetensorError as error:
            raise RunError(f"Could not write {path}: {files.reason(error)}.") from None
