"""For each kind of model, the calls on real data that are compared with PyTorch's."""

import hashlib
import json
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import get_opaque_trace_state
from torch.utils import _pytree as pytree

from trainer.config.errors import RecipeError
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.assembly.targets import build_teachers
from trainer.core.engine.host import hub
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.network import PORTABLE
from trainer.core.engine.protocols.data import Arrays
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.protocols.task import HasCarry
from trainer.core.kits.language.models.attention import Positions
from trainer.core.kits.pytorch import comparison, heads, tensors
from trainer.core.kits.pytorch import transformers_library as library
from trainer.core.kits.pytorch.comparison import TOLERANCES, Call, Reference, as_tensor, distance
from trainer.core.kits.pytorch.raw_examples import raw_examples

_ROWS = 2
_ROWS_FOR_A_LOSS = 8
_TOKENS = 64
_DEPTH = 4  # Of the objects within an attribute, which may refer to each other.
Loaded = Callable[[], HostWeights]


def _hardware(run: Run) -> Hardware:
    """Each process makes its proof alone, on one device."""
    return replace(run.layout.hardware, mesh=None, is_fused=False)


def _reference(run: Run, module: Any, read: Callable[[str], Any]) -> Reference:
    trained = {name for p in run.network.parameters if p.name not in run.frozen for name in p.names}
    is_short = "bfloat16" in (run.recipe.run.precision, run.model.arguments.get("param_dtype"))
    return Reference(module, read, trained, _hardware(run), is_short)


def _first_rows(run: Run, count: int) -> Arrays:
    train = run.data.train
    return train[np.arange(count) % len(train)] if train else {}


def _tensors(tree: Any) -> Any:
    return pytree.tree_map_only((np.ndarray, jax.Array), as_tensor, tree)


def prove_module(run: Run, loaded: Loaded) -> None:
    """The user's own module, in each way in which the losses call it on the first examples."""
    spec = run.data.schema.spec
    network = components.build_network(run.model, spec, PORTABLE, run.recipe.lora, _hardware(run))
    teachers = build_teachers(run.recipe, spec, _hardware(run))
    alone = replace(
        run.learner.model_and_task, network=network, teachers=teachers, hardware=_hardware(run)
    )
    adapter: Any = network.adapter
    calls: dict[Any, Any] = {}

    def trace(batch: Any) -> Any:
        def record(function: Any, *given: Any) -> None:
            if get_opaque_trace_state() == outermost:  # No value can leave a loss's own scan.
                arrays, join = tensors.split(given, jax.Array)
                calls.setdefault(function, (arrays, join))

        outermost = get_opaque_trace_state()
        adapter.calls = record
        key = jax.random.key(0)
        state = jax.tree.map(lambda form: jnp.zeros(form.shape, form.dtype), run.programs.shapes)
        weights = network.initialize(key)
        state = state._replace(carry=alone.task.init(key)) if not run.task.updates else state
        _, batch = alone.prepare(state, batch, key)
        for prefix in alone.task.losses:
            alone.forward(prefix, state, weights, {}, batch, key)
        return weights, [arrays for arrays, _ in calls.values()]

    size = run.settings.batch_size
    size = size if isinstance(run.task.own, HasCarry) else min(size, _ROWS_FOR_A_LOSS)
    weights, found = jax.device_get(jax.jit(trace)(_first_rows(run, size)))
    by_name = {name: weights[p.name] for p in network.parameters for name in p.names}
    reference = _reference(run, adapter.module, by_name.__getitem__)
    for (function, (_, join)), arrays in zip(calls.items(), found, strict=True):
        layer = function if function in reference.names else adapter.module
        call = Call(layer, function, *_tensors(join(arrays)))
        reference.prove(call)
        before = _host_random_state()
        reference.run(call)
        numbers = _plain_numbers(adapter.module)
        reference.run(call)
        for name, value in _plain_numbers(adapter.module).items():
            if value != numbers.get(name):
                raise RecipeError(
                    f"model.kind: its attribute {name} changes with each call, and a compiled step "
                    "would keep one value for the whole run. Make it a tensor with register_buffer."
                )
        if _host_random_state() != before:
            raise RecipeError(
                "model.kind: it draws from Python's or NumPy's random numbers, and a compiled step "
                "would repeat one draw for the whole run. Use torch.rand, with torch.where."
            )


def _plain_numbers(module: Any) -> dict[str, str]:
    """The numbers in its layers' attributes, apart from parameters and buffers."""
    torchs_own = vars(torch.nn.Module())
    return {
        place: number
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if name not in torchs_own
        for place, number in _numbers_in(value, f"{path}.{name}".lstrip("."), _DEPTH)
    }


def _numbers_in(value: Any, place: str, depth: int) -> Iterator[tuple[str, str]]:
    """The length of a collection is one too."""
    if isinstance(value, int | float | np.number) or _is_eager_scalar(value):
        yield place, repr(value.item() if hasattr(value, "item") else value)
    elif isinstance(value, np.ndarray):
        yield place, hashlib.sha256(value.tobytes()).hexdigest()
    elif depth and isinstance(value, dict | list | tuple | set | deque):
        yield place, f"{len(value)} items"
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _numbers_in(item, f"{place}[{key!r}]", depth - 1)
    elif depth and not isinstance(value, torch.Tensor | torch.nn.Module | ModuleType):
        for name, item in getattr(value, "__dict__", {}).items():
            yield from _numbers_in(item, f"{place}.{name}", depth - 1)


def _is_eager_scalar(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1 and not value.is_meta


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def prove_transformers(run: Run, loaded: Loaded) -> None:
    from trainer.core.kits.pytorch.adapter import drawn

    adapter: Any = run.network.adapter
    model = adapter.wrapper
    parameters = {name: p for p in run.network.parameters for name in p.names}
    weights: dict[str, Any] = dict(loaded())

    def read(name: str) -> Any:
        p = parameters[name]
        if p.name not in weights:
            weights[p.name] = drawn(p, jax.random.key(0))
        return nf4.expanded({p.name: np.asarray(weights[p.name])}, [p])[p.name]

    def call(function: Any, *given: Any) -> Call:
        return Call(adapter.module, partial(function, adapter.module), _tensors(given), {})

    def inputs(batch: Arrays) -> dict[str, Any]:
        return model.inputs(model.tokens(batch["anchor"]) if "anchor" in batch else batch)

    reference = _reference(run, adapter.module, read)
    batch = _first_rows(run, _ROWS)
    if model.head == heads.CAUSAL and "x" in batch:
        batch = {"x": _some_tokens(batch["x"])}
    with library.quiet():
        reference.prove(call(model.function, inputs(batch)))
        for key, ours, theirs in raw_examples(run, model.head):
            found, wanted = (reference.run(call(model.function, g)) for g in (inputs(ours), theirs))
            found = found[tuple(map(slice, wanted.shape))]
            if (gap := distance([found], [wanted])) > TOLERANCES["output"]:
                raise RecipeError(
                    f"{key}: the model's output for the first examples differs by {gap:.2g} from "
                    "that for what the library itself makes of them, one at a time."
                )
        if model.head == heads.CAUSAL and "x" in batch:
            _check_rows(run, model, batch["x"][0], lambda *given: reference.run(call(*given)))


def _some_tokens(x: np.ndarray) -> np.ndarray:
    return x.reshape(-1, x.shape[-1])[:_ROWS, :_TOKENS].clip(0).astype(np.int32)


def _check_rows(run: Run, model: Any, tokens: np.ndarray, eagerly: Any) -> None:
    """A sequence gives the same logits before any tokens, packed after another, or in a cache."""
    from trainer.core.kits.pytorch import decoding

    half = (len(tokens) + 1) // 2
    rows = tokens, np.append(tokens[:half], tokens[half:] // 2)
    own, other = (eagerly(model.function, {"input_ids": row[None]})[0, :half] for row in rows)
    if distance([own], [other]) > TOLERANCES["output"]:
        raise RecipeError(
            "model.head: this model sees the tokens that it is to predict, so it is no causal "
            "language model. An encoder such as BERT needs model.config.is_decoder = true."
        )
    alone = eagerly(model.function, {"input_ids": tokens[None, :half]})[0]
    if "segments" in run.data.schema.spec.example:
        row = np.concatenate([tokens[half:], tokens[:half]])[None]
        segments = 1 + (np.arange(len(tokens))[None] >= len(tokens) - half)
        packed = eagerly(model.function, model.inputs({"x": row, "segments": segments}))[0]
        if distance([packed[-half:]], [alone]) > TOLERANCES["output"]:
            raise RecipeError("data.pack: this model mixes up packed sequences. Set it to false.")
    if "extend" in model.members:
        first, last = np.array(0), np.array(half - 1)
        _, cache = eagerly(decoding.extend, half + 1, tokens[:half], first, first)
        logits, _ = eagerly(decoding.extend, cache, tokens[half - 1 : half], last, first)
        if distance([logits], [alone[-1]]) > TOLERANCES["output"]:
            raise RecipeError(
                "model.config.use_cache: a cache changes this model's logits. Set it to false."
            )


def prove_decoder(run: Run, loaded: Loaded) -> None:
    """`gpt` or `llama` against the library's own class, each part on that one's inputs."""
    arguments = dict(run.recipe.model.arguments)
    factory: Any = run.model.factory
    source = str(hub.source_of(arguments))
    arguments["architecture"] = json.dumps(library.read_architecture(source, False))
    settings = library.configuration(arguments)
    settings.use_cache = False
    theirs = library.pretrained_weights(heads.CAUSAL, settings, arguments)
    module = library.unallocated(heads.CAUSAL, settings, arguments)
    network = components.build_network(
        run.model, run.data.schema.spec, PORTABLE, run.recipe.lora, _hardware(run)
    )
    ours = nf4.packed(factory.pretrained_weights(run.recipe.model.arguments), network.parameters)
    layers, _ = factory.transformers_layers(run.recipe.model.arguments)
    quantized = [p.name.rpartition("/")[0] for p in network.parameters if p.packed_axis is not None]
    axes = {f"{layers[name]}.weight".replace(".", "/"): 1 for name in quantized}
    aliases = tensors.tensors_of(module)
    stored = {aliases[name]: name for name in theirs if name in aliases}

    def read(name: str) -> Any:
        return nf4.rounded(
            theirs[name if name in theirs else stored[aliases[name]]], axes.get(name)
        )

    reference = Reference(module, read)
    reference.blocks = tensors.blocks_of(module)
    x = _some_tokens(_first_rows(run, _ROWS)["x"])
    positions = Positions.of(x.shape[1], None)
    hidden: list[Any] = []

    def check(layer: Any, prefix: str, part: Any, given: Any, wanted: comparison.Results) -> None:
        names = [
            n for n in ours if n.startswith(prefix) and n.startswith("blocks/") == bool(prefix)
        ]

        def function(arrays: Any) -> list[jax.Array]:
            blank = {p.name: jnp.zeros_like(nf4.stored_form(p)) for p in network.parameters}
            model = network.bind(
                blank | dict(zip(names, arrays[1:], strict=True)), jax.random.key(0)
            )
            return [part(model, arrays[0]).reshape(wanted.outputs[0].shape)]

        arrays = [np.asarray(given), *(np.asarray(ours[name]) for name in names)]
        found = reference.jax_results(function, arrays, [0] if wanted.gradients else [], wanted)
        if why := comparison.difference(found, wanted):
            name = reference.names[layer]
            raise comparison.refusal(
                f"{prefix[:-1]}, which is {name}" if prefix else name, layer, why
            )

    def results(function: Any, given: Any) -> comparison.Results:
        return comparison.eager_results(lambda each: [function(*each)], [given], [0], nullcontext)

    def check_block(call: Call) -> None:
        number = reference.blocks.index(call.layer)
        given, *rest = call.args
        if number == 0:
            embedded = comparison.Results([tensors.to_numpy(given)])
            check(
                module.get_input_embeddings(), "", lambda m, x: m.embed(x, positions), x, embedded
            )
        wanted = results(lambda h: call.function(h, *rest, **call.kwargs), given)
        hidden[:] = wanted.outputs

        def block(model: Any, h: jax.Array) -> jax.Array:
            return model.blocks[number](h.reshape(x.size, -1), positions, None)[0]

        check(call.layer, f"blocks/{number}/", block, given, wanted)

    with library.quiet():
        output = reference.run(Call(module, module, (as_tensor(x),), {}), check_block)
        logits = comparison.Results([tensors.to_numpy(output.logits)])
        check(
            module.get_output_embeddings(), "", lambda m, h: m.logits(m.norm(h)), hidden[0], logits
        )
