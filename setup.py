"""The optional C++ kernels. Everything else about the package is in pyproject.toml."""

from glob import glob
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup

jaxlib = find_spec("jaxlib")
kernels = Extension(
    "trainer.core.engine.native._kernels",
    ["core/engine/native/kernels.cc"],
    depends=glob("core/engine/native/*.h"),
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-fvisibility=hidden"),
        *("-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd"),
        *(["-isystem", str(Path(jaxlib.origin).with_name("include"))] if jaxlib else []),
    ],
    optional=True,  # Without a compiler, the installation goes on.
    py_limited_api=True,  # It is loaded with ctypes, and uses nothing of Python's.
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
