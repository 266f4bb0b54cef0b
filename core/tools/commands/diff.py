"""`diff`: distances between the weights of checkpoints, targets and safetensors files."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.core.engine.parameters.names import Parameter, narrow
from trainer.core.engine.storage.stored import weights_at
from trainer.core.engine.storage.weights import check_alike


def diff(
    a: str,
    b: str,
    scope: str | None = None,
    exclude: Sequence[str] = (),
    weights: str | None = None,
) -> dict[str, Any]:
    """The distances between two sets of weights, for each parameter and in all."""
    first, known, *_ = weights_at(a, weights)
    second, also_known, *_ = weights_at(b, weights)
    check_alike(first, second, a, b)
    described = known or also_known or {name: [name] for name in first}
    parameters = [
        Parameter(tuple(names), first[name].shape, first[name].dtype)
        for name, names in sorted(described.items())
    ]
    kept = [p.name for p in narrow(parameters, scope, exclude)[0]]
    sums = {name: _sums(first[name], second[name]) for name in kept}
    rows = [{"name": name, **_distances([sums[name]])} for name in kept]
    return {"a": a, "b": b, **_distances(list(sums.values())), "parameters": rows}


def _sums(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    # In float64: the cosine of two near checkpoints differs from 1 beyond float32's digits.
    x = a.astype(float).ravel()
    y = b.astype(float).ravel()
    change = np.abs(y - x)
    sums = change.sum(), change @ change, change.max(initial=0), x @ y, x @ x, y @ y
    return dict(zip(("l1", "squares", "largest", "ab", "aa", "bb"), map(float, sums), strict=True))


def _distances(sums: list[dict[str, float]]) -> dict[str, float | None]:
    def total(key: str) -> float:
        return sum(part[key] for part in sums)

    lengths = math.sqrt(total("aa") * total("bb"))
    return {
        "l1": total("l1"),
        "l2": math.sqrt(total("squares")),
        "cosine": total("ab") / lengths if lengths else None,
        "max": max((part["largest"] for part in sums), default=0.0),
    }
