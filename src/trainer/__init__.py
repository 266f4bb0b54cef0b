"""One TOML recipe in, a trained JAX model out. Only the names exported here are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.config.errors import InputError, RunError
    from trainer.core.commands.count import count_params
    from trainer.core.commands.load import load
    from trainer.core.commands.run import resume, run
    from trainer.core.embedding import SparseEmbed
    from trainer.core.metrics import Loss
    from trainer.core.spec import DataSpec

__version__ = "0.1.0"
__all__ = [
    "DataSpec",
    "InputError",
    "Loss",
    "RunError",
    "SparseEmbed",
    "count_params",
    "load",
    "resume",
    "run",
]

# Imported on first use, so that `trainer --help` does not wait for JAX.
_HOMES = {
    "DataSpec": "core.spec",
    "InputError": "config.errors",
    "Loss": "core.metrics",
    "RunError": "config.errors",
    "SparseEmbed": "core.embedding",
    "count_params": "core.commands.count",
    "load": "core.commands.load",
    "resume": "core.commands.run",
    "run": "core.commands.run",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(f"trainer.{_HOMES[name]}"), name)
