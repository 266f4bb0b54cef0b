"""`explain`: replay one step of a run, and say what went wrong in it."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError
from trainer.config.places import Place
from trainer.config.recipe import in_recipe
from trainer.core.engine.devices.memory import memory_may_run_out
from trainer.core.engine.learner.probe import results_of_step
from trainer.core.engine.loop.layers import first_batch
from trainer.core.engine.loop.progress import Record
from trainer.core.engine.storage.history import read_history, read_records
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.explain import verdict
from trainer.core.tools.explain.examples import ranked_examples, ranked_held_out
from trainer.core.tools.explain.operations import first_operation
from trainer.core.tools.explain.replay import Look, Replay
from trainer.core.tools.explain.verdict import Verdict

_MOST_SHOWN = 8
_ROUNDING = 1e-4
_FURTHEST_RECORD = 1000


def explain_run(path: Place, step: int | None = None) -> dict[str, Any]:
    run = StoredRun.open(path)
    run.report_changes()
    with in_recipe(run.source), memory_may_run_out():
        return _explain(run, step or step_of_trouble(run), may_go_back=step is None)


def step_of_trouble(run: StoredRun) -> int:
    """The spike that led to a failure, else the failure, else the step that stood out most."""
    spikes = _spikes(run)
    if spikes and spikes[-1].get("fatal"):
        return spikes[-1]["cause"] or min(spikes[-1]["step"], run.metadata.steps)
    if spikes:
        return max(spikes, key=lambda spike: spike["score"] or math.inf)["step"]
    if not (steps := [*run.folder.steps(), *(r["step"] for r in read_history(run.folder.history))]):
        raise InputError(f"{run.folder.store} has not taken a step yet.")
    worst = _worst(run)
    return worst["step"] if worst and worst["score"] > 0.2 else max(*steps, 1)


def _worst(run: StoredRun) -> Record | None:
    latest, _ = run.folder.latest_sound()
    return latest.progress.get("worst") if latest else None


def _spikes(run: StoredRun) -> list[Record]:
    """Those that rewinds have undone, and then the run's own."""
    numbers = range(1, len(run.metadata.rewinds) + 1)
    files = [run.folder.discarded / number / run.folder.spikes.name for number in numbers]
    undone = [record for file in files for record in read_records(file)[-1:]]
    return undone + read_records(run.folder.spikes)


def _explain(run: StoredRun, step: int, may_go_back: bool) -> dict[str, Any]:
    if step > run.metadata.steps:
        raise InputError(f"--step {step}: the run has only {run.metadata.steps} steps.")
    known = [each for each in (_worst(run), *_spikes(run)) if each and each["step"] == step]
    replay = Replay(run, step)
    with closing(replay.run.feed):
        name = known[-1]["name"] if known else replay.learner.loss_names[0]
        ordinary, looks = replay.approach(name)
        if may_go_back and (earlier := verdict.earlier_culprit(ordinary, looks)):
            del replay
            return _explain(run, earlier, may_go_back=False)
        look = looks[-1]
        prefix = name.removesuffix("loss")
        examples = ranked_examples(replay, prefix)
        operation = _operation(run, replay, look)
        found = verdict.judge(ordinary, looks, examples, operation)
        if found.cause == "none" and may_go_back:
            held_out = ranked_held_out(replay, prefix)
            if spoilt := verdict.about_held_out(held_out):
                found = spoilt
                examples = held_out
        reproduced = _is_reproduced(run, replay, name, known)
        if reproduced is False:
            found = _why_not_reproduced(run, replay, found)
    return {
        "step": step,
        "reproduced": reproduced,
        **found._asdict(),
        "loss": look.loss,
        "usual_loss": ordinary.loss,
        "examples": [
            {"index": each.origin.position, **each.origin.describe(), "loss": each.loss}
            for each in examples[:_MOST_SHOWN]
        ],
        "parameters": _parameters(ordinary, look),
        "operation": operation,
    }


def _operation(run: StoredRun, replay: Replay, look: Look) -> dict[str, Any] | None:
    if math.isfinite(look.loss) and all(r["update_norm"] is not None for r in look.parameters):
        return None
    batch = first_batch(replay.run.feed.take(replay.step - 1, 1))
    learner = replace(replay.learner, shard_batch=lambda batch: batch)
    operation = first_operation(partial(results_of_step, learner), replay.state, batch)
    for copy, original in run.metadata.plugins.items():
        is_ours = operation and str(operation["file"]).endswith(f"/{copy}")
        if operation and is_ours and Path(original).is_file():
            is_same = Path(original).read_bytes() == (run.folder.store / copy).get()
            operation["file"] = original if is_same else operation["file"]
    return operation


def _parameters(ordinary: Look, look: Look) -> list[Record]:
    """Of those that are equally odd, the last to be used comes first, as gradients flow back."""

    def oddness(record: Record) -> float:
        if not record["grad_norm"]:
            return math.inf if record["grad_norm"] is None else 1e9
        return abs(math.log(record["grad_norm"] / (record["usual"] or record["grad_norm"])))

    records = [
        {"name": now["name"], "grad_norm": now["grad_norm"], "usual": usual["grad_norm"]}
        for now, usual in zip(look.parameters, ordinary.parameters, strict=True)
    ]
    return sorted(records, key=oddness)[::-1][:_MOST_SHOWN]


def _is_reproduced(run: StoredRun, replay: Replay, name: str, known: list[Record]) -> bool | None:
    """By the step's own loss if that was noted, and else by the history up to the next record."""
    replay.advance(replay.step)
    if known and known[-1]["loss"] is not None:
        return math.isclose(replay.losses.get(name, math.nan), known[-1]["loss"], rel_tol=_ROUNDING)
    key = f"train/{name}"
    logged = {r["step"]: r[key] for r in read_history(run.folder.history) if r.get(key) is not None}
    following = min((step for step in logged if step >= replay.step), default=math.inf)
    is_undone = len(replay.skips.rewinds) < len(run.metadata.rewinds)
    if known:
        pairs = [not math.isfinite(replay.losses.get(name, 0))]
    else:
        pairs = []
        if following <= replay.step + _FURTHEST_RECORD and not is_undone:
            replay.advance(int(following))
    pairs += [
        math.isclose(record.get(key) or math.nan, logged[record["step"]], rel_tol=_ROUNDING)
        or record.get(key) == logged[record["step"]]
        for record in replay.records
        if record["step"] in logged and not is_undone
    ]
    return all(pairs) if pairs else None


def _why_not_reproduced(run: StoredRun, replay: Replay, found: Verdict) -> Verdict:
    finding = "The replay does not give the loss that was recorded"
    feed = replay.run.feed
    first, second = (jax.device_get(first_batch(feed.sample(replay.step - 1))) for _ in range(2))
    if not all(np.array_equal(first[name], second[name], equal_nan=True) for name in first):
        finding += ": the data source is not deterministic, as it gives other arrays at each read."
        advice = (
            "Have the same indices give the same arrays, and put random changes in [[augment]]."
        )
        return Verdict("randomness", finding, advice)
    origin = replay.run.origin
    written, _ = run.folder.latest_sound()
    has_moved = written and any(written.manifest[key] != origin[key] for key in origin)
    if has_moved or any(launch.fused for launch in run.metadata.launches):
        note = f"{finding}, as the run was trained in another set-up, which rounds differently."
        return found._replace(finding=f"{found.finding} {note}")
    finding += ", so either the hardware or a data source is not deterministic."
    advice = (
        "Check that your data and code give the same results each time. On a GPU, set "
        "devices.deterministic = true; if that is set, suspect the device."
    )
    return Verdict("randomness", f"{finding} In the replay: {found.finding}", advice)
