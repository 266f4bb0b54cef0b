"""The classifiers of BART's and T5's families, which read a text's last end token."""

from collections.abc import Mapping
from typing import Any

import torch


def call(module: Any, given: Mapping[str, Any]) -> Any:
    """The module's output. Eager PyTorch, with which it is compared, runs it unchanged."""
    is_one = hasattr(module, "classification_head") and module.config.is_encoder_decoder
    if not (is_one and torch.compiler.is_compiling()):
        return module(**given)
    with _LastOfEachRow():
        return module(**given)


class _LastOfEachRow(torch.overrides.TorchFunctionMode):
    """They select all end tokens and keep the last, but a traced shape cannot hang on a count."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.unique_consecutive:  # It checks that all rows have equally many.
            return args[0][:1]
        if func is torch.Tensor.__getitem__:
            match args[1]:
                case (torch.Tensor(dtype=torch.bool, ndim=2) as is_end, slice()):
                    last = (is_end * torch.arange(is_end.shape[1])).amax(1)
                    return args[0][torch.arange(len(last)), last]
        return func(*args, **kwargs or {})
