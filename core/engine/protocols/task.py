"""What a task may offer. It needs no base class, and a loss function is a task with one method.

Its constructor gets the keys of [task], and may ask for the data's `spec` and the `batch_size`. The
object must not change afterwards. `loss`, `prepare` and `evaluate` may have more arguments, by
which they ask for `targets`, `key`, `step`, `training`, `carry` or an Equinox model's `state`.
The constructor, a loss function and a hook may ask for the run's `tokenizer`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import jax
import numpy as np
from jax.typing import ArrayLike

from trainer.core.engine.protocols.model import Model
from trainer.core.engine.protocols.spec import Batch, DataSpec, Json, PyTree


@dataclass(frozen=True)
class Loss:
    """What a loss function returns when it has weights or metrics of its own.

    Attributes:
        values: One loss per example or per token, or a scalar mean.
        weights: Weights for the leading axes of `values`; 0 masks an entry.
        metrics: Named values to average and log, each shaped like `values`, one per example,
            or a scalar mean.
        state: An Equinox model's new state.
    """

    values: ArrayLike
    weights: ArrayLike | None = None
    metrics: Mapping[str, ArrayLike] | None = None
    state: PyTree = None


LossFunction = Callable[..., Loss | ArrayLike | tuple[Loss | ArrayLike, PyTree]]
Metrics = dict[str, Json]


@runtime_checkable
class Task(Protocol):
    """A task needs this part unless the recipe has [[losses]]."""

    @property
    def loss(self) -> LossFunction:
        """`loss(model, batch)`, the only part that is differentiated."""


@runtime_checkable
class HasCarry(Protocol):
    def init(self, key: jax.Array) -> PyTree:
        """The state that the task carries from step to step."""


@runtime_checkable
class Prepares(Protocol):
    @property
    def prepare(self) -> Callable[..., tuple[PyTree, Batch]]:
        """`prepare(carry, batch, model)` gives the new carry, and the batch to train on."""


@runtime_checkable
class Collects(Protocol):
    """It gathers its own data before the first step, and again after each `updates` steps."""

    updates: int

    @property
    def collect(self) -> Callable[..., PyTree]:
        """`collect(carry, model)` gives the new carry. It may also ask for the data's `batch`."""


@runtime_checkable
class CollectsOnHost(Protocol):
    """If true, `collect` is plain Python. Otherwise it is compiled, if it can be traced."""

    collects_on_host: bool


class Reward(Protocol):
    """A task's argument `reward` with this annotation is given as "file.py:name", or a list."""

    def __call__(
        self, prompts: list[Json], completions: list[str], **fields: list[Json]
    ) -> Json: ...


@runtime_checkable
class Evaluates(Protocol):
    @property
    def evaluate(self) -> Callable[..., Loss | Batch | tuple[Loss | Batch, Batch]]:
        """`evaluate(model, batch)` gives a Loss or metrics and, in a pair, arrays to keep."""


@runtime_checkable
class Summarizes(Protocol):
    def summarize(self, means: dict[str, float], kept: Mapping[str, np.ndarray]) -> Metrics:
        """The held-out set's metrics, on the host, from what `evaluate` gave. Text is shown."""


@runtime_checkable
class Predicts(Protocol):
    def predict(self, model: Model, batch: Batch) -> jax.Array:
        """Each class's probability, or the values, for `trainer predict`."""


@runtime_checkable
class Decides(Protocol):
    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """A class number for each row, or a 0 or 1 for each class. The default is the likeliest."""


@runtime_checkable
class HasLabel(Protocol):
    """On the class: what the data's `y` should be: "classes", "values", "tokens", "preferences"."""

    label: str | None


@runtime_checkable
class HasModes(Protocol):
    """Whether "min" or "max" is best, for each metric."""

    modes: dict[str, str]


@runtime_checkable
class Batched(Protocol):
    """If true, even an Equinox model and its targets come as functions of whole batches."""

    batched: bool


@runtime_checkable
class CountsTokens(Protocol):
    """The speed is logged in tokens too."""

    tokens_per_example: int | None


@runtime_checkable
class HasSpec(Protocol):
    """A task that needs no [data] may give the form that the model is built for."""

    spec: DataSpec | None


@runtime_checkable
class HasEpisodes(Protocol):
    """It evaluates so many examples, each of which is just its number under "episode"."""

    episodes: int
