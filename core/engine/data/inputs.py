"""Users' files: finding them, telling whether they changed, and opening text in any usual form."""

import codecs
import glob
import io
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trainer.config.errors import InputError, nearest
from trainer.config.places import user_path
from trainer.core.engine.data.cache import cached_json
from trainer.core.engine.host import files
from trainer.core.engine.protocols.data import DataRequest

# Hashing a file larger than this is worth remembering.
_LARGE = 64 * 2**20
# By their first bytes. The second kind of zstd frame is one that parallel compressors begin with.
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_CONTROL = re.compile(r"[\x00-\x07\x0e-\x19\x1c-\x1f\x7f]")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, with which it begins.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class DataChangedError(InputError):
    """The data is not that with which the run began."""


def expand(pattern: str) -> list[Path]:
    """The file at `pattern`, or else the files that it matches as a glob, in order."""
    path = user_path(pattern)
    if path.is_file():
        return [path]
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, or several with a glob: {path}/*")
    # The folders that exist are taken literally, whatever brackets their names hold.
    root = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    if found := [root / match for match in sorted(matches) if (root / match).is_file()]:
        return found
    close = nearest(path.name, (p.name for p in root.iterdir())) if root == path.parent else None
    advice = f"Did you mean {close!r}?" if close else "Name another with --set data.path=FILE."
    if "://" in pattern:
        advice = "Download it first; data must be on a file system."
    raise InputError(f"{pattern}: no such file. {advice}")


class Fingerprint(str):
    """The size and hash of the content of the files at `pattern`, whatever their names."""

    check: Callable[[], None]  # Raises if the files have changed since.

    @classmethod
    def of(cls, pattern: str, find: Callable[[str], list[Path]] = expand) -> "Fingerprint":
        paths = find(pattern)
        with reading(paths[0]):
            stamps = [stamp(path.stat()) for path in paths]

        def check() -> None:
            with reading(paths[0]):
                if [stamp(path.stat()) for path in find(pattern)] != stamps:
                    raise InputError(f"{pattern} changed while it was being read. Try again.")

        with reading(paths[0]):
            size = sum(path.stat().st_size for path in paths)
            digests = [_digest(path, check) for path in paths]
        check()
        combined = digests[0] if len(paths) == 1 else files.sha256_text("".join(digests))
        fingerprint = cls(f"{size:,} bytes with SHA-256 {combined[:32]}")
        fingerprint.check = check
        return fingerprint


def content_of(pattern: str) -> str:
    """The fingerprint of a file, a glob or all the files in a folder."""
    return str(Fingerprint.of(f"{pattern}/**" if Path(pattern).is_dir() else pattern))


def stamp(status: os.stat_result) -> list[int]:
    """What changes whenever a file is written or replaced."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def fingerprints(
    request: DataRequest, path: str, find: Callable[[str], list[Path]] = expand
) -> dict[str, Fingerprint]:
    """The fingerprints of the files at `path` and `eval_path`, checked to be the run's."""
    paths = {"data.path": path, "data.eval_path": request.eval_path}
    found = {key: Fingerprint.of(pattern, find) for key, pattern in paths.items() if pattern}
    check_unchanged(request, found)
    return found


def check_unchanged(request: DataRequest, now: Mapping[str, str]) -> None:
    """Refuse fingerprints that are not those that the run began with."""
    was = request.schema.fingerprint if request.schema else now
    if keys := [key for key in {**was, **now} if was.get(key) != now.get(key)]:
        raise DataChangedError(
            "The data has changed since this run began:",
            *(f"  {key}: was {was.get(key)}, is now {now.get(key)}" for key in keys),
            "If the original has moved, point to it with --set data.path=FILE. To go on with "
            "new data, resume the run with --dir NEW, which forks it.",
        )


def _digest(path: Path, check: Callable[[], None]) -> str:
    status = path.stat()
    if status.st_size < _LARGE:
        return files.sha256(path)
    identity = [str(path.resolve()), *stamp(status)]
    return cached_json("hash", identity, lambda: files.sha256(path), check)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a file that cannot be read in one line."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        name = getattr(error, "filename", None) or path
        raise InputError(f"{name}: cannot be read: {files.reason(error)}.") from None
    except UnicodeError as error:
        raise InputError(
            f"{path}: cannot be decoded ({error}). Name its encoding with data.encoding."
        ) from None


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, errors: str = "strict"
) -> Iterator[tuple[io.TextIOWrapper, BinaryIO]]:
    """A file as text with plain line ends, and the file on disk, whose position shows progress.

    Compression is undone. The text is UTF-8, unless a byte-order mark or else `encoding` says not.
    """
    with reading(path), path.open("rb") as raw:
        codec = next((c for magic, c in _CODECS.items() if raw.peek(4).startswith(magic)), None)
        stream = _unpacked(raw, codec) if codec else raw
        start = stream.peek(4)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a spreadsheet or a zip archive. Save it as CSV or text.")
        marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
        name = next(marked, encoding or "utf-8")
        try:
            yield io.TextIOWrapper(stream, name, errors), raw
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}, line {_undecodable_line(path, name)}: the byte "
                f"{error.object[error.start]:#04x} is not {name.removesuffix('-sig').upper()}. "
                'Name the file\'s encoding with data.encoding, such as "cp1252" for Western text '
                "from Windows."
            ) from None


def _undecodable_line(path: Path, encoding: str) -> int:
    """Text is decoded ahead of its reader, so the error itself does not tell the line."""
    with (
        open_text(path, encoding, "replace") as (replaced, _),
        open_text(path, encoding, "ignore") as (ignored, _),
    ):
        lines = enumerate(itertools.zip_longest(replaced, ignored), 1)
        return next((number for number, (one, other) in lines if one != other), 1)


def _unpacked(raw: BinaryIO, codec: str) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, codec))


def check_is_text(sample: str, path: Path) -> None:
    if len(_CONTROL.findall(sample)) > max(len(sample) / 100, 1):
        raise InputError(
            f"{path} does not hold text, JSON, CSV or Parquet. Only gzip and zstd are unpacked. If "
            'it is UTF-16 with no byte-order mark, set data.encoding = "utf-16-le".'
        )


def known_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise ValueError('must be an encoding that Python knows, such as "cp1251"') from None
    return name
