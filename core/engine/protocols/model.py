"""What a model may offer beyond `__call__`. Each part is optional.

A model is an NNX, Linen, Equinox or PyTorch module, or a function that makes one or
`(params, apply)`. Its constructor gets the keys of [model], which the static methods below get as
`arguments`, and may ask for `rngs`, `key`, `spec` and `hardware`. The class may have
`sharding_rules`, from regexes to axes as in [[devices.rules]].
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Protocol, runtime_checkable

import jax
import numpy as np

from trainer.core.engine.protocols.spec import Json, PyTree

Arguments = Mapping[str, Json]
HostWeights = dict[str, np.ndarray]


class Model(Protocol):
    """The user's module with its weights, as a task, a hook or `trainer.load` gets it."""

    def __call__(self, *args: object, **kwargs: object) -> jax.Array: ...


@runtime_checkable
class WrapsTorch(Protocol):
    """JAX code around a PyTorch module. Its `__call__` first gets that, as a function of arrays."""

    torch_module: object


@runtime_checkable
class Quantized(Protocol):
    """A regex for the linear layers that are kept in 4 bits while they are frozen, or None."""

    quantized_layers: str | None


@runtime_checkable
class Ensemble(Protocol):
    def members(self, **inputs: jax.Array) -> jax.Array:
        """Each member's output, as (members, batch, outputs). The built-in tasks train on these."""


@runtime_checkable
class HasContext(Protocol):
    """The most tokens that a pretrained language model reads, which `sample` may then use."""

    context: int


@runtime_checkable
class HasDefaults(Protocol):
    """A model, a task or a kind of data that has a say in the rest of the recipe."""

    def recipe_defaults(self, arguments: Arguments) -> Arguments:
        """Values, by dotted key, for keys of [model], [data] or [task] that are left unset.

        A model's may also ask for `data`, the keys of [data] as they were given.
        """


@runtime_checkable
class Pretrained(Protocol):
    def pretrained_weights(self, arguments: Arguments) -> HostWeights | None:
        """The first weights by parameter name, or None to draw them at random."""


@runtime_checkable
class NamesClasses(Protocol):
    def class_names(self, arguments: Arguments) -> list[str]:
        """Those of its pretrained head, whose order the data's classes then take."""


@runtime_checkable
class Pinned(Protocol):
    def pinned_arguments(self, arguments: Arguments) -> Arguments:
        """Values in place of those whose meaning may move, such as a commit for a branch."""


@runtime_checkable
class Exportable(Protocol):
    def to_transformers(
        self, arguments: Arguments, weights: HostWeights, end_token: int | None
    ) -> tuple[dict[str, Json], HostWeights]:
        """The content of config.json and of model.safetensors, as `transformers` reads them."""


@runtime_checkable
class Adaptable(Protocol):
    def transformers_layers(self, arguments: Arguments) -> tuple[dict[str, str], bool]:
        """Each linear layer's name in `transformers`, and whether those hold (inputs, outputs)."""


@runtime_checkable
class Cached(Protocol):
    """A language model that keeps its keys and values, so that `sample` reads each token once."""

    def empty_cache(self, capacity: int, /) -> PyTree:
        """A pytree with room for so many tokens of one sequence."""

    def extend(
        self, cache: PyTree, tokens: jax.Array, start: jax.Array, last: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """The logits after `tokens[last]`, and the cache with `tokens` in it from `start` on."""


@runtime_checkable
class Prefills(Protocol):
    """A Cached model that reads a prompt in another way than its answer, as with an encoder."""

    def prefill(self, prompt: jax.Array, capacity: int, /) -> tuple[jax.Array, PyTree]:
        """The logits after a prompt that -1 pads, and a cache with room for so many more tokens."""


@runtime_checkable
class MapsLogits(Protocol):
    """A language model that can score its logits without holding all of them at once."""

    def map_logits(
        self,
        score: Callable[[jax.Array, jax.Array], jax.Array],
        x: jax.Array,
        labels: jax.Array,
        segments: jax.Array | None = None,
    ) -> jax.Array:
        """`score(logits, labels)`, which gives a number for each token from that token's own.

        It gets (tokens, vocabulary) and (tokens,), perhaps in parts, padded with very low logits.
        """


KEY_NAMES = ("key", "rng", "rng_key", "prng_key")
_WHILE_TRAINING = ("train", "training", "is_train", "is_training", "train_mode")
_WHILE_EVALUATING = ("deterministic", "use_running_average", "inference", "is_eval", "eval_mode")


def mode_arguments(names: Collection[str], training: bool) -> dict[str, bool]:
    """The values for those of a model's argument `names` by which it asks for its mode."""
    values = dict.fromkeys(_WHILE_TRAINING, training) | dict.fromkeys(
        _WHILE_EVALUATING, not training
    )
    return {name: value for name, value in values.items() if name in names}


def call_parameters(model: object) -> Mapping[str, inspect.Parameter]:
    """The arguments that a call of this model takes. A wrapper gives those of what it wraps."""
    if hasattr(model, "call_parameters"):
        return model.call_parameters
    return dict(list(inspect.signature(type(model).__call__).parameters.items())[1:])
