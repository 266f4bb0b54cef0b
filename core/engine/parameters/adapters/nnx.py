"""Flax NNX modules, and so Linen ones too."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.core.engine.host import notices
from trainer.core.engine.parameters.adapters.base import Adapter, Gather, Weights, lowered
from trainer.core.engine.parameters.adapters.linen import LinenModel
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.parameters.tables import RowLookup
from trainer.core.engine.protocols.model import call_parameters

# The attributes by which NNX's layers know that they are in evaluation mode.
_MODE_FLAGS = ("deterministic", "use_running_average")


class NnxAdapter(Adapter):
    def __init__(self, module: nnx.Module, dtype: Any) -> None:
        _keep_bare_arrays(module)
        by_path = describe(module)
        self._compute_dtype = dtype
        self.parameters = list(by_path.values())
        self._paths = {parameter.name: path for path, parameter in by_path.items()}
        self._prepare_layers(module, by_path)
        self._graphs = {}
        layers = [layer for _, layer in nnx.iter_modules(module)]
        chosen = [(layer, f) for layer in layers for f in _MODE_FLAGS if vars(layer).get(f) is True]
        self._wants_rngs = _wants_rngs(module)
        self._reads_on_use = not isinstance(module, LinenModel)
        if callable(module) and (dtype or self._wants_rngs):
            _wrap_call(module, dtype, self._wants_rngs)
        for training in (True, False):
            (module.train if training else module.eval)()
            for layer, flag in chosen:  # What the constructor put in evaluation mode stays there.
                setattr(layer, flag, True)
            module.set_attributes(RowLookup, learning=training, raise_if_not_found=False)
            self._graphs[training] = nnx.graphdef(module)
        self._template = jax.tree.map(
            lambda array: jax.ShapeDtypeStruct(jnp.shape(array), jnp.result_type(array)),
            dict(nnx.to_flat_state(nnx.state(module))),
        )

    def _prepare_layers(self, module: nnx.Module, by_path: Mapping[tuple, Parameter]) -> None:
        variables = dict(nnx.to_flat_state(nnx.state(module)))
        names = {id(variables[path]): parameter.name for path, parameter in by_path.items()}
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, RowLookup):
                layer.table_name = names[id(layer.table)]
            if self._compute_dtype:
                _set_compute_dtype(layer, self._compute_dtype)

    def gather_on_use(self, gathers: Mapping[str, Gather]) -> None:
        """A read inside remat or a scan is gathered there, so a whole model never is at once."""
        for name, gather in gathers.items():
            variable = self._template[self._paths[name]]
            if self._reads_on_use and "on_get_value" not in variable.get_metadata():
                self._template[self._paths[name]] = variable.replace(on_get_value=gather)

    def bind(self, values: Weights, key: jax.Array, training: bool, held: Collection[str]) -> Any:
        by_path = {self._paths[name]: array for name, array in values.items()}
        flat = {}
        for index, (path, blank) in enumerate(self._template.items()):
            value = by_path[path] if path in by_path else _stream(blank, key, index)
            flat[path] = jax.tree.unflatten(jax.tree.structure(blank), [value])
        with nnx.use_eager_sharding(False):
            module = nnx.merge(self._graphs[training], nnx.from_flat_state(flat), copy=True)
        for path, layer in nnx.iter_modules(module) if training and held else ():
            if isinstance(layer, LinenModel):
                layer.hold(path, held)
            elif "/".join(map(str, path)) in held:
                layer.eval()
        if self._wants_rngs:
            module.rngs_for_call = nnx.Rngs(jax.random.fold_in(key, len(flat)))
        return module

    def read(self, model: Any) -> dict[str, Any]:
        flat = dict(nnx.to_flat_state(nnx.state(model)))
        return {name: jax.tree.leaves(flat[path])[0] for name, path in self._paths.items()}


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
            by_rows = all(isinstance(owner, RowLookup) for owner in held.values())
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
        axis = leaf.get_metadata().get("packed_axis") if isinstance(leaf, nnx.Param) else None
        described[path] = Parameter(tuple(sorted(held)), jnp.shape(array), dtype, role, axis)
    return described


def _set_compute_dtype(layer: Any, dtype: Any) -> None:
    if isinstance(layer, LinenModel):
        layer.to_nnx__dtype = dtype
    elif isinstance(layer, nnx.Embed):  # It has taken its dtype from its weights.
        _lower_embedding(layer, dtype)
    elif getattr(layer, "dtype", False) is None:
        layer.dtype = dtype  # Else one float32 input or statistic would promote all that follows.


def _lower_embedding(layer: Any, dtype: Any) -> None:
    """The lookup itself stays in float32: a bfloat16 sum of a common id's gradients would stall."""
    own: Any = type(layer)
    layer.dtype = jnp.float32

    def call(self: Any, *arguments: Any, **named: Any) -> jax.Array:
        return own.__call__(self, *arguments, **named).astype(dtype)

    def attend(self: Any, query: jax.Array, **named: Any) -> jax.Array:
        return jnp.dot(query.astype(dtype), self.embedding[...].T, **named)

    methods = {"__call__": call} | ({"attend": attend} if own.attend is nnx.Embed.attend else {})
    object.__setattr__(layer, "__class__", type(own)(own.__name__, (own,), methods))


def _wants_rngs(module: nnx.Module) -> bool:
    """Whether `__call__` takes `rngs`, and the module cannot do with streams of its own."""
    wanted = call_parameters(module).get("rngs") if callable(module) else None
    if wanted is None or isinstance(module, LinenModel):
        return False
    return wanted.default is wanted.empty or not jax.tree.leaves(nnx.state(module, nnx.RngState))


def _wrap_call(module: nnx.Module, dtype: Any, with_rngs: bool) -> None:
    """Have it get `rngs`, and cast its first argument: what only a loss reads stays exact."""
    own: Any = type(module)
    place = list(call_parameters(module)).index("rngs") if with_rngs else -1

    @functools.wraps(own.__call__)
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        if len(arguments) <= place:
            named.setdefault("rngs", self.rngs_for_call)
        return own.__call__(self, *lowered(arguments[:1], dtype), *arguments[1:], **named)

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
