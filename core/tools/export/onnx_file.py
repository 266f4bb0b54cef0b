"""`--format onnx`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.host import notices
from trainer.core.tools.export.onnx_graph import Graph, UnsupportedError, Value, onnx, type_code
from trainer.core.tools.export.onnx_tracing import Translator
from trainer.core.tools.export.program import SEED, Program

_OPSETS = {"": 18, "ai.onnx.ml": 3}
_LARGEST = 2**31 - 2**24  # Protocol Buffers' limit, less some room for the nodes.


def write_onnx(program: Program, path: Path, origin: Mapping[str, str]) -> tuple[float, list[str]]:
    """Returns how far the written model is from the run's, and the names of its inputs."""
    runtime = notices.import_extra("onnxruntime", "--format onnx", "trainer[export]")
    graph = Graph()
    translator = Translator(graph, program.is_seeded)
    has_seed = program.is_seeded
    example: dict[str, Any] = {
        name: program.examples[name][0]
        if has_seed and name == SEED
        else _input(graph, program, name)
        for name in program.forms
    }
    try:
        results = translator.call(program.function, jax.device_get(program.weights), example)
    except UnsupportedError as error:
        raise InputError(f"--format onnx: it has no form of {error}. Use --format jax.") from None
    if not graph.inputs or sum(c.ByteSize() for c in graph.constants.values()) > _LARGEST:
        raise InputError("--format onnx: it needs an input, and under 2 GiB. Use --format jax.")
    outputs = [_output(graph, program, name, results) for name in sorted(results)]
    content = onnx.helper.make_graph(
        graph.nodes, "model", graph.inputs, outputs, list(graph.constants.values())
    )
    opsets = [onnx.helper.make_opsetid(*each) for each in _OPSETS.items()]
    model = onnx.helper.make_model(content, opset_imports=opsets, ir_version=8)
    classes = {"classes": json.dumps(program.classes)} if program.classes else {}
    onnx.helper.set_model_props(model, {**origin, **classes})
    path.write_bytes(model.SerializeToString())

    options = runtime.SessionOptions()
    options.log_severity_level = 3
    try:
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"--format onnx: onnxruntime cannot run it: {error}") from None
    noise = {name: drawn[None] for name, drawn in translator.noise.items()}
    differences = []
    for rows in [slice(1)] if has_seed else [slice(1), slice(None)]:
        given = program.given(rows) | noise
        found = session.run(None, {each.name: given[each.name] for each in graph.inputs})
        named = dict(zip(sorted(results), found, strict=True))
        differences.append(program.expected.difference(named, rows))
    return max(differences), [each.name for each in graph.inputs]


def _input(graph: Graph, program: Program, name: str) -> Value:
    form = program.forms[name]
    if name in program.offsets:
        wide = graph.input(name, form.shape, np.float64)
        rest = graph.node("Sub", wide, np.float64(program.offsets[name]))
        return Value(graph.cast(rest, form.dtype), form.shape, form.dtype)
    if (ids := program.categories.get(name)) is None:
        return graph.input(name, form.shape, form.dtype)
    numbers = graph.node(
        "LabelEncoder",
        graph.input(name, form.shape, object),
        domain="ai.onnx.ml",
        keys_strings=list(ids),
        values_int64s=list(ids.values()),
        default_int64=0,
    )
    return Value(graph.cast(numbers, form.dtype), form.shape, form.dtype)


def _output(graph: Graph, program: Program, name: str, results: dict[str, Any]) -> Any:
    value = graph.batched(results[name])
    dtype = value.dtype
    if program.classes and len(value.shape) < len(results["probabilities"].shape):
        dtype = np.dtype(object)
        graph.node("Gather", np.array(program.classes, object), value, output=name)
    elif name in program.offsets:
        dtype = np.dtype(np.float64)
        graph.node("Add", graph.cast(value, dtype), np.float64(program.offsets[name]), output=name)
    else:
        graph.node("Identity", value, output=name)
    return onnx.helper.make_tensor_value_info(name, type_code(dtype), ["rows", *value.shape])
