"""LoRA: a trained change of low rank, `(alpha / rank) x A B`, beside a frozen linear layer."""

import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from trainer.config import schema
from trainer.config.errors import RecipeError, listing
from trainer.core.engine.host import notices
from trainer.core.engine.parameters.names import Parameter, select

A = "lora_a"
B = "lora_b"
SCALE = "lora_scale"
_MOST_LOST = 0.03


def add_adapters(model: Any, settings: schema.Lora, key: jax.Array) -> None:
    """Give each matching layer the two matrices. Its own weights keep their names."""
    if not isinstance(model, nnx.Module):
        raise RecipeError("lora: it adapts an NNX or a PyTorch model, which this is not.")
    layers = {
        "/".join(map(str, (*path, "kernel"))): layer
        for path, layer in nnx.iter_modules(model)
        if _is_linear(layer)
    }
    for name, layer in choose(layers, settings).items():
        _adapt(layer, settings, jax.random.fold_in(key, zlib.crc32(name.encode())))


def choose(layers: Mapping[str, Any], settings: schema.Lora) -> dict[str, Any]:
    """Those of the linear layers, by their matrices' names, that are to be adapted."""
    chosen: dict[str, Any] = {}
    for pattern in settings.match:
        names = [name for name in layers if Parameter((name,), (), np.dtype("f")).matches(pattern)]
        if not names:
            raise RecipeError(
                f"lora.match: '{pattern}' matches no linear layer. The model has: "
                f"{listing(layers, 8) or 'none'}."
            )
        chosen |= {name: layers[name] for name in names}
    return chosen


def first_a(key: jax.Array, inputs: int, rank: int) -> jax.Array:
    bound = 1 / math.sqrt(inputs)  # As PEFT draws it.
    return jax.random.uniform(key, (inputs, rank), jnp.float32, -bound, bound)


def without_adapters(model: Any) -> Any:
    """The model as it began, in evaluation mode, or None if more than adapters are trained."""
    if not isinstance(model, nnx.Module):
        return model.without_adapters() if hasattr(model, "without_adapters") else None
    if not any(getattr(layer, "lora_alone", False) for _, layer in nnx.iter_modules(model)):
        return None
    base = nnx.clone(model)
    base.eval()
    base.set_attributes(lora_scale=0)
    return base


def _is_linear(layer: Any) -> bool:
    if isinstance(layer, nnx.LinearGeneral):
        return not layer.batch_axis and layer.axis == tuple(range(-len(layer.axis), 0))
    return isinstance(layer, nnx.Linear)


def _adapt(layer: Any, settings: schema.Lora, key: jax.Array) -> None:
    own: Any = type(layer)
    axes = len(getattr(layer, "axis", [-1]))
    inputs = math.prod(layer.kernel.shape[:axes])
    outputs = math.prod(layer.kernel.shape[axes:])
    layer.lora_a = nnx.Param(first_a(key, inputs, settings.rank))
    layer.lora_b = nnx.Param(jnp.zeros((settings.rank, outputs)))
    layer.lora_scale = scale_of(settings)
    layer.lora_alone = not settings.train

    def call(self: Any, x: jax.Array, *more: Any, **named: Any) -> jax.Array:
        y = own.__call__(self, x, *more, **named)
        if not self.lora_scale:
            return y
        x = x.reshape(-1, inputs).astype(self.dtype or x.dtype)
        change = (self.lora_scale * (x @ self.lora_a[...])) @ self.lora_b[...]
        return y + change.reshape(y.shape).astype(y.dtype)

    object.__setattr__(layer, "__class__", type(own)(own.__name__, (own,), {"__call__": call}))


def scale_of(settings: schema.Lora) -> float:
    return (2 * settings.rank if settings.alpha is None else settings.alpha) / settings.rank


def is_adapter(name: str) -> bool:
    return name.rpartition("/")[2] in (A, B)


def left_alone(learnable: Sequence[Parameter], settings: schema.Lora | None) -> set[str]:
    """The parameters that [lora] freezes."""
    if settings is None:
        return set()
    trained = select(learnable, settings.train, "lora.train")
    return {p.name for p in learnable if not is_adapter(p.name)} - trained


def file_metadata(scale: float | None) -> dict[str, str]:
    """What a file of weights must record for its adapters to be used without their recipe."""
    return {} if scale is None else {SCALE: str(scale)}


def changes(weights: Mapping[str, Any], scale: float | None) -> Iterator[tuple[str, np.ndarray]]:
    """For each adapted layer, its kernel's name and what the adapter adds to that kernel."""
    for layer in [
        name.removesuffix(A) for name in weights if is_adapter(name) and name.endswith(A)
    ]:
        product = np.asarray(weights[layer + A], np.float32) @ np.asarray(
            weights[layer + B], np.float32
        )
        name = f"{layer}kernel"
        if name not in weights:  # PyTorch's has its outputs first.
            name = f"{layer}weight"
            product = product.T
        yield name, (scale or 0) * product.reshape(weights[name].shape)


def blended(
    start: Mapping[str, Any], trained: Mapping[str, Any], share: float, new: Collection[str]
) -> dict[str, Any]:
    """Adapters whose change is this `share` of the way from that of the `start` to the trained.

    Where the start makes a change too, the two stand side by side, at twice the rank. The adapter
    of a `new` kernel stays whole.
    """
    layers = [name.removesuffix(A) for name in start if is_adapter(name) and name.endswith(A)]
    has_change = any(start[layer + B].any() for layer in layers)
    found = {}
    for layer in layers:
        own = 1 if f"{layer}kernel" in new or f"{layer}weight" in new else share
        parts = [(trained, own), (start, 1 - own)] if has_change else [(trained, own)]
        found[layer + A] = np.concatenate([each[layer + A] for each, _ in parts], axis=1)
        found[layer + B] = np.concatenate([each[layer + B] * factor for each, factor in parts])
    return found


def merged(weights: Mapping[str, Any], scale: float | None) -> dict[str, Any]:
    """The weights of the model without adapters that computes the same.

    The merged kernels are float32 if their own dtype would round much of the change away.
    """
    if scale is None:
        return dict(weights)
    whole = {name: array for name, array in weights.items() if not is_adapter(name)}
    rounded = {}
    lost = size = 0.0
    for name, change in changes(weights, scale):
        kernel = np.asarray(weights[name])
        whole[name] = kernel + change
        rounded[name] = whole[name].astype(kernel.dtype, copy=False)
        lost += float(np.square(whole[name] - rounded[name]).sum())
        size += float(np.square(change).sum())
    if lost <= _MOST_LOST**2 * size:
        return whole | rounded
    notices.warn(
        f"The adapters are merged in float32. A model that holds the result in bfloat16 has an "
        f"error of {math.sqrt(lost / size):.0%} of what they learnt."
    )
    return whole
