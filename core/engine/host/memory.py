"""How much memory the host and its devices have."""

import os
from typing import Any


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_of(device: Any) -> int | None:
    """The bytes that JAX may use on a device of this process, if that is known."""
    if device.platform == "cpu":
        return host_memory()
    return (device.memory_stats() or {}).get("bytes_limit")
