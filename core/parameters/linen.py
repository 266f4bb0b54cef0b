"""A Flax Linen module as an NNX one."""

import inspect
from typing import Any

import jax.numpy as jnp
from flax import nnx

from trainer.core.protocols.spec import DataSpec, batch_of


class LinenModel(nnx.bridge.ToNNX):
    """Initializes the module on an example, and tells it when it is being trained.

    Linen has no mode of its own, so the mode goes to a `train`, `training` or `deterministic`
    argument of `__call__`.
    """

    def __init__(self, module: Any, spec: DataSpec, rngs: nnx.Rngs) -> None:
        super().__init__(module, nnx.Rngs(params=rngs.params(), dropout=rngs.dropout()))
        self.to_nnx__training = False  # The bridge takes any other name for a Linen variable.
        example = {name: jnp.zeros(a.shape, a.dtype) for name, a in batch_of(spec, 1).items()}
        extra = {"ids": example["ids"]} if "ids" in example and "ids" in self._arguments() else {}
        self.lazy_init(example["x"], **extra)

    def train(self, **attributes: Any) -> None:
        self.to_nnx__training = True

    def eval(self, **attributes: Any) -> None:
        self.to_nnx__training = False

    def __call__(self, x: Any, *args: Any, ids: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        training = self.to_nnx__training
        offered = {"train": training, "training": training, "deterministic": not training}
        offered |= {} if ids is None else {"ids": ids}
        given: dict[str, Any] = {
            name: value for name, value in offered.items() if name in self._arguments()
        }
        if training:
            given["mutable"] = ["batch_stats"]
        return super().__call__(x, *args, **(given | kwargs))

    def _arguments(self) -> list[str]:
        return list(inspect.signature(type(self.to_nnx__module).__call__).parameters)
