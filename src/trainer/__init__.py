"""One TOML recipe in, a trained JAX model out.

Only the names exported here and in `trainer.protocols` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.config.errors import InputError as InputError
    from trainer.config.errors import RunError as RunError
    from trainer.core.commands.count_params import count_params as count_params
    from trainer.core.commands.load import load as load
    from trainer.core.commands.resume import resume as resume
    from trainer.core.commands.run import run as run
    from trainer.core.protocols.hardware import Hardware as Hardware
    from trainer.core.protocols.hook import Image as Image
    from trainer.core.protocols.spec import DataSpec as DataSpec
    from trainer.core.protocols.task import Loss as Loss
    from trainer.core.sparse.embedding import SparseEmbed as SparseEmbed
    from trainer.core.tasks.generation import generate as generate
    from trainer.core.tasks.sampling import complete as complete

__version__ = "0.1.0"

# Imported on first use, so that `trainer --help` does not wait for JAX.
_HOMES = {
    "DataSpec": "core.protocols.spec",
    "Hardware": "core.protocols.hardware",
    "Image": "core.protocols.hook",
    "InputError": "config.errors",
    "Loss": "core.protocols.task",
    "RunError": "config.errors",
    "SparseEmbed": "core.sparse.embedding",
    "complete": "core.tasks.sampling",
    "count_params": "core.commands.count_params",
    "generate": "core.tasks.generation",
    "load": "core.commands.load",
    "resume": "core.commands.resume",
    "run": "core.commands.run",
}


__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(f"trainer.{_HOMES[name]}"), name)
