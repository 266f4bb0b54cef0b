"""A large .npy file, read a row at a time.

It is not mapped into memory, because a process that maps a file is killed if the file shrinks.
"""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.data.inputs import stamp

_SMALL = 256 * 2**20


def load_npy(path: Path) -> Any:
    """The array itself if it is small, or else a stand-in with `shape`, `dtype` and `take`."""
    header = np.load(path, mmap_mode="r")
    in_rows = header.nbytes > _SMALL and header.flags.c_contiguous
    return RowsOnDisk(path, header) if in_rows else np.load(path)


class RowsOnDisk:
    def __init__(self, path: Path, header: np.memmap) -> None:
        self.shape = header.shape
        self.dtype = header.dtype
        self.ndim = header.ndim
        self._path = path
        self._start = header.offset
        self._row = header.strides[0]
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._written()

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *conversion: Any, **more: Any) -> np.ndarray:
        return np.load(self._path)

    def take(self, indices: np.ndarray, axis: int) -> np.ndarray:
        places = (self._start + indices.ravel().astype(np.int64) * self._row).tolist()
        content = b"".join([os.pread(self._descriptor, self._row, place) for place in places])
        if self._written() != self._stamp:
            raise InputError(
                f"{self._path} was rewritten while it was in use. Put it back as it was."
            )
        return np.frombuffer(content, self.dtype).reshape(*indices.shape, *self.shape[1:])

    def _written(self) -> list[int]:
        # Without the last, which also changes when the file is only renamed or unlinked.
        return stamp(os.fstat(self._descriptor))[:-1]
