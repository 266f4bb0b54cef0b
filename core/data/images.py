"""`images` data: a folder with a subfolder of pictures for each class."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import numpy as np
from pydantic import Field

from trainer.config.errors import InputError, RecipeError, listing, printable, suggestion
from trainer.config.schema import Count, Natural
from trainer.core.data import inputs, pictures
from trainer.core.data.arrays import array_inputs
from trainer.core.data.cache import cached_json
from trainer.core.data.inheriting import keep_places
from trainer.core.data.splitting import split
from trainer.core.host import files, notices
from trainer.core.protocols.data import Arrays, DataRequest, DataSchema, Dataset, Inputs, Source
from trainer.core.protocols.spec import DataSpec

_DEFAULT_SIZE = (64, 64)
_LARGEST_KEPT = 256
_PREDICTED_AT_ONCE = 256


@dataclass(frozen=True)
class Pictures:
    paths: Sequence[str]
    labels: np.ndarray
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        decoded = [pictures.decode(self.paths[i], *self.shape) for i in indices.ravel()]
        return {"x": np.reshape(decoded, (*indices.shape, *self.shape)), "y": self.labels[indices]}


class ImageData:
    def __init__(
        self,
        path: str,
        size: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None,
        channels: Literal[1, 3] = 3,
        workers: Natural = 0,
    ) -> None:
        self._path = path
        self._size = size
        self._channels = channels
        self._workers = workers

    def open(self, request: DataRequest) -> Dataset:
        if request.label not in (None, "classes"):
            raise RecipeError("task.kind: the labels of a folder of images are classes.")
        names = _listed(self._path)
        content, sizes = _survey(self._path, names)
        fingerprint = {"data.path": content}
        if request.eval_path:
            fingerprint["data.eval_path"] = _survey(request.eval_path, _listed(request.eval_path))[
                0
            ]
        inputs.check_unchanged(request, fingerprint)
        schema = request.schema or self._fit(names, sizes, request, fingerprint)
        data = split(self, _labelled(self._path, names, schema), schema, request)
        return replace(data, workers=self._workers)

    def read(self, path: str, schema: DataSchema) -> Source:
        return _labelled(path, _listed(path), schema)

    def decode(self, y: np.ndarray, schema: DataSchema) -> np.ndarray:
        return np.array(schema.encoder["classes"])[y]

    def inputs(self, data: Any, schema: DataSchema) -> Inputs:
        """A picture, a folder or a glob of them, a list of paths, or arrays."""
        if isinstance(data, str | os.PathLike):
            found = pictures.find_pictures(Path(data))[0] if Path(data).is_dir() else None
            data = (
                inputs.expand(os.fspath(data)) if found is None else [Path(data, n) for n in found]
            )
        if not (isinstance(data, list) and all(isinstance(p, str | os.PathLike) for p in data)):
            return array_inputs(data, schema)
        paths = list(map(os.fspath, data))
        shape = schema.spec.example["x"].shape
        groups = [
            paths[i : i + _PREDICTED_AT_ONCE] for i in range(0, len(paths), _PREDICTED_AT_ONCE)
        ]
        parts = (
            (
                {"file": [printable(path) for path in some]},
                {"x": np.stack([pictures.decode(path, *shape) for path in some])},
            )
            for some in groups
        )
        return Inputs(parts, ["file"], Counter(), always_kept=["file"])

    def _fit(
        self,
        names: list[str],
        sizes: list[list[int]],
        request: DataRequest,
        fingerprint: dict[str, str],
    ) -> DataSchema:
        classes = sorted({_class_of(name) for name in names})
        if len(classes) < 2 and request.label:
            raise InputError(f"{self._path} has only one class, {classes[0]!r}.")
        if {name.lower() for name in classes} >= {"train"} and all(n.count("/") > 1 for n in names):
            raise RecipeError(
                f"data.path: its subfolders, {listing(classes)}, look like splits. "
                "Name the one to train on, and give another as data.eval_path."
            )
        if request.inherited and "classes" in request.inherited.encoder:
            classes = keep_places(request.inherited.encoder["classes"], classes, "classes")
        size: Any = self._size or (
            sizes[0] if len(sizes) == 1 and max(sizes[0]) <= _LARGEST_KEPT else None
        )
        if size is None:
            size = _DEFAULT_SIZE
            notices.say(
                f"The pictures are scaled and cut to {list(size)}. data.size chooses another size."
            )
        example = {
            "x": jax.ShapeDtypeStruct((*size, self._channels), np.uint8),
            "y": jax.ShapeDtypeStruct((), np.int32),
        }
        return DataSchema(
            DataSpec(example, max(len(classes), 2)), fingerprint, {"classes": classes}
        )


def _class_of(name: str) -> str:
    return printable(name.partition("/")[0])


def _listed(folder: str) -> list[str]:
    if not Path(folder).is_dir():
        raise InputError(
            f"{folder} is not a folder. Images need one, with a subfolder for each class."
        )
    found, others = pictures.find_pictures(Path(folder))
    names = [name for name in found if "/" in name]
    if not names:
        raise InputError(f"{folder} has no pictures in subfolders. Put those of each class in one.")
    if loose := [name for name in found if "/" not in name]:
        notices.warn(f"Leaving out pictures that are in no class's subfolder: {listing(loose, 3)}.")
    if others:
        notices.say(f"Leaving out files that are not named as pictures: {listing(others, 3)}.")
    return names


def _labelled(folder: str, names: list[str], schema: DataSchema) -> Pictures:
    numbers = {name: number for number, name in enumerate(schema.encoder["classes"])}
    if unknown := sorted({_class_of(name) for name in names} - set(numbers)):
        raise InputError(
            f"{folder}: training had no class {unknown[0]!r}. {suggestion(unknown[0], numbers)}"
        )
    labels = np.array([numbers[_class_of(name)] for name in names], np.int32)
    return Pictures([f"{folder}/{name}" for name in names], labels, schema.spec.example["x"].shape)


def _survey(folder: str, names: list[str]) -> tuple[str, list[list[int]]]:
    """A fingerprint of the pictures, and up to two of their sizes. Each header is checked."""

    def stamps() -> str:
        with inputs.reading(Path(folder)):
            return files.sha256_text(ascii([inputs.stamp(Path(folder, n).stat()) for n in names]))

    def look() -> tuple[str, list[tuple[int, int]]]:
        digests = []
        sizes = set()
        with notices.progress("Checking the pictures", len(names)) as done:
            for index, name in enumerate(names, 1):
                with pictures.opened(Path(folder, name)) as image:
                    sizes.add(pictures.upright_size(image))
                    digests.append((name, files.sha256(Path(folder, name))))
                done(index)
        digest = files.sha256_text(ascii(digests))[:32]
        return f"{len(names):,} pictures with SHA-256 {digest}", sorted(sizes)[:2]

    def check() -> None:
        if stamps() != before:
            raise InputError(f"{folder} changed while it was being read. Try again.")

    before = stamps()
    content, sizes = cached_json("images", [ascii(names), before], look, check)
    return content, sizes
