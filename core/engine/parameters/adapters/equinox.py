"""Equinox modules. A module's state rides inside it, so `eqx.nn.State(model)` is always current."""

import inspect
from collections.abc import Collection
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from trainer.core.engine.parameters.adapters.base import (
    Adapter,
    Weights,
    lowered,
    name_of,
    parameter_of,
)
from trainer.core.engine.protocols.model import KEY_NAMES, call_parameters, mode_arguments


class EquinoxAdapter(Adapter):
    """For a module, or the module and state of `eqx.nn.make_with_state`."""

    def __init__(self, model: Any, dtype: Any) -> None:
        self._dtype = dtype
        module = _whole(model)
        arrays, self._rest = eqx.partition(module, eqx.is_array)
        self._structure = jax.tree.structure(arrays)
        self.parameters = [parameter_of(*entry) for entry in _entries(module)]

    def bind(self, values: Weights, key: jax.Array, training: bool, held: Collection[str]) -> Any:
        arrays = jax.tree.unflatten(self._structure, [values[p.name] for p in self.parameters])
        module = eqx.combine(arrays, self._rest)
        if not training:
            return eqx.nn.inference_mode(module)
        flags = {f"{layer}/inference" for layer in held}
        return jax.tree.map_with_path(lambda at, v: True if name_of(at) in flags else v, module)

    def read(self, model: Any) -> dict[str, Any]:
        module = model.module if isinstance(model, Batched) else _whole(model)
        return {name: array for name, array, _ in _entries(module)}

    def batched(self, model: Any, key: jax.Array) -> Any:
        return Batched(model, key, self._dtype)

    def state_of(self, model: Any) -> Any:
        return None if isinstance(model, Batched) else eqx.nn.State(model)

    def with_state(self, model: Any, state: Any) -> Any:
        return _whole((model, state))


class Batched:
    """A module of one example, mapped over a batch with a key for each and its state kept."""

    def __init__(self, module: Any, key: jax.Array, dtype: Any) -> None:
        self.module = module
        self._key = key
        self._dtype = dtype
        self._asked = call_parameters(module)
        self.call_parameters = {
            name: p for name, p in self._asked.items() if name not in ("state", *KEY_NAMES)
        }

    def __call__(self, x: Any, *more: Any, **named: Any) -> Any:
        mode = {name: named.pop(name) for name in mode_arguments(named, True)}
        state = eqx.nn.State(self.module)
        wanted = self._asked.get("state")
        is_required = wanted is not None and wanted.default is inspect.Parameter.empty
        stateful = wanted is not None and (is_required or bool(jax.tree.leaves(state)))

        def one(arguments: Any, named: Any, key: jax.Array, state: Any) -> Any:
            named = named | mode | {name: key for name in KEY_NAMES if name in self._asked}
            if stateful:
                return self.module(*arguments, state=state, **named)
            return self.module(*arguments, **named), state

        self._key, key = jax.random.split(self._key)
        keys = jax.random.split(key, len(jax.tree.leaves((x, named))[0]))
        mapped = jax.vmap(one, (0, 0, 0, None), (0, None), axis_name=_axis_name(self.module))
        output, state = mapped((lowered(x, self._dtype), *more), named, keys, state)
        self.module = _whole((self.module, state))
        return output


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _whole(model: Any) -> Any:
    """The module, with the values of the state beside it put into it."""
    if not isinstance(model, tuple):
        return model
    module, state = model

    def filled(node: Any) -> Any:
        return eqx.tree_at(lambda i: i.init, node, state.get(node)) if _is_index(node) else node

    return jax.tree.map(filled, module, is_leaf=_is_index)


def _entries(module: Any) -> list[tuple[str, Any, str]]:
    """Each array's name, value and role, in the order of the tree."""
    entries = []
    for path, node in jax.tree.leaves_with_path(module, _is_index):
        if _is_index(node):
            arrays = [jnp.asarray(a) for a in jax.tree.leaves(node) if eqx.is_array(a)]
            entries += [(f"{name_of(path)}.{i}", a, "statistic") for i, a in enumerate(arrays)]
        elif eqx.is_array(node):
            entries.append((name_of(path), node, "weight"))
    return entries


def _axis_name(module: Any) -> Any:
    """The name under which the module's BatchNorm layers look for the batch."""
    layers = jax.tree.leaves(module, lambda node: isinstance(node, eqx.nn.BatchNorm))
    name = next((each.axis_name for each in layers if isinstance(each, eqx.nn.BatchNorm)), "batch")
    return name[0] if isinstance(name, tuple | list) else name
