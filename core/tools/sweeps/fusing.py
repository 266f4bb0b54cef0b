"""Training a group of trials as one program, each in a run folder of its own."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from trainer.core.engine.assembly.feed import Feed, StackedFeed
from trainer.core.engine.compile.fusion import (
    TRIALS,
    AllAtOnce,
    FusedStep,
    OnOneBase,
    TakingTurns,
    stacked,
)
from trainer.core.engine.compile.jaxprs import Program
from trainer.core.engine.compile.strides import BASE, DynamicLoop, FixedScan, Shapes, Stepper
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.restoring.state import Initialization
from trainer.core.engine.runs.launch import open_run
from trainer.core.engine.runs.outcome import Controls
from trainer.core.engine.runs.training import OpenRun, train
from trainer.core.tools.sweeps.grouping import Lane
from trainer.core.tools.sweeps.trials import Sweep, Trial

_FEEDS_IN_FULL = 8  # More feeds than this share the memory of so many.


def train_fused(
    sweep: Sweep, lanes: list[Lane], controls: Controls, watch: Callable[[Trial, object], None]
) -> int | None:
    """Train those that have not ended, and return the signal that stopped them, if one did."""
    run = lanes[0].run
    steps, shapes, feed = trace_lanes(lanes, jax.devices(run.layout.devices[0].platform))
    shared = _SharedPrograms(run.programs.compile_other)
    runs: dict[int, OpenRun] = {}
    with ExitStack() as held:
        for number, lane in enumerate(lanes):
            trial = lane.trial
            if trial.ending:
                continue
            lane.run.programs.share(shared)
            own = replace(controls, watch=partial(watch, trial))
            opened = held.enter_context(
                open_run(trial.recipe, sweep.source, trial.folder, own, trial.run, lane.run)
            )
            if isinstance(opened, OpenRun):
                if runs and isinstance(opened.start, Initialization):  # It takes the first one's.
                    for name in run.base:
                        del opened.start.weights["model"][name]
                runs[number] = opened
        if not runs:
            return None

        def compile_stepper() -> Stepper:
            kind = TakingTurns if TRIALS in shapes.feed else AllAtOnce
            stepper = kind(steps.compiled(run.programs.compile), shapes)
            return OnOneBase(stepper, shapes) if run.base else stepper

        cause, _ = train(runs, compile_stepper, feed, run.base)
    return cause.signal or None


def trace_lanes(
    lanes: list[Lane], devices: list[Any]
) -> tuple[DynamicLoop | FixedScan, Shapes, StackedFeed]:
    """The group's steps, how its lanes lie on the devices, and its batches."""
    run = lanes[0].run
    layout = Layout(devices[: len(lanes)])
    is_cpu = run.learner.platform == "cpu"
    count = layout.shards if is_cpu else math.ceil(len(lanes) / layout.shards) * layout.shards
    lanes = lanes + lanes[-1:] * (count - len(lanes))
    orders = [lane.run.settings.order for lane in lanes]
    distinct = list(dict.fromkeys(orders))
    share = min(_FEEDS_IN_FULL / len(distinct), 1)
    size = run.settings.batch_size
    feeds = [Feed(run.data, size, order, run.layout, share, run.offset) for order in distinct]

    def placed(array: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    single = jax.tree.map(lambda array: placed(array, None), run.programs.shapes)
    base = {name: placed(single.buffers[name], layout.replicated) for name in run.base}
    single = single.without(base)
    shardings = jax.tree.map(lambda _: layout.along(0, count), single)
    shardings = shardings._replace(step=layout.replicated)
    state = jax.tree.map(placed, jax.eval_shape(partial(stacked, lanes=count), single), shardings)
    batches: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(
            (len(a), len(feeds), *a.shape[1:]), a.dtype, sharding=layout.replicated
        )
        for name, a in feeds[0].shapes.items()
    }
    if base:
        batches[BASE] = base
    if is_cpu:
        batches[TRIALS] = placed(np.empty((feeds[0].capacity, count), np.int32), layout.replicated)
    shapes = Shapes(state, batches, feeds[0].capacity, layout.replicated)
    cores = layout.replicated.mesh if is_cpu else None
    step = FusedStep([lane.trace for lane in lanes], list(map(distinct.index, orders)), cores)
    return run.programs.trace_steps(step, shapes), shapes, StackedFeed(feeds)


class _SharedPrograms(dict[Any, Any]):
    """Compiles each different program once, however many trials trace it."""

    def __init__(self, compile: Callable[[jax.stages.Traced], Any]) -> None:
        self._compile = compile

    def __call__(self, traced: jax.stages.Traced) -> Any:
        program = Program(traced.jaxpr)
        key = program.form, program.numbers, traced.in_tree, traced.out_tree
        if key not in self:
            self[key] = self._compile(traced)
        return self[key]
