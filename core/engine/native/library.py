"""Loading the kernels that the installation has built, and calling one."""

import ctypes
from functools import cache
from importlib.util import find_spec
from typing import Any

import jax

from trainer.core.engine.host import notices

_KERNELS = (
    *("gather_rows", "merge_rows", "update_rows", "move_averages"),
    *("attend", "attend_backward", "adam_step", "threefry"),
)
_INSTRUCTIONS = {16: "AVX-512", 8: "AVX2", 4: "128-bit vectors"}


@cache
def _library() -> ctypes.CDLL | None:
    spec = find_spec("trainer.core.engine.native._kernels")
    if spec is None:
        return None
    try:
        library = ctypes.CDLL(spec.origin)
        handlers = {name: jax.ffi.pycapsule(getattr(library, name)) for name in _KERNELS}
    except (OSError, AttributeError) as error:
        notices.warn(f"The C++ kernels cannot be loaded ({error}). Install trainer again.")
        return None
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(f"trainer_{name}", handler, platform="cpu")
    return library


def is_built() -> bool:
    return _library() is not None


def instructions(most_lanes: int = 16) -> str | None:
    """Choose the widest vectors that this CPU has, of at most so many floats, and name them."""
    library = _library()
    return _INSTRUCTIONS[library.choose_lanes(most_lanes)] if library else None


def call(name: str, results: Any, *arrays: Any, in_place: int = 0, **attributes: Any) -> Any:
    """The `results` give shapes and dtypes. The first `in_place` of them overwrite their inputs."""
    assert is_built()
    kernel = jax.ffi.ffi_call(
        f"trainer_{name}",
        jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), results),
        vmap_method="sequential",
        input_output_aliases={index: index for index in range(in_place)},
    )
    return kernel(*arrays, **attributes)
