"""Where trainer keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """The user's own cache, for encoded data and compiled programs. It is safe to delete."""
    if chosen := os.environ.get("TRAINER_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainer"
