"""How fast a run goes, and how much of its devices' arithmetic and memory that uses."""

import math
from dataclasses import dataclass
from typing import Any

from jax.extend import core

# An attention kernel, ours or cuDNN's, stands for two products going forward and four going back.
_ATTENTION = {
    "trainer_attend": 2,
    "trainer_attend_backward": 4,
    "dot_product_attention_fwd_wrapper": 2,
    "dot_product_attention_bwd_wrapper": 4,
}


@dataclass(frozen=True)
class Speeds:
    """From the seconds that a step took to the figures that are logged about it.

    Attributes:
        examples, tokens: Those of one step.
        least_seconds: What its matrix products would take at the devices' peak, if that is known.
    """

    examples: int
    tokens: int | None
    least_seconds: float | None
    devices: list[Any]

    def __call__(self, seconds: float) -> dict[str, float]:
        statistics = [device.memory_stats() or {} for device in self.devices]
        figures = {
            "examples_per_second": self.examples / seconds,
            "tokens_per_second": (self.tokens or 0) / seconds,
            "mfu": (self.least_seconds or 0) / seconds,
            "peak_memory": max(each.get("peak_bytes_in_use", 0) for each in statistics),
        }
        return {name: value for name, value in figures.items() if value}


def operations(program: Any) -> float:
    """The multiplications and additions in a jaxpr's matrix products and convolutions.

    A loop of unknown length counts once, and what `remat` computes again is left out.
    """
    equations = getattr(program, "jaxpr", program).eqns
    return sum(_operations(each) for each in equations if not _is_repeated(each))


def _is_repeated(equation: Any) -> bool:
    return "rematted_computation" in str(equation.source_info.name_stack)


def _operations(equation: Any) -> float:
    params = equation.params
    name = params.get("target_name", equation.primitive.name)
    shapes: Any = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    if name == "dot_general":
        summed = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        return 2.0 * equation.outvars[0].aval.size * summed
    if name == "conv_general_dilated":
        summed = math.prod(shapes[1]) / shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return 2.0 * equation.outvars[0].aval.size * summed / math.prod(params["lhs_dilation"])
    if name in _ATTENTION:
        return 2.0 * _ATTENTION[name] * math.prod(shapes[0]) * shapes[1][1]
    inner = [operations(each) for each in core.jaxprs_in_params(params)]
    if name == "cond":
        return max(inner)
    copies = params["mesh"].size if name == "shard_map" else params.get("length", 1)
    return copies * sum(inner) if inner else 0.0
