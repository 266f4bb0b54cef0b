"""A state as safetensors files that each process writes alone, for a run in a bucket.

Orbax needs a folder that all processes share, and packs the weights and the optimizer's state into
the same files. Here a manifest's `shards` say which part of which array each file holds.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from trainer.core.engine.host.memory import host_memory
from trainer.core.engine.host.tensors import open_safetensors
from trainer.core.engine.storage.checkpoint import Checkpoint

Box = list[list[int]]  # The start and end along each axis.
Contents = dict[str, list[tuple[str, Box]]]  # For each file, its pieces in order.

SHARDS = "shards"
_FILE_BYTES = 128 * 2**20
_AT_ONCE = 4


def start_writing(folder: Path, arrays: Mapping[str, jax.Array]) -> Callable[[], Contents]:
    """Copy this process's own pieces off the devices. Returns what writes them."""
    parts = dict(_files(arrays))
    contents = {name: [(n, box) for n, box, _ in pieces] for name, pieces in parts.items()}
    size = sum(data.nbytes for pieces in parts.values() for _, _, data in pieces)
    if size > host_memory() // 4:  # It leaves a file at a time, and the run waits.
        for name in list(parts):
            _write(folder / name, [data for _, _, data in parts.pop(name)])
    owned = {name: [data for _, _, data in pieces] for name, pieces in parts.items()}
    if jax.default_backend() == "cpu":  # The next step will write into these very buffers.
        copies = jax.block_until_ready(jax.device_put(owned, may_alias=False))
    else:
        copies = jax.device_get(owned)

    def write() -> Contents:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda name: _write(folder / name, copies.pop(name)), list(copies)))
        return contents

    return write


def _files(arrays: Mapping[str, jax.Array]) -> Iterator[tuple[str, list[tuple[str, Box, Any]]]]:
    sections = defaultdict(list)
    for name, array in sorted(arrays.items()):
        section = "-".join(name.split("/")[: 1 + name.startswith("targets/")])
        for shard in array.addressable_shards:
            if shard.replica_id == 0 and shard.data.size:
                piece = name, _box(shard.index, array.shape), shard.data
                sections[section if "/" in name else "model"].append(piece)
    for section, pieces in sections.items():
        ends = accumulate(data.nbytes for _, _, data in pieces)
        for _, some in groupby(zip(ends, pieces, strict=True), lambda p: p[0] // _FILE_BYTES):
            # No writer ever replaces a file of another's, however late it comes.
            name = f"{section}-{jax.process_index()}-{os.urandom(6).hex()}.safetensors"
            yield f"{SHARDS}/{name}", [piece for _, piece in some]


def _write(path: Path, pieces: list[Any]) -> None:
    """As bytes, so that every dtype of JAX's can be stored."""
    flat = (np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for piece in pieces)
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file({str(n): each for n, each in enumerate(flat)}, path)


def read(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Each array on the devices of its sharding or, given None, on the host.

    Only the files that hold a part which this process needs are fetched.
    """
    pieces = defaultdict(list)
    for file, contents in checkpoint.manifest[SHARDS].items():
        for number, (name, box) in enumerate(contents):
            pieces[name].append((file, str(number), box))
    needed = set()
    for name, sharding in wanted.items():
        shape = tuple(checkpoint.arrays[name]["shape"])
        parts = sharding.addressable_devices_indices_map(shape).values() if sharding else [()]
        boxes = [_box(index, shape) for index in parts]
        needed |= {f for f, _, box in pieces[name] if any(_meet(box, own) for own in boxes)}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        paths = dict(zip(needed, pool.map(checkpoint.fetch, needed), strict=True))
    opened = {file: open_safetensors(path) for file, path in paths.items()}

    def part_of(name: str, index: tuple[slice, ...]) -> np.ndarray:
        form = checkpoint.arrays[name]
        own = _box(index, form["shape"])
        part = np.empty([end - start for start, end in own], jnp.dtype(form["dtype"]))
        for file, number, box in pieces[name]:
            if _meet(box, own):
                piece = opened[file][number].read().view(part.dtype)
                piece = piece.reshape([end - start for start, end in box])
                part[_within(own, box)] = piece[_within(box, own)]
        return part

    return {
        name: jax.make_array_from_callback(
            tuple(checkpoint.arrays[name]["shape"]), sharding, partial(part_of, name)
        )
        if sharding
        else part_of(name, ())
        for name, sharding in wanted.items()
    }


def _box(index: Any, shape: Any) -> Box:
    cuts = [*index, *[slice(None)] * (len(shape) - len(index))]
    return [list(cut.indices(size)[:2]) for cut, size in zip(cuts, shape, strict=True)]


def _meet(a: Box, b: Box) -> bool:
    return all(max(p[0], q[0]) < min(p[1], q[1]) for p, q in zip(a, b, strict=True))


def _within(box: Box, other: Box) -> tuple[slice, ...]:
    """The part of `box` that `other` covers, counted from the box's own corner."""
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(q[0] - p[0], 0), min(p[1], q[1]) - p[0]) for p, q in pairs)
