"""A Flax Linen module as an NNX one."""

import dataclasses
import inspect
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from flax import linen, nnx

from trainer.core.protocols.model import mode_arguments
from trainer.core.protocols.spec import DataSpec, batch_of


class LinenModel(nnx.bridge.ToNNX):
    """Initializes the module on an example, and tells it when it is being trained.

    Linen has no mode of its own, so the mode goes to an argument of `__call__` or a field
    with a name such as `train`.
    """

    def __init__(self, module: Any, spec: DataSpec, rngs: nnx.Rngs) -> None:
        super().__init__(module, nnx.Rngs(params=rngs.params(), dropout=rngs.dropout()))
        self.to_nnx__training = False  # The bridge takes any other name for a Linen variable.
        self.to_nnx__held: tuple[str, ...] = ()
        example = {name: jnp.zeros(a.shape, a.dtype) for name, a in batch_of(spec, 1).items()}
        extra = {"ids": example["ids"]} if "ids" in example and "ids" in self._arguments() else {}
        self.lazy_init(example["x"], **extra)

    def train(self, **attributes: Any) -> None:
        self._set_mode(True)

    def eval(self, **attributes: Any) -> None:
        self._set_mode(False)

    def hold(self, path: tuple[Any, ...], layers: Collection[str]) -> None:
        """Keep these BatchNorm layers, named from the model's root, on their running statistics."""
        self.to_nnx__held = tuple(
            name.removeprefix("/".join([*map(str, path), ""])) for name in layers
        )

    def _set_mode(self, training: bool) -> None:
        self.to_nnx__training, module = training, self.to_nnx__module
        fields = [
            field.name
            for field in dataclasses.fields(module)
            if getattr(module, field.name) is not None
        ]
        mode: dict[str, Any] = mode_arguments(fields, training)
        self.to_nnx__module = module.clone(**mode)

    def _intercept(self, call: Any, arguments: Any, named: Any, context: Any) -> Any:
        layer = context.module
        is_norm = isinstance(layer, linen.BatchNorm) and context.method_name == "__call__"
        if is_norm and "/".join(layer.path) in self.to_nnx__held:
            object.__setattr__(layer, "use_running_average", None)  # It refuses to be told twice.
            return call(*arguments[:1], **named | {"use_running_average": True})
        return call(*arguments, **named)

    def __call__(self, x: Any, *args: Any, ids: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        training = self.to_nnx__training
        given: dict[str, Any] = mode_arguments(self._arguments()[2 + len(args) :], training)
        given |= {"ids": ids} if ids is not None and "ids" in self._arguments() else {}
        if training:
            given["mutable"] = ["batch_stats"]
        with linen.intercept_methods(self._intercept):
            return super().__call__(x, *args, **(given | kwargs))

    def _arguments(self) -> list[str]:
        return list(inspect.signature(type(self.to_nnx__module).__call__).parameters)
