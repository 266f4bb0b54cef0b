"""One TOML recipe in, a trained JAX model out.

Only the names exported here and in `trainer.protocols` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.config.errors import InputError as InputError
    from trainer.config.errors import RunError as RunError
    from trainer.core.engine.protocols.hardware import Hardware as Hardware
    from trainer.core.engine.protocols.hook import Image as Image
    from trainer.core.engine.protocols.spec import DataSpec as DataSpec
    from trainer.core.engine.protocols.task import Loss as Loss
    from trainer.core.engine.sparse.embedding import SparseEmbed as SparseEmbed
    from trainer.core.kits.language.tasks.generation import generate as generate
    from trainer.core.kits.language.tasks.sampling import complete as complete
    from trainer.core.tools.commands.count_params import count_params as count_params
    from trainer.core.tools.commands.load import load as load
    from trainer.core.tools.commands.resume import resume as resume
    from trainer.core.tools.commands.run import run as run

__version__ = "0.1.0"

# Imported on first use, so that `trainer --help` does not wait for JAX.
_HOMES = {
    "DataSpec": "core.engine.protocols.spec",
    "Hardware": "core.engine.protocols.hardware",
    "Image": "core.engine.protocols.hook",
    "InputError": "config.errors",
    "Loss": "core.engine.protocols.task",
    "RunError": "config.errors",
    "SparseEmbed": "core.engine.sparse.embedding",
    "complete": "core.kits.language.tasks.sampling",
    "count_params": "core.tools.commands.count_params",
    "generate": "core.kits.language.tasks.generation",
    "load": "core.tools.commands.load",
    "resume": "core.tools.commands.resume",
    "run": "core.tools.commands.run",
}


__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(f"trainer.{_HOMES[name]}"), name)
