"""Lowering a traced program. On a CPU, a few operations are lowered in ways of our own."""

from typing import Any

import jax
from jax.interpreters import mlir

from trainer.core.engine.compile import convolutions
from trainer.core.engine.native import random_bits
from trainer.core.engine.protocols.hardware import Hardware


def lowered(
    traced: jax.stages.Traced, hardware: Hardware, in_loop: bool = False
) -> jax.stages.Lowered:
    rules = convolutions.rules_for(traced) if in_loop and hardware.platform == "cpu" else []
    if hardware.native:
        rules.append(random_bits.rule(in_loop))
    if not rules:
        return traced.lower()
    overrides: Any = tuple(rules)
    parameters = mlir.LoweringParameters(override_lowering_rules=overrides)
    return traced.lower(_private_parameters=parameters)
