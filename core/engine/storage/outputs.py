"""Where a command may write. Every output is checked here, before any work is done."""

from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from trainer.config.errors import InputError
from trainer.config.overrides import flatten
from trainer.config.places import Place, absolute, as_url, user_path
from trainer.config.secrets import expand
from trainer.core.engine.data import inputs
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.stored import StoredRun


def check_output(
    out: Path, suffixes: tuple[str, ...], *reads: Place | None, weights: str | None = None
) -> None:
    """Refuse a file of the wrong kind too. `weights` is that option, which may name a file."""
    check_unread(out, *reads, weights if weights and Path(weights).is_file() else None)
    if out.is_dir() or out.suffix.lower() not in suffixes:
        raise InputError(f"--out {out}: must be a file whose name ends in {' or '.join(suffixes)}.")


def check_empty_folder(out: Path) -> None:
    check_unread(out)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out {out}: must be a new or empty folder.")


def check_unread(out: Path, *reads: Place | None, flag: str = "--out") -> None:
    """Refuse a place that belongs to any run, or that is one of the command's inputs.

    Args:
        reads: Files, globs, folders and runs. A run stands for all that its recipes name.
    """
    if as_url(out):
        raise InputError(f"{flag}: only a run can be written to a bucket. Name a local place.")
    whole = user_path(out).resolve()
    for run in (RunFolder(parent) for parent in whole.parents):
        if run.exists and any(whole.is_relative_to(part.path) for part in run.parts):
            raise InputError(
                f"{flag} {out}: that place belongs to the run {run.path}. Choose another."
            )
    for place in filter(None, reads):
        for name, path in _inputs_at(place):
            if _is_read(whole, path):
                raise InputError(
                    f"{flag} {out}: that would overwrite or add to {name}. Choose another name."
                )


def _inputs_at(place: Place) -> Iterator[tuple[str, Place]]:
    """A stored recipe's own paths are absolute. Any argument of a plug-in may be a path too."""
    try:
        run = StoredRun.open(place)
    except InputError:
        yield f"the input {place}", absolute(user_path(place))
        return
    yield from (("one of the run's plug-ins", path) for path in run.metadata.plugins.values())
    for recipe in (
        run.stored_recipe,
        *(run.recipe_in_force(e.through) for e in run.metadata.earlier),
    ):
        flat = flatten(recipe.as_dict())
        kinds = [key for key in flat if key.endswith(".kind") and ":" in str(flat[key])]
        plugins = tuple(key.removesuffix("kind") for key in kinds)
        for key, value in flat.items():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str) and (
                    item.startswith(("/", "$")) or key.startswith(plugins)
                ):
                    yield f"the run's {key}", expand(item)


def _is_read(out: Path, place: Place) -> bool:
    """Whether `out` is this file, is a file of this folder, or would match this glob."""
    with suppress(InputError, OSError):  # It is no path, or nothing is there.
        path = user_path(place)
        if as_url(path) or not path.name or RunFolder(path).exists:
            return False
        if path.is_dir():
            targets = (each.resolve() for each in (path, *path.iterdir()))
            return out.is_file() and any(map(out.is_relative_to, targets))
        if path.is_absolute() and _matches(out, path):
            return True
        return out.exists() and any(map(out.samefile, inputs.expand(str(path))))
    return False


def _matches(out: Path, pattern: Path) -> bool:
    """As `inputs.expand` would match it, if it were there."""
    root = next(parent for parent in pattern.parents if parent.is_dir())
    if not out.is_relative_to(root.resolve()):
        return False
    rest = out.relative_to(root.resolve())
    wanted = pattern.relative_to(root)
    has_depth = "**" in wanted.parts or len(rest.parts) == len(wanted.parts)
    return has_depth and fnmatchcase(str(rest), str(wanted).replace("**/", "*"))
