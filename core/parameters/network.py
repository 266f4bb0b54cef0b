"""The bridge between an NNX module and the flat, named arrays that everything else works on."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.core.host import notices
from trainer.core.parameters.embedding import SparseEmbed, gather
from trainer.core.parameters.lag import Lag, overlay
from trainer.core.parameters.linen import LinenModel
from trainer.core.parameters.names import Parameter

Weights = dict[str, jax.Array]

# The attributes by which NNX's layers know that they are in evaluation mode.
_MODE_FLAGS = ("deterministic", "use_running_average")


class Network:
    """A model's structure, traced once without allocating its weights.

    Attributes:
        parameters: Every array of the model but its random streams, sorted by name.
        changing: The names of those that a forward pass may change, such as running statistics.
        initialize: A compiled function from a random key to the first weights.
    """

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module], precision: str = "float32") -> None:
        self._build = build
        self._compute_dtype = jnp.bfloat16 if precision == "bfloat16" else None
        self._held: set[str] = set()
        self.initialize = jax.jit(self._construct)
        self.initialize.eval_shape(jax.eval_shape(jax.random.key, 0))

    def _construct(self, key: jax.Array) -> Weights:
        # The runner decides the sharding, so a model's own annotations must not ask for a mesh.
        with nnx.use_eager_sharding(False):
            module = self._build(nnx.Rngs(key))
        _keep_bare_arrays(module)
        by_path = describe(module)
        self.parameters = sorted(by_path.values(), key=lambda parameter: parameter.name)
        self._paths = {parameter.name: path for path, parameter in by_path.items()}
        self._dtypes = {parameter.name: parameter.dtype for parameter in self.parameters}
        self.changing = [p.name for p in self.parameters if not p.learnable]
        self._prepare_layers(module, by_path)
        self._graphs = {}
        layers = [layer for _, layer in nnx.iter_modules(module)]
        chosen = [(layer, f) for layer in layers for f in _MODE_FLAGS if vars(layer).get(f) is True]
        if self._compute_dtype:
            _cast_input(module, self._lowered)
        for training in (True, False):
            (module.train if training else module.eval)()
            for layer, flag in chosen:  # What the constructor put in evaluation mode stays there.
                setattr(layer, flag, True)
            module.set_attributes(SparseEmbed, learning=training, raise_if_not_found=False)
            self._graphs[training] = nnx.graphdef(module)
        self._template = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(jnp.shape(array), jnp.result_type(array)),
            dict(nnx.to_flat_state(nnx.state(module))),
        )
        return self.read(module, self._paths)

    def _prepare_layers(self, module: nnx.Module, by_path: Mapping[tuple, Parameter]) -> None:
        variables = dict(nnx.to_flat_state(nnx.state(module)))
        names = {id(variables[path]): parameter.name for path, parameter in by_path.items()}
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, SparseEmbed):
                layer.table_name = names[id(layer.table)]
            # Layers that keep float32 statistics would otherwise promote all that follows them.
            if self._compute_dtype and getattr(layer, "dtype", False) is None:
                layer.dtype = self._compute_dtype  # type: ignore[attr-defined]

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
        self, weights: Mapping[str, jax.Array], key: jax.Array, *, training: bool = False
    ) -> Any:
        """The module with these weights, in its compute precision. `key` seeds its dropout."""
        values = {
            self._paths[p.name]: self._for_compute(p, weights[p.name]) for p in self.parameters
        }
        flat = {}
        for index, (path, blank) in enumerate(self._template.items()):
            value = values[path] if path in values else _stream(blank, key, index)
            flat[path] = jax.tree.unflatten(jax.tree.structure(blank), [value])
        with nnx.use_eager_sharding(False):
            module = nnx.merge(self._graphs[training], nnx.from_flat_state(flat), copy=True)
        for path, layer in nnx.iter_modules(module) if training and self._held else ():
            if isinstance(layer, LinenModel):
                layer.hold(path, self._held)
            elif "/".join(map(str, path)) in self._held:
                layer.eval()
        return module

    def bind_target(self, model: Weights, copy: dict[str, Any], key: jax.Array) -> Any:
        """The module with a target's `copy`, and the `model`'s arrays for the rest."""
        module = self.bind(overlay(model, copy), key)
        lags = {name: lag for name, lag in copy.items() if isinstance(lag, Lag)}
        for _, layer in nnx.iter_modules(module) if lags else ():
            if isinstance(layer, SparseEmbed) and (name := layer.table_name) in lags:
                layer.quick_rows = lambda ids, name=name: (
                    gather(model[name], ids) + lags[name].at(ids)
                )  # type: ignore[misc]
        return module

    def read(self, module: nnx.Module, names: Collection[str]) -> Weights:
        """The named arrays of a module, in the dtypes that the model declared."""
        if not names:
            return {}
        flat = dict(nnx.to_flat_state(nnx.state(module)))
        return {
            name: jnp.asarray(jax.tree.leaves(flat[self._paths[name]])[0], self._dtypes[name])
            for name in names
        }

    def _for_compute(self, parameter: Parameter, value: jax.Array) -> jax.Array:
        if value.dtype != parameter.dtype:
            value = value.astype(parameter.dtype)
        # A table is cast row by row, after the lookup.
        return self._lowered(value) if parameter.role == "weight" else value

    def _lowered(self, array: Any) -> Any:
        if (
            self._compute_dtype
            and hasattr(array, "astype")
            and jnp.issubdtype(array.dtype, jnp.floating)
        ):
            return array.astype(self._compute_dtype)
        return array


def describe(module: nnx.Module) -> dict[tuple, Parameter]:
    """The arrays of a live or traced module, by their path in its state."""
    owners: dict[int, dict[str, object]] = defaultdict(dict)
    for name, variable, owner in _variables(module, "", ()):
        owners[id(variable)][name] = owner
    described = {}
    for path, leaf in nnx.to_flat_state(nnx.state(module)):
        if isinstance(leaf, nnx.RngState):
            continue
        name = "/".join(map(str, path))
        held = owners.get(id(leaf), {name: None})
        if isinstance(leaf, nnx.Param):
            by_rows = all(isinstance(owner, SparseEmbed) for owner in held.values())
            role = "table" if by_rows else "weight"
        else:
            role = "statistic" if isinstance(leaf, nnx.BatchStat) else "buffer"
        if not isinstance(leaf, nnx.Variable):
            notices.warn(
                f"The model's {name} is a bare array, so it is neither trained nor counted. Wrap "
                "it in nnx.Param to train it, or in nnx.Variable to say that it is a constant."
            )
        (array,) = jax.tree.leaves(leaf)
        dtype = jnp.result_type(array)
        role = role if jnp.issubdtype(dtype, jnp.floating) else "buffer"
        described[path] = Parameter(tuple(sorted(held)), jnp.shape(array), dtype, role)
    return described


def _cast_input(module: nnx.Module, cast: Callable[[Any], Any]) -> None:
    """Have the module cast its first argument, so that what only a loss reads stays exact."""
    if not callable(module):
        return
    own: Any = type(module)

    @functools.wraps(own.__call__)
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        return own.__call__(self, *jax.tree.map(cast, arguments[:1]), *arguments[1:], **named)

    object.__setattr__(module, "__class__", type(own)(own.__name__, (own,), {"__call__": call}))


def _keep_bare_arrays(module: nnx.Module) -> None:
    """Under tracing, NNX takes a bare array for a setting and drops it from the state."""
    for _, layer in list(nnx.iter_modules(module)):
        for name, value in list(vars(layer).items()):
            if isinstance(value, jax.core.Tracer):
                setattr(layer, name, nnx.data(value))


def _variables(
    node: object, prefix: str, ancestors: tuple[int, ...]
) -> Iterator[tuple[str, nnx.Variable, object]]:
    """Each variable with its owner under every path to it; NNX itself gives only the first."""
    children: Any
    if isinstance(node, nnx.Pytree):
        children = vars(node).items()
    elif isinstance(node, Mapping):
        children = node.items()
    else:
        children = enumerate(node) if isinstance(node, list | tuple) else ()
    for name, child in children:
        if isinstance(child, nnx.Variable):
            yield f"{prefix}{name}", child, node
        elif id(child) not in ancestors:
            yield from _variables(child, f"{prefix}{name}/", (*ancestors, id(node)))


def _stream(blank: nnx.RngState, key: jax.Array, index: int) -> jax.Array:
    """A random stream's key or counter. Deriving them anew each step leaves nothing to save."""
    (array,) = jax.tree.leaves(blank)
    if not isinstance(blank, nnx.RngKey):
        return jnp.zeros(array.shape, array.dtype)
    key = jax.random.fold_in(key, index)
    return jax.random.split(key, array.shape) if array.shape else key
