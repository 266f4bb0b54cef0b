"""Reading the text of a compiled program: its kernels, their arithmetic, and what they move."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?(%\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
# What one device of n sends, for each byte that it starts with, by the ring algorithms.
_SENT = {
    "all-gather": lambda n: n - 1,
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "reduce-scatter": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}
_SLICES = ("slice", "dynamic-slice", "gather")
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True, eq=False)
class Instruction:
    operation: str
    outputs: list[Array]
    operands: list["Instruction"]
    attributes: str

    @property
    def inputs(self) -> list[Array]:
        return [array for operand in self.operands for array in operand.outputs]

    def find(self, pattern: str) -> str:
        """The first group of a regex in its attributes, or the empty string."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


class Kernel(NamedTuple):
    """Some work on one device, which the program does so many `times`.

    Attributes:
        kind: "products", "convolutions", "attention", "memory" or "communication".
        dtype: That of its first input.
        operations: Its multiplications and additions in products.
        bytes: What it reads and writes or, for communication, what it sends.
        devices: For communication, the number that take part.
    """

    kind: str
    dtype: str
    operations: float
    bytes: float
    times: int
    instruction: Instruction
    devices: int = 1


Computations = dict[str, list[Instruction]]


def kernels(text: str, devices: int = 1) -> list[Kernel]:
    """A loop of unknown length counts once, and so does each branch of a conditional."""
    return list(_kernels(_parse(text), "ENTRY", 1, devices))


def _parse(text: str) -> Computations:
    computations: Computations = {}
    named: dict[str, Instruction] = {}
    for line in text.splitlines():
        if start := _COMPUTATION.match(line):
            instructions = computations["ENTRY" if start[1] else start[2]] = []
        elif found := _INSTRUCTION.match(line):
            name, outputs, operation, operands, attributes = found.groups()
            used = [named[each] for each in re.findall(r"%[\w.-]+", operands)]
            # A parameter's number stands where operands would.
            attributes = operands if operation == "parameter" else attributes or ""
            named[name] = Instruction(operation, _arrays(outputs), used, attributes)
            instructions.append(named[name])
    return computations


def _arrays(text: str) -> list[Array]:
    arrays = []
    for dtype, bits, sizes in _ARRAY.findall(text):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        arrays.append(Array(dtype, shape, math.prod(shape) * int(bits or 8) // 8))
    return arrays


def _kernels(computations: Computations, name: str, times: int, devices: int) -> Iterator[Kernel]:
    for each in computations[name]:
        operation = each.operation.removesuffix("-start")
        dtype = each.inputs[0].dtype if each.inputs else ""
        if operation in ("while", "call", "conditional", "async"):
            turns = int(each.find(r'"known_trip_count":\{"n":"(\d+)"') or 1)
            called = re.sub(r"condition=%\S+|metadata=.*", "", each.attributes)
            for inner in re.findall(r"%[\w.-]+", called):
                if inner in computations:
                    yield from _kernels(computations, inner, times * turns, devices)
        elif operation in _SENT:
            group = _group_size(each) or devices
            sent = _SENT[operation](group) * _bytes(each.inputs)
            yield Kernel("communication", dtype, 0, sent, times, each, group)
        elif operation == "fusion":
            fused = computations[each.find(r"calls=(%[\w.-]+)")]
            kind, operations = max(map(_arithmetic, fused), key=lambda work: work[1])
            yield Kernel(kind, dtype, operations, _traffic(fused), times, each)
        elif operation not in _FREE and not operation.endswith("-done"):
            kind, operations = _arithmetic(each)
            # A library's last output is its scratch space.
            outputs = each.outputs[:1] if kind in ("products", "convolutions") else each.outputs
            yield Kernel(kind, dtype, operations, _bytes(each.inputs + outputs), times, each)


def _group_size(collective: Instruction) -> int | None:
    """XLA writes the groups as lists, as a shape, or as some axes of a mesh."""
    if first := collective.find(r"replica_groups=\{\{([\d,]+)\}"):
        return first.count(",") + 1
    if size := collective.find(r"replica_groups=\[\d+,(\d+)\]"):
        return int(size)
    if axes := collective.find(r"replica_groups=mesh\[.*?\{(.*?)\}"):
        parts = re.findall(r"('\w+')(?::\(\d+\)(\d+))?", axes)
        return math.prod(int(part or collective.find(rf"{axis}=(\d+)")) for axis, part in parts)
    return None


def _arithmetic(each: Instruction) -> tuple[str, float]:
    target = each.find(r'custom_call_target="([^"]+)"')
    if each.operation == "dot" or target.startswith("__cublas"):
        axes = each.find(r'lhs_contracting_dim\w+"?[=:][\[{]([^\]}]*)')
        summed = math.prod(each.inputs[0].shape[int(axis)] for axis in re.findall(r"\d+", axes))
        return "products", 2 * math.prod(each.outputs[0].shape) * summed
    if each.operation == "convolution" or target.startswith("__cudnn$conv"):
        first, second = each.inputs[:2]
        result = each.outputs[0]
        kernel = second
        if target.endswith("BackwardInput"):
            result = first
        elif target.endswith("BackwardFilter"):
            result = second
            kernel = each.outputs[0]
        channels = kernel.shape[each.find(r"dim_labels=\w+_(\w+)").index("o")]
        return "convolutions", 2 * math.prod(result.shape) * math.prod(kernel.shape) / channels
    if target.startswith("__cudnn$fmha"):
        queries = each.inputs[0].shape
        keys = each.inputs[1].shape[1]
        window = int(each.find(r'"sliding_window_length": ?(\d+)') or 0) or keys
        seen = window - window**2 / (2 * keys) if "CAUSAL" in each.attributes else keys
        products = 5 if "Backward" in target else 2
        return "attention", 2 * products * math.prod(queries) * seen
    return "memory", 0


def _traffic(fused: list[Instruction]) -> int:
    """A fusion reads only what it slices from an input, and writes only what it updates."""
    root = fused[-1]
    results = [_source(each) for each in (root.operands if root.operation == "tuple" else [root])]
    updates = [each for each in results if each.operation in ("dynamic-update-slice", "scatter")]
    written = sum(_bytes(each.outputs) for each in results if each not in updates)
    written += sum(each.inputs[2 if each.operation == "scatter" else 1].bytes for each in updates)

    read = dict.fromkeys((each for each in fused if each.operation == "parameter"), 0)
    for user in (each for each in fused if each.operation != "bitcast" or each is root):
        for place, operand in enumerate(map(_source, user.operands)):
            if operand in read and not (place == 0 and user in updates):
                is_sliced = place == 0 and user.operation in _SLICES
                read[operand] += _bytes((user if is_sliced else operand).outputs)
    return written + sum(min(count, _bytes(each.outputs)) for each, count in read.items())


def _source(each: Instruction) -> Instruction:
    return _source(each.operands[0]) if each.operation == "bitcast" else each


def _bytes(arrays: list[Array]) -> int:
    return sum(array.bytes for array in arrays)
