"""Finding, reading and writing recipe files."""

import codecs
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli

from trainer import recipes
from trainer.config.errors import InputError, in_recipe, listing
from trainer.config.overrides import anchor_paths, apply_overrides
from trainer.config.schema import Recipe
from trainer.config.validation import validate

if TYPE_CHECKING:
    from os import PathLike

MAX_RECIPE_BYTES = 4 * 2**20
SHIPPED = Path(recipes.__file__).resolve().parent


def find_recipe(name: "str | PathLike[str]") -> Path:
    """The recipe file at `name`, or else the shipped recipe called that."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = SHIPPED / f"{path.stem}.toml"
    if path.parent in (Path(), Path("recipes")) and shipped.is_file():
        return shipped
    if (path / "recipe.toml").is_file():
        raise InputError(f"{path} is a run folder. Continue it with: trainer resume {path}")
    names = listing(sorted(file.stem for file in SHIPPED.glob("*.toml")))
    raise InputError(f"{path}: no such recipe file. The shipped recipes are: {names}.")


def read_recipe(path: Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """The recipe in `path` with the overrides applied, checked, and its paths made absolute."""
    raw = anchor_paths(_parse(path), path.absolute().parent)
    with in_recipe(path):
        return validate(apply_overrides(raw, overrides or {}))


def recipe_text(raw: Mapping[str, Any]) -> str:
    import tomli_w

    return tomli_w.dumps(raw)


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_RECIPE_BYTES:
        raise InputError(f"{path}: a recipe may be 4 MiB at most. Is this a data file?")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
        return tomli.loads(text)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path}: its lists or tables are nested too deeply.") from None
    except tomli.TOMLDecodeError as error:
        source = text.split("\n")[error.lineno - 1].strip()[:120]
        advice = ""
        if "\\" in source:
            advice = " Put text with backslashes in 'single quotes'."
        elif error.msg == "Invalid value":
            advice = ' Text needs straight "quotes"; true and false are lower case.'
        raise InputError(
            f"{path}, line {error.lineno}: not valid TOML: {error.msg}.{advice}\n  {source}"
        ) from None
