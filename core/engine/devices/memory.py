"""How much memory some arrays take, and what to say when it runs out."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from trainer.config.errors import RunError
from trainer.core.engine.protocols.spec import PyTree

_LESS_MEMORY = (
    'Set run.microbatches = "auto" (the update stays the same), or try run.precision = "bfloat16", '
    'model.remat = true for a transformer, devices.sharding = "fsdp" or devices.mesh on several '
    "devices, a lower eval.batch_size, or a smaller model."
)


def device_bytes(shapes: PyTree) -> int:
    """The memory that these arrays take on one device."""
    arrays = jax.tree.leaves(shapes)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in arrays)


@contextmanager
def memory_may_run_out() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        text = str(error)
        if not (
            isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", text)
        ):
            raise
        raise RunError(
            f"Out of memory ({(text.splitlines() or [''])[0][:160]}). {_LESS_MEMORY}"
        ) from None
