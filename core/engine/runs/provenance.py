"""What made a run: the command, the state of the git checkout around it, and the times."""

import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

from trainer.config.schema import Recipe
from trainer.core.engine.storage.metadata import Launch


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def this_launch(recipe: Recipe, source: Path, step: int, is_fused: bool) -> Launch:
    """The checkout is the one around the recipe or, if there is none, around the working folder."""
    commits = {folder: _git(folder, "rev-parse", "HEAD") for folder in (source.parent, Path())}
    folder = next((folder for folder, commit in commits.items() if commit), None)
    changes = folder and _git(folder, "status", "--porcelain", "--untracked-files=no")
    return Launch(
        command=list(map(recipe.without_secrets, sys.argv)),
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
