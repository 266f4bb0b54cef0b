"""Settings for the whole process, which a command may make but a library call should not."""

import gc
import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.config.errors import TrainerError
from trainer.config.places import cache_folder
from trainer.core.engine.devices.cards import has_gpu

# Huge pages make random rows of a large table quicker to reach. The rest keeps a step's freed
# buffers for the next step, where glibc would return them to the kernel each time.
ALLOCATOR = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (
        "hugetlb=1",
        f"mmap_threshold={2**25}",
        f"trim_threshold={2**27}",
        "arena_max=1",
    )
)


def prepare() -> None:
    """Call before JAX is imported. The user's own environment variables win."""
    # Importing and tracing make millions of objects that live on, so collect less often.
    gc.set_threshold(100_000, 10, 10)
    if _trains() and "--dry-run" not in sys.argv:
        gc.disable()  # Until `end_imports`.
    # Compiled programs are trusted as code, so they live with the user and never in a run folder.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with suppress(TrainerError):  # With no private place for them, they are not kept.
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_folder() / "compiled")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if not _trains() or sys.argv[1] == "sweep" or "--dry-run" in sys.argv:
        # JAX would take most of the memory of a GPU on which a run or another worker may train.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Orbax logs hundreds of lines about a failed write, which is then reported in one.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).disabled = True
    logging.getLogger("jax._src.xla_bridge").addFilter(_is_not_about_a_missing_gpu)
    sys.unraisablehook = _report_unless_from_a_failed_write


def end_imports() -> None:
    """Collect garbage again, but never look at what the imports have made."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _is_not_about_a_missing_gpu(record: logging.LogRecord) -> bool:
    """With the CUDA plug-in installed and no GPU, as for `--on`, JAX logs a whole traceback."""
    return has_gpu() or "plugin configuration error" not in record.getMessage()


def _trains() -> bool:
    return sys.argv[1:2] in (["run"], ["resume"], ["sweep"])


def _report_unless_from_a_failed_write(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def restart_with_tuned_allocator() -> None:
    """Before training, start again as the same process with settings that glibc reads only then."""
    is_command = Path(sys.argv[0]).name in ("trainer", "__main__.py") and sys.gettrace() is None
    if _trains() and is_command and sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        with suppress(OSError):
            os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": ALLOCATOR})


def mend_compilation_cache(warning: str) -> bool:
    """Whether JAX warns of its cache. If so, a torn entry, which JAX would keep, is removed."""
    found = re.match(
        r"Error (reading|writing) persistent compilation cache entry for '([^']+)'", warning
    )
    if found and found[1] == "reading":
        with suppress(OSError, TrainerError):
            for entry in (cache_folder() / "compiled").glob(f"{found[2]}-*"):
                entry.unlink()
    return found is not None
