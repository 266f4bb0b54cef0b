"""A module's tensors by name, and as NumPy arrays. A name is PyTorch's, with slashes for dots."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as pytree


def dtype_of(tensor: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return np.asarray(tensor.numpy(force=True), dtype_of(tensor))


def split(tree: Any, kind: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The leaves of that kind, and a way to put others in their places."""
    leaves, structure = pytree.tree_flatten(tree)
    rest = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, kind)}
    count = len(leaves)

    def join(new: Sequence[Any]) -> Any:
        given = iter(new)
        return pytree.tree_unflatten(
            [rest[i] if i in rest else next(given) for i in range(count)], structure
        )

    return [leaf for leaf in leaves if isinstance(leaf, kind)], join


def slots(module: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each parameter and buffer under each of its names, with the dict and key that hold it."""
    for path, layer in module.named_modules(remove_duplicate=False):
        for table in (layer._parameters, layer._buffers):
            for slot, tensor in list(table.items()):
                if tensor is not None:
                    yield f"{path}.{slot}".lstrip(".").replace(".", "/"), table, slot


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: table[slot] for name, table, slot in slots(module)}


def arrays_of(module: torch.nn.Module) -> dict[str, np.ndarray]:
    return {name: to_numpy(tensor) for name, tensor in tensors_of(module).items()}


@contextmanager
def holding(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Meanwhile, the module has these tensors in place of its own."""
    originals = [(name, table, slot, table[slot]) for name, table, slot in slots(module)]
    try:
        for name, table, slot, original in originals:
            table[slot] = tensors.get(name, original)
        yield
    finally:
        for _, table, slot, original in originals:
            table[slot] = original


@contextmanager
def in_mode(module: torch.nn.Module, training: bool, held: Any = ()) -> Iterator[None]:
    """Meanwhile, the module trains or not. The layers `held` do not."""
    modes = {layer: layer.training for layer in module.modules()}
    module.train(training)
    for layer in held:
        layer.eval()
    try:
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@contextmanager
def replacing(forwards: Mapping[torch.nn.Module, Any]) -> Iterator[None]:
    """Meanwhile, each layer calls `forward(its own forward, ...)`."""
    own = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        layer.forward = partial(forward, layer.forward)
    try:
        yield
    finally:
        for layer, forward in own.items():
            del layer.forward
            if forward:
                layer.forward = forward


def blocks_of(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers that it repeats: those that transformers marks, or else its outermost lists'."""
    marked = [each for each in module.modules() if hasattr(type(each), "gradient_checkpointing")]
    marked = [each for each in marked if type(each).__call__ is not torch.nn.Module.__call__]
    found: list[torch.nn.Module] = []

    def search(parent: torch.nn.Module) -> None:
        for layer in parent.children():
            is_listed = isinstance(parent, torch.nn.ModuleList) and not marked
            if is_listed or layer in marked:
                found.append(layer)
            else:
                search(layer)

    search(module)
    return list(dict.fromkeys(found))
