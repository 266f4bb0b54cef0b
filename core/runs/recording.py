"""Writing into a run folder the recipe that it is about to train, with its plug-ins."""

from pathlib import Path
from typing import Any

from trainer.config import schema
from trainer.config.places import absolute
from trainer.config.recipe import recipe_text
from trainer.core.assembly import changes, plugins
from trainer.core.host import notices
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.formats import FORMAT
from trainer.core.storage.metadata import Metadata, write_metadata


def record(folder: RunFolder, recipe: schema.Recipe, metadata: dict[str, Any]) -> None:
    """Store the recipe and then the metadata, whose one atomic write commits both.

    A kill between the two leaves what looks like an edited recipe, which resuming takes up again.
    """
    recipe, machine = changes.without_machine(recipe)
    copies, origins = _copy_plugins(folder, recipe)
    text = recipe_text(recipe.with_values(copies).as_dict())
    folder.recipe.put(text)
    metadata = metadata | {"format": FORMAT, "recipe": text, "devices": machine}
    metadata |= {"plugins": metadata.get("plugins", {}) | origins, "hashes": folder.hash_files()}
    write_metadata(folder.metadata, Metadata.model_validate(metadata))


def _copy_plugins(
    folder: RunFolder, recipe: schema.Recipe
) -> tuple[dict[str, Any], dict[str, str]]:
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
                code = source.read_bytes()
                if b"__file__" in code:
                    notices.warn(
                        f"{source} uses __file__, but resume, eval and predict execute a copy in "
                        "the run folder, with only Python files beside it. Name any other file "
                        "by an absolute path in the recipe."
                    )
                place = home / source.relative_to(file.parent)
                (folder.store / place.as_posix()).put(code)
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
