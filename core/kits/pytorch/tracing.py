"""A PyTorch function as a JAX one whose derivative is PyTorch's own, and the other way round.

PyTorch's autograd and functionalization run as JAX traces, so hooks, `no_grad`, views and
`autograd.Function` mean what they mean there.
"""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.utils.checkpoint
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from trainer.config.errors import RecipeError, TrainerError
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.kits.pytorch import operations
from trainer.core.kits.pytorch.lowering import Form, Lowering, Traced, array_of
from trainer.core.kits.pytorch.tensors import split

Setting = Callable[[Any], AbstractContextManager[Any]]
_one_at_a_time = threading.RLock()


def to_torch(array: Any) -> torch.Tensor:
    """Whole numbers of 32 bits become PyTorch's usual 64."""
    array = jnp.asarray(array)
    dtype = torch.int64 if array.dtype == jnp.int32 else getattr(torch, array.dtype.name)
    return FunctionalTensor.to_functional(Traced(array, Form(array.shape, None, 0, dtype)))


def to_jax(tensor: torch.Tensor) -> jax.Array:
    return array_of(tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor)


def call_torch(
    function: Callable[[Any], Any],
    given: Any,
    key: jax.Array | None,
    hardware: Hardware,
    setting: Setting = nullcontext,
) -> Any:
    """`function(given)`, with tensors for the arrays in `given`, and arrays for those it returns.

    Its forward and its backward pass both run within `setting(given)`.
    """
    arrays, with_tensors = split(given, jax.Array | np.ndarray)
    joins = []

    def run(key: Any, arrays: Any, wanted: Sequence[bool]) -> tuple[list[jax.Array], Any]:
        with _tracing(key, hardware) as lowering:
            leaves = [to_torch(a).requires_grad_(w) for a, w in zip(arrays, wanted, strict=True)]
            # Like any layer's input, these may be written to, which a leaf may not.
            given = with_tensors([leaf.clone() if leaf.requires_grad else leaf for leaf in leaves])
            with setting(given):
                results, join = split(function(given), torch.Tensor)
                joins.append(join)
                outputs = list(map(to_jax, results))
                lowering.may_draw = False
                return outputs, _backward(leaves, results, outputs) if any(wanted) else None

    @jax.custom_vjp
    def converted(key: Any, arrays: Any) -> list[jax.Array]:
        return run(key, arrays, [False] * len(arrays))[0]

    def forward(key: Any, arrays: Any) -> tuple[list[jax.Array], Any]:
        wanted = [each.perturbed and _is_float(each.value) for each in arrays]
        return run(key and key.value, [each.value for each in arrays], wanted)

    def backward(pull_back: Any, cotangents: Any) -> Any:
        return None, pull_back(cotangents) if pull_back else [None] * len(arrays)

    converted.defvjp(forward, backward, symbolic_zeros=True)
    outputs = converted(key, arrays)
    return joins[-1](outputs)


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _backward(leaves: list[torch.Tensor], results: list[torch.Tensor], outputs: list[Any]) -> Any:
    """From cotangents to gradients. What that needs of the forward pass are its pytree's leaves."""
    sources = [index for index, leaf in enumerate(leaves) if leaf.requires_grad]
    ends = [index for index, result in enumerate(results) if result.requires_grad]
    reached: list[int] = []
    count = len(leaves)

    def gradients(*cotangents: jax.Array) -> list[jax.Array]:
        found = torch.autograd.grad(  # Given edges, it leaves the mode of functions on.
            [get_gradient_edge(results[index]) for index in ends],
            [get_gradient_edge(leaves[index]) for index in sources],
            [to_torch(each) for each in cotangents],
            allow_unused=True,
        )
        reached.extend(i for i, each in zip(sources, found, strict=True) if each is not None)
        return [to_jax(each) for each in found if each is not None]

    if not ends:
        return None
    traced = jax.make_jaxpr(gradients)(*(outputs[index] for index in ends))
    jaxpr = traced.jaxpr

    def pull_back(kept: Any, cotangents: Any) -> list[Any]:
        given = [cotangents[index] for index in ends]
        zero = jax.custom_derivatives.SymbolicZero
        given = [jnp.zeros(c.shape, c.dtype) if isinstance(c, zero) else c for c in given]
        found = dict(zip(reached, jaxpr_as_fun(ClosedJaxpr(jaxpr, kept))(*given), strict=True))
        return [found.get(index) for index in range(count)]

    return jax.tree_util.Partial(pull_back, traced.consts)


def call_jax(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """From PyTorch code that is being traced, a function of arrays, with JAX's own derivative."""
    tensors, with_arrays = split((args, kwargs), torch.Tensor)
    wanted = [i for i, each in enumerate(tensors) if each.requires_grad and torch.is_grad_enabled()]
    arrays = list(map(to_jax, tensors))

    def of_wanted(*some: jax.Array) -> Any:
        changed = dict(zip(wanted, some, strict=True))
        args, kwargs = with_arrays([changed.get(i, array) for i, array in enumerate(arrays)])
        return function(*args, **kwargs)

    if not wanted:
        return jax.tree.map(to_torch, of_wanted())
    result, pull_back = jax.vjp(of_wanted, *(arrays[index] for index in wanted))
    outputs, structure = jax.tree.flatten(result)

    tensors = [tensors[index] for index in wanted]
    return jax.tree.unflatten(structure, _InJax.apply(outputs, structure, pull_back, *tensors))


class _InJax(torch.autograd.Function):
    """What the pull-back holds is saved as tensors, which a checkpoint can compute again."""

    @staticmethod
    def forward(context: Any, outputs: Any, structure: Any, pull_back: Any, *inputs: Any) -> Any:
        leaves, form = jax.tree.flatten(pull_back)
        kept, with_kept = split(leaves, jax.Array)
        context.save_for_backward(*map(to_torch, kept))
        context.pull_back = lambda kept, cotangents: jax.tree.unflatten(form, with_kept(kept))(
            jax.tree.unflatten(structure, cotangents)
        )
        return tuple(map(to_torch, outputs))

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        given = (list(map(to_jax, each)) for each in (context.saved_tensors, cotangents))
        return None, None, None, *map(to_torch, context.pull_back(*given))


def rematerialized(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A layer's output, whose inner values are computed again in the backward pass."""
    lowering: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    tensors, with_tensors = split((args, kwargs), torch.Tensor)
    draws = lowering.draws

    def run() -> Any:
        lowering.draws = draws
        lowering.may_draw = True
        args, kwargs = with_tensors(tensors)
        return forward(*args, **kwargs)

    def wait_for(cotangent: torch.Tensor) -> torch.Tensor:
        """Without a barrier, XLA would see that it has those values already, and keep them."""
        places = [index for index, each in enumerate(tensors) if each.is_floating_point()]
        given = [cotangent, *(tensors[index] for index in places)]
        cotangent, *inputs = map(to_torch, jax.lax.optimization_barrier(list(map(to_jax, given))))
        for index, tensor in zip(places, inputs, strict=True):
            tensors[index] = tensor.requires_grad_(tensors[index].requires_grad)
        return cotangent

    result = torch.utils.checkpoint.checkpoint(run, use_reentrant=False, preserve_rng_state=False)
    if (first := pytree.tree_leaves(result)[0]).requires_grad:
        first.register_hook(wait_for)
    return result


@contextmanager
def _tracing(key: jax.Array | None, hardware: Hardware) -> Iterator[Lowering]:
    """The flag tells libraries not to look at values. Fused kernels for a CPU are turned off."""
    lowering = Lowering(key)
    with _one_at_a_time:
        was_compiling = torch.compiler._is_compiling_flag
        torch.compiler._is_compiling_flag = True
        try:
            with (
                torch.enable_grad(),
                torch.autograd._force_original_view_tracking(True),
                torch.backends.mkldnn.flags(False, allow_tf32=None, fp32_precision=None),
                sdpa_kernel(SDPBackend.MATH),
                lowering,
                FunctionalTensorMode(),
                _OwnOperations(lowering, hardware),
            ):
                yield lowering
        except TrainerError:
            raise
        except Exception as error:
            raise RecipeError(_explained(error, lowering.failed)) from error
        finally:
            torch.compiler._is_compiling_flag = was_compiling


class _OwnOperations(torch.overrides.TorchFunctionMode):
    """Sees each call before PyTorch takes it apart."""

    def __init__(self, lowering: Lowering, hardware: Hardware) -> None:
        super().__init__()
        self._offered = {"draw": lowering.draw, "hardware": hardware}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (own := operations.OWN.get(func) or operations.OWN.get(str(func))):
            return func(*args, **kwargs)
        signature = inspect.signature(own)
        offered = {name: v for name, v in self._offered.items() if name in signature.parameters}
        given = signature.bind(*args, **kwargs, **offered).arguments
        if operations.is_left_to_pytorch(own, given):
            return func(*args, **kwargs)
        result = call_jax(partial(own, **offered), *args, **kwargs)
        if own is operations.batch_norm:
            result, *statistics = result
            for name, value in zip(("running_mean", "running_var"), statistics, strict=True):
                if value is not None:
                    given[name].copy_(value.detach())
        return args[0].copy_(result) if given.get("inplace") else result


def _explained(error: Exception, operation: str | None) -> str:
    ours = Path(__file__).parent
    libraries = [ours, *(Path(str(each.__file__)).parent for each in (torch, jax))]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, libraries))
        and Path(frame.filename).parts[-3:-2] != ("torchax",)
        and Path(frame.filename).name != "contextlib.py"
    ]
    place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    reason = (str(error).splitlines() or [type(error).__name__])[0]
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        reason = (
            "a compiled step cannot let the values in a tensor decide a Python `if`, a number or "
            "a shape. Use torch.where, or a mask."
        )
    what = f"{operation} cannot be traced" if operation else "the PyTorch model failed"
    return f"model.kind: {what}{place}: {reason}"
