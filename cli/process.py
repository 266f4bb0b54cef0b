"""Settings for the whole process, which a command may make but a library call should not."""

import gc
import logging
import os
import re
import sys
from contextlib import suppress
from typing import Any

from trainer.config.places import cache_folder

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def prepare() -> None:
    """Call before JAX is imported. The user's own environment variables win."""
    # Importing and tracing make millions of objects that live on, so collect less often.
    gc.set_threshold(100_000, 10, 10)
    # Compiled programs are trusted as code, so they live with the user and never in a run folder.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder() / "compiled"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # Orbax logs hundreds of lines about a failed write, which is then reported in one.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).disabled = True
    sys.unraisablehook = _report_unless_from_a_failed_write


def _report_unless_from_a_failed_write(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def keep_freed_memory() -> None:
    """Have glibc reuse a step's buffers, and not return them to the kernel after every call."""
    import ctypes

    if sys.platform == "linux" and not any(name.startswith("MALLOC_") for name in os.environ):
        with suppress(OSError, AttributeError):
            tune = ctypes.CDLL(None).mallopt
            tune(_M_MMAP_THRESHOLD, 32 * 2**20)
            tune(_M_TRIM_THRESHOLD, 512 * 2**20)
            tune(_M_ARENA_MAX, 1)


def mend_compilation_cache(warning: str) -> bool:
    """Whether JAX warns of its cache. If so, a torn entry, which JAX would keep, is removed."""
    found = re.match(
        r"Error (reading|writing) persistent compilation cache entry for '([^']+)'", warning
    )
    if found and found[1] == "reading":
        for entry in (cache_folder() / "compiled").glob(f"{found[2]}-*"):
            with suppress(OSError):
                entry.unlink()
    return found is not None
