"""An ONNX graph under construction, whose values all have a batch axis in front."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from trainer.core.engine.host import notices

onnx = notices.import_extra("onnx", "--format onnx", "trainer[export]")


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the inputs. Its `shape` is that of one example."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


Operand = Value | np.ndarray  # An array is a constant, with no batch axis.


class UnsupportedError(Exception):
    """Its message is the case that no rule covers."""


def type_code(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(stored_dtype(dtype))


def stored_dtype(dtype: Any) -> np.dtype:
    """onnxruntime has few kernels for short floats on a CPU."""
    is_short = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if is_short else dtype)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.inputs: list[Any] = []
        self.constants: dict[str, Any] = {}

    def input(self, name: str, shape: Sequence[int], dtype: Any) -> Value:
        info = onnx.helper.make_tensor_value_info(name, type_code(dtype), ["rows", *shape])
        self.inputs.append(info)
        return Value(name, tuple(shape), np.dtype(dtype))

    def node(self, kind: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """The inputs are Values, names, arrays, or lists of integers."""
        output = output or f"/{len(self.nodes)}/{kind}"
        names = [self._name_of(each) for each in inputs]
        self.nodes.append(onnx.helper.make_node(kind, names, [output], **attributes))
        return output

    def cast(self, tensor: Any, dtype: Any) -> str:
        return self.node("Cast", tensor, to=type_code(dtype))

    def where(self, condition: Any, yes: Any, no: Any, dtype: Any) -> str:
        if np.dtype(dtype) != np.bool:
            return self.node("Where", condition, yes, no)
        otherwise = self.node("And", self.node("Not", condition), no)
        return self.node("Or", self.node("And", condition, yes), otherwise)

    def reshape(self, tensor: Any, shape: Sequence[int]) -> str:
        """To this shape for each example."""
        return self.node("Reshape", tensor, [-1, *shape])

    def transpose(self, tensor: Any, axes: Sequence[int]) -> Any:
        """An example's axes, in this order."""
        if isinstance(tensor, np.ndarray):
            return tensor.transpose(axes)
        if list(axes) == sorted(axes):
            return tensor
        return self.node("Transpose", tensor, perm=[0, *(int(axis) + 1 for axis in axes)])

    def batched(self, operand: Operand) -> Value:
        """A constant is repeated for each row."""
        if isinstance(operand, Value):
            return operand
        rows = self.node("Shape", self.inputs[0].name, end=1)
        shape = self.node("Concat", rows, list(operand.shape), axis=0)
        return Value(self.node("Expand", operand[None], shape), operand.shape, operand.dtype)

    def _name_of(self, given: Any) -> str:
        if isinstance(given, str | Value):
            return given if isinstance(given, str) else given.name
        array = np.asarray(given, np.int64 if isinstance(given, list) else None)
        tensor = onnx.numpy_helper.from_array(array.astype(stored_dtype(array.dtype)))
        tensor.name = f"/{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]}"
        return self.constants.setdefault(tensor.name, tensor).name
