"""A module's output and gradient, as JAX computes them and as eager PyTorch does.

Both are in float32 and in training mode, with randomness and BatchNorm's batch statistics off.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.config.errors import RecipeError, TrainerError
from trainer.core.engine.host import files
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.kits.pytorch import tensors

# Relative to the norm. Rounding gives about 1e-6 in float32, and up to 0.05 in bfloat16.
TOLERANCES = {"output": 1e-3, "gradient": 1e-2, "output in bfloat16": 0.2}
_LARGEST_WHOLE = 2**27  # Weights. A larger model is held in float32 one block at a time.
Layer: TypeAlias = torch.nn.Module


class Call(NamedTuple):
    """A function that uses no weights but those of the `layer`."""

    layer: Layer
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class Results(NamedTuple):
    outputs: Sequence[Any]
    gradients: Sequence[Any] = ()


def as_tensor(array: Any) -> torch.Tensor:
    array = np.asarray(array)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return torch.from_numpy(np.require(array, np.float32, "W"))
    return torch.from_numpy(array.astype(np.int64 if array.dtype == np.int32 else array.dtype))


def cotangent(output: Any) -> np.ndarray:
    """A fixed random sum of the outputs stands in for a loss."""
    return np.random.default_rng(0).standard_normal(output.shape, np.float32)


def distance(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """The largest of the arrays'. One that should be 0 is measured against the others."""

    def plain(array: Any) -> np.ndarray:
        values = np.nan_to_num(np.asarray(array, np.float32), nan=2e9)
        return np.where(np.abs(values) > 1e9, np.sign(values), values)  # A mask's lowest number.

    if [np.shape(each) for each in ours] != [np.shape(each) for each in theirs]:
        return np.inf
    pairs = zip(map(plain, ours), map(plain, theirs), strict=True)
    gaps, norms = np.reshape(
        [[np.linalg.norm(a - b), np.linalg.norm(b)] for a, b in pairs], (-1, 2)
    ).T
    return float((gaps / np.maximum(norms, 1e-3 * norms.max(initial=1e-3))).max(initial=0))


def difference(ours: Results, theirs: Results) -> str | None:
    for name, *pair in zip(("output", "gradient"), ours, theirs, strict=True):
        if (found := distance(*pair)) > TOLERANCES[name]:
            return f"its {name} differs by {found:.2g}, where {TOLERANCES[name]} is allowed"
    return None


def refusal(name: str, layer: Layer, why: str) -> RecipeError:
    return RecipeError(
        f"model.kind: {name or 'the model'} ({type(layer).__name__}) does not compute here what it "
        f"does in PyTorch: {why}. It would train as another model."
    )


@dataclass
class Reference:
    """A module that is given its weights while they are in use.

    Attributes:
        read: A weight by its name.
        trained: The weights whose gradients are compared, beside every vector's.
        has_bfloat16: Whether the run computes in that, so that its output is compared too.
    """

    module: Layer
    read: Callable[[str], Any]
    trained: Collection[str] = ()
    hardware: Hardware = field(default_factory=Hardware)
    has_bfloat16: bool = False
    _compiled: dict[bytes, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.names = {layer: name for name, layer in self.module.named_modules()}
        is_large = sum(each.numel() for each in self.module.parameters()) > _LARGEST_WHOLE
        self.blocks = tensors.blocks_of(self.module) if is_large else []

    def run(self, call: Call, each_block: Callable[[Call], object] = bool) -> Any:
        """Its result in eager PyTorch. `each_block` is told of each while that has its weights."""

        def with_weights(block: Layer, forward: Any, *args: Any, **kwargs: Any) -> Any:
            with self._loaded(block, ()):
                each_block(Call(block, forward, args, kwargs))
                return forward(*args, **kwargs)

        loading = {block: partial(with_weights, block) for block in self.blocks}
        with self._eagerly(), tensors.replacing(loading), _NoDropout(), _Halves():
            return call.function(*call.args, **call.kwargs)

    def prove(self, call: Call) -> None:
        """What lies between large blocks is compared with their outputs given."""
        outputs: dict[Layer, list[Any]] = {block: [] for block in self.blocks}
        inputs: list[Any] = []
        turns: list[Layer] = []

        def replay(block: Layer, forward: Any, *args: Any, **kwargs: Any) -> Any:
            inputs.append((args, kwargs))
            turns.append(block)
            return pytree.tree_map_only(
                torch.Tensor, torch.clone, outputs[block][turns.count(block) - 1]
            )

        def between_blocks(*args: Any, **kwargs: Any) -> Any:
            inputs.clear()
            turns.clear()
            with tensors.replacing({block: partial(replay, block) for block in self.blocks}):
                return call.function(*args, **kwargs), list(inputs)

        with ExitStack() as hooks:
            for block, found in outputs.items():
                hooks.enter_context(
                    block.register_forward_hook(lambda *given, found=found: found.append(given[2]))
                )
            if self.blocks:
                self.run(call, self._check)
        with self._eagerly():
            self._check(call._replace(function=between_blocks))

    def compiled(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Equal blocks share one program."""
        lowered = jax.jit(function, keep_unused=True).lower(*arrays)
        key = hashlib.sha256(lowered.as_text().encode()).digest()
        if key not in self._compiled:
            self._compiled[key] = lowered.compile()
        return jax.device_get(self._compiled[key](*arrays))

    @contextmanager
    def _eagerly(self) -> Iterator[None]:
        norms = [each for each in self.names if hasattr(each, "running_mean")]
        try:
            with (
                torch.no_grad(),
                self._loaded(self.module, self.blocks),
                tensors.in_mode(self.module, True, norms),
            ):
                yield
        except TrainerError:
            raise
        except Exception as error:
            raise RecipeError(
                f"model.kind: PyTorch itself cannot run it on this data: {files.reason(error)}"
            ) from error

    def _loaded(self, layer: Layer, without: Sequence[Layer]) -> Any:
        def prefix(each: Layer) -> str:
            return f"{self.names[each]}.".lstrip(".").replace(".", "/")

        found = {}
        for name, own in tensors.tensors_of(layer).items():
            if not (prefix(layer) + name).startswith(tuple(map(prefix, without))):
                is_wanted = own.requires_grad and (
                    own.ndim < 2 or prefix(layer) + name in self.trained
                )
                tensor = as_tensor(self.read(prefix(layer) + name))
                found[name] = tensor if own.is_floating_point() else tensor.to(own.dtype)
                found[name].requires_grad_(is_wanted)
        return tensors.holding(layer, found)

    def _check(self, call: Call) -> None:
        """The refusal names the first and innermost layer that differs on its own inputs."""
        with torch.utils._python_dispatch._disable_current_modes():
            if why := self._difference(call):
                for inner in self._inner_calls(call):
                    self._check(inner)
                raise refusal(self.names[call.layer], call.layer, why)

    def _inner_calls(self, call: Call) -> list[Call]:
        found: dict[Layer, Call] = {}
        open_calls: list[Layer] = []

        def record(layer: Layer, forward: Any, *args: Any, **kwargs: Any) -> Any:
            if not open_calls:
                given = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
                found.setdefault(layer, Call(layer, forward, *given))
            open_calls.append(layer)
            result = forward(*args, **kwargs)
            open_calls.pop()
            return result

        inner = [each for each in call.layer.modules() if each is not call.layer]
        with (
            tensors.replacing({each: partial(record, each) for each in inner}),
            _NoDropout(),
            _Halves(),
        ):
            call.function(*call.args, **call.kwargs)
        return list(found.values())

    def _difference(self, call: Call) -> str | None:
        from trainer.core.kits.pytorch.tracing import call_torch

        weights = {n: t for n, t in tensors.tensors_of(call.layer).items() if not t.is_meta}
        leaves, join = tensors.split((weights, call.args, call.kwargs), torch.Tensor)
        first = [n for n in range(len(weights), len(leaves))[:1] if leaves[n].is_floating_point()]
        wanted = [n for n in range(len(weights)) if leaves[n].requires_grad] + first
        matrices = [n for n, each in enumerate(weights.values()) if each.ndim > 1]

        @contextmanager
        def setting(given: Any) -> Iterator[None]:
            with tensors.holding(call.layer, join(given)[0]), _NoDropout():
                yield

        def function(given: Any) -> list[torch.Tensor]:
            _, args, kwargs = join(given)
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            return tensors.split(call.function(*args, **kwargs), torch.Tensor)[0]

        theirs = eager_results(function, leaves, wanted, setting)
        arrays = list(map(tensors.to_numpy, leaves))

        def traced(arrays: Any) -> list[jax.Array]:
            return call_torch(function, arrays, None, self.hardware, setting)

        def in_bfloat16(arrays: Any) -> list[jax.Array]:
            is_lowered = {n for n in matrices + wanted if arrays[n].dtype == np.float32}
            return traced(
                [a.astype(jnp.bfloat16) if n in is_lowered else a for n, a in enumerate(arrays)]
            )

        ours = self.jax_results(traced, arrays, wanted, theirs)
        why = difference(ours, theirs)
        if why:  # In a deep network, it may be PyTorch's own float32 that has rounded a ReLU away.
            exact = [each.double() if each.is_floating_point() else each for each in leaves]
            with suppress(RuntimeError):
                why = difference(ours, eager_results(function, exact, wanted, setting))
        if why:
            return why
        short = self.compiled(in_bfloat16, arrays) if self.has_bfloat16 else theirs.outputs
        floats = [n for n, each in enumerate(theirs.outputs) if each.dtype.kind == "f"]
        found = distance(*([each[n] for n in floats] for each in (short, theirs.outputs)))
        if found > TOLERANCES["output in bfloat16"]:
            return f'in bfloat16 its output differs by {found:.2g}. Use "float32" for it'
        return None

    def jax_results(
        self, function: Any, arrays: Any, wanted: Sequence[int], like: Results
    ) -> Results:
        def results(arrays: Any, cotangents: Any) -> Results:
            def total(some: Any) -> Any:
                changed = dict(zip(wanted, some, strict=True))
                outputs = function([changed.get(n, array) for n, array in enumerate(arrays)])
                pairs = zip(outputs, cotangents, strict=True)
                return sum((jnp.sum(a * b) for a, b in pairs), jnp.zeros(())), outputs

            gradients, outputs = jax.grad(total, has_aux=True)([arrays[n] for n in wanted])
            return Results(outputs, gradients)

        return self.compiled(results, arrays, list(map(cotangent, like.outputs)))


def eager_results(function: Any, leaves: Any, wanted: Sequence[int], setting: Any) -> Results:
    """A module may write to its buffers, so those are copies."""
    given = [each.detach().requires_grad_(n in wanted) for n, each in enumerate(leaves)]
    given = [each if each.requires_grad or each.numel() > 2**20 else each.clone() for each in given]
    with torch.enable_grad(), setting(given), _Halves():
        outputs = function(given)
        sums = [(each * as_tensor(cotangent(each))).sum() for each in outputs if each.requires_grad]
        if sums:
            torch.autograd.backward(sums)
    gradients = [
        torch.zeros_like(given[n]) if given[n].grad is None else given[n].grad for n in wanted
    ]
    return Results(*([tensors.to_numpy(each) for each in group] for group in (outputs, gradients)))


class _NoDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout:
            return args[0]
        if func is F.multi_head_attention_forward:
            args = *args[:10], 0.0, *args[11:]
        if func is F.scaled_dot_product_attention and args[4:]:
            args = *args[:4], 0.0, *args[5:]
        return func(*args, **kwargs | ({"dropout_p": 0.0} if "dropout_p" in kwargs else {}))


class _Halves(TorchDispatchMode):
    """Each random float is one half and each random integer 0, as in a trace that has no key."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags or "attention" in func.__name__:
            return func(*args, **kwargs or {})
        with torch.random.fork_rng(devices=()):
            drawn = func(*args, **kwargs or {})
        return pytree.tree_map_only(torch.Tensor, lambda each: each.fill_(0.5), drawn)
