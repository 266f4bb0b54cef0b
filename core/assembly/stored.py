"""A run folder's recipe, facts and plug-ins: writing them, and opening them again."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer import __version__
from trainer.config import schema
from trainer.config.errors import InputError
from trainer.config.overrides import IMPORT_KEYS, Overrides, parse_overrides
from trainer.config.recipe import read_recipe, recipe_text
from trainer.core import files, notices
from trainer.core.assembly import plugins
from trainer.core.source import Fitted
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.weights import HostWeights, read_weights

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
    def facts(self) -> dict[str, Any]:
        return self.folder.read_facts()

    @cached_property
    def fitted(self) -> Fitted:
        return Fitted.from_json(files.read_json(self.folder.data))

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
        for copy, original in self.facts["plugins"].items():
            ours, theirs = self.folder.path / copy, Path(original)
            if ours.is_file() and theirs.is_file() and ours.read_bytes() != theirs.read_bytes():
                notices.warn(
                    f"{theirs} has changed since this run began. Using the run's own copy, {ours}."
                )


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"trainer": __version__, "python": platform.python_version(), **found}


def plugin_keys(raw: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each table and key of a recipe whose value names a plug-in file."""
    tables = [table for table in raw.values() if isinstance(table, dict)]
    for table in [*tables, *raw.get("optimizer", {}).get("groups", [])]:
        for key in IMPORT_KEYS:
            if plugins.file_of(table.get(key)):
                yield table, key


def write_recipe(folder: RunFolder, recipe: schema.Recipe, origins: Mapping[str, str]) -> None:
    """Store the recipe with copies of its plug-in files, whose `origins` so far are given.

    The platform and the count of devices belong to the machine, so they go among the facts.
    """
    raw, origins = recipe.as_dict(), dict(origins)
    machine = {
        key: raw["devices"].pop(key) for key in ("platform", "count") if key in raw["devices"]
    }
    homes: dict[Path, Path] = {}
    for table, key in plugin_keys(raw):
        path, _, name = table[key].rpartition(":")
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
        table[key] = f"{copy.as_posix()}:{name}"
    folder.update_facts(plugins=origins, devices=machine)
    files.write_text(folder.recipe, recipe_text(raw))


def _free_home(folder: RunFolder, sources: list[Path]) -> Path:
    """Where in the run these files can be copied without replacing a copy that it already has."""
    home, number = Path("plugins"), 1
    while any((folder.path / home / s.relative_to(sources[0].parent)).exists() for s in sources):
        number += 1
        home = Path("plugins", str(number))
    return home
