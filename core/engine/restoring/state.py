"""A run's state on its devices: that of a checkpoint, or a new one with loaded weights."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from trainer.core.engine.assembly.run import Run
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.learner.state import TrainState, from_leaves, overwritten, to_leaves
from trainer.core.engine.parameters import nf4
from trainer.core.engine.parameters.lora import is_adapter
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.restoring.sources import pretrained_weights, warm_start_weights
from trainer.core.engine.restoring.teachers import teachers_weights
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint


@dataclass
class Initialization:
    """What a new state takes in place of random values.

    Attributes:
        weights: For "model" and for each teacher. They are let go once they are on the devices.
        rest: Reads a fork's other arrays, by their stored names.
        is_scored: Whether the new state is evaluated before the first step.
    """

    weights: dict[str, HostWeights] = field(default_factory=dict)
    rest: Callable[[], Weights] = dict
    is_scored: bool = False

    def start(self, run: Run, step: int) -> dict[str, Any] | None:
        """The fields of the metadata's Start, if the model has any trained weights."""
        if (weights := self.weights.get("model")) is None:
            return None
        loaded = {}
        trained = {*run.learner.optimizer.names, *run.network.changing}
        for p in (
            p for p in run.network.parameters if p.name in trained and not is_adapter(p.name)
        ):
            shape = weights[p.name].shape if p.name in weights else [0] * max(len(p.shape), 1)
            if shape != p.shape:
                loaded[p.name] = list(shape)
        return {"step": step, "loaded": loaded}


def read_initialization(run: Run) -> Initialization:
    found = {
        "model": nf4.packed(models_weights(run), run.network.parameters),
        **teachers_weights(run),
    }
    at_start = run.recipe.eval.at_start
    is_scored = bool(run.scorer and (found["model"] if at_start is None else at_start))
    return Initialization({n: weights for n, weights in found.items() if weights}, dict, is_scored)


def models_weights(run: Run) -> HostWeights:
    """Those of its pretrained model and, over them, those of its warm start."""
    parameters = run.network.parameters
    base = [p for p in parameters if not is_adapter(p.name)]
    outputs = run.data.schema.spec.outputs
    pretrained = pretrained_weights(run.recipe.model, base, "model.pretrained", outputs)
    return pretrained | warm_start_weights(run.recipe, parameters)


def initial_state(
    run: Run, initialization: Initialization, stop: Stop, shared: Collection[str] = ()
) -> TrainState:
    """Without the frozen arrays that are `shared` with another run."""
    programs = run.programs

    def initialize(seed: jax.Array, loaded: dict[str, Weights], rest: Weights) -> TrainState:
        state = programs.init(seed, loaded)
        return from_leaves(overwritten(to_leaves(state), rest), state).without(shared)

    loaded = run.layout.place_weights(initialization.weights)
    initialization.weights = {}
    given = np.uint32(run.settings.seed), loaded, initialization.rest()
    init = jax.jit(
        initialize, donate_argnums=(1, 2), out_shardings=programs.shardings.without(shared)
    )
    with warnings.catch_warnings():  # An array that has grown cannot be written in place.
        warnings.filterwarnings("ignore", "Some donated buffers")
        return stop.abandonable(partial(programs.compile_other, init.trace(*given)))(*given)


def restored_state(run: Run, checkpoint: Checkpoint, shared: Collection[str] = ()) -> TrainState:
    """A run that has only now begun to skip spikes has yet to learn what is usual."""
    shapes = run.programs.shapes.without(shared)
    wanted = to_leaves(shapes)
    stored = {name: like for name, like in wanted.items() if name in checkpoint.arrays}
    leaves = arrays.restore(checkpoint, stored)
    if len(leaves) < len(wanted):
        init = partial(run.learner.guard.init, run.learner.loss_names)
        blank = jax.jit(init, out_shardings=run.programs.shardings.guard)
        leaves = to_leaves(shapes._replace(guard=blank())) | leaves
    return from_leaves(leaves, shapes)


def state_at(run: Run, checkpoint: Checkpoint | None) -> TrainState:
    """That of a checkpoint or, for None, of step 0."""
    if checkpoint:
        return restored_state(run, checkpoint)
    return initial_state(run, read_initialization(run), Stop())
