"""A run folder's recipe, metadata and plug-ins: writing them, and opening them again."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer import __version__
from trainer.config import schema
from trainer.config.errors import InputError
from trainer.config.overrides import IMPORT_KEYS, Overrides, flatten, parse_overrides
from trainer.config.recipe import read_recipe, recipe_text
from trainer.core.assembly import plugins
from trainer.core.host import files, notices
from trainer.core.host.tensors import read_safetensors
from trainer.core.protocols.data import DataSchema
from trainer.core.protocols.model import HostWeights
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.weights import read_weights

Step = int | str | None

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclass(frozen=True)
class StoredRun:
    """A run on disk. `pinned` is the step of a checkpoint that was named in place of the run."""

    folder: RunFolder
    pinned: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: "str | os.PathLike[str]", reading: Overrides | None = None) -> "StoredRun":
        """The run at `path`. `reading` overrides keys of [data], for a file in another form."""
        overrides = parse_overrides(reading)
        for key in overrides:
            if not key.startswith("data."):
                raise InputError(f"--set {key}: here only keys of [data] can be set.")
        return cls(*RunFolder.locate(path), overrides)

    @cached_property
    def recipe(self) -> schema.Recipe:
        return read_recipe(self.folder.recipe, self.overrides)

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return self.folder.read_metadata()

    @cached_property
    def data_schema(self) -> DataSchema:
        return DataSchema.from_json(self.folder.read_data_schema())

    def choose(self, step: Step) -> int | str:
        """What `--step` and the path together ask for, as `RunFolder.read` takes it."""
        if isinstance(step, str) and step not in ("latest", "best"):
            if not step.isdecimal():
                raise InputError(f"--step {step}: must be a number, latest or best.")
            step = int(step)
        if self.pinned is not None and step not in (None, self.pinned):
            raise InputError(f"--step {step}: the path already names step {self.pinned}.")
        return next(choice for choice in (self.pinned, step, "preferred") if choice is not None)

    def weights(
        self, which: str | None = None, step: Step = None
    ) -> tuple[Checkpoint, HostWeights]:
        """The checkpoint and the weights that `--weights` and `--step` pick."""
        name, targets = which or self.recipe.eval.weights, list(self.recipe.targets)
        return self.folder.read(self.choose(step), lambda c: (c, read_weights(c, name, targets)))

    def report_changed_plugins(self) -> None:
        for copy, original in self.metadata["plugins"].items():
            ours, theirs = self.folder.path / copy, Path(original)
            if ours.is_file() and theirs.is_file() and ours.read_bytes() != theirs.read_bytes():
                notices.warn(
                    f"{theirs} has changed since this run began. Using the run's own copy, {ours}."
                )


def weights_at(source: str, weights: str | None) -> tuple[HostWeights, dict[str, Any] | None]:
    """The weights of a file, a run or `RUN:TARGET`, and for a run its parameters' tied names."""
    path, colon, name = source.rpartition(":")
    if Path(source).exists() or not colon:
        path, name = source, ""
    if Path(path).is_file() or path.endswith(".safetensors"):
        return read_safetensors(Path(path)), None
    run = StoredRun.open(path)
    return run.weights(name or weights or "model")[1], run.metadata["parameters"]


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"trainer": __version__, "python": platform.python_version(), **found}


def plugin_files(recipe: schema.Recipe) -> dict[str, str]:
    """The recipe's import paths that name a file, by dotted key."""
    flat = flatten(recipe.as_dict()).items()
    key_of_a_table = rf"(\w+|optimizer\.groups\.\d+)\.({'|'.join(IMPORT_KEYS)})"
    return {k: v for k, v in flat if re.fullmatch(key_of_a_table, k) and plugins.file_of(v)}


def write_recipe(folder: RunFolder, recipe: schema.Recipe, origins: Mapping[str, str]) -> None:
    """Store the recipe with copies of its plug-in files, whose `origins` so far are given.

    The platform and the count of devices belong to the machine, so they go in the metadata.
    """
    machine = recipe.devices.model_dump(include={"platform", "count"}, exclude_none=True)
    origins, stored = dict(origins), dict.fromkeys(f"devices.{key}" for key in machine)
    homes: dict[Path, Path] = {}
    for key, value in plugin_files(recipe).items():
        path, _, name = value.rpartition(":")
        file, root = Path(path), files.absolute(folder.path)
        if file.is_relative_to(root / "plugins"):
            copy = file.relative_to(root)
        else:
            sources = plugins.with_neighbours(file)
            home = homes.setdefault(file.parent, _free_home(folder, sources))
            for source in sources:
                code = source.read_bytes()
                if b"__file__" in code:
                    notices.warn(
                        f"{source} uses __file__, but resume, eval and predict execute a copy in "
                        "the run folder, with only Python files beside it. Name any other file "
                        "by an absolute path in the recipe."
                    )
                place = home / source.relative_to(file.parent)
                with files.replacing(folder.path / place) as partial:
                    partial.write_bytes(code)
                origins[place.as_posix()] = str(source)
            copy = home / file.name
        stored[key] = f"{copy.as_posix()}:{name}"
    folder.update_metadata(plugins=origins, devices=machine)
    files.write_text(folder.recipe, recipe_text(recipe.with_values(stored).as_dict()))


def _free_home(folder: RunFolder, sources: list[Path]) -> Path:
    """Where in the run these files can be copied without replacing a copy that it already has."""
    home, number = Path("plugins"), 1
    while any((folder.path / home / s.relative_to(sources[0].parent)).exists() for s in sources):
        number += 1
        home = Path("plugins", str(number))
    return home
