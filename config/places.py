"""The paths that users give, and where trainer keeps what it can make again."""

import errno
import os
import re
from pathlib import Path, PosixPath

from trainer.config.errors import InputError

Place = str | os.PathLike[str]


class Url(PosixPath):
    """s3://bucket/key or gs://bucket/key. Only a store can open one."""

    def __str__(self) -> str:
        return re.sub(r"^(\w+:)/+", r"\1//", super().__str__())

    def absolute(self) -> "Url":
        return self

    def resolve(self, strict: bool = False) -> "Url":
        return self


def as_url(text: Place) -> Url | None:
    """A Path that was made of a URL has only one slash left."""
    if not (found := re.match(r"(?i)(s3|gs):/+(.*)", os.fspath(text), re.DOTALL)):
        return None
    bucket, *key = found[2].split("/")
    if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"[?#\x00-\x1f]", found[2]) or ".." in key:
        raise InputError(
            "A bucket's address is s3://BUCKET/KEY or gs://BUCKET/KEY, and nothing more. "
            "Credentials and the endpoint come from the environment."
        )
    return Url(f"{found[1].lower()}:/{found[2]}")


def user_path(text: Place) -> Path:
    """A path with `~` expanded as the shell does, unless the system could never use it."""
    if url := as_url(text):
        return url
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
    if url := as_url(path):
        return url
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
