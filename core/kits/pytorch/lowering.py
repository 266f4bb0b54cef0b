"""Tensors that hold JAX arrays, and the dispatch mode that computes ATen operations on them.

It stands below autograd and functionalization, so it sees no mutation and no derivative. PyTorch's
meta kernels give each result its shape, strides and dtype.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.config.errors import RecipeError
from trainer.core.engine.host import notices
from trainer.core.kits.pytorch import aten_rules
from trainer.core.kits.pytorch.tensors import dtype_of, to_numpy

aten = torch.ops.aten
_TORCHAX = notices.import_extra("torchax.ops.jaten", "A PyTorch model", "trainer[torch]")
_TO_CORE = _core_aten_decompositions_post_autograd()
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.convolution, aten.convolution_backward)
_PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "non_blocking", "dtype")
_LARGEST_CONSTANT = 2**14  # A larger one, such as a mask, is computed in the program.


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def on_meta(self) -> torch.Tensor:
        assert self.strides is not None
        size = (
            self.offset
            + 1
            + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides, strict=True))
        )
        storage = torch.empty(size, dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)


class Traced(torch.Tensor):
    """Its `array` has 32 bits where the tensor has 64."""

    array: jax.Array
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, array: jax.Array, form: Form) -> "Traced":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            form.shape,
            form.strides,
            form.offset or None,
            dtype=form.dtype,
            device=torch.device("cpu"),
        )
        tensor.array = array
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError("it reads a tensor's values, or one kept from an earlier call")


def array_of(tensor: torch.Tensor) -> jax.Array:
    return tensor.array if isinstance(tensor, Traced) else jnp.asarray(to_numpy(tensor))


class Lowering(TorchDispatchMode):
    """What depends on no array is left to PyTorch, so Python may branch on such a constant.

    Attributes:
        key: The source of random numbers. With None, each float that is drawn is one half.
        draws: How many keys have been derived from it.
        failed: The name of the operation that raised, if one did.
    """

    def __init__(self, key: jax.Array | None) -> None:
        super().__init__()
        self._mode_key = torch._C._TorchDispatchModeKey.FAKE  # The place below functionalization.
        self.key = key
        self.draws = 0
        self.may_draw = True
        self.failed: str | None = None

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True

    def draw(self) -> jax.Array:
        if not self.may_draw:
            raise RecipeError(
                "model.kind: it draws random numbers in its backward pass, as dropout does under "
                "torch.utils.checkpoint. Call those layers directly."
            )
        self.draws += 1
        return jax.random.fold_in(self.key, self.draws)  # type: ignore[arg-type]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._compute(func, _with_positions(func, args), kwargs or {})
        except Exception:
            self.failed = self.failed or str(func.overloadpacket)
            raise

    def _compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func not in _TO_CORE and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        is_blank = "empty" in func.__name__
        is_constant = not (is_random or is_blank or any(isinstance(x, Traced) for x in leaves))
        is_sized_by_values = (
            torch.Tag.dynamic_output_shape in func.tags and func != aten.index.Tensor
        )
        if is_sized_by_values or torch.Tag.data_dependent_output in func.tags:
            args, kwargs = pytree.tree_map_only(Traced, _concrete, (args, kwargs))
            return func(*args, **kwargs)
        if func is aten.lt.Scalar and args[1] == 0 and getattr(args[0], "is_uniform", False):
            return torch.zeros(args[0].shape, dtype=torch.bool)  # A layer drop that is turned off.
        if func.overloadpacket in _PRODUCTS:
            leaves = self._in_one_dtype(leaves)
            args, kwargs = pytree.tree_unflatten(leaves, structure)
        given = [Form.of(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        forms, form_of_result = _result_of(func, structure, *given)
        sizes = [np.prod(form.shape) for form in forms if isinstance(form, Form)]
        if is_constant and max(sizes, default=0) <= _LARGEST_CONSTANT:
            return func(*args, **kwargs)
        if not sizes:  # An assertion, or a question about a shape.
            return pytree.tree_unflatten(forms, form_of_result)
        if is_random and self.key is None:
            arrays = [jnp.full(form.shape, 0.5) for form in forms]
        else:
            arrays = self._arrays(func, args, kwargs, forms[0])
        results = [_traced(array, form) for array, form in zip(arrays, forms, strict=True)]
        if func.overloadpacket is aten.rand:
            results[0].is_uniform = True
        return pytree.tree_unflatten(results, form_of_result)

    def _arrays(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], form: Form) -> Any:
        """By our own rule, or by PyTorch's decomposition, or by torchax's rule."""
        if not (rule := _rule_for(func)):
            decompose = _TO_CORE.get(func) or decomposition_table.get(func)
            with self:
                result = decompose(*args, **kwargs) if decompose else _backward_by_jax(func, args)
            if result is NotImplemented:
                raise NotImplementedError("JAX has no such operation")
            return [x if x is None else array_of(x) for x in pytree.tree_leaves(result)]
        offered = {"form": form, "draw": self.draw, "source": args[0] if args else None}
        named = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
        arrays, named = pytree.tree_map(_for_jax, (list(args), named))
        if kwargs.get("dtype") and args and isinstance(args[0], torch.Tensor):
            arrays[0] = arrays[0].astype(dtype_of(form))
        named |= {name: offered[name] for name in _keywords(rule) if name in offered}
        return pytree.tree_leaves(rule(*arrays, **named))

    def _in_one_dtype(self, leaves: list[Any]) -> list[Any]:
        """The weights are in the run's precision, and what meets them in a product follows."""
        if len({x.dtype for x in leaves if isinstance(x, torch.Tensor)}) == 1:
            return leaves
        floats = (x.dtype for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point())
        dtype = min(floats, key=lambda each: each.itemsize)
        with self:
            return [
                aten._to_copy(x, dtype=dtype) if isinstance(x, torch.Tensor) else x for x in leaves
            ]


def _backward_by_jax(func: Any, args: Sequence[Any]) -> Any:
    """A backward kernel that takes a gradient and then the arguments of its forward one."""
    name = func.overloadpacket.__name__
    forward = getattr(getattr(aten, name.removesuffix("_backward"), None), "default", func)
    wanted, given = ([a.name for a in op._schema.arguments] for op in (forward, func))
    if forward is func or given[1 : 1 + len(wanted)] != wanted:
        return NotImplemented
    count = len(func._schema.returns)
    inputs = args[1 : 1 + count]
    forms = list(map(Form.of, inputs))

    def apply(*arrays: jax.Array) -> jax.Array:
        result = forward(*map(Traced, arrays, forms), *args[1 + count : 1 + len(wanted)])
        return array_of(pytree.tree_leaves(result)[0])

    return list(map(Traced, jax.vjp(apply, *map(array_of, inputs))[1](array_of(args[0])), forms))


@lru_cache(maxsize=2**14, typed=True)
def _result_of(func: Any, structure: Any, *leaves: Any) -> tuple[list[Any], Any]:
    on_meta = [leaf.on_meta() if isinstance(leaf, Form) else leaf for leaf in leaves]
    args, kwargs = pytree.tree_unflatten(on_meta, structure)
    if any(each.name == "device" and each.kwarg_only for each in func._schema.arguments):
        kwargs = kwargs | {"device": "meta"}
    results, form = pytree.tree_flatten(func(*args, **kwargs))
    return [Form.of(x) if isinstance(x, torch.Tensor) else x for x in results], form


def _rule_for(func: Any) -> Callable[..., Any] | None:
    """torchax draws from keys of its own, so its random operations are never used."""
    if rule := aten_rules.RULES.get(func.overloadpacket):
        return rule
    if (
        func in _TO_CORE
        or "_backward" in func.__name__
        or torch.Tag.nondeterministic_seeded in func.tags
    ):
        return None
    theirs = _TORCHAX.ops_registry.all_aten_ops
    found = theirs.get(func) or theirs.get(func.overloadpacket)
    return found.func if found and found.is_jax_function and not found.needs_env else None


@cache
def _keywords(rule: Callable[..., Any]) -> list[str]:
    return [n for n, p in inspect.signature(rule).parameters.items() if p.kind is p.KEYWORD_ONLY]


def _for_jax(leaf: Any) -> Any:
    if type(leaf) is int:
        return min(max(leaf, -(2**31)), 2**31 - 1)
    return array_of(leaf) if isinstance(leaf, torch.Tensor) else leaf


def _traced(array: Any, form: Form | None) -> Any:
    if form is None:
        return None
    if 0 in form.shape or array is None:  # Also a result that only a backward kernel would read.
        array = jnp.zeros(form.shape)
    if jnp.shape(array) != form.shape:
        raise ValueError(f"it has the shape {jnp.shape(array)} here, and {form.shape} in PyTorch")
    return Traced(jnp.asarray(array).astype(dtype_of(form)), form)


def _concrete(tensor: Traced) -> torch.Tensor:
    """It raises in a compiled step."""
    wide = jnp.float32 if tensor.is_floating_point() else tensor.array.dtype
    return torch.from_numpy(np.array(tensor.array.astype(wide))).to(tensor.dtype)


def _with_positions(func: Any, args: Sequence[Any]) -> Sequence[Any]:
    """An index by a mask has a shape only if the mask is known."""
    if func.overloadpacket not in (aten.index, aten.index_put):
        return args
    indices: list[Any] = []
    for index in args[1]:
        is_mask = index is not None and index.dtype == torch.bool
        if is_mask and isinstance(index, Traced) and func.overloadpacket is aten.index:
            index = _concrete(index)
        indices += (
            index.nonzero().unbind(1) if is_mask and not isinstance(index, Traced) else [index]
        )
    return args[0], indices, *args[2:]
