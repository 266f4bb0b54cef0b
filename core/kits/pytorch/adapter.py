"""PyTorch modules. A parameter's name is PyTorch's, with slashes for dots."""

import inspect
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from trainer.config.errors import RecipeError
from trainer.core.engine.parameters import lora, nf4
from trainer.core.engine.parameters.adapters.base import (
    Adapter,
    Gather,
    TorchSource,
    Weights,
    lowered,
)
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.model import Quantized
from trainer.core.kits.pytorch.tensors import (
    arrays_of,
    blocks_of,
    dtype_of,
    holding,
    in_mode,
    replacing,
    tensors_of,
    to_numpy,
)
from trainer.core.kits.pytorch.tracing import call_jax, call_torch, rematerialized

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_DEVIATION = 0.02
_PACKED = " packed"


class TorchAdapter(Adapter):
    """Where `calls` is set, it is told each function of the module that runs, and its arguments."""

    def __init__(self, source: TorchSource | Any, dtype: Any) -> None:
        is_source = isinstance(source, TorchSource)
        made: Any = source.made if is_source else source
        self.module = _module_of(made)
        self.wrapper = None if made is self.module else made
        self.dtype = dtype
        self.hardware = source.hardware if is_source else Hardware()
        self.lora = source.lora if is_source else None
        self.gathers: Mapping[str, Gather] = {}
        self.calls: Callable[..., None] | None = None
        self.model_class = _with_members(getattr(self.wrapper, "members", {}))
        self.adapted = lora.choose(_linear_layers(self.module), self.lora) if self.lora else {}
        self.packed = _packed_layers(self.module, self.wrapper, self.lora)
        self.parameters = [
            replace(p, packed_axis=1) if p.name in self.packed else p
            for p in _describe(self.module)
        ]
        self.dtypes = {p.name: p.dtype for p in self.parameters}
        for name, layer in self.adapted.items():
            rank = self.lora.rank if self.lora else 0
            shapes = {lora.A: (layer.in_features, rank), lora.B: (rank, layer.out_features)}
            prefix = name.removesuffix("weight")
            self.parameters += [
                Parameter((prefix + part,), shape, np.dtype("f")) for part, shape in shapes.items()
            ]

    def bind(self, values: Weights, key: jax.Array, training: bool, held: Collection[str]) -> Any:
        return self.model_class(dict(values), key, self, training, tuple(sorted(held)))

    def read(self, model: Any) -> Mapping[str, Any]:
        return model._weights if isinstance(model, TorchModel) else self._first_weights(model)

    def gather_on_use(self, gathers: Mapping[str, Gather]) -> None:
        self.gathers = gathers

    def _first_weights(self, source: TorchSource) -> Weights:
        """What PyTorch allocates it also draws, on the host. The rest is drawn here."""

        def on_host(seed: np.ndarray) -> dict[str, np.ndarray]:
            with torch.random.fork_rng(devices=()):
                torch.manual_seed(int(seed))
                arrays = arrays_of(_module_of(source.make()))
            return {name: arrays[name] for name in forms}

        allocated = {name for name, tensor in tensors_of(self.module).items() if not tensor.is_meta}
        forms = {
            p.name: jax.ShapeDtypeStruct(p.shape, p.dtype)
            for p in self.parameters
            if p.name in allocated
        }
        seed = jax.random.bits(source.key)
        weights = jax.pure_callback(on_host, forms, seed, vmap_method="sequential") if forms else {}
        rest = [p for p in self.parameters if p.name not in forms]
        return weights | {p.name: drawn(p, source.key) for p in rest}


@dataclass(eq=False)
class TorchModel:
    """The module as a function of JAX arrays. Its layers and methods are such functions too.

    Its own fields begin with an underscore, to leave every other name to the module.
    """

    _weights: Weights = field(repr=False)
    _key: jax.Array
    _adapter: TorchAdapter
    training: bool
    _held: tuple[str, ...]
    _uses_adapters: bool = True

    @property
    def call_parameters(self) -> dict[str, inspect.Parameter]:
        if self._adapter.wrapper is None:
            return dict(inspect.signature(self._adapter.module.forward).parameters)
        if hasattr(self._adapter.wrapper, "call_parameters"):
            return dict(self._adapter.wrapper.call_parameters)
        return dict(list(inspect.signature(self._adapter.wrapper).parameters.items())[1:])

    def without_adapters(self) -> "TorchModel | None":
        if self._adapter.lora is None or self._adapter.lora.train:
            return None
        return replace(self, _weights=dict(self._weights), training=False, _uses_adapters=False)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        module = _Part(self, self._adapter.module, "")
        if self._adapter.wrapper is None:
            return module(*lowered(arguments[:1], self._adapter.dtype), *arguments[1:], **named)
        return self._adapter.wrapper(module, *arguments, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_Part(self, self._adapter.module, ""), name)

    def _run(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """What the module does to its buffers in training is kept."""
        adapter = self._adapter
        if adapter.calls:
            adapter.calls(function, arguments, named)
        self._key, key = jax.random.split(self._key)
        buffers = [p.name for p in adapter.parameters if self.training and not p.learnable]
        weights = {
            name: adapter.gathers[name](None, value) if name in adapter.gathers else value
            for name, value in self._weights.items()
        }

        for name in adapter.packed:
            if weights[name].dtype == np.uint8:  # Unless code reads the whole, XLA drops it.
                weights[name + _PACKED] = weights[name]
                whole = nf4.expand(weights[name], 1, adapter.dtypes[name])
                weights[name] = lowered(whole, adapter.dtype)

        def call(given: Any) -> Any:
            result = function(*given[1], **given[2])
            tensors = tensors_of(adapter.module)
            return result, {name: tensors[name].detach() for name in buffers}

        setting = partial(_installed, adapter, self.training, self._held, self._uses_adapters)
        given = weights, arguments, named
        result, changed = call_torch(call, given, key, adapter.hardware, setting)
        self._weights |= changed
        return result


def _with_members(members: Mapping[str, Any]) -> type[TorchModel]:
    """A protocol is met by a class. Each function among the members gets the module first."""

    def method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *given: function(_Part(self, self._adapter.module, ""), *given)

    own = {name: method(each) if callable(each) else each for name, each in members.items()}
    return jax.tree_util.register_dataclass(
        type("TorchModel", (TorchModel,), own),
        data_fields=["_weights", "_key"],
        meta_fields=["_adapter", "training", "_held", "_uses_adapters"],
    )


@contextmanager
def _installed(
    adapter: TorchAdapter, training: bool, held: Collection[str], uses_adapters: bool, given: Any
) -> Iterator[None]:
    """Meanwhile the module holds the weights, which come first in what is `given`."""

    def with_change(x: jax.Array, y: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        change = (scale * (x.reshape(-1, x.shape[-1]).astype(a.dtype) @ a)) @ b
        return y + change.reshape(y.shape).astype(y.dtype)

    def add_change(prefix: str, layer: Any, inputs: Any, output: Any) -> Any:
        factors = weights[prefix + lora.A], weights[prefix + lora.B]
        return call_jax(with_change, inputs[0], output, *factors)

    def from_packed(name: str, own: Any, x: torch.Tensor) -> torch.Tensor:
        product = partial(nf4.product, axis=1, dtype=adapter.dtypes[name])
        y = call_jax(product, x, weights[name + _PACKED])
        bias = adapter.packed[name].bias
        return y if bias is None else y + bias

    weights = given[0]
    module = adapter.module
    scale = lora.scale_of(adapter.lora) if adapter.lora else 0
    layers = [module.get_submodule(name.replace("/", ".")) for name in held]
    tensors = {name: weights[p.name] for p in adapter.parameters for name in p.names}
    for name, own in module.named_parameters():
        tensor = tensors[name.replace(".", "/")]
        for hook in (own._backward_hooks or {}).values() if tensor.requires_grad else ():
            tensor.register_hook(hook)
    with holding(module, tensors), in_mode(module, training, layers), ExitStack() as hooks:
        if getattr(adapter.wrapper, "remat", False):
            hooks.enter_context(replacing(dict.fromkeys(blocks_of(module), rematerialized)))
        packed = {name: each for name, each in adapter.packed.items() if name + _PACKED in weights}
        hooks.enter_context(
            replacing({each: partial(from_packed, n) for n, each in packed.items()})
        )
        for name, layer in adapter.adapted.items() if uses_adapters else ():
            hook = partial(add_change, name.removesuffix("weight"))
            hooks.enter_context(layer.register_forward_hook(hook))
        yield


@dataclass(frozen=True)
class _Part:
    """A layer or a method of the `model`, whose parameters' names begin with `prefix`."""

    model: TorchModel
    part: Any
    prefix: str

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.model._run(self.part, *arguments, **named)

    def within(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(part, *arguments)`, which is PyTorch code."""
        return self.model._run(partial(function, self.part), *arguments)

    def frozen(self) -> "_Part":
        """In evaluation mode, and changing nothing, so that it may be called in an inner trace."""
        model = replace(self.model, _weights=dict(self.model._weights), training=False)
        return replace(self, model=model)

    def __getitem__(self, index: int | str) -> "_Part":
        return _Part(self.model, self.part[index], f"{self.prefix}{index}/")

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.part, name)
        if isinstance(found, torch.Tensor):
            owners = [p for p in self.model._adapter.parameters if self.prefix + name in p.names]
            return self.model._weights[owners[0].name] if owners else jnp.asarray(to_numpy(found))
        return _Part(self.model, found, f"{self.prefix}{name}/") if callable(found) else found


def _module_of(made: Any) -> torch.nn.Module:
    return getattr(made, "torch_module", made)


def _describe(module: torch.nn.Module) -> list[Parameter]:
    names: dict[torch.Tensor, list[str]] = defaultdict(list)
    for name, tensor in tensors_of(module).items():
        names[tensor].append(name)
    described = []
    for tensor, own in names.items():
        role = "statistic" if own[0].endswith(_STATISTICS) else "buffer"
        role = "weight" if tensor.requires_grad else role
        described.append(Parameter(tuple(sorted(own)), tuple(tensor.shape), dtype_of(tensor), role))
    return described


def _linear_layers(module: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Not a tied one, whose adapter could not be merged, nor one that attention never calls."""
    tied = {name for p in _describe(module) if p.names[1:] for name in p.names}
    layers = dict(module.named_modules())
    unused = [
        each.out_proj for each in layers.values() if type(each) is torch.nn.MultiheadAttention
    ]
    linear = {
        f"{path}.weight".lstrip(".").replace(".", "/"): layer
        for path, layer in layers.items()
        if isinstance(layer, torch.nn.Linear) and layer not in unused
    }
    return {name: layer for name, layer in linear.items() if name not in tied}


def _packed_layers(module: torch.nn.Module, wrapper: Any, settings: Any) -> dict[str, Any]:
    if not (isinstance(wrapper, Quantized) and (pattern := wrapper.quantized_layers)):
        return {}
    layers = {
        n: each for n, each in _linear_layers(module).items() if type(each) is torch.nn.Linear
    }
    chosen = {n: e for n, e in layers.items() if nf4.is_chosen(n, e.in_features, pattern, settings)}
    if not chosen:
        raise RecipeError("model.quantize: this model has no frozen torch.nn.Linear to quantize.")
    return chosen


def drawn(parameter: Parameter, key: jax.Array) -> jax.Array:
    """As PEFT draws an adapter, and as transformers draws a new head."""
    key = jax.random.fold_in(key, zlib.crc32(parameter.name.encode()))
    last = parameter.name.rpartition("/")[2]
    if last == lora.A:
        return lora.first_a(key, *parameter.shape)
    if parameter.learnable and len(parameter.shape) > 1 and last != lora.B:
        return _DEVIATION * jax.random.normal(key, parameter.shape, parameter.dtype)
    return jnp.full(parameter.shape, last in ("weight", "running_var"), parameter.dtype)
