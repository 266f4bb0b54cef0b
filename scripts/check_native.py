"""Run the tests of the C++ kernels, with more examples, under the address and undefined-behaviour
sanitizers. It needs g++ and Linux, and leaves the installed kernels alone.

    python scripts/check_native.py [EXAMPLES]
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def library(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "trainer")
        ignored = shutil.ignore_patterns(".*", "*.so", "__pycache__", "format-*")
        shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
        build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
        flags = dict.fromkeys(["CFLAGS", "CXXFLAGS", "LDFLAGS"], FLAGS)
        subprocess.run(build, cwd=copy, env=os.environ | flags, check=True)
        (built,) = copy.glob("core/engine/native/*.so")
        assert b"__asan_report_load" in built.read_bytes()
        environment = (
            os.environ
            | {
                "PYTHONPATH": str(copy / "src"),
                "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
                "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little as it ends.
                "KERNEL_EXAMPLES": sys.argv[1] if sys.argv[1:] else "20",
            }
        )
        which = "from trainer.core.engine.native import library; print(library._library()._name)"
        loaded = subprocess.check_output([sys.executable, "-c", which], env=environment, text=True)
        assert Path(loaded.strip()).samefile(built)
        tests = [sys.executable, "-m", "pytest", "-s", "tests/native/test_agreement.py"]
        sys.exit(subprocess.run(tests, cwd=copy, env=environment).returncode)


if __name__ == "__main__":
    main()
