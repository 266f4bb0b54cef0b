"""`ema`: a run's power average of any width, rebuilt from its snapshots and evaluated."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, listing
from trainer.config.recipe import in_recipe
from trainer.config.schema import WIDEST
from trainer.core.engine.devices import machine
from trainer.core.engine.devices.memory import memory_may_run_out
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.evaluation.goal import Goal
from trainer.core.engine.evaluation.scorer import Scorer
from trainer.core.engine.host import notices
from trainer.core.engine.host.tensors import write_safetensors
from trainer.core.engine.inference.posthoc_ema import TOLERANCE, Averages
from trainer.core.engine.inference.scoring import load_eval_state, scorer_of
from trainer.core.engine.parameters import nf4
from trainer.core.engine.storage.outputs import check_output
from trainer.core.engine.storage.stored import StoredRun

_SEARCHED = [0.01, *(round(0.02 * n, 2) for n in range(1, 15))]


def choose_width(
    path: Path, widths: Sequence[float] = (), out: Path | None = None
) -> dict[str, Any]:
    """Evaluate these widths, or a range of them, and write the best one's weights to `out`."""
    run = StoredRun.open(path)
    if out:
        check_output(out, (".safetensors",), path)
    if wrong := [width for width in widths if not 0.001 <= width <= WIDEST]:
        raise InputError(f"--width {wrong[0]}: must be from 0.001 to {WIDEST}, the plain mean.")
    machine.configure(run.recipe.devices, trains=False)
    run.report_changes()
    with in_recipe(run.source), memory_may_run_out():
        averages = Averages(run)
        scorer = scorer_of(run, averages.step)
        averages.describe(scorer.model_and_task.network)
        metric = run.recipe.eval.metric or "loss"
        mode = run.recipe.eval.mode or "min"
        if not scorer and len(set(widths)) != 1:
            raise InputError(
                f"{run.folder.path} has nothing to evaluate widths on. Name one with --width."
            )
        rows = _evaluate(run, averages, scorer, _usable(averages, sorted(set(widths))))
        scored = [row for row in rows if math.isfinite(row.get(metric, math.nan))]
        cost = Goal(metric, mode).cost
        ranked = sorted(scored, key=lambda row: cost(row[metric]))
        best = rows[0]["width"] if len(rows) == 1 else ranked[0]["width"] if ranked else None
        if best is None:
            problem = (
                f"No width has a value of {metric!r} to be ranked by. Choose one with --width."
            )
            if out:
                raise InputError(problem)
            notices.warn(problem)
        elif out:
            about = {"id": run.metadata.id, "step": str(averages.step), "width": str(best)}
            about["weights"] = f"average of width {best:g}"
            about |= run.file_metadata
            write_safetensors(out, nf4.expanded(averages.rebuild(best), run.parameters), **about)
    return {
        "step": averages.step,
        "metric": metric,
        "mode": mode,
        "rows": rows,
        "best": best,
        "out": out,
    }


def _usable(averages: Averages, asked: list[float]) -> list[float]:
    """The widths that were asked for, or else those of a range that the snapshots can fit."""
    tried = asked or sorted({*_SEARCHED, *averages.tracked})
    if poor := [width for width in tried if averages.fit(width)[1] > TOLERANCE]:
        problem = (
            f"The snapshots cannot fit the width {listing(poor)}: the error is over {TOLERANCE}"
        )
        if asked:
            raise InputError(f"--width: {problem}. The run tracked {listing(averages.tracked)}.")
        notices.say(f"{problem}, so that is left out.")
    return [width for width in tried if width not in poor]


def _evaluate(
    run: StoredRun, averages: Averages, scorer: Scorer, widths: list[float]
) -> list[dict[str, Any]]:
    state = run.folder.read(
        "latest", lambda c: load_eval_state(scorer, c, list(run.recipe.targets))
    )
    state = state._replace(step=jax.device_put(np.int32(averages.step), scorer.layout.replicated))

    def metrics_of(width: float) -> dict[str, Any]:
        chosen = scorer.layout.place_weights(averages.rebuild(width))
        return scorer(state._replace(chosen=chosen), Stop())[0]

    rows = []
    with notices.progress("Evaluating widths", len(widths)) as done:
        for width in widths:
            metrics = metrics_of(width) if scorer else {}
            rows.append({"width": width, **metrics, "error": averages.fit(width)[1]})
            done(len(rows))
    return rows
