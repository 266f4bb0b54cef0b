"""Mean teacher (Tarvainen and Valpola, 2017): learn from a few labels, and from agreeing with a
moving average of the model on all the examples.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import trainer


def loss(
    model: Any,
    batch: Mapping[str, jax.Array],
    targets: Mapping[str, Any],
    key: jax.Array,
    step: jax.Array,
    consistency: float = 10.0,
    ramp_steps: int = 1000,
    noise: float = 0.3,
    temperature: float = 1.0,
) -> trainer.Loss:
    x, y, labelled = batch["x"], batch["y"], batch["labelled"]
    student = model(x + noise * jax.random.normal(key, x.shape))
    teacher = targets["teacher"](x) / temperature  # Below 1, it sounds surer than it is.
    supervised = optax.softmax_cross_entropy_with_integer_labels(student, y) * labelled
    disagreement = ((jax.nn.softmax(student) - jax.nn.softmax(teacher)) ** 2).sum(axis=1)
    ramp = jnp.minimum(step / ramp_steps, 1)
    values = supervised / jnp.maximum(labelled.mean(), 1e-6) + consistency * ramp * disagreement
    return trainer.Loss(values, metrics={"accuracy": model(x).argmax(axis=1) == y})


class FewLabels:
    """The digits, of which only the first `labels` of each class count as labelled."""

    def __init__(self, path: str, labels: int = 5) -> None:
        self.arrays = dict(np.load(path))
        y = self.arrays["y"]
        rank = np.array([(y[:index] == label).sum() for index, label in enumerate(y)])
        self.arrays["labelled"] = (rank < labels).astype(np.float32)

    def __len__(self) -> int:
        return len(self.arrays["y"])

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array[indices] for name, array in self.arrays.items()}
