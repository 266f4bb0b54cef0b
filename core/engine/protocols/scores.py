"""The sets of [[eval.sets]] that have a score of their own, and are not scored by the task."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import numpy as np

from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import Batch, Json


class Subject(NamedTuple):
    """What is being scored.

    Attributes:
        map: `map(function, arrays)` is `function(model, batch)` for all the rows of the arrays. It
            is compiled once, and runs in batches on the run's devices.
    """

    model: Model
    map: Callable[[Callable[[Model, Batch], jax.Array], dict[str, np.ndarray]], np.ndarray]
    is_pretrained: bool


class Questions(Protocol):
    """Its constructor gets the set's `path` and other keys, and the run's `tokenizer`."""

    modes: dict[str, str]

    def score(self, subject: Subject) -> dict[str, Json]:
        """The metrics in `modes`. This runs on the host."""
