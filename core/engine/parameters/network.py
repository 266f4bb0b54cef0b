"""The bridge between a model and the flat, named arrays that everything else works on."""

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.core.built_in import built_in
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.adapters.base import Adapter, TorchSource, lowered
from trainer.core.engine.parameters.adapters.base import Weights as Weights
from trainer.core.engine.parameters.adapters.nnx import NnxAdapter
from trainer.core.engine.parameters.adapters.plain import PlainAdapter
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.parameters.tables import Relative, overlay
from trainer.core.engine.protocols.model import Model, WrapsTorch
from trainer.core.engine.protocols.spec import PyTree

PORTABLE = "portable"  # A precision in which even weights of bfloat16 compute in float32.


def is_pytorch(model: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | WrapsTorch)


def adapter_for(model: Any) -> Callable[[Any, Any], Adapter] | None:
    is_pair = isinstance(model, tuple) and len(model) == 2
    equinox = sys.modules.get("equinox")
    if isinstance(model, nnx.Module):
        return NnxAdapter
    if is_pytorch(model) or isinstance(model, TorchSource):
        return built_in("adapter", "pytorch")
    if is_pair and callable(model[1]):
        return PlainAdapter
    if equinox and isinstance(model[0] if is_pair else model, equinox.Module):
        from trainer.core.engine.parameters.adapters.equinox import EquinoxAdapter

        return EquinoxAdapter
    return None


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Structure:
    """What a trace returns beside the weights."""

    adapter: Adapter


class Network:
    """A model's structure, traced once without allocating its weights.

    Attributes:
        parameters: Every array of the model but its random streams, sorted by name.
        changing: The names of those that a forward pass may change, such as running statistics.
    """

    def __init__(self, build: Callable[[jax.Array], Any], precision: str = "float32") -> None:
        self._build = build
        self._compute_dtype = {"bfloat16": jnp.bfloat16, PORTABLE: jnp.float32}.get(precision)
        self._held: set[str] = set()
        self._construct = jax.jit(self._constructed)  # Its shapes and its values share one trace.
        self.adapter = self._construct.eval_shape(jax.eval_shape(jax.random.key, 0))[1].adapter
        self.parameters = sorted(self.adapter.parameters, key=lambda parameter: parameter.name)
        self.changing = [p.name for p in self.parameters if not p.learnable]
        self._dtypes = {parameter.name: parameter.dtype for parameter in self.parameters}

    def initialize(self, key: jax.Array) -> Weights:
        return self._construct(key)[0]

    def _constructed(self, key: jax.Array) -> tuple[Weights, _Structure]:
        # The runner decides the sharding, so a model's own annotations must not ask for a mesh.
        with nnx.use_eager_sharding(False):
            model = self._build(key)
        if not (adapter := adapter_for(model)):
            raise RecipeError(
                "model.kind: must make a Flax, Equinox or PyTorch module or (params, apply), not "
                f"{type(model).__name__}."
            )
        made = adapter(model, self._compute_dtype)
        arrays = made.read(model)
        weights = {p.name: jnp.asarray(arrays[p.name], p.dtype) for p in made.parameters}
        for p in (p for p in made.parameters if p.packed_axis is not None):
            weights[p.name] = nf4.pack(weights[p.name], p.packed_axis)
        return weights, _Structure(made)

    @property
    def is_quantized(self) -> bool:
        return any(p.packed_axis is not None for p in self.parameters)

    @property
    def statistics(self) -> list[str]:
        """The running statistics that training updates."""
        return [
            p.name for p in self.parameters if p.role == "statistic" and p.name in self.changing
        ]

    def hold_statistics(self, frozen: Collection[str], patterns: Collection[str]) -> None:
        """Keep in evaluation mode each layer with statistics that is frozen whole."""
        for statistic in [p for p in self.parameters if p.role == "statistic"]:
            layer = statistic.name.rpartition("/")[0]
            own = [p.name for p in self.parameters if p.learnable and p.within(layer)]
            if set(own) <= set(frozen) and (own or any(map(statistic.matches, patterns))):
                self._held.add(layer)
                self.changing.remove(statistic.name)

    def bind(
        self,
        weights: Mapping[str, jax.Array],
        key: jax.Array,
        *,
        training: bool = False,
        batched: bool = False,
    ) -> Model:
        """The model with these weights, in its compute precision. `key` seeds its dropout.

        With `batched`, even a model that is written for one example takes whole batches.
        """
        values = {p.name: self._for_compute(p, weights[p.name]) for p in self.parameters}
        model = self.adapter.bind(values, key, training, self._held)
        return self.adapter.batched(model, key) if batched else model

    def bind_target(
        self, model: Weights, copy: dict[str, PyTree], key: jax.Array, batched: bool
    ) -> Model:
        """The model with a target's `copy`, and the `model`'s arrays for the rest."""
        module = self.bind(overlay(model, copy), key, batched=batched)
        for name, own in copy.items():
            if isinstance(own, Relative):
                own.serve(module, name, model[name])
        return module

    def read(self, model: Any, names: Collection[str]) -> Weights:
        """The named arrays of a model, in the dtypes that it declared."""
        arrays = self.adapter.read(model) if names else {}
        return {name: jnp.asarray(arrays[name], self._dtypes[name]) for name in names}

    def _for_compute(self, parameter: Parameter, value: jax.Array) -> jax.Array:
        if nf4.is_packed(parameter, value):  # Its layer expands it.
            return value
        if value.dtype != parameter.dtype:
            value = value.astype(parameter.dtype)
        # A table is cast row by row, after the lookup.
        return lowered(value, self._compute_dtype) if parameter.role == "weight" else value
