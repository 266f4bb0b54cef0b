"""Running PyTorch code on JAX arrays, through torchax."""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from trainer.config.errors import RecipeError, TrainerError
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.kits.pytorch import operations as torch_ops

torchax = notices.import_extra("torchax", "A PyTorch model", "trainer[torch]")
_ENV = torchax.default_env()
_TRACED = (torchax.tensor.Tensor, torchax.view.View)
# On the CPU, a random tensor would be drawn once, and a blank one could not take traced values.
_MAKERS = (torch.rand, torch.randn, torch.randint, torch.randperm)
_BLANKS = (torch.zeros, torch.ones, torch.empty, torch.full)
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_one_at_a_time = threading.RLock()


def to_torch(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        return torchax.tensor.Tensor(jnp.asarray(leaf), _ENV) if is_array else leaf

    return _map(convert, tree)


def to_jax(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, _TRACED):
            return leaf.jax()
        return jnp.asarray(to_numpy(leaf)) if isinstance(leaf, torch.Tensor) else leaf

    return _map(convert, tree)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return np.asarray(tensor.detach().numpy(), dtype_of(tensor))


def dtype_of(tensor: torch.Tensor) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def _map(convert: Callable[[Any], Any], tree: Any) -> Any:
    """PyTorch's own walk, which knows the output classes of transformers."""
    return torch.utils._pytree.tree_map(convert, tree)


@contextmanager
def tracing(key: jax.Array, hardware: Hardware) -> Iterator[None]:
    """Within it, PyTorch's operations act on JAX arrays and draw from `key`."""
    mode = _OwnOperations(hardware)
    try:
        with _one_at_a_time, torch.enable_grad(), _ENV, _ENV.override_property(prng=key), mode:
            yield
    except TrainerError:
        raise
    except Exception as error:
        raise RecipeError(_explained(error, mode.failed)) from error


class _OwnOperations(torch.overrides.TorchFunctionMode):
    """Sees each call before torchax does.

    Attributes:
        failed: The name of the operation that raised last.
    """

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._offered = {"draw": _ENV.get_and_rotate_prng_key, "hardware": hardware}
        self.failed: str | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.failed = None
        try:
            result = self._call(func, list(args), dict(kwargs or {}))
            return result if torch.is_grad_enabled() else _without_gradient(result, args)
        except Exception:
            self.failed = torch.overrides.resolve_name(func) or func.__name__
            raise

    def _call(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if func in (*_MAKERS, *_BLANKS) and kwargs.get("device") is None:
            kwargs["device"] = "jax"
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        if not any(isinstance(leaf, _TRACED) for leaf in leaves):
            return func(*args, **kwargs)
        if own := torch_ops.OWN.get(func):
            result = self._call_own(own, args, kwargs)
            if result is not NotImplemented:
                return result
        name = getattr(func, "__name__", "")
        kept = int(name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        rest, kwargs = _map(_with_constants_traced, (args[kept:], kwargs))
        return func(*args[:kept], *rest, **kwargs)

    def _call_own(self, own: Callable[..., Any], args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        signature = inspect.signature(own)
        offered = {name: v for name, v in self._offered.items() if name in signature.parameters}
        result = own(*to_jax(args), **to_jax(kwargs), **offered)
        if own is torch_ops.batch_norm:
            result, *statistics = result
            given = signature.bind(*args, **kwargs).arguments
            for name, value in zip(("running_mean", "running_var"), statistics, strict=True):
                if value is not None:
                    given[name].copy_(to_torch(value))
        if kwargs.get("inplace"):
            return args[0].copy_(to_torch(result))
        return to_torch(result)


class _Data(torchax.tensor.Tensor):  # type: ignore[name-defined]
    """`tensor.data`, which gives the tensor no gradient but does change it."""

    def __new__(cls, tensor: Any) -> Any:
        return super().__new__(cls, tensor.jax(), _ENV)

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._env = _ENV

    @property
    def _elem(self) -> jax.Array:
        return jax.lax.stop_gradient(self._tensor.jax())

    @_elem.setter
    def _elem(self, value: jax.Array) -> None:
        self._tensor._elem = jax.lax.stop_gradient(value)


# torchax's own gives the tensor itself.
torchax.tensor.Tensor.data = torchax.tensor.Tensor.data.getter(_Data)


def _without_gradient(result: Any, given: Sequence[Any]) -> Any:
    """Under `torch.no_grad`, which is also how an autograd.Function runs its `forward`."""
    if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
        raise RecipeError(
            "model.kind: the `backward` of a torch.autograd.Function cannot be traced. Write its "
            "effect with detach(), as in x + (x.round() - x).detach()."
        )

    def detached(leaf: Any) -> Any:
        is_new = isinstance(leaf, torchax.tensor.Tensor) and not any(leaf is old for old in given)
        return leaf.detach() if is_new else leaf

    return _map(detached, result)


def _with_constants_traced(leaf: Any) -> Any:
    """torchax refuses a plain tensor beside a traced one."""
    is_plain = isinstance(leaf, torch.Tensor) and not isinstance(leaf, _TRACED)
    return to_torch(to_numpy(leaf)) if is_plain else leaf


def _explained(error: Exception, operation: str | None) -> str:
    libraries = [Path(str(each.__file__)).parent for each in (torch, torchax, jax)]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, [*libraries, Path(__file__).parent]))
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
