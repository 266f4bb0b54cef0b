"""What made a run: the command, the state of the git checkout around it, and the times."""

import re
import subprocess
import sys
from datetime import UTC, datetime
from os import environ
from pathlib import Path

from trainer.core.storage.metadata import Launch

_SECRET = re.compile(r"(?i)key|token|secret|passw|credential|auth")
_SHORTEST_SECRET = 6


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def this_launch(source: Path, step: int, is_fused: bool) -> Launch:
    """The checkout is the one around the recipe or, if there is none, around the working folder."""
    commits = {folder: _git(folder, "rev-parse", "HEAD") for folder in (source.parent, Path())}
    folder = next((folder for folder, commit in commits.items() if commit), None)
    changes = folder and _git(folder, "status", "--porcelain", "--untracked-files=no")
    return Launch(
        command=list(map(_without_secrets, sys.argv)),
        commit=commits[folder] if folder else None,
        clean=None if changes is None else not changes,
        step=step,
        fused=is_fused,
        started=now(),
    )


def _git(folder: Path, *words: str) -> str | None:
    if not any((above / ".git").exists() for above in (folder / "_").absolute().parents):
        return None
    command = ["git", "--no-optional-locks", "-C", str(folder), *words]
    try:
        return subprocess.check_output(
            command, stderr=subprocess.DEVNULL, text=True, timeout=10
        ).strip()
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _without_secrets(word: str) -> str:
    """A shell may have put a variable's value in the command."""
    for name, value in environ.items():
        if _SECRET.search(name) and len(value) >= _SHORTEST_SECRET:
            word = word.replace(value, f"${name}")
    return re.sub(r"://[^/@]*@", "://", word)
