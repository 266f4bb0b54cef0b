"""Reading the weights that a recipe names: those of a pretrained model, a run or a file."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config import schema
from trainer.config.errors import InputError, RecipeError, listing
from trainer.config.places import user_path
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.assemble import warm_started
from trainer.core.engine.host import hub, notices
from trainer.core.engine.host.tensors import Tensor, metadata_of, open_safetensors
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.lora import SCALE, A, is_adapter, merged, scale_of
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.protocols.model import HostWeights, Pretrained
from trainer.core.engine.restoring.restore import restore, say_groups
from trainer.core.engine.storage.stored import StoredRun, is_run, lora_scale_in
from trainer.core.engine.storage.stores import store_at

ROUNDED_AWAY = "Merging adapters into weights of 4 bits would round away what they have learnt."
_WEIGHTS = "model.safetensors"


def pretrained_weights(
    table: schema.Model, wanted: list[Parameter], key: str, outputs: int | None
) -> HostWeights:
    """Those of the model that this table of the recipe names, if it has any."""
    model = components.find("model", table.kind)
    if not (isinstance(model, Pretrained) and (own := model.pretrained_weights(table.arguments))):
        return {}
    folder = hub.source_of(table.arguments) if _is_quantized(wanted) else None
    is_one_file = folder and hub.is_here(folder, _WEIGHTS)
    if is_one_file and nf4.MERGED in metadata_of(hub.fetch(str(folder), _WEIGHTS, key)):
        raise RecipeError(
            f"{key}: it is the merged export of a run in 4 bits, and model.quantize would round "
            "away what that has learnt. Unset it, or start from that run with [warm_start]."
        )
    source = table.arguments.get("pretrained", table.kind)
    return _take(_without_other_heads(own, wanted, outputs), wanted, source, key)


def _is_quantized(parameters: Iterable[Parameter]) -> bool:
    return any(p.packed_axis is not None for p in parameters)


def warm_start_weights(recipe: schema.Recipe, parameters: list[Parameter]) -> HostWeights:
    if not (settings := recipe.warm_start):
        return {}
    names = warm_started(parameters, settings)
    wanted = [p for p in parameters if p.name in names]
    stored = read_source(settings, "warm_start", recipe.lora, wanted)
    origins = _renamed(stored, settings.rename or {})
    offered = _from_pytorch({new: stored[old] for new, old in origins.items()}, origins, wanted)
    return _take(offered, wanted, settings.path, "warm_start", may_grow=True)


def _take(
    offered: HostWeights, wanted: list[Parameter], source: str, key: str, may_grow: bool = False
) -> HostWeights:
    """The wanted arrays, in the model's dtypes. It reports what it found, and refuses misfits."""
    names = {p.name: name for p in wanted for name in reversed(p.names) if name in offered}
    forms = {p.name: p for p in wanted}
    taken, report = restore(offered, forms, names)
    misfits = report.made if may_grow else report.made + report.grown
    if unlike := [
        f"{name} is {offered[stored].shape} there and {forms[name].shape} here"
        for name, stored in names.items()
        if name in misfits
    ]:
        raise RecipeError(f"{key}: {listing(unlike, 5)}. Leave them out with warm_start.exclude.")
    if not taken:
        raise RecipeError(
            f"{key}: {source} has none of the weights wanted. It has: {listing(offered, 6)}."
        )
    groups = {"loaded": list(taken), "missing, left random": report.made, "unused": report.dropped}
    say_groups(f"First weights from {source}:", groups)
    return {name: array.astype(forms[name].dtype, copy=False) for name, array in taken.items()}


def _without_other_heads(
    offered: HostWeights, wanted: list[Parameter], outputs: int | None
) -> HostWeights:
    """A head for another number of classes is drawn anew."""
    heads = {p.name: p.shape for p in wanted if p.shape[:1] == (outputs,)}
    return {
        name: array
        for name, array in offered.items()
        if name not in heads or array.shape == heads[name] or array.shape[1:] != heads[name][1:]
    }


def read_source(
    settings: schema.WarmStart | schema.Target,
    key: str,
    lora: schema.Lora | None,
    wanted: Iterable[Parameter],
) -> HostWeights:
    """The weights that the `path` and `weights` of the recipe's table `key` name.

    A run's adapters are merged in, unless the model that takes them has the same `lora`.
    """
    path = user_path(str(settings.path))
    is_quantized = _is_quantized(wanted)
    refusal = f"{ROUNDED_AWAY} Keep that run's [lora], or unset model.quantize."
    try:
        if is_run(path):
            stored = StoredRun.open(path)
            if is_quantized and stored.metadata.is_quantized and stored.recipe.lora != lora:
                raise InputError(refusal)
            weights = stored.weights(settings.weights)[1]
            return weights if stored.recipe.lora == lora else merged(weights, stored.lora_scale)
        if settings.weights:
            raise InputError("`weights` chooses among a run's, but this path is a file.")
        path = store_at(path).local()
        weights = open_safetensors(path)
        is_kept = lora and _has_adapters_of(weights, path, lora)
        merges = not is_kept and any(map(is_adapter, weights))
        if is_quantized and nf4.MERGED in metadata_of(path):
            raise InputError(f"{ROUNDED_AWAY} Start from one run, or unset model.quantize.")
        if is_quantized and merges:
            raise InputError(refusal)
        if is_kept:
            return weights
        return merged(weights, lora_scale_in(path, weights))
    except InputError as error:
        raise RecipeError(f"{key}.path: {error}") from None


def _has_adapters_of(weights: HostWeights, file: Path, lora: schema.Lora) -> bool:
    """Whether each adapter in the file is one that `lora` makes, of the same rank and scale."""
    scale = metadata_of(file).get(SCALE)
    layers = {
        n.removesuffix(A): a.shape for n, a in weights.items() if n.endswith(f"/{A}") or n == A
    }
    kernels = [Parameter((f"{n}kernel", f"{n}weight"), (), np.dtype("f")) for n in layers]
    return (
        (float(scale) == scale_of(lora) if scale else lora.alpha is not None)
        and all(shape[-1] == lora.rank for shape in layers.values())
        and all(any(map(kernel.matches, lora.match)) for kernel in kernels)
    )


def _from_pytorch(
    offered: HostWeights, origins: Mapping[str, str], wanted: list[Parameter]
) -> HostWeights:
    """Each `weight` that has been renamed to a `kernel`, with its axes in Flax's order.

    PyTorch puts the outputs first, except in GPT-2's layers, whose shapes then fit as they are.
    """
    shapes = {name: p.shape for p in wanted for name in p.names}
    names = [
        n for n in offered if n in shapes and n.endswith("kernel") and origins[n].endswith("weight")
    ]
    turned = {name: _outputs_last(offered[name]) for name in names if len(shapes[name]) > 1}
    if not turned or any(offered[n].shape == shapes[n] != turned[n].shape for n in turned):
        return offered
    notices.say(f"warm_start: transposed {len(turned)} kernel(s) from PyTorch's layout.")
    return offered | turned


def _outputs_last(weight: Any) -> Any:
    axes = (*range(2, len(weight.shape)), 1, 0)
    return Tensor(tuple(weight.shape[axis] for axis in axes), lambda: np.transpose(weight, axes))


def _renamed(offered: HostWeights, rules: Mapping[str, str]) -> dict[str, str]:
    """The old name for each new one, which comes of each regex and its replacement in turn."""
    names = {name: name for name in offered}
    for pattern, replacement in rules.items():
        if not any(
            Parameter((name,), (), np.dtype("f")).matches(pattern) for name in names.values()
        ):
            raise RecipeError(
                f"warm_start.rename: '{pattern}' matches none of {listing(names.values(), 6)}."
            )
        try:
            names = {old: re.sub(pattern, replacement, new) for old, new in names.items()}
        except (re.error, IndexError) as error:
            raise RecipeError(
                f"warm_start.rename: '{replacement}' cannot be used: {error}."
            ) from None
    for name, count in Counter(names.values()).most_common(1):
        if count > 1:
            raise RecipeError(f"warm_start.rename: {count} arrays would all be called {name}.")
    return {new: old for old, new in names.items()}
