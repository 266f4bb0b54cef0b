"""`--set KEY=VALUE`, and the paths in a recipe, which depend on where they were written."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from datetime import date, time
from pathlib import Path
from typing import Any

import tomli

from trainer.config import secrets
from trainer.config.errors import InputError
from trainer.config.places import absolute, as_url, user_path

Overrides = Mapping[str, Any] | Iterable[str]

# Of the keys of one of these sets, a table may have only one.
_ALTERNATIVES: dict[tuple[str, ...], set[str]] = {
    ("run",): {"steps", "epochs", "tokens"},
    ("data",): {"holdout", "eval_path"},
}
_PATHS: set[tuple[str, ...]] = {("data", "path"), ("data", "eval_path"), ("warm_start", "path")}
_PATHS |= {("data", "source", "path"), ("data", "eval_source", "path")}
# Each of these is a list of tables like [data].
_LIKE_DATA = (("data", "sources"), ("eval", "sets"))
# These also take names, such as "bytes" or a model on the Hub.
_PATHS_IF_PRESENT = {("data", "tokenizer"), ("data", "template"), ("model", "pretrained")}
# A string here is short for a table with that kind.
NAMED_TABLES = ("schedule", "logger")
_DEEPEST = 50
TOO_DEEP = "its lists or tables are nested too deeply."
IMPORT_KEYS = ("kind", "env", "logger", "reward", "metric")


def parse_value(text: str) -> Any:
    """A TOML value, or failing that the text itself. Lists may hold bare words too."""
    text = text.strip()
    try:
        return tomli.loads(f"value = {text}")["value"]
    except tomli.TOMLDecodeError:
        pass
    except RecursionError:
        raise InputError(f"{text[:20]}...: {TOO_DEEP}") from None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[+-]?(\d+\.|\.\d+)([eE][+-]?\d+)?", text):
        return float(text)
    if re.fullmatch(r"\[[^\[\]]*\]", text):
        return [parse_value(item) for item in text[1:-1].split(",")]
    return text


def parse_overrides(overrides: Overrides | None) -> dict[str, Any]:
    """Dotted keys and their values, from a mapping or from `KEY=VALUE` strings."""
    if isinstance(overrides, Mapping):
        return {key: plain(value, f"--set {key}") for key, value in overrides.items()}
    parsed: dict[str, Any] = {}
    for item in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {item}: expected KEY=VALUE, such as --set run.steps=100.")
        parsed.pop(key.strip(), None)  # The last mention decides the order too.
        parsed[key.strip()] = parse_value(value)
    return parsed


def plain(value: Any, where: object, depth: int = 0) -> Any:
    """The value in TOML's own types. NumPy's numbers and arrays, tuples and paths are taken."""
    if depth > _DEEPEST:
        raise InputError(f"{str(where)[:200]}: {TOO_DEEP}")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, where, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str | int | float | date | time | None):
        raise InputError(f"{where}: a recipe cannot hold a {type(value).__name__}.")
    return value


def apply_overrides(raw: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `raw` with the overrides in it. Their paths are relative to the current folder."""
    raw = copy.deepcopy(raw)
    for key, value in overrides.items():
        location = tuple(re.sub(r"\[(\d+)\]", r".\1", key).split("."))
        parent: Any = raw
        value = plain(value, f"--set {key}", len(location))
        for part in location[:-1]:
            slot = _slot(parent, part, key)
            if (
                isinstance(parent, dict)
                and part in NAMED_TABLES
                and isinstance(parent.get(part), str)
            ):
                parent[part] = {"kind": parent[part]}
            parent = parent.setdefault(slot, {}) if isinstance(parent, dict) else parent[slot]
        parent[_slot(parent, location[-1], key)] = anchor_paths(value, Path.cwd(), location)
        for other in _alternatives(location):
            parent.pop(other, None)
    return raw


def numbered(recipe: Mapping[str, Any], key: str) -> str:
    """The dotted key with the number of a loss, a source or a set in place of its name."""
    table: Any = recipe
    parts = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    for place, part in enumerate(parts):
        if isinstance(table, list):
            names = [each.get("name") if isinstance(each, dict) else None for each in table]
            parts[place] = str(names.index(part)) if part in names else part
            table = {str(number): each for number, each in enumerate(table)}
        table = table.get(parts[place]) if isinstance(table, dict) else None
    return ".".join(parts)


def _alternatives(location: tuple[str, ...]) -> set[str]:
    names = _ALTERNATIVES.get(location[:-1], set())
    return names - {location[-1]} if location[-1] in names else set()


def merge(base: Any, heir: Any, location: tuple[str, ...] = ()) -> Any:
    """`heir` over `base`. Tables merge key by key, unless their `kind` changes."""
    if location[-1:] and location[-1] in NAMED_TABLES:
        base, heir = ({"kind": each} if isinstance(each, str) else each for each in (base, heir))
    if not (isinstance(base, dict) and isinstance(heir, dict)):
        return heir
    if "kind" in base and heir.get("kind", base["kind"]) != base["kind"]:
        return heir
    replaced = {other for key in heir for other in _alternatives((*location, key))}
    kept = {key: value for key, value in base.items() if key not in replaced}
    return kept | {
        key: merge(base.get(key), value, (*location, key)) for key, value in heir.items()
    }


def anchor_paths(value: Any, folder: Path, location: tuple[str, ...] = ()) -> Any:
    """`value` with each path in it made absolute, taking relative ones from `folder`."""
    if isinstance(value, dict):
        return {key: anchor_paths(item, folder, (*location, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [anchor_paths(item, folder, location) for item in value]
    if not isinstance(value, str) or secrets.VARIABLE.match(value):
        return value
    if location[:2] in _LIKE_DATA:
        location = ("data", *(part for part in location[2:] if not part.isdecimal()))
    file, colon, name = value.rpartition(":")
    if colon and file.endswith(".py") and location[-1] in (*IMPORT_KEYS, *NAMED_TABLES):
        return f"{_absolute(file, folder)}:{name}"
    if (location in _PATHS or location[::2] == ("targets", "path")) and "://" not in value:
        return _absolute(value, folder)
    may_be_path = location[-2:] in _PATHS_IF_PRESENT and "://" not in value
    if may_be_path and os.path.exists(_absolute(value, folder)):
        return value if value in ("characters", "bytes") else _absolute(value, folder)
    return value


def value_at(recipe: Any, location: Iterable[str]) -> Any:
    for part in location:
        recipe = recipe[int(part)] if isinstance(recipe, list) else recipe[part]
    return recipe


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A recipe's values under the dotted keys that `--set` takes."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _absolute(path: str, folder: Path) -> str:
    return str(as_url(path) or absolute(user_path(folder / os.path.expanduser(path))))


def _slot(parent: Any, part: str, key: str) -> Any:
    if isinstance(parent, dict):
        return part
    if not isinstance(parent, list):
        raise InputError(f"--set {key}: {parent!r} is a value, not a table with a key {part!r}.")
    if not part.isdecimal() or int(part) >= len(parent):
        raise InputError(
            f"--set {key}: {part!r} is not a position in a list of {len(parent)}; "
            "they count from 0."
        )
    return int(part)
