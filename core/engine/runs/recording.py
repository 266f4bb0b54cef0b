"""Writing into a run folder the recipe that it is about to train, with its plug-ins."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trainer.config.errors import InputError, listing
from trainer.config.overrides import anchor_paths
from trainer.config.places import absolute
from trainer.config.recipe import recipe_text
from trainer.config.schema import Recipe
from trainer.core.engine.assembly import plugins
from trainer.core.engine.assembly.assemble import assemble
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.host import notices, trust
from trainer.core.engine.protocols.data import Dataset
from trainer.core.engine.runs.model_changes import step_text
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.formats import FORMAT
from trainer.core.engine.storage.history import write_history
from trainer.core.engine.storage.lineage import write_lineage
from trainer.core.engine.storage.metadata import Metadata, versions, write_metadata
from trainer.core.engine.storage.stored import StoredRun

_OF_THE_MACHINE = ("platform", "count")


def record_new(folder: RunFolder, run: Run, given: Recipe, metadata: dict[str, Any]) -> None:
    with folder.creating():
        record_data(folder, run.data)
        write_history(folder.history, [])
        record(folder, run.recipe, given, metadata | {"versions": versions(), "began": FORMAT})


def record(folder: RunFolder, recipe: Recipe, given: Recipe, metadata: dict[str, Any]) -> None:
    """Store the recipe and then the metadata, whose one atomic write commits both.

    A kill between the two leaves what looks like an edited recipe, which resuming takes up again.
    """
    copies, origins = _copy_plugins(folder, recipe)
    texts = {"recipe": _text(recipe, copies), "given": _text(given, copies)}
    stored = StoredRun(folder)
    for text in texts.values():  # It is the user's own, or has been trusted.
        trust.remember(stored.needs_of_trust(text))
    folder.recipe.put(texts["recipe"])
    devices = recipe.as_dict()["devices"]
    metadata = metadata | texts
    if start := metadata.get("start"):
        metadata["kept"] = sorted({*metadata.get("kept", ()), start["step"]})
    metadata |= {
        "format": FORMAT,
        "devices": {key: devices[key] for key in _OF_THE_MACHINE if key in devices},
        "environment": recipe.hashes_of_environment(),
        "plugins": metadata.get("plugins", {}) | origins,
        "hashes": folder.hash_files(),
    }
    write_metadata(folder.metadata, Metadata.model_validate(metadata))


def record_data(folder: RunFolder, data: Dataset) -> None:
    folder.data.put_json(data.schema.to_json())
    if data.lineage and (ancestors := data.schema.ancestors()):
        write_lineage(folder.lineage, ancestors, data.lineage)


def check_plugins_can_be_copied(run: Run) -> None:
    """Refuse a plug-in that finds a file beside itself, since the run will execute a copy."""
    files = {plugins.file_of(path) for path in plugins.plugin_files(run.recipe).values()}
    sources = [
        each for file in files if file for each in plugins.with_neighbours(plugins.local_copy(file))
    ]
    if not (suspects := [source for source in sources if b"__file__" in source.read_bytes()]):
        return
    with TemporaryDirectory() as scratch, notices.hushed():
        copies, _ = _copy_plugins(RunFolder(Path(scratch)), run.recipe)
        anchored = {
            key: anchor_paths(path, Path(scratch), ("kind",)) for key, path in copies.items()
        }
        try:
            resolved = resolve(run.recipe.with_values(anchored))
            copy = assemble(resolved, run.past, run.layout)
            is_same_data = copy.data.schema.fingerprint == run.data.schema.fingerprint
            if is_same_data and step_text(copy) == step_text(run):
                return
            fault = "trains something else"
        except Exception as error:
            fault = f"fails with {error!r}"
    raise InputError(
        f"{listing(suspects)} uses __file__. The run keeps a copy of it with only Python files "
        f"beside that, and the copy {fault}. So the run could not be resumed. Name any other file "
        "by an absolute path in the recipe."
    )


def _text(recipe: Recipe, copies: dict[str, str]) -> str:
    own = {key: copies[key] for key in plugins.plugin_files(recipe) if key in copies}
    machine = {f"devices.{key}": None for key in _OF_THE_MACHINE}
    return recipe_text(recipe.with_values(own | machine).as_stored())


def _copy_plugins(folder: RunFolder, recipe: Recipe) -> tuple[dict[str, Any], dict[str, str]]:
    """Each plug-in's import path inside the run, by key, and where each new copy came from."""
    stored = {}
    origins = {}
    homes: dict[Path, Path] = {}
    for key, value in plugins.plugin_files(recipe).items():
        path, _, name = value.rpartition(":")
        file = absolute(path)
        root = absolute(folder.path)
        if file.is_relative_to(root / "plugins"):
            copy = file.relative_to(root)
        else:
            file = plugins.local_copy(file)
            sources = plugins.with_neighbours(file)
            home = homes.setdefault(file.parent, _free_home(folder, sources))
            for source in sources:
                place = home / source.relative_to(file.parent)
                (folder.store / place.as_posix()).put(source.read_bytes())
                origins[place.as_posix()] = str(source)
            copy = home / file.name
        stored[key] = f"{copy.as_posix()}:{name}"
    return stored, origins


def _free_home(folder: RunFolder, sources: list[Path]) -> Path:
    """Where in the run these files can be copied without replacing a copy that it already has."""
    home = Path("plugins")
    number = 1
    names = [source.relative_to(sources[0].parent) for source in sources]
    while any((folder.store / (home / name).as_posix()).exists() for name in names):
        number += 1
        home = Path("plugins", str(number))
    return home
