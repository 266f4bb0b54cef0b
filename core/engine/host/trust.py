"""Which code that a run folder names or holds this user has run before, or now agrees to run."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from trainer.config import secrets
from trainer.config.errors import InputError
from trainer.config.overrides import IMPORT_KEYS, value_at
from trainer.config.places import absolute
from trainer.core.engine.host import files

_BUILT_IN = re.compile(r"<live>:.*|optax(\.contrib)?:\w+")
_is_given = ContextVar("is_trust_given", default=False)

# From what identifies each thing that needs trust, to its description for the user.
Needs = dict[str, str]


@contextmanager
def trusting(is_given: bool) -> Iterator[None]:
    """As `--trust` does."""
    token = _is_given.set(is_given or _is_given.get())
    try:
        yield
    finally:
        _is_given.reset(token)


def needs_of(recipe: Mapping[str, Any], hashes: Mapping[Path, str]) -> Needs:
    """What a recipe, as it is stored, would run or read. `hashes` are of its run's plug-in files.

    An installed function, or a variable's value, can do harm through its arguments alone. So those
    are identified by their whole table.
    """
    needs = {f"file {digest}": f"run {path}" for path, digest in hashes.items()}
    for at, path in secrets.strings_in(recipe).items():
        if ":" not in path or not _is_import_key(at):
            continue
        file, _, name = path.rpartition(":")
        if file.endswith(".py"):
            needs[f"{name} in {hashes.get(absolute(file)) or _hash(Path(file))}"] = f"run {path}"
        elif not _BUILT_IN.fullmatch(path):
            needs[_table_text(recipe, at)] = f"run {path}, as {'.'.join(at)}"
    for at, text in secrets.strings_in(recipe).items():
        if names := secrets.VARIABLE.findall(text):
            needs[f"{at} {_table_text(recipe, at)}"] = (
                f"read the environment's {', '.join(names)}, for {'.'.join(at)}"
            )
    for name in ("wandb", "mlflow"):
        if (settings := recipe.get("log", {}).get(name, False)) is not False:
            needs[f"{name} {settings}"] = f"send its recipe and history to log.{name} = {settings}"
    for model in [recipe.get("model"), *(t.get("model") for t in recipe["targets"].values())]:
        if model and model.get("trust_remote_code"):
            source = str(model.get("pretrained"))
            code = [_hash(file) for file in sorted(Path(source).glob("*.py"))]
            identity = [source, model.get("revision"), model.get("architecture"), code]
            needs[f"remote {identity}"] = f"run the code of {source}"
    return needs


def require(needs: Needs, run: Path) -> None:
    """Refuse what the user has neither run before nor now agrees to."""
    if _is_given.get() or os.environ.get("TRAINER_TRUST") == "1":
        remember(needs)
    elif new := unmet(needs):
        raise InputError(
            f"{run} needs your trust. Using it would:",
            *(f"  {what}" for what in new),
            "Look at those first. Then give --trust once, or trust=True from Python.",
        )


def unmet(needs: Needs) -> list[str]:
    return sorted({what for identity, what in needs.items() if not _mark(identity).exists()})


def remember(needs: Needs) -> None:
    with suppress(OSError):  # The user will only be asked again.
        for mark in map(_mark, needs):
            mark.parent.mkdir(0o700, parents=True, exist_ok=True)
            mark.touch()


def _mark(identity: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "trainer" / "trusted" / files.sha256_text(ascii(identity))


def _is_import_key(at: secrets.Location) -> bool:
    return [part for part in at if not part.isdecimal()][-1] in IMPORT_KEYS


def _hash(file: Path) -> str:
    return files.sha256(file) if file.is_file() else f"the absent {file}"


def _table_text(recipe: Mapping[str, Any], at: secrets.Location) -> str:
    """The strings of the table that holds this key, and of the tables within that."""
    while not isinstance(table := value_at(recipe, at), dict):
        at = at[:-1]
    if "kind" in table:  # A plug-in file is trusted by its content, wherever it lies.
        table = table | {"kind": re.sub(r"^.*/(?=[^/]+\.py:)", "", table["kind"])}
    return str(sorted(secrets.strings_in(table).items()))
