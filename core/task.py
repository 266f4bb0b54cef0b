"""What the step needs from a task. The protocol is private; users write a loss function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from trainer.core.metrics import Loss
from trainer.core.source import Dataset, Fitted
from trainer.core.spec import Batch


class Context(NamedTuple):
    """The moment at which a task is called.

    Attributes:
        targets: Each target as a module in evaluation mode.
        key: A random key for this call alone.
        step: The number of updates so far.
    """

    targets: Mapping[str, Any]
    key: jax.Array
    step: jax.Array


class Task:
    """A way to turn a feed into a batch and a batch into a loss. The defaults suit plain data.

    Attributes:
        modes: Whether "min" or "max" is best, for each metric that the task knows.
        knows_its_metrics: False if it may report others than those in `modes`.
        label: What the data's label should be: "classes", "values", or None for its own choice.
    """

    modes: Mapping[str, str] = {"loss": "min"}
    label: str | None = None
    knows_its_metrics = True

    def dataset(self, batch_size: int) -> Dataset | None:
        """The task's own data, if it takes none from the recipe."""
        return None

    def attach(self, fitted: Fitted) -> None:
        """Learn the form of the data, and refuse data that does not suit."""

    def init(self, key: jax.Array) -> Any:
        """The state that the task carries from step to step."""
        return {}

    def prepare(self, carry: Any, feed: Batch, model: Any, context: Context) -> tuple[Any, Batch]:
        """The new carry and this step's batch. `model` is in evaluation mode."""
        return carry, feed

    def loss(self, model: Any, batch: Batch, context: Context) -> Loss:
        """The only part that is differentiated."""
        raise NotImplementedError

    def evaluate(self, model: Any, batch: Batch, context: Context) -> tuple[Loss, Batch]:
        """A held-out batch's loss and metrics, and any per-example arrays for `summarize`."""
        return self.loss(model, batch, context), {}

    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The whole set's metrics, from the means and the arrays of `evaluate`."""
        return means

    def rates(self, examples_per_second: float) -> dict[str, float]:
        """The speed in the task's own units, for the log."""
        return {}
