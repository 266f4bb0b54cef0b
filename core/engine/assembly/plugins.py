"""Import paths: `file.py:name` and `package.module:name`."""

import ast
import importlib
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.config.errors import RecipeError, suggestion
from trainer.config.overrides import IMPORT_KEYS, flatten
from trainer.config.places import Place, as_url
from trainer.config.schema import Recipe
from trainer.core.engine.host import files
from trainer.core.engine.storage.stores import store_at

# The modules that plug-in files imported from their own folders.
_neighbours: set[str] = set()
# The objects that recipes from Python have held, by what follows the prefix in their kinds.
LIVE: dict[str, Any] = {}
LIVE_PREFIX = "<live>:"


def resolve(kind: str, key: str, built_in: Mapping[str, str] | None = None) -> Any:
    """The object that `kind` names. The `built_in` names are aliases of import paths."""
    built_in = built_in or {}
    if kind.startswith(LIVE_PREFIX):
        if kind.removeprefix(LIVE_PREFIX) not in LIVE:
            raise RecipeError(
                f"{key}: this was a live Python object, which the run folder does not hold. Give "
                "the same recipe to trainer.run(recipe, dir=RUN, resume=True). That continues the "
                "run or, if it has finished, returns it."
            )
        return LIVE[kind.removeprefix(LIVE_PREFIX)]
    where, colon, name = built_in.get(kind, kind).rpartition(":")
    if not (colon and where and name):
        advice = f"{suggestion(kind, built_in)} " if built_in and not kind.endswith(".py") else ""
        raise RecipeError(
            f'{key}: unknown kind {kind!r}. {advice}Name your own as "file.py:name" or '
            '"package.module:name".'
        )
    found: Any = (
        _load_file(local_copy(where), key) if where.endswith(".py") else _import(where, key)
    )
    for part in name.split("."):
        if not hasattr(found, part):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise RecipeError(f"{key}: {where} has no {part!r}. {suggestion(part, public)}")
        found = getattr(found, part)
    return found


def local_copy(file: Place) -> Path:
    """A plug-in of a run in a bucket is fetched, with those beside it."""
    if (url := as_url(file)) is None:
        return Path(file)
    return store_at(url.parent).local() / url.name


def file_of(kind: object) -> Path | None:
    """The file that an import path names, if it names one."""
    where = kind.rpartition(":")[0] if isinstance(kind, str) else ""
    return Path(where) if where.endswith(".py") else None


def plugin_files(recipe: Recipe) -> dict[str, str]:
    """The recipe's import paths that name a file, by dotted key."""
    flat = flatten(recipe.as_dict())
    if isinstance(rewards := flat.get("task.reward"), list):
        flat |= {f"task.reward.{number}": each for number, each in enumerate(rewards)}
    tables = r"\w+|(optimizer\.groups|losses|eval\.hooks|augment)\.\d+|targets\.[\w-]+\.model"
    tables += r"|(data|(data\.sources|eval\.sets)\.\d+)(\.(eval_)?source)?|log\.logger"
    tables += r"|schedules\.\d+|optimizer(\.groups\.\d+)?\.schedule"
    key_of_a_table = rf"({tables})\.({'|'.join(IMPORT_KEYS)})|task\.reward\.\d+"
    return {k: v for k, v in flat.items() if re.fullmatch(key_of_a_table, k) and file_of(v)}


def with_neighbours(file: Path) -> list[Path]:
    """A plug-in file, and the Python files beside it that it imports, directly or not."""
    found = [file]
    for path in found:
        for name in _imported_names(path):
            package = file.parent / name
            is_package = name != "trainer" and (package / "__init__.py").is_file()
            near = sorted(package.rglob("*.py")) if is_package else [file.parent / f"{name}.py"]
            found += [other for other in near if other.is_file() and other not in found]
    return found


def _imported_names(path: Path) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return [name.partition(".")[0] for name in names]


def _load_file(file: Path, key: str) -> ModuleType:
    if not file.is_file():
        raise RecipeError(f"{key}: there is no file {file}.")
    sources = with_neighbours(file)
    # Named by place and content: one file is run once, and an edited one is run again.
    identity = files.sha256_text(str([(path, files.sha256(path)) for path in sources]))
    name = f"trainer_plugin_{re.sub(r'[^a-zA-Z0-9]', '_', file.stem)}_{identity[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if len(sources) > 1:
        _expose(file.parent, {path.relative_to(file.parent).parts[0] for path in sources[1:]})
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _expose(folder: Path, entries: set[str]) -> None:
    """Make a folder's modules importable, in place of another plug-in's of the same names."""
    for name in (entry.removesuffix(".py") for entry in entries):
        if name in _neighbours:
            for loaded in [m for m in sys.modules if m.partition(".")[0] == name]:
                del sys.modules[loaded]
        if name not in sys.modules:
            _neighbours.add(name)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()
    # Bytecode would change a run folder that is only being read, and so its need of trust.
    sys.dont_write_bytecode = True


def _import(name: str, key: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        raise RecipeError(
            f'{key}: no module {name!r} is installed. For a file, write "{name}.py:...".'
        ) from None
