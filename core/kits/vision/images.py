"""`images` data: a folder with a subfolder of images for each class."""

import bisect
import json
import os
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jax
import numpy as np
from pydantic import Field

from trainer.config.errors import InputError, RecipeError, listing, printable, suggestion
from trainer.config.schema import Count, Natural
from trainer.core.engine.data import inputs
from trainer.core.engine.data.arrays import array_inputs
from trainer.core.engine.data.cache import cached_json
from trainer.core.engine.data.hashing import Hashes
from trainer.core.engine.data.inheriting import in_heads_order, keep_places
from trainer.core.engine.data.splitting import split
from trainer.core.engine.host import files, notices
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inputs,
    Origin,
    Source,
)
from trainer.core.engine.protocols.spec import DataSpec, Json
from trainer.core.kits.vision import decoding
from trainer.core.kits.vision.processor import FILTERS, Processor

_DEFAULT_SIZE = (64, 64)
_LARGEST_KEPT = 256
_PREDICTED_AT_ONCE = 256
_TRAINING = re.compile(r"(?i)(.*[\W_])?train(ing)?([\W_].*|set|data|\d+)?")
_TESTING = re.compile(
    r"(?i)(.*[\W_])?(test(ing)?|val(id(ation)?)?|dev|eval)([\W_].*|set|data|\d+)?"
)


class _Survey(NamedTuple):
    """A folder's images. `sizes` has up to two, and `levels` covers all of over 8 bits.

    `brightest` is the median of those images' highest values.
    """

    names: list[str]
    fingerprint: str
    sizes: list[list[int]]
    levels: list[float] | None
    brightest: float
    unreadable: list[str]
    hashes: list[int]


@dataclass(frozen=True)
class Images:
    paths: Sequence[str]
    labels: np.ndarray
    contents: np.ndarray
    shape: tuple[int, ...]
    levels: decoding.Levels | None = None
    fit: decoding.Fit | Processor | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        height, width, channels = self.shape
        paths = [self.paths[index] for index in indices.ravel()]
        decoded = [
            decoding.decode(p, height, width, channels, self.levels, self.fit) for p in paths
        ]
        return {"x": np.reshape(decoded, (*indices.shape, *self.shape)), "y": self.labels[indices]}

    def hashes(self) -> Hashes:
        return Hashes(self.contents)

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        return [[Origin(n, partial(dict, source=self.paths[n]))] for n in indices.tolist()]


class ImageData:
    def __init__(
        self,
        path: str,
        size: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None,
        channels: Literal[1, 3] = 3,
        workers: Natural = 0,
        crop: Annotated[float, Field(ge=0.1, le=1)] | None = None,
        stretch: bool | None = None,
        resample: Literal["nearest", "lanczos", "bilinear", "bicubic"] | None = None,
        processor: str | None = None,
    ) -> None:
        self._path = path
        self._size = size
        self._channels = channels
        self._workers = workers
        self._resizing: decoding.Fit | Processor | None = (
            Processor(processor) if processor else None
        )
        if processor and (size or crop or stretch or resample):
            raise RecipeError(
                "data.processor: it decides the size, the crop and the resampling. To choose "
                "those, start a new run without it."
            )
        if crop or stretch or resample:
            self._resizing = decoding.Fit(None if stretch else crop or 1, resample or "bilinear")

    def open(self, request: DataRequest) -> Dataset:
        if request.label not in (None, "classes"):
            raise RecipeError("task.kind: the labels of a folder of images are classes.")
        folders = {"data.path": self._path, "data.eval_path": request.eval_path}
        surveys = {key: _survey(path, key, request.schema) for key, path in folders.items() if path}
        fingerprint = {key: survey.fingerprint for key, survey in surveys.items()}
        inputs.check_unchanged(request, fingerprint)
        schema = request.schema or self._fit(surveys, request, fingerprint)
        sources = [_labelled(str(folders[key]), s, schema) for key, s in surveys.items()]
        if request.eval_path:
            return Dataset(sources[0], sources[1], schema, workers=self._workers)
        return replace(split(self, sources[0], schema, request), workers=self._workers)

    def read(self, path: str, schema: DataSchema) -> Source:
        return _labelled(path, _survey(path, "", None), schema)

    def decode(self, y: np.ndarray, schema: DataSchema) -> np.ndarray:
        return np.array(schema.encoder["classes"])[y]

    def inputs(self, data: Any, schema: DataSchema) -> Inputs:
        """An image, a folder or a glob of them, a list of paths, or arrays."""
        if isinstance(data, str | os.PathLike):
            found = decoding.find_images(Path(data))[0] if Path(data).is_dir() else None
            data = (
                inputs.expand(os.fspath(data)) if found is None else [Path(data, n) for n in found]
            )
        if not (isinstance(data, list) and all(isinstance(p, str | os.PathLike) for p in data)):
            return array_inputs(data, schema)
        paths = list(map(os.fspath, data))
        height, width, channels = schema.spec.example["x"].shape
        form = height, width, channels, _levels(schema), _fit_of(schema)
        groups = [
            paths[i : i + _PREDICTED_AT_ONCE] for i in range(0, len(paths), _PREDICTED_AT_ONCE)
        ]
        parts = (
            (
                {"file": [printable(path) for path in some]},
                {"x": np.stack([decoding.decode(path, *form) for path in some])},
            )
            for some in groups
        )
        return Inputs(parts, ["file"], Counter(), always_kept=["file"])

    def transformers_files(self, schema: DataSchema, normalization: Json) -> Mapping[str, str]:
        height, width, _ = schema.spec.example["x"].shape
        fit = _fit_of(schema) or decoding.Fit(1, "bilinear")
        if isinstance(fit, Processor):
            settings = json.loads(fit.settings)
            if [normalization["mean"], normalization["std"]] != list(fit.effect[:2]):
                settings |= {f"image_{name}": value for name, value in normalization.items()}
                settings["do_normalize"] = True
            return {"preprocessor_config.json": json.dumps(settings, indent=1) + "\n"}
        size = {"height": height, "width": width}
        settings = {
            "image_processor_type": "BitImageProcessor",  # It has every step that is needed.
            "do_convert_rgb": True,
            "do_resize": True,
            "size": {"shortest_edge": fit.edge(height, width)} if fit.crop else size,
            "resample": FILTERS.index(fit.resample),
            "do_center_crop": bool(fit.crop),
            "crop_size": size,
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": np.broadcast_to(normalization["mean"] or 0.0, 3).tolist(),
            "image_std": np.broadcast_to(normalization["std"] or 1.0, 3).tolist(),
        }
        return {"preprocessor_config.json": json.dumps(settings, indent=1) + "\n"}

    def _fit(
        self, surveys: dict[str, _Survey], request: DataRequest, fingerprint: dict[str, str]
    ) -> DataSchema:
        for key, survey in surveys.items():
            if survey.unreadable:
                raise InputError(
                    f"{key}: {listing(survey.unreadable, 20)} cannot be decoded. Mend or remove "
                    "such images."
                )
        names, _, sizes, levels, brightest, *_ = surveys["data.path"]
        classes = sorted({_class_of(name) for name in names})
        if len(classes) < 2 and request.label:
            raise InputError(f"{self._path} has only one class, {classes[0]!r}.")
        training = [name for name in classes if _TRAINING.fullmatch(name)]
        flat = {_class_of(name) for name in names if name.count("/") == 1}
        has_test = any(map(_TESTING.fullmatch, classes))
        is_split = has_test or (not flat and "train" in map(str.lower, classes))
        if training and is_split and flat.isdisjoint(training):
            raise RecipeError(
                f"data.path: its subfolders, {listing(classes)}, look like splits. "
                "Name the one to train on, and give another as data.eval_path."
            )
        inherited = request.inherited
        before = inherited.encoder if inherited else {}
        size: Any = self._size
        if isinstance(self._resizing, Processor):
            size = self._resizing.effect.size
        classes = in_heads_order(classes, request.classes)
        if inherited and inherited.spec and _are_images(inherited.spec):
            numbers = list(map(str, range(len(inherited.spec.class_counts))))
            if known := before.get("classes", numbers):
                classes = keep_places(known, classes, "classes", inherited)
            size = size or inherited.spec.example["x"].shape[:2]
        if size is None and len(sizes) == 1 and max(sizes[0]) <= _LARGEST_KEPT:
            size = sizes[0]
        if size is None:
            size = _DEFAULT_SIZE
            notices.say(
                f"The images are scaled and cut to {list(size)}. data.size chooses another size."
            )
        example = {
            "x": jax.ShapeDtypeStruct((*size, self._channels), np.uint8),
            "y": jax.ShapeDtypeStruct((), np.int32),
        }
        encoder: dict[str, Any] = {"classes": classes}
        if resizing := self._resizing or before.get("fit"):
            encoder["fit"] = list(resizing)
        # Stray bright pixels are clipped, but images that would be all white or black are not.
        if "levels" in before and (not levels or 1 / 256 < brightest / before["levels"][1] <= 2):
            levels = before["levels"]
        if levels:
            encoder["levels"] = levels
            notices.say(
                f"In images of over 8 bits, {levels[0]:g} is black and {levels[1]:g} white."
            )
        return DataSchema(DataSpec(example, max(len(classes), 2)), fingerprint, encoder)


def splits_in(folder: Path) -> tuple[Path, list[Path]]:
    """The folder to train on and those for testing, if its subfolders are splits, not classes."""
    inner = sorted(each for each in folder.iterdir() if each.is_dir())
    parents = [each for each in inner if any(part.is_dir() for part in each.iterdir())]
    training = [each for each in parents if _TRAINING.fullmatch(each.name)]
    testing = [each for each in parents if _TESTING.fullmatch(each.name) and each not in training]
    return (training[0], testing) if training else (folder, [])


def _are_images(spec: DataSpec) -> bool:
    return "x" in spec.example and spec.example["x"].ndim == 3


def _levels(schema: DataSchema) -> decoding.Levels | None:
    return decoding.Levels(*schema.encoder["levels"]) if "levels" in schema.encoder else None


def _fit_of(schema: DataSchema) -> decoding.Fit | Processor | None:
    fit = schema.encoder.get("fit")
    return fit and (Processor(*fit) if len(fit) == 1 else decoding.Fit(*fit))


def _class_of(name: str) -> str:
    return printable(name.partition("/")[0])


def _listed(folder: str, follows_loops: bool = False) -> list[str]:
    if not Path(folder).is_dir():
        raise InputError(
            f"{folder} is not a folder. Images need one, with a subfolder for each class."
        )
    found, others = decoding.find_images(Path(folder), follows_loops)
    names = [name for name in found if "/" in name]
    if not names:
        raise InputError(f"{folder} has no images in subfolders. Put those of each class in one.")
    if loose := [name for name in found if "/" not in name]:
        notices.warn(f"Leaving out images that are in no class's subfolder: {listing(loose, 3)}.")
    if others:
        notices.say(f"Leaving out files that are not named as images: {listing(others, 3)}.")
    return names


def _labelled(folder: str, survey: _Survey, schema: DataSchema) -> Images:
    names = survey.names
    numbers = {name: number for number, name in enumerate(schema.encoder["classes"])}
    if unknown := sorted({_class_of(name) for name in names} - set(numbers)):
        raise InputError(
            f"{folder}: training had no class {unknown[0]!r}. {suggestion(unknown[0], numbers)}"
        )
    unreadable = {name for each in schema.encoder.get("unreadable", {}).values() for name in each}
    if gone := {name for name in unreadable & set(names) if not Path(folder, name).exists()}:
        # Its neighbour stands in for it, so that every other image keeps its place in the order.
        rest = [name for name in names if name not in gone]
        names = [rest[bisect.bisect(rest, name) - 1] if name in gone else name for name in names]
    labels = np.array([numbers[_class_of(name)] for name in names], np.int32)
    paths = [f"{folder}/{name}" for name in names]
    contents = np.array(survey.hashes, np.uint64)
    return Images(
        paths, labels, contents, schema.spec.example["x"].shape, _levels(schema), _fit_of(schema)
    )


def _survey(folder: str, key: str, schema: DataSchema | None) -> _Survey:
    """A run that stored `unreadable` images may go on once those are mended or removed."""
    follows_loops = bool(schema and schema.encoder.get("follows_loops"))
    excused = schema.encoder.get("unreadable", {}).get(key, []) if schema else None
    present = _listed(folder, follows_loops)
    names = sorted({*present, *(excused or ())})

    def stamps() -> str:
        with inputs.reading(Path(folder)):
            return files.sha256_text(ascii([inputs.stamp(Path(folder, n).stat()) for n in present]))

    def look() -> list[Any]:
        looks = {}
        digests = {}
        with notices.progress("Checking the images", len(present)) as done:
            for name in present:
                looks[name] = decoding.look_at(Path(folder, name))
                digests[name] = files.sha256(Path(folder, name))
                done(len(looks))
        unreadable = [name for name in present if not looks[name].is_readable]
        left_out = set(unreadable if excused is None else excused)
        digest = files.sha256_text(ascii([p for p in digests.items() if p[0] not in left_out]))
        levels = [each.levels for each in looks.values() if each.levels]
        return [
            f"{len(names):,} pictures with SHA-256 {digest[:32]}",  # Runs store these words.
            sorted({each.size for each in looks.values()})[:2],
            decoding.covering(levels) if levels else None,
            statistics.median([high for _, high in levels] or [0]),
            unreadable,
            [int(digests.get(name, "0")[:16], 16) for name in names],
        ]

    def check() -> None:
        if stamps() != before:
            raise InputError(f"{folder} changed while it was being read. Try again.")

    before = stamps()
    cache_key = [ascii(present), before, excused or None, follows_loops, _Survey._fields]
    return _Survey(names, *cached_json("images", cache_key, look, check))
