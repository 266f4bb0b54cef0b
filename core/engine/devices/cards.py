"""This host's NVIDIA cards, found without JAX.

scripts/trainer runs this file before anything is installed, so it imports only from Python itself.
"""

import os
import subprocess
from pathlib import Path


def device_files() -> list[str]:
    """WSL has no file for each card, and brings its driver's tools if there is any."""
    files = [*Path("/dev").glob("nvidia[0-9]*"), *Path("/usr/lib/wsl/lib").glob("nvidia-smi")]
    return sorted(map(str, files))


def selection() -> str | None:
    return os.environ.get("CUDA_VISIBLE_DEVICES", os.environ.get("ROCR_VISIBLE_DEVICES"))


def visible_count() -> int:
    if (listed := selection()) is None:
        return len(device_files())
    return len([name for name in listed.split(",") if name not in ("", "-1", "NoDevFiles")])


def has_gpu() -> bool:
    return visible_count() > 0 and bool(device_files())


def cuda_extra() -> str:
    """CUDA 13 needs a driver from 580 and a card from Turing on. It serves if neither is known."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(query, text=True, timeout=30).splitlines()
        cards = [(int(line.split(".")[0]), float(line.split(",")[1])) for line in lines]
    except (OSError, ValueError, subprocess.SubprocessError):
        return "cuda"
    is_old = any(driver < 580 or capability < 7.5 for driver, capability in cards)
    return "cuda12" if is_old else "cuda"
