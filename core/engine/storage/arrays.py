"""Named arrays to and from disk. Only this module imports Orbax, and it does so late."""

import hashlib
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.places import absolute
from trainer.core.engine.host.memory import host_memory
from trainer.core.engine.storage import shards
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.store import Store

_FOLDER = "arrays"
_LARGE = 64 * 2**20
_INDEX = "manifest.ocdbt"
# Orbax takes a path for a glob, and TensorStore gives other characters a meaning or refuses them.
_PLAIN = re.compile(r"(/[\w,=+-][\w.,=+-]*|/\.\w+)+", re.ASCII)


def describe(arrays: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The shape and dtype with which each array is stored."""
    shapes = {name: jax.eval_shape(plain, a) if _is_key(a) else a for name, a in arrays.items()}
    return {name: {"shape": list(a.shape), "dtype": a.dtype.name} for name, a in shapes.items()}


def import_orbax() -> None:
    import orbax.checkpoint  # noqa: F401


def start_writing(
    folder: Store, arrays: Mapping[str, jax.Array], timeout: float, waits: bool = False
) -> Callable[[], None]:
    """Copy the arrays off the devices and start to write them. Returns the wait for the end.

    A failure to write is raised only by that wait. A caller that `waits` at once needs no copy.
    """
    import orbax.checkpoint as ocp

    stored = {name: plain(array) for name, array in arrays.items() if array.size}
    sizes = [array.nbytes for array in stored.values()]
    room = host_memory() // 4
    # A state that is large beside the host's memory leaves the devices in parts. The run waits.
    in_parts: dict[str, Any] = {}
    if sum(sizes) / jax.process_count() > room:
        limit = math.ceil(max(room, *sizes) / 1e9)
        in_parts = {
            "save_device_host_concurrent_gb": limit,
            "is_prioritized_key_fn": lambda _: False,
        }
    # Weights hardly compress, and trying takes longer than writing them.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, **in_parts)
    options = ocp.options.AsyncOptions(timeout_secs=int(timeout))
    checkpointer = ocp.AsyncCheckpointer(handler, async_options=options)
    if jax.default_backend() == "cpu" and sum(sizes) > _LARGE and not (waits or in_parts):
        # Orbax would hold these very buffers, and the next step would have to copy them while the
        # writers compete with it for the cores. Copying first is several times as quick.
        stored = jax.block_until_ready(jax.device_put(stored, may_alias=False))
    with ExitStack() as held:
        path = held.enter_context(_plainly(folder.local()))
        checkpointer.save(path / _FOLDER, args=ocp.args.PyTreeSave(stored))
        held.callback(checkpointer.close)
        if in_parts:
            checkpointer.wait_until_finished()
        return held.pop_all().close


def check_opens(checkpoint: Checkpoint) -> None:
    """Read a new checkpoint's smallest array, which needs Orbax's index of them all."""
    if shards.SHARDS in checkpoint.manifest:
        return
    if not (checkpoint.folder / _FOLDER / _INDEX).is_file():
        raise OSError("Orbax wrote no index of the arrays")
    elsewhere = checkpoint.frozen.arrays if checkpoint.frozen else ()
    sizes = {
        n: _bytes(form)
        for n, form in checkpoint.arrays.items()
        if _bytes(form) and n not in elsewhere
    }
    read(checkpoint, [min(sizes, key=lambda name: sizes[name])])


def restore(
    checkpoint: Checkpoint, like: Mapping[str, jax.ShapeDtypeStruct]
) -> dict[str, jax.Array]:
    """The arrays named in `like`, each on the devices that its sharding gives."""
    arrays = _read(checkpoint, {name: a.sharding for name, a in like.items() if a.size})
    for name, array in like.items():
        if not array.size:
            arrays[name] = jnp.zeros(array.shape, array.dtype, device=array.sharding)
        elif _is_key(array):
            arrays[name] = jax.random.wrap_key_data(arrays[name])
    return arrays


def read(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, np.ndarray]:
    """The named arrays in host memory."""
    stored = {name: checkpoint.arrays[name] for name in names}
    empty = {n: np.zeros(a["shape"], a["dtype"]) for n, a in stored.items() if 0 in a["shape"]}
    return _read(checkpoint, {name: None for name in stored if name not in empty}) | empty


def digest(checkpoint: Checkpoint, only: Iterable[str] | None = None) -> str:
    """A hash of the names, forms and values of all the arrays, whatever their layout on disk."""
    names = sorted(only or checkpoint.arrays)
    ends = dict(zip(names, accumulate(_bytes(checkpoint.arrays[n]) for n in names), strict=True))
    parts = groupby(names, lambda name: ends[name] // _LARGE)  # A few in memory at a time.
    return digest_of(read(checkpoint, some) for _, some in parts)


def digest_of(parts: Iterable[Mapping[str, Any]]) -> str:
    """The same for arrays that are not stored. The parts come in the order of their names."""
    total = hashlib.sha256()
    for part in parts:
        for name, array in sorted(part.items()):
            total.update(f"{name} {array.dtype.name} {array.shape}\n".encode())
            # Through a copy, as JAX would keep the host's view of the array itself.
            values = np.ascontiguousarray(array.copy() if isinstance(array, jax.Array) else array)
            total.update(values.reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def _bytes(form: Mapping[str, Any]) -> int:
    return math.prod(form["shape"]) * jnp.dtype(form["dtype"]).itemsize


def _read(checkpoint: Checkpoint, wanted: dict[str, Any]) -> dict[str, Any]:
    """`wanted` has each array's sharding, or None for the host."""
    if (frozen := checkpoint.frozen) and (shared := wanted.keys() & frozen.arrays):
        own = {name: how for name, how in wanted.items() if name not in shared}
        return _read(frozen, {name: wanted[name] for name in sorted(shared)}) | _read(
            checkpoint, own
        )
    if not wanted:
        return {}
    if shards.SHARDS in checkpoint.manifest:
        return shards.read(checkpoint, wanted)
    import orbax.checkpoint as ocp
    from etils import epath

    for name in checkpoint.manifest["files"]:
        checkpoint.fetch(name)
    on_host = ocp.RestoreArgs(restore_type=np.ndarray)
    how = {n: ocp.ArrayRestoreArgs(sharding=s) if s else on_host for n, s in wanted.items()}
    request = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), how, partial_restore=True)
    # The handler itself, as the checkpointer around it would wait for other processes to read too.
    handler = ocp.PyTreeCheckpointHandler()
    folder = (checkpoint.folder / _FOLDER).local()
    is_indexed = f"{_FOLDER}/{_INDEX}" in checkpoint.manifest["files"]
    with _plainly(folder) if is_indexed else _indexed(folder, handler) as path:
        return dict(handler.restore(epath.Path(path), args=request))


@contextmanager
def _plainly(folder: Path) -> Iterator[Path]:
    """The folder under a name that Orbax takes literally: its own, or else that of a link to it."""
    if _PLAIN.fullmatch(str(folder := absolute(folder))) and "__lock" not in str(folder):
        yield folder
        return
    with _scratch() as scratch:
        (link := Path(scratch, folder.name)).symlink_to(folder)
        yield link


@contextmanager
def _indexed(folder: Path, handler: Any) -> Iterator[Path]:
    """A view, with the index added, of arrays that were saved under a name such as `a[1]`."""
    with _scratch() as scratch:
        for entry in folder.iterdir():
            if entry.name.startswith("ocdbt.process_"):
                Path(scratch, entry.name).symlink_to(absolute(entry))
            else:
                (shutil.copytree if entry.is_dir() else shutil.copy)(
                    entry, Path(scratch, entry.name)
                )
        from etils import epath

        handler.finalize(epath.Path(scratch))
        yield Path(scratch)


def _scratch() -> "tempfile.TemporaryDirectory[str]":
    usual = tempfile.gettempdir()
    return tempfile.TemporaryDirectory(
        prefix="trainer-", dir=usual if _PLAIN.fullmatch(usual) else "/tmp"
    )


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def plain(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if _is_key(array) else array
