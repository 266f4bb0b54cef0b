"""Whether a model reads this run's data as it did that of the weights which it inherits."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

import jax
import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.inheriting import Misfit, check_encoding
from trainer.core.engine.learner.state import overwritten
from trainer.core.engine.parameters.calling import forward
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.protocols.data import Dataset, Inherited
from trainer.core.engine.protocols.spec import DataSpec, PyTree

Build = Callable[[DataSpec], Network]


def check_inherited(
    data: Dataset, inherited: Inherited, network: Network, build: Build, loaded: Collection[str]
) -> None:
    """`build` makes the `network` for other data, and its weights `loaded` are the inherited."""
    spec = data.schema.spec
    before = inherited.spec or spec
    shapes = {p.name: p.shape for p in network.parameters}

    def dependents(misfit: Misfit) -> list[str]:
        """Those whose shapes follow the data's or, where the sizes are fixed, have one of its."""
        tied: set[str] = set()
        with suppress(Exception):  # A model may refuse any other data.
            probe = build(_probe_spec(spec, before, misfit))
            tied = shapes.keys() - {p.name for p in probe.parameters if shapes[p.name] == p.shape}
            if misfit.is_shape and not tied:
                return []
        form = spec.example.get(misfit.array, spec.example.get("x"))
        size = spec.outputs if misfit.array == "y" or form is None else form.shape[-1]
        tied = tied or {name for name, shape in shapes.items() if size in shape}
        return sorted((tied or shapes.keys()) & set(loaded))

    check_encoding(data, inherited, dependents)
    has_grown = (before.vocabularies, before.outputs) != (spec.vocabularies, spec.outputs)
    if has_grown and spec.vocabularies and list(before.vocabularies) == list(spec.vocabularies):
        is_moved = False
        with suppress(Exception):  # Only the user's own loss may know how to call it.
            is_moved = _moves_weights(build(before), before, network, spec, loaded)
        if is_moved:
            raise RecipeError(
                "model.kind: with the new categories or classes, it looks the old ones up in other "
                "rows, so the other run's weights would mean something else. Give each column a "
                "table of its own, or place the rows by spec.generations. Or start a new run, and "
                "leave those weights out of its [warm_start]."
            )


def _probe_spec(spec: DataSpec, before: DataSpec, misfit: Misfit) -> DataSpec:
    """A spec under which just those weights change their shape that the misfit concerns."""
    if misfit.is_shape:
        return replace(spec, example={**spec.example, misfit.array: before.example[misfit.array]})
    name = misfit.array if misfit.array in spec.example else "x"
    if name == "y" or name not in spec.example:
        return replace(spec, outputs=(spec.outputs or 0) + 1)
    form = spec.example[name]
    wider = jax.ShapeDtypeStruct(tuple(size + 1 for size in form.shape), form.dtype)
    spec = replace(spec, example={**spec.example, name: wider})
    if name == "ids":
        sizes = {column: size + 1 for column, size in spec.vocabularies.items()}
        return replace(spec, vocabularies=sizes | {"": 1}, earlier_vocabularies=())
    if name == "words":
        return replace(spec, word_buckets=(spec.word_buckets or 0) + 1)
    return replace(spec, knots=())


def _moves_weights(
    old: Network, before: DataSpec, new: Network, spec: DataSpec, loaded: Collection[str]
) -> bool:
    """Whether the model's outputs for old ids change when its weights grow at their ends."""
    shapes = {p.name: p.shape for p in new.parameters}
    grown = [p for p in old.parameters if shapes.get(p.name) != p.shape]
    if not all(p.name in loaded and max(np.subtract(p.shape, shapes[p.name])) <= 0 for p in grown):
        return False
    random = np.random.default_rng(0)
    batch: PyTree = {name: np.zeros((1, *a.shape), a.dtype) for name, a in before.example.items()}
    if "ids" in batch:
        batch["ids"] += np.array(list(before.vocabularies.values()), batch["ids"].dtype) - 1
    wider = dict(batch)
    if "x" in batch and batch["x"].ndim == 2:
        batch["x"] = random.random(batch["x"].shape).astype(batch["x"].dtype)
        added = spec.example["x"].shape[0] - batch["x"].shape[1]
        wider["x"] = np.pad(batch["x"], [(0, 0), (0, max(added, 0))])[:, : spec.example["x"].size]

    @jax.jit
    def outputs(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = old.initialize(key)
        for p in old.parameters:  # Weights that start at 0 would hide the others.
            weights[p.name] += 0.01 if p.learnable else 0
        was = forward(old.bind(weights, key, batched=True), batch)
        weights = overwritten(new.initialize(key), weights)
        return was, forward(new.bind(weights, key, batched=True), wider)

    was, now = outputs(jax.random.key(0))
    return not np.allclose(was, now[tuple(map(slice, was.shape))], rtol=1e-4, atol=1e-5)
