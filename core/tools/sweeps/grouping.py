"""Which trials can train as one program: those whose steps, once traced, have one form."""

import hashlib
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
from trainer.core.built_in import BUILT_IN
from trainer.core.engine.assembly.amending import amended
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.compile.jaxprs import Program
from trainer.core.engine.devices import machine, memory
from trainer.core.engine.host import notices
from trainer.core.engine.host.memory import memory_of
from trainer.core.engine.protocols.data import Dataset
from trainer.core.engine.runs.building import build, checked
from trainer.core.tools.sweeps.comparability import is_under
from trainer.core.tools.sweeps.trials import Sweep, Trial

_MOST_LANES = 256  # Each holds files open.
_SAMPLED = 8
# Only these may differ within a group: what they decide is in the traced step, or the first state.
_OWN = (
    *("model", "lora", "task", "losses", "augment", "optimizer", "schedules", "targets", "params"),
    "run.seed",
)


@dataclass(frozen=True, eq=False)
class Lane:
    """A trial with its run, and its step traced for a given `is_logged`."""

    trial: Trial
    run: Run
    trace: Callable[[bool | None], tuple[Program, Any]]

    @property
    def traced(self) -> tuple[Program, Any]:
        return self.trace(True if self.run.learner.platform == "gpu" else None)


def group(sweep: Sweep, trials: list[Trial]) -> list[list[Lane] | Trial]:
    """Groups to fuse, and trials to train alone. Finished trials count, so that lanes stay put."""
    alike: dict[Any, list[Lane]] = {}
    alone: dict[Trial, str] = {}
    traces: dict[str, Any] = {}
    data: dict[str, Any] = {}
    with notices.progress("Tracing the trials", len(trials)) as done:
        for index, trial in enumerate(trials, 1):
            devices = trial.written.devices
            if devices.mesh or devices.sharding == "fsdp" or (devices.count or 1) > 1:
                alone[trial] = "it is itself spread over devices"
                continue
            with sweep.about(trial):
                lane = _lane(trial, traces, data)
                run = lane.run
                if run.data.stream or run.data.workers:
                    alone[trial] = "its data is read in order, by a stream or by workers"
                    continue
                if run.learner.rollouts.is_on_host:
                    alone[trial] = "it collects its rollouts on the host"
                    continue
                alike.setdefault(_shared(lane), []).append(lane)
            done(index)

    work: list[list[Lane] | Trial] = []
    firsts: list[Trial] = []
    for lanes in alike.values():
        parts = math.ceil(len(lanes) / _room(lanes[0]))
        for part, places in enumerate(np.array_split(np.arange(len(lanes)), parts)):
            some = [lanes[place] for place in places]
            work.append(some if some[1:] else some[0].trial)
            notices.say(
                f"Group {len(work)}: {_described(some)}{_reason(some[0].trial, firsts, part > 0)}."
            )
        firsts.append(lanes[0].trial)
    for trial, why in alone.items():
        notices.say(f"{trial.name} trains alone, as {why}.")
    return [*work, *alone]


def _lane(trial: Trial, traces: dict[str, Any], data: dict[str, Any]) -> Lane:
    stored = trial.run
    recipe = trial.recipe
    layout = machine.find_layout(recipe.devices, is_fused=True)
    run = build(amended(stored, recipe) if stored else recipe, stored, layout)
    # Trials on the same data hold one copy of it, and seeds of one setting share one trace.
    content = str([_common_keys(trial), _fingerprint(run.data)])
    run = checked(replace(run, data=data.setdefault(content, run.data)))
    setting = str([content, {k: v for k, v in trial.settings.items() if k != "run.seed"}])
    return Lane(trial, run, traces.setdefault(setting, cache(partial(trace_step, run))))


def _shared(lane: Lane) -> tuple[Any, ...]:
    """All that a group has once for all its trials: the program, data, loop and frozen base."""
    run = lane.run
    program, result = lane.traced
    loop = str([_common_keys(lane.trial), run.settings.cadence])
    return program.form, jax.tree.structure(result), id(run.data), loop, _source_of_base(run)


def _source_of_base(run: Run) -> str:
    """Any argument of a plug-in may decide which weights it loads."""
    model = run.recipe.model.model_dump()
    if run.recipe.is_pretrained and model["kind"] in BUILT_IN["model"]:
        model = {key: model.get(key) for key in ("kind", "pretrained", "revision")}
    lora = run.recipe.warm_start and run.recipe.lora  # It decides whether adapters are merged.
    return str([run.base, model, lora]) if run.base else ""


def _common_keys(trial: Trial) -> dict[str, Any]:
    keys = flatten(trial.written.as_dict())
    return {key: value for key, value in keys.items() if not is_under(key, _OWN)}


def _fingerprint(data: Dataset) -> str:
    """The task, the model and the seed can reach the data too, so each source is sampled."""
    found = hashlib.sha256(json.dumps(data.schema.to_json(), default=str).encode())
    for source in (data.train, data.heldout, data.test, *data.parts.values(), *data.sets.values()):
        found.update(str(source and len(source)).encode())
        if source:
            rows = np.linspace(0, len(source) - 1, min(len(source), _SAMPLED), dtype=int)
            for array in source[rows].values():
                found.update(np.asarray(array).tobytes())
    return found.hexdigest()


def trace_step(run: Run, is_logged: bool | None) -> tuple[Program, Any]:
    def step(state: Any, batch: Any, traced: Any) -> Any:
        return run.learner.step(state, batch, traced if is_logged is None else is_logged)

    state = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), run.programs.shapes)
    batch = {
        name: jax.ShapeDtypeStruct(a.shape[1:], a.dtype) for name, a in run.feed.shapes.items()
    }
    jaxpr, result = jax.make_jaxpr(step, return_shape=True)(
        state, batch, np.False_ if is_logged is None else None
    )
    return Program(jaxpr), result


def _room(lane: Lane) -> int:
    """How many such trials fit. Each has its state in a lane, outside it, and at its best."""
    shapes = lane.run.programs.shapes
    own = memory.device_bytes(shapes.without(lane.run.base))
    each = 3 * own + lane.traced[0].bytes // 4
    available = memory_of(lane.run.layout.devices[0]) or 2**33
    available -= memory.device_bytes(shapes) - own
    return min(max(available // 2 // each, 1), _MOST_LANES)


def _described(lanes: list[Lane]) -> str:
    settings = [lane.trial.settings for lane in lanes]
    varied = [key for key in settings[0] if any(each[key] != settings[0][key] for each in settings)]
    return (
        f"{len(lanes)} trials as one program, differing in {listing(varied)}"
        if varied
        else f"{lanes[0].trial.name} alone"
    )


def _reason(trial: Trial, firsts: list[Trial], is_overflow: bool) -> str:
    if is_overflow or not firsts:
        return "; memory allows no more in the group before" if is_overflow else ""
    keys = min(
        ([k for k, v in trial.settings.items() if v != other.settings[k]] for other in firsts),
        key=len,
    )
    values = listing(f"{key} = {trial.settings[key]}" for key in keys)
    return f"; {values} changes the shapes, the operations, the data or the loop"
