"""Which trials can train as one program: those whose steps, once traced, have one form."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from trainer.config.errors import listing
from trainer.config.overrides import flatten
from trainer.core.devices import machine
from trainer.core.host import notices
from trainer.core.learner.programs import Program
from trainer.core.runs import changes
from trainer.core.runs.launch import build
from trainer.core.runs.plan import Plan, device_bytes
from trainer.core.runs.sizing import sized
from trainer.core.sweeps.trials import Entry, Sweep

_MOST_LANES = 256  # Each holds files open.
_IN_STEP = ("eval.every", "log.every", "checkpoint", "run.batch_size", "run.max_time", "devices")


@dataclass(frozen=True, eq=False)
class Lane:
    """A trial with its plan, and its step traced for a given `is_logged`."""

    entry: Entry
    plan: Plan
    trace: Callable[[bool | None], tuple[Program, Any]]

    @property
    def traced(self) -> tuple[Program, Any]:
        return self.trace(True if self.plan.experiment.learner.platform == "gpu" else None)


def group(sweep: Sweep, entries: list[Entry]) -> list[list[Lane] | Entry]:
    """Groups to fuse, and trials to train alone. Finished trials count, so that lanes stay put."""
    alike: dict[Any, list[Lane]] = {}
    alone: dict[Entry, str] = {}
    traces: dict[str, Any] = {}
    data: dict[str, Any] = {}
    with notices.progress("Tracing the trials", len(entries)) as done:
        for index, entry in enumerate(entries, 1):
            devices = entry.written.devices
            if devices.mesh or devices.sharding == "fsdp" or (devices.count or 1) > 1:
                alone[entry] = "it is itself spread over devices"
                continue
            with sweep.about(entry):
                lane = _lane(entry, traces, data)
                experiment = lane.plan.experiment
                if experiment.data.stream or experiment.data.workers:
                    alone[entry] = "its data is read in order, by a stream or by workers"
                    continue
                written = flatten(experiment.recipe.as_dict()).items()
                shared = [
                    pair
                    for pair in written
                    if pair[0].startswith(_IN_STEP) or "snapshot_every" in pair[0]
                ]
                form = lane.traced[0].form, jax.tree.structure(lane.traced[1])
                alike.setdefault(
                    (form, experiment.steps, repr(shared), id(experiment.data)), []
                ).append(lane)
            done(index)

    work: list[list[Lane] | Entry] = []
    firsts: list[Entry] = []
    for lanes in alike.values():
        parts = math.ceil(len(lanes) / _room(lanes[0]))
        for part, places in enumerate(np.array_split(np.arange(len(lanes)), parts)):
            some = [lanes[place] for place in places]
            work.append(some if some[1:] else some[0].entry)
            notices.say(
                f"Group {len(work)}: {_described(some)}{_reason(some[0].entry, firsts, part > 0)}."
            )
        firsts.append(lanes[0].entry)
    for entry, why in alone.items():
        notices.say(f"{entry.name} trains alone, as {why}.")
    return [*work, *alone]


def _lane(entry: Entry, traces: dict[str, Any], data: dict[str, Any]) -> Lane:
    run, recipe = entry.run, entry.recipe
    layout = machine.find_layout(recipe.devices, under_vmap=True)
    experiment = build(changes.inherit(recipe, run) if run else recipe, run, layout)
    # Trials on the same data hold one copy of it, and seeds of one setting share one trace.
    content = json.dumps(
        [entry.written.as_dict().get("data"), experiment.data.schema.to_json()], default=str
    )
    plan = sized(Plan(replace(experiment, data=data.setdefault(content, experiment.data))))
    setting = repr({key: value for key, value in entry.settings.items() if key != "run.seed"})
    return Lane(entry, plan, traces.setdefault(setting, cache(partial(trace_step, plan))))


def trace_step(plan: Plan, is_logged: bool | None) -> tuple[Program, Any]:
    def step(state: Any, batch: Any, traced: Any) -> Any:
        return plan.experiment.learner.step(
            state, batch, traced if is_logged is None else is_logged
        )

    state = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), plan.shapes)
    batch = {
        name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in plan.feed.shapes.items()
    }
    jaxpr, result = jax.make_jaxpr(step, return_shape=True)(
        state, batch, np.False_ if is_logged is None else None
    )
    return Program(jaxpr), result


def _room(lane: Lane) -> int:
    """How many such trials fit. Each has its state in a lane, outside it, and at its best."""
    each = 3 * device_bytes(lane.plan.shapes) + lane.traced[0].bytes // 4
    memory = machine.memory_of(lane.plan.experiment.layout.devices[0]) or 2**33
    return min(max(memory // 2 // each, 1), _MOST_LANES)


def _described(lanes: list[Lane]) -> str:
    settings = [lane.entry.settings for lane in lanes]
    varied = [key for key in settings[0] if any(each[key] != settings[0][key] for each in settings)]
    return (
        f"{len(lanes)} trials as one program, differing in {listing(varied)}"
        if varied
        else f"{lanes[0].entry.name} alone"
    )


def _reason(entry: Entry, firsts: list[Entry], is_overflow: bool) -> str:
    if is_overflow or not firsts:
        return "; memory allows no more in the group before" * is_overflow
    keys = min(
        ([k for k, v in entry.settings.items() if v != other.settings[k]] for other in firsts),
        key=len,
    )
    values = listing(f"{key} = {entry.settings[key]}" for key in keys)
    return f"; {values} changes the shapes, the operations, the data or the intervals"
