"""Checks in compiled code, such as that an id is in range. The host raises if one fails."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from trainer.config.errors import RunError

PASSED = np.iinfo(np.int32).min
# For each check's message, PASSED or else the value that stands for the `{}` in it.
Checks = dict[str, jax.Array]

_collector: ContextVar[tuple[Checks, object] | None] = ContextVar("checks", default=None)


@contextmanager
def collecting() -> Iterator[Checks]:
    checks: Checks = {}
    token = _collector.set((checks, get_opaque_trace_state()))
    try:
        yield checks
    finally:
        _collector.reset(token)


def report(message: str, value: jax.Array) -> None:
    """It is dropped inside a model's own vmap or scan, which no value can leave."""
    checks, trace = _collector.get() or ({}, None)
    if trace == get_opaque_trace_state():
        checks[message] = jnp.maximum(checks.get(message, PASSED), value)


def raise_failure(checks: Mapping[str, jax.Array | np.ndarray], where: str) -> None:
    for message, value in checks.items():
        if value != PASSED:
            raise RunError(f"{where}: {message.replace('{}', str(value), 1)}")
