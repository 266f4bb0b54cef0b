"""Checking a command's `--out` before any work is done."""

from pathlib import Path

from trainer.config.errors import InputError
from trainer.config.places import as_url, user_path
from trainer.core.storage.folder import RunFolder


def check_output(out: Path, suffixes: tuple[str, ...], inputs: tuple[Path, ...] = ()) -> None:
    """Refuse a file of the wrong kind, or one that would overwrite any of `inputs`."""
    if user_path(out).exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"--out {out}: that would overwrite an input. Choose another name.")
    if out.is_dir() or out.suffix.lower() not in suffixes:
        raise InputError(f"--out {out}: must be a file whose name ends in {' or '.join(suffixes)}.")
    check_outside_runs(out)


def check_empty_folder(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out {out}: must be a new or empty folder.")
    check_outside_runs(out)


def check_outside_runs(out: Path, flag: str = "--out") -> None:
    if as_url(out):
        raise InputError(f"{flag}: only a run can be written to a bucket. Name a local place.")
    whole = out.resolve()
    for run in (RunFolder(parent) for parent in whole.parents):
        if run.exists and any(whole.is_relative_to(part.path) for part in run.parts):
            raise InputError(
                f"{flag} {out}: that place belongs to the run {run.path}. Choose another."
            )
