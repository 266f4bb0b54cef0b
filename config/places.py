"""The paths that users give, and where trainer keeps what it can make again."""

import errno
import os
from pathlib import Path

from trainer.config.errors import InputError

Place = str | os.PathLike[str]


def user_path(text: Place) -> Path:
    """A path with `~` expanded as the shell does, unless the system could never use it."""
    try:
        path = Path(os.path.expanduser(text))
        path.stat()
    except ValueError as error:
        raise InputError(f"{os.fspath(text)!r} cannot be a path: {error}.") from None
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES):
            raise InputError(f"{str(path)[:200]}: {error.strerror}.") from None
    return path


def absolute(path: Place) -> Path:
    """The path from the root. Links stay as they are, except one that `..` follows."""
    whole = Path()
    for part in Path(path).absolute().parts:
        if part == "..":
            whole = (whole.resolve() if whole.is_symlink() else whole).parent
        else:
            whole /= part
    return whole


def cache_folder() -> Path:
    """The user's own cache, for encoded data and compiled programs. It is safe to delete."""
    if chosen := os.environ.get("TRAINER_CACHE"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainer"
