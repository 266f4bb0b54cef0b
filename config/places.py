"""The paths that users give, and where trainer keeps what it can make again."""

import errno
import os
import re
import stat
from pathlib import Path, PosixPath

from trainer.config.errors import InputError, RunError

Place = str | os.PathLike[str]
_CACHED = {"buckets", "compiled", "data"}


class Url(PosixPath):
    """s3://bucket/key or gs://bucket/key. Only a store can open one."""

    def __str__(self) -> str:
        return re.sub(r"^(\w+:)/+", r"\1//", super().__str__())

    def absolute(self) -> "Url":
        return self

    def resolve(self, strict: bool = False) -> "Url":
        return self


def as_url(text: Place) -> Url | None:
    """A bucket's address, or None for a local path. Any other address is refused.

    A Path that was made of a URL has only one slash left.
    """
    if not (found := re.match(r"\s*([A-Za-z][\w+.:-]*):/+(.*)", os.fspath(text), re.DOTALL)):
        return None
    if found[1].lower() not in ("s3", "gs"):
        raise InputError(
            f"{found[1]}:// is not a kind of address that trainer opens. A run may be at s3:// or "
            "gs://, and all else must be on a file system: download it first, or mount it."
        )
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
    """The folder for encoded data, compiled programs and buckets' files. Only its user can enter.

    If the place that is named also serves others, as /tmp does, this is a folder inside it.
    """
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trainer")
    named = os.environ.get("TRAINER_CACHE") or usual
    if as_url(named):
        raise InputError("TRAINER_CACHE: must be a folder on a file system.")
    place = Path(os.path.expanduser(named))
    try:
        for folder in (place, place / f"trainer-{os.geteuid()}"):
            if _make_private(folder):
                return folder
        reason = "it cannot be made private"
    except OSError as error:
        reason = str(error.strerror)
    raise RunError(f"The cache cannot be in {place}: {reason}. Choose another with TRAINER_CACHE.")


def _make_private(folder: Path) -> bool:
    """Whether it now is. A folder that has another use keeps its mode."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        return False
    if status.st_mode & 0o077 and _CACHED.issuperset(os.listdir(folder)):
        folder.chmod(0o700)
    return not folder.stat().st_mode & 0o077
