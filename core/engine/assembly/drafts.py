"""Writing the recipe that `init` has drafted."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from trainer.config.errors import InputError, printable
from trainer.config.places import absolute
from trainer.core.engine.host import files
from trainer.core.engine.storage.outputs import check_output


def check_new(out: Path) -> None:
    check_output(out, (".toml",))
    if out.exists():
        raise InputError(f"--out {out}: it already exists. Remove it, or choose another name.")


def write_draft(raw: Mapping[str, Any], comments: Mapping[str, str], out: Path) -> None:
    """The `comments` are by the dotted name of a table or a key."""
    data = dict(raw["data"])
    data |= {key: _relative(data[key], out) for key in ("path", "eval_path") if key in data}
    document = _commented({**raw, "data": data}, comments, tomlkit.document())
    files.write_text(out, tomlkit.dumps(document))


def _commented(
    raw: Mapping[str, Any], comments: Mapping[str, str], table: Any, at: str = ""
) -> Any:
    """`table` filled with `raw`. A key's comment stands above it, and a table's at its top."""
    for line in comments.get(at.rstrip("."), "").splitlines():
        table.add(tomlkit.comment(printable(line)))
    for key, value in raw.items():
        if isinstance(value, dict) and at in ("", "targets."):
            value = _commented(value, comments, tomlkit.table(key == "targets"), f"{at}{key}.")
        elif key == "groups":
            value = [_commented(group, comments, tomlkit.table(), f"{at}{key}.") for group in value]
        else:
            _commented({}, comments, table, at + key)
        table.add(key, value)
    return table


def _relative(path: str, recipe: Path) -> str:
    """The path as the recipe should name it: relative if it is nearby, so that both can move."""
    folder = absolute(recipe).parent
    relative = os.path.relpath(path, folder)
    is_near = not relative.startswith("../../") and absolute(folder / relative) == Path(path)
    return relative if is_near else path
