"""A run folder's recipe, metadata and data schema, checked to be as they were written."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.config import schema, secrets
from trainer.config.errors import InputError, RunError
from trainer.config.overrides import Overrides, flatten, parse_overrides, plain
from trainer.config.places import Place, absolute, as_url, user_path
from trainer.config.recipe import read_recipe
from trainer.core.engine.data.inheriting import encoding_digest
from trainer.core.engine.host import notices, trust
from trainer.core.engine.host.tensors import metadata_of, read_safetensors
from trainer.core.engine.parameters import lora, nf4
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.protocols.data import DataSchema
from trainer.core.engine.protocols.lineage import Lineage
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.storage import migrate
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.lineage import read_lineage
from trainer.core.engine.storage.metadata import Metadata
from trainer.core.engine.storage.start import blended
from trainer.core.engine.storage.weights import read_weights

Step = int | str | None
ENCODING = "encoding"  # In the metadata of a file of weights.


@dataclass(frozen=True)
class StoredRun:
    """A run on disk. `pinned` is the step of a checkpoint that was named in place of the run.

    With a `blend`, its weights are read as so much of the way from its start to the trained ones.
    """

    folder: RunFolder
    pinned: int | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    blend: float | None = None

    @classmethod
    def open(
        cls, path: Place, reading: Overrides | None = None, blend: float | None = None
    ) -> "StoredRun":
        """The run at `path`. `reading` overrides keys of [data], for a file in another form."""
        overrides = parse_overrides(reading)
        for key in overrides:
            if not (key.startswith("data.") or secrets.is_secret_key(key.rpartition(".")[2])):
                raise InputError(f"--set {key}: here only keys of [data] can be set.")
        return cls(*RunFolder.locate(path), overrides, blend)

    @cached_property
    def metadata(self) -> Metadata:
        return self.folder.read_metadata()

    @cached_property
    def changed_files(self) -> dict[str, str]:
        return self.folder.changed_files()

    @property
    def source(self) -> Path:
        """The recipe's file, as messages name it and as its relative paths are read from."""
        return self.folder.recipe.path

    @property
    def recipe_text(self) -> str:
        return self.metadata.recipe or self.folder.recipe.get().decode()

    @cached_property
    def stored_recipe(self) -> schema.Recipe:
        """The recipe to look at, which needs no trust. Nothing that it names may be executed."""
        return self._to_look_at(self.recipe_text)

    @cached_property
    def recipe(self) -> schema.Recipe:
        """The recipe that the run trained with, whatever recipe.toml now says."""
        recipe = self.trusted(self.recipe_text, self.overrides)
        for key, digest in recipe.hashes_of_environment().items():
            if digest != self.metadata.environment.get(key, digest) and not _may_move(key, recipe):
                raise InputError(
                    f"{self.source}: {key}: its environment variable is not what it was when the "
                    "run trained. Set it back."
                )
        return migrate.recipe(recipe, self.metadata.began)

    @cached_property
    def given_recipe(self) -> schema.Recipe:
        """The same, without what the run has filled in."""
        if self.metadata.given is None:
            return migrate.given_recipe(self.recipe, self.metadata.steps)
        return self.trusted(self.metadata.given)

    def trusted(self, text: str, overrides: Mapping[str, Any] | None = None) -> schema.Recipe:
        """A recipe out of the run's folder, if the user trusts all that it would run or read."""
        trust.require(self.needs_of_trust(text), self.folder.path)
        return read_recipe(self.source, overrides, text)

    def needs_of_trust(self, text: str) -> trust.Needs:
        names = [name for name in self.folder.plugins.files() if "/.partial-" not in f"/{name}"]
        plugins = [self.folder.plugins / name for name in names]
        hashes = {absolute(file.path): file.sha256() for file in plugins}
        return trust.needs_of(self._to_look_at(text).as_dict(), hashes)

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The model's learnable ones."""
        is_recorded = all(each.dtype for each in self.metadata.parameters.values())
        steps = [] if is_recorded else self.folder.steps()
        arrays = self.folder.open(steps[-1]).arrays if steps else {}
        found = []
        for name, each in self.metadata.parameters.items():
            dtype = each.dtype or arrays.get(f"model/{name}", {}).get("dtype", "float32")
            found.append(Parameter(tuple(each.names), tuple(each.shape), np.dtype(dtype)))
        return found

    @property
    def tokens_per_step(self) -> int:
        size = self.stored_recipe.run.batch_size
        return self.metadata.tokens_per_step or migrate.tokens_per_step(self.data_schema.spec, size)

    @property
    def lora_scale(self) -> float | None:
        settings = self.stored_recipe.lora
        return lora.scale_of(settings) if settings else None

    def recipe_in_force(self, step: int) -> schema.Recipe:
        """To look at: the recipe with which this step was trained."""
        return self._to_look_at(self._text_in_force(step))

    def recipe_at(self, step: int) -> schema.Recipe:
        """The recipe, with the model that the weights of this step were trained with."""
        if (text := self._text_in_force(step)) == self.recipe_text:
            return self.recipe
        return self.recipe.with_values({"model": self.trusted(text).as_dict()["model"]})

    def _text_in_force(self, step: int) -> str:
        texts = (each.recipe for each in self.metadata.earlier if step <= each.through)
        return next(texts, self.recipe_text)

    def _to_look_at(self, text: str) -> schema.Recipe:
        recipe = read_recipe(self.source, text=text, reads_environment=False)
        return schema.Recipe.model_validate(recipe.as_stored())

    @cached_property
    def data_schema(self) -> DataSchema:
        path = self.folder.data
        fault = self.changed_files.get(path.name)
        if not fault:
            with suppress(KeyError, TypeError, AttributeError):
                stored = migrate.data_schema(path.get_json(), self.stored_recipe)
                ancestors = partial(self.lineage, "ancestors")
                return replace(DataSchema.from_json(stored), ancestors=ancestors)
        raise RunError(
            f"{path} {fault or 'is damaged'}, and the weights mean nothing without it. Restore it "
            "from a backup, or from a new run of the same recipe with --stop-at 0."
        )

    def lineage(self, part: str) -> Lineage | None:
        """Its "ancestors" or the "whole", unless the run began before that was recorded."""
        file = self.folder.lineage
        if fault := self.changed_files.get(file.name):
            raise RunError(
                f"{file} {fault}, and it says which examples are held out. Restore it from a "
                "backup, or from a new run of the same recipe with --stop-at 0."
            )
        return read_lineage(file, part) if file.name in self.metadata.hashes else None

    def choose(self, step: Step) -> int | str:
        """What `--step` and the path together ask for, as `RunFolder.read` takes it."""
        step = plain(step, "step")
        if isinstance(step, str) and step not in ("latest", "best"):
            if not step.isdecimal():
                raise InputError(f"--step {step}: must be a number, latest or best.")
            step = int(step)
        if self.pinned is not None and step not in (None, self.pinned):
            raise InputError(f"--step {step}: the path already names step {self.pinned}.")
        return next(choice for choice in (self.pinned, step, "preferred") if choice is not None)

    def step_of(self, step: Step) -> int:
        """A step whose model is that of the checkpoint which `--step` picks."""
        if not self.metadata.earlier:
            return 0
        return self.folder.read(self.choose(step), lambda checkpoint: checkpoint.step)

    def weights(
        self, which: str | None = None, step: Step = None, packed: bool = False
    ) -> tuple[Checkpoint, HostWeights]:
        """The checkpoint and the weights that `--weights` and `--step` pick.

        Those of 4 bits are expanded, unless they are wanted `packed`, for the run's own model.
        """
        read = partial(self.weights_in, which=which)
        checkpoint, weights = self.folder.read(self.choose(step), lambda c: (c, read(c)))
        return checkpoint, weights if packed else nf4.expanded(weights, self.parameters)

    @cached_property
    def file_metadata(self) -> dict[str, str]:
        """What a file of its weights records about their meaning. A damaged run gives them too."""
        found = lora.file_metadata(self.lora_scale)
        with suppress(RunError):
            found[ENCODING] = encoding_digest(self.data_schema.encoder)
        return found

    def names_a_file(self, which: str | None) -> bool:
        """Whether this value of `--weights` is none of the checkpoints' own weights."""
        return which not in (None, "model", *self.stored_recipe.targets)

    def weights_in(self, checkpoint: Checkpoint, which: str | None) -> HostWeights:
        name = which or self.stored_recipe.eval.weights
        targets = self.stored_recipe.targets
        if name in targets and targets[name].model:
            raise InputError(
                f"--weights {name}: that is a model of its own, from {targets[name].path}."
            )
        weights = read_weights(checkpoint, name, list(targets), self.parameters)
        is_file = self.names_a_file(name)
        if is_file:
            self._check_file(name)
        if self.blend is None:
            return weights
        source = None if is_file else checkpoint
        return blended(self.folder, source, weights, self.blend, self.parameters)

    def _check_file(self, name: str) -> None:
        theirs = metadata_of(Path(name))
        scale = float(theirs.get(lora.SCALE, self.lora_scale or 0))
        if self.lora_scale and scale != self.lora_scale:
            raise InputError(
                f"--weights {name}: its adapters have the scale {scale:g}, and this run's "
                f"lora.alpha gives {self.lora_scale:g}. Name the run that it came from."
            )
        if ENCODING in theirs and theirs[ENCODING] != self.file_metadata.get(ENCODING):
            raise InputError(
                f"--weights {name}: its run had other categories, scales, classes or tokens, so "
                "these weights would mean something else here. Name the run that it came from."
            )

    def report_changes(self, resuming: bool = False) -> None:
        """Warn of edits to the run's recipe and plug-ins, and to the plug-ins' originals."""
        for name, fault in self.changed_files.items():
            if name.endswith(".py"):
                notices.warn(f"{self.folder.path / name} {fault} since the run last trained.")
            elif name == self.folder.recipe.name and not resuming:
                notices.warn(
                    f"{self.folder.recipe} {fault}. Using the recipe that the run trained with; "
                    "`trainer resume` takes up an edit."
                )
        for copy, original in self.metadata.plugins.items():
            ours = self.folder.store / copy
            theirs = Path(original)
            if (
                copy not in self.changed_files
                and ours.is_file()
                and theirs.is_file()
                and ours.get() != theirs.read_bytes()
            ):
                notices.warn(
                    f"{theirs} has changed since this run began. Using the run's own copy, {ours}."
                )


def is_run(path: Place) -> bool:
    """Whether a source of weights is a run or a checkpoint, and not a file."""
    return Path(path).suffix != ".safetensors" if as_url(path) else Path(path).is_dir()


class FoundWeights(NamedTuple):
    """Weights, with a run's tied names for each parameter, and the scale of any adapters."""

    arrays: HostWeights
    names: dict[str, list[str]] | None
    lora_scale: float | None
    schema: DataSchema | None
    encoding: str | None


def weights_at(source: str, weights: str | None) -> FoundWeights:
    """The weights of a file, a run or `RUN:TARGET`."""
    path, colon, name = source.rpartition(":")
    if not colon or "/" in name or (not as_url(source) and user_path(source).exists()):
        path = source
        name = ""
    if path.endswith(".safetensors") or _is_file(path):
        arrays = read_safetensors(Path(path))
        scale = lora_scale_in(Path(path), arrays)
        return FoundWeights(arrays, None, scale, None, metadata_of(Path(path)).get(ENCODING))
    run = StoredRun.open(path)
    names = {name: each.names for name, each in run.metadata.parameters.items()}
    arrays = run.weights(name or weights or "model")[1]
    return FoundWeights(arrays, names, run.lora_scale, run.data_schema, run.file_metadata[ENCODING])


def _is_file(path: str) -> bool:
    with suppress(OSError):  # Opening it as a run then says what is wrong with it.
        return Path(path).is_file()
    return False


def lora_scale_in(file: Path, names: Iterable[str]) -> float | None:
    if not any(map(lora.is_adapter, names)):
        return None
    if (scale := metadata_of(file).get(lora.SCALE)) is None:
        raise InputError(
            f"{file} does not record the scale of its lora_a and lora_b. Export its run again or, "
            "to start from it, give [lora] with that run's match, rank and alpha."
        )
    return float(scale)


def _may_move(key: str, recipe: schema.Recipe) -> bool:
    """Whether this key's variable may name a place, which differs from machine to machine."""
    parts = key.split(".")
    if parts[0] in ("run", "checkpoint", "devices", "warm_start") or parts[-1] == "pretrained":
        return True
    if parts[0] not in ("data", "eval", "targets"):
        return False
    keys = flatten(recipe.as_dict())
    kinds = (keys.get(".".join([*parts[:depth], "kind"])) for depth in range(1, len(parts)))
    is_plugins = any(":" in str(kind) for kind in kinds)
    return is_plugins or parts[-1] in ("path", "tokenizer", "template")
