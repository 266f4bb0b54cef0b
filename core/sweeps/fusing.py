"""Training a group of trials as one program, each in a run folder of its own."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import jax

from trainer.config import schema
from trainer.config.errors import DivergedError
from trainer.core.devices.sharding import Layout
from trainer.core.devices.stopping import Interrupted, Stop
from trainer.core.host import notices
from trainer.core.host.background import in_background
from trainer.core.learner.fused import Fused, stacked
from trainer.core.learner.programs import Program
from trainer.core.loop.feed import Feed
from trainer.core.loop.fused import FusedLoop
from trainer.core.loop.loop import ChunkEnded
from trainer.core.runs.launch import Ready, readied
from trainer.core.runs.plan import memory_may_run_out
from trainer.core.runs.training import Controls, loggers_of, note_end, prune_if_hopeless
from trainer.core.runs.wiring import build_loop
from trainer.core.sweeps.grouping import Lane
from trainer.core.sweeps.trials import Entry, Sweep

_FEEDS_IN_FULL = 8  # More feeds than this share the memory of so many.


def train_fused(
    sweep: Sweep,
    lanes: list[Lane],
    controls: Controls,
    watch: Callable[[Entry, ChunkEnded | None], None],
) -> int | None:
    """Train those that have not ended, and return the signal that stopped them, if one did."""
    limit = lanes[0].entry.written.run.max_time
    stop = Stop(controls.began + schema.seconds(limit) if limit else None)

    def ended(place: int, error: DivergedError | None) -> None:
        lane, loop = lanes[place], loops.pop(place)
        if error:
            notices.say(f"{lane.entry.name}: {error}")
            lane.entry.folder.update_metadata(diverged=str(error))
        else:
            note_end(loop, lane.plan.experiment, lane.entry.folder)
        watch(lane.entry, None)

    loops, loggers, shared = {}, {}, _SharedPrograms(lanes[0].plan.compile_other)  # type: ignore[var-annotated]
    with ExitStack() as held, stop.listening(), memory_may_run_out():
        devices = jax.devices(lanes[0].plan.experiment.layout.devices[0].platform)
        steps, parts = trace_lanes(lanes, devices)
        compiling = in_background(partial(steps.compiled, lanes[0].plan.compile))
        try:
            for place, lane in enumerate(lanes):
                if (entry := lane.entry).ending:
                    continue
                lane.plan.share_programs(shared)
                recipe, run = entry.recipe, entry.run
                folder = run.folder if run else entry.folder
                ready = held.enter_context(
                    readied(recipe, sweep.source, folder, controls, run, lane.plan)
                )
                if isinstance(ready, Ready):
                    loops[place] = build_loop(*ready, stop, None, is_fused=True)
                    held.callback(loops[place].checkpoints.settle)
                    loggers[place] = held.enter_context(
                        loggers_of(lane.plan.experiment, entry.folder)
                    )
                    if lane.plan.weights:
                        loops[place].save(always=True)
                        lane.plan.weights.clear()
            loop = FusedLoop(stop.abandonable(compiling.result), *parts, dict(loops), ended)
        except Interrupted:
            return stop.signal or None
        with closing(loop.run()) as events:
            for place, event in events:
                for record in event.records:
                    for log in loggers[place]:
                        log(dict(record))
                watch(lanes[place].entry, event)
                prune_if_hopeless(loops[place], event, lanes[place].entry.folder, controls)
    return stop.signal or None


def trace_lanes(
    lanes: list[Lane], devices: list[Any]
) -> tuple[Any, tuple[list[Feed], Layout, Any, int]]:
    """The group's steps, with its feeds and how its lanes lie on the devices."""
    plan, experiment = lanes[0].plan, lanes[0].plan.experiment
    layout = Layout(devices[: len(lanes)])
    count = math.ceil(len(lanes) / layout.shards) * layout.shards
    lanes = lanes + lanes[-1:] * (count - len(lanes))
    orders = list(dict.fromkeys(lane.plan.order for lane in lanes))
    share, size = min(_FEEDS_IN_FULL / len(orders), 1), experiment.recipe.run.batch_size
    feeds = [Feed(experiment.data, size, order, experiment.layout, share) for order in orders]
    fused = Fused([lane.trace for lane in lanes], [orders.index(lane.plan.order) for lane in lanes])

    def placed(array: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    single = jax.tree.map(lambda array: placed(array, None), plan.shapes)
    shardings = jax.tree.map(lambda _: layout.along(0, count), single)._replace(
        step=layout.replicated
    )
    state = jax.tree.map(placed, jax.eval_shape(partial(stacked, lanes=count), single), shardings)
    feed = {
        name: jax.ShapeDtypeStruct(
            (len(a), len(feeds), *a.shape[1:]), a.dtype, sharding=layout.replicated
        )
        for name, a in feeds[0].shapes.items()
    }
    steps = plan.trace_steps(fused, state, feed, feeds[0].capacity, (shardings, layout.replicated))
    return steps, (feeds, layout, shardings, count)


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
