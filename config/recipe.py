"""Finding, reading and writing recipe files."""

import codecs
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import Any

import tomli

from trainer import recipes
from trainer.config import secrets
from trainer.config.errors import InputError, RecipeError, command_line, listing
from trainer.config.overrides import (
    TOO_DEEP,
    anchor_paths,
    apply_overrides,
    flatten,
    merge,
    numbered,
    plain,
)
from trainer.config.places import Place, as_url, user_path
from trainer.config.schema import Recipe
from trainer.config.validation import validate

MAX_RECIPE_BYTES = 4 * 2**20
SHIPPED = Path(recipes.__file__).resolve().parent
FROM_PYTHON = Path("<recipe>")
_LONGEST_CHAIN = 20

Layer = tuple[Path, dict[str, Any]]


def find_recipe(name: Place) -> Path:
    """The recipe file at `name`, or else the shipped recipe called that."""
    path = user_path(name)
    if path.exists() and not path.is_dir():
        return path
    shipped = SHIPPED / f"{path.stem}.toml"
    if path.parent in (Path(), Path("recipes")) and shipped.is_file():
        return shipped
    if as_url(path) or (path / "recipe.toml").is_file():
        raise InputError(f"{path} is a run folder. Continue it: {command_line('resume', path)}")
    raise InputError(f"{path}: no such recipe file. {_shipped()}")


def read_recipe(
    path: Path,
    overrides: Mapping[str, Any] | None = None,
    text: str | None = None,
    reads_environment: bool = True,
) -> Recipe:
    """The recipe in `path`, or this `text` of it, overridden, checked and with absolute paths."""
    raw = _merged(_layers(path, text))
    with in_recipe(path):
        raw = apply_overrides(raw, overrides or {})
        recipe = _with_environment(raw) if reads_environment else validate(raw)
        check_unscheduled(recipe, overrides or {})
    return recipe


def recipe_from(raw: Mapping[str, Any], overrides: Mapping[str, Any]) -> Recipe:
    """The recipe in a dict, whose paths are relative to the current folder."""
    layers = _with_bases(FROM_PYTHON, plain(raw, FROM_PYTHON), ())
    with in_recipe(FROM_PYTHON):
        recipe = _with_environment(apply_overrides(_merged(layers), overrides))
        check_unscheduled(recipe, overrides)
    return recipe


def overridden(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    changed = _with_environment(apply_overrides(recipe.as_dict(), overrides)).written_as(recipe)
    check_unscheduled(changed, overrides)
    return changed


def check_unscheduled(recipe: Recipe, changed: Iterable[str]) -> None:
    """Refuse a new value for a key that follows a schedule, as it would have no effect."""
    tables = recipe.as_dict()
    scheduled = [numbered(tables, curve.key) for curve in recipe.schedules or ()]
    for key in changed:
        if (full := numbered(tables, key)) in scheduled:
            raise RecipeError(
                f"{key}: it follows a schedule, so a new value would have no effect. Change "
                f"schedules.{scheduled.index(full)}.points instead."
            )


def _with_environment(raw: dict[str, Any]) -> Recipe:
    """A path that a variable gives is relative to the current folder.

    One that is not set stays as written, since a trained model needs few of its recipe's keys.
    """
    written = {}

    def expanded(at: secrets.Location, text: str) -> str:
        if not secrets.VARIABLE.search(text):
            return text
        value = anchor_paths(secrets.expand(text), Path.cwd(), at)
        written[at, value] = text
        return value

    recipe = validate(secrets.map_strings(raw, expanded))
    for (at, value), text in written.items():
        # A choice among our own words, such as a precision, is no secret, and must stay readable.
        with suppress(ValueError):
            recipe.with_values({".".join(at): text})
            recipe._written[at, value] = text
    return recipe


@contextmanager
def in_recipe(source: Path, note: str = "") -> Iterator[None]:
    """Prefix each recipe error raised inside with the file that its key came from."""
    try:
        yield
    except RecipeError as error:
        layers = []
        with suppress(InputError):
            layers = [(path, flatten(raw)) for path, raw in reversed(_layers(source))]

        def origin(problem: str) -> Path:
            key = problem.partition(":")[0]
            homes = (p for p, flat in layers if any(f"{k}.".startswith(f"{key}.") for k in flat))
            return next(homes, source)

        raise InputError(*(f"{origin(p)}{note}: {p}" for p in error.problems)) from None


def _layers(path: Path, text: str | None = None, heirs: tuple[Path, ...] = ()) -> list[Layer]:
    """The recipes that this one extends, each before its heirs, and then itself."""
    raw = plain(_parse(path, recipe_file_text(path) if text is None else text), path)
    return _with_bases(path, raw, heirs)


def _with_bases(path: Path, raw: dict[str, Any], heirs: tuple[Path, ...]) -> list[Layer]:
    names = raw.pop("extends", [])
    layers = []
    chain = (*heirs, path.resolve())
    for name in names if isinstance(names, list) else [names]:
        if not isinstance(name, str):
            raise InputError(f"{path}: extends: must be a path, a shipped name or a list of them.")
        name = secrets.expand(name)
        base = user_path(path.parent / os.path.expanduser(name))
        if not base.is_file():
            base = SHIPPED / f"{name}.toml" if re.fullmatch(r"\w+", name) else base
        if not base.is_file():
            raise InputError(f"{path}: extends: there is no file {name}. {_shipped()}")
        if base.resolve() in chain or len(chain) > _LONGEST_CHAIN:
            raise InputError(f"{path}: extends: {name} leads back to itself, or too far.")
        layers += _layers(base, heirs=chain)
        if len(layers) > 10 * _LONGEST_CHAIN:
            raise InputError(f"{path}: extends: that is over {10 * _LONGEST_CHAIN} files.")
    return [*layers, (path, anchor_paths(raw, path.absolute().parent))]


def _merged(layers: list[Layer]) -> dict[str, Any]:
    return reduce(merge, (raw for _, raw in layers))


def _shipped() -> str:
    return (
        f"The shipped recipes are: {listing(sorted(f.stem for f in SHIPPED.glob('*.toml')), 20)}."
    )


def recipe_text(raw: Mapping[str, Any]) -> str:
    import tomli_w

    text = tomli_w.dumps(raw)
    if found := re.search(r".*[\ud800-\udfff].*", text):
        raise InputError(f"{found[0].strip()}: a recipe can hold only names that are UTF-8 text.")
    return text


def concealed(text: str) -> str:
    """A stored recipe's text, without any secret."""
    return recipe_text(secrets.map_strings(tomli.loads(text), secrets.conceal))


def recipe_file_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_RECIPE_BYTES:
        raise InputError(f"{path}: a recipe may be 4 MiB at most. Is this a data file?")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomli.loads(text)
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
