"""Encoded data on disk, keyed by what it was made from and mapped into memory."""

import fcntl
import json
import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.errors import RunError
from trainer.config.places import cache_folder
from trainer.core.host import files, notices
from trainer.core.protocols.data import Arrays

# Raise this when a change to reading or encoding makes earlier entries wrong.
_VERSION = 2
_INDEX = "index.json"


def cached_json(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value of `compute`, which runs only if `key` is new."""
    return _entry(kind, key, lambda folder: {"value": compute(), "sizes": {}})[1]["value"]


def cached_arrays(
    kind: str, key: Any, produce: Callable[[], Iterable[Mapping[str, np.ndarray]]]
) -> Arrays:
    """Read-only maps of the arrays whose consecutive pieces `produce` yields, if `key` is new."""
    folder, index = _entry(kind, key, lambda folder: _write_arrays(folder, produce()))
    return {
        name: np.asarray(np.memmap(folder / name, form["dtype"], "r", shape=tuple(form["shape"])))
        if math.prod(form["shape"])
        else np.zeros(form["shape"], form["dtype"])
        for name, form in index["value"].items()
    }


def _write_arrays(folder: Path, pieces: Iterable[Mapping[str, np.ndarray]]) -> dict[str, Any]:
    forms: dict[str, Any] = {}
    with ExitStack() as stack:
        outputs = {}
        for piece in pieces:
            for name, array in piece.items():
                if name not in outputs:
                    outputs[name] = stack.enter_context((folder / name).open("wb"))
                    forms[name] = {"dtype": array.dtype.name, "shape": [0, *array.shape[1:]]}
                outputs[name].write(array.tobytes())
                forms[name]["shape"][0] += len(array)
    return {"value": forms, "sizes": {name: (folder / name).stat().st_size for name in forms}}


def _entry(kind: str, key: Any, fill: Callable[[Path], Any]) -> tuple[Path, Any]:
    name = files.sha256_text(json.dumps([_VERSION, key], sort_keys=True))[:32]
    folder = cache_folder() / "data" / f"{kind}-{name}"
    if index := _read_index(folder):
        notices.repeat(index.get("notices", ()))
        return folder, index
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Processes that want the same entry wait for the first, rather than all making it.
        with folder.with_suffix(".lock").open("a") as lock:
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _read_index(folder):
                _fill(folder, fill)
    except OSError as error:
        raise RunError(
            f"Could not write to the cache in {cache_folder()}: {files.reason(error)}. "
            "Free some space, or choose another folder with TRAINER_CACHE."
        ) from None
    return folder, _read_index(folder)


def _fill(folder: Path, fill: Callable[[Path], Any]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        with notices.recording() as said:
            index = fill(folder) | {"notices": said}
        files.sync_tree(folder)
        (folder / _INDEX).write_text(json.dumps(index))  # Last: it marks the entry as complete.
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _read_index(folder: Path) -> Any:
    """The entry's index, if it and the files that it lists are whole."""
    with suppress(OSError, ValueError):
        index = json.loads((folder / _INDEX).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in index["sizes"].items()):
            return index
    return None
