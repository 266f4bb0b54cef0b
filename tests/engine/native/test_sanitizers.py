"""The C++ kernels under the address and undefined-behaviour sanitizers. It needs g++ and Linux."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
WHICH = "from trainer.core.engine.native import library; print(library._library()._name)"


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.faults
def test_the_kernels_touch_only_their_own_memory(tmp_path):
    """They are built in a copy, so that the installed ones stay as they are."""
    copy = tmp_path / "trainer"

    def python(*words, **settings):
        command = [sys.executable, *words]
        return subprocess.check_output(command, cwd=copy, env=os.environ | settings, text=True)

    ignored = shutil.ignore_patterns(".*", "*.so", "__pycache__", "format-*")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    python("setup.py", "-q", "build_ext", "--inplace", CFLAGS=FLAGS, CXXFLAGS=FLAGS, LDFLAGS=FLAGS)
    (built,) = copy.glob("core/engine/native/*.so")
    assert b"__asan_report_load" in built.read_bytes()
    sanitized = {
        "PYTHONPATH": str(copy / "src"),
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little as it ends.
        "KERNEL_EXAMPLES": os.environ.get("KERNEL_EXAMPLES", "20"),
    }
    assert built.samefile(python("-c", WHICH, **sanitized).strip())
    said = python(
        "-m", "pytest", "-s", "-m", "", "tests/engine/native/test_agreement.py", **sanitized
    )
    assert " passed" in said
