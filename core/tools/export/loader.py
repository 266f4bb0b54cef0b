"""Runs the model in this folder. It needs jax, flatbuffers and numpy.

from model import predict

predict(x=images)  # model.json lists the inputs. Each has a row for each example.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np


@cache
def _load(folder: Path) -> tuple[dict[str, Any], Any, dict[str, jax.Array]]:
    about = json.loads((folder / "model.json").read_bytes())
    program = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
    with np.load(folder / "weights.npz") as weights:
        return about, jax.jit(program.call), jax.device_put(dict(weights))


def predict(columns: Any = None, /, **named: Any) -> dict[str, np.ndarray]:
    """The inputs come by name, or as a dict or a data frame."""
    about, program, weights = _load(Path(__file__).parent)
    given = named if columns is None else columns
    offsets = about["offsets"]
    inputs = {}
    for name, form in about["inputs"].items():
        values = given[name]
        if "categories" in form:
            values = [form["categories"].get(str(value).strip(), 0) for value in values]
        if name in offsets:  # float32 would not hold the whole number.
            values = np.asarray(values, np.float64) - offsets[name]
        inputs[name] = np.asarray(values, form["dtype"])
    outputs = jax.device_get(program(weights, inputs))
    for name in outputs.keys() & offsets:
        outputs[name] = outputs[name].astype(np.float64) + offsets[name]
    if about["classes"] and outputs["prediction"].ndim < outputs["probabilities"].ndim:
        outputs["prediction"] = np.array(about["classes"])[outputs["prediction"]]
    return outputs
