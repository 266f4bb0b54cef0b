"""Finding, reading and writing recipe files."""

import codecs
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli

from trainer import recipes
from trainer.config.errors import InputError, in_recipe, listing
from trainer.config.overrides import TOO_DEEP, anchor_paths, apply_overrides, plain
from trainer.config.places import Place, user_path
from trainer.config.schema import Recipe
from trainer.config.validation import validate

MAX_RECIPE_BYTES = 4 * 2**20
SHIPPED = Path(recipes.__file__).resolve().parent


def find_recipe(name: Place) -> Path:
    """The recipe file at `name`, or else the shipped recipe called that."""
    path = user_path(name)
    if path.exists() and not path.is_dir():
        return path
    shipped = SHIPPED / f"{path.stem}.toml"
    if path.parent in (Path(), Path("recipes")) and shipped.is_file():
        return shipped
    if (path / "recipe.toml").is_file():
        raise InputError(f"{path} is a run folder. Continue it with: trainer resume {path}")
    names = listing(sorted(file.stem for file in SHIPPED.glob("*.toml")))
    raise InputError(f"{path}: no such recipe file. The shipped recipes are: {names}.")


def read_recipe(
    path: Path, overrides: Mapping[str, Any] | None = None, text: str | None = None
) -> Recipe:
    """The recipe in `path`, or this `text` of it, overridden, checked and with absolute paths."""
    raw = plain(_parse(path, _read(path) if text is None else text.encode()), path)
    with in_recipe(path):
        return validate(apply_overrides(anchor_paths(raw, path.absolute().parent), overrides or {}))


def recipe_text(raw: Mapping[str, Any]) -> str:
    import tomli_w

    text = tomli_w.dumps(raw)
    if found := re.search(r".*[\ud800-\udfff].*", text):
        raise InputError(f"{found[0].strip()}: a recipe can hold only names that are UTF-8 text.")
    return text


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_RECIPE_BYTES:
        raise InputError(f"{path}: a recipe may be 4 MiB at most. Is this a data file?")
    return content


def _parse(path: Path, content: bytes) -> dict[str, Any]:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
        return tomli.loads(text)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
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
