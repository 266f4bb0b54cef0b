"""What a recipe may use but a run never stores: secrets, and the environment's values."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainer.config.errors import RecipeError

Location = tuple[str, ...]

WITHHELD = "<secret>"
VARIABLE = re.compile(r"\$\{env:(\w+)\}")

_SECRET_NAME = r"token|secret|password|api_?key|access_key|secret_key"
_SECRET_KEY = re.compile(rf"(?i)(.*[_-])?({_SECRET_NAME})")
_SPECIAL_TOKEN = re.compile(r"(?i)(.*_)?(end|start|stop|bos|eos|pad|unk|sep|cls|mask)_token")
# The keys of these tables are names from the user's data or model.
_TABLES_OF_NAMES = {"label_map", "rename", "config", "architecture"}
_SECRET_IN_URL = re.compile(rf"(?i)://[^/\s:@]*:([^/\s]+)@|[?&]\w*(?:{_SECRET_NAME})=([^&\s]+)")
_SHORTEST_IN_ENVIRONMENT = 8


def is_secret_key(name: str) -> bool:
    return bool(_SECRET_KEY.fullmatch(name)) and not _SPECIAL_TOKEN.fullmatch(name)


def map_strings(value: Any, change: Callable[[Location, str], Any], at: Location = ()) -> Any:
    """A copy of a recipe's tables with `change(location, string)` in place of each string."""
    if isinstance(value, dict):
        return {key: map_strings(item, change, (*at, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, (*at, str(n))) for n, item in enumerate(value)]
    return change(at, value) if isinstance(value, str) else value


def strings_in(tables: Mapping[str, Any]) -> dict[Location, str]:
    found: dict[Location, str] = {}
    map_strings(tables, found.__setitem__)
    return found


def expand(text: str) -> str:
    """The text with the present value of each `${env:NAME}` that is set."""
    return VARIABLE.sub(lambda found: os.environ.get(found[1], found[0]), text)


def check_expanded(tables: Mapping[str, Any], *table: str) -> None:
    for at, text in strings_in(tables).items():
        if found := VARIABLE.search(text):
            key = ".".join((*table, *at))
            raise RecipeError(f"{key}: the environment variable {found[1]} is not set.")


def secrets_in(at: Location, text: str) -> list[str]:
    """The secrets that the string at this place in a recipe gives literally."""
    found = [password or token for password, token in _SECRET_IN_URL.findall(text)]
    found += [value for value in _secrets_in_environment() if value in text]
    if at and is_secret_key(at[-1]) and _TABLES_OF_NAMES.isdisjoint(at):
        found = [text]
    return [secret for secret in found if secret and not VARIABLE.search(secret)]


def conceal(at: Location, text: str) -> str:
    secrets = secrets_in(at, text)
    if text in secrets:
        return WITHHELD
    for secret in secrets:  # A short password may also be part of the host's name.
        text = text.replace(f":{secret}@", f":{WITHHELD}@")
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?![\w:.>])", WITHHELD, text)
    return text


def check_given(arguments: Mapping[str, Any], table: str) -> None:
    """Refuse to use a component whose secret was left out when the run stored its recipe."""
    check_expanded({name: value for name, value in arguments.items() if is_secret_key(name)}, table)
    for at, text in strings_in(dict(arguments)).items():
        if WITHHELD in text:
            key = ".".join((table, *at))
            raise RecipeError(
                f"{key}: it holds a secret, which the run did not store. Give it again with --set "
                f"{key}=VALUE. To be asked no more, write ${{env:NAME}} in place of the secret."
            )


def _secrets_in_environment() -> Iterator[str]:
    """A shell may have put one of these in a command, under a key of any name."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_IN_ENVIRONMENT and is_secret_key(name):
            yield value
