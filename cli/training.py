"""What `run`, `resume` and `sweep` share."""

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from trainer.cli import process, text
from trainer.cli.output import Result
from trainer.cli.text import number, tell
from trainer.config.errors import command_line
from trainer.config.places import user_path
from trainer.core.tools.commands.progress import TrainingDisplay, is_training_loss
from trainer.core.tools.commands.targets import table_of_targets, target_scores


def find(recipe: Path) -> Path:
    from trainer.config.recipe import find_recipe

    source = find_recipe(recipe)
    if recipe.suffix and source != user_path(recipe):
        tell(f"There is no file {recipe} here, so this is the shipped recipe {source.stem!r}.")
    return source


def with_progress(
    train: Callable[[Any], Any],
    context: typer.Context,
    cluster: tuple[Any, ...] = (),
    stop_at: int | None = None,
    profile: bool = False,
) -> Any:
    """Call `train` with controls that show its progress."""
    from trainer.core.engine.devices.launchers import Membership
    from trainer.core.engine.runs.outcome import Controls

    process.end_imports()
    with TrainingDisplay() as display:
        began = context.obj or time.monotonic()
        return train(Controls(stop_at, profile, Membership(*cluster), display, began))


def summarized(ended: Any) -> Any:
    from trainer.core.engine.storage.stored import StoredRun
    from trainer.core.tools.commands.eval import closing_scores

    recipe = StoredRun.open(ended.dir).stored_recipe
    result = vars(ended) | {"targets": target_scores(recipe, ended.metrics)}
    return result | {"heldout": scores} if (scores := closing_scores(ended)) else result


def _show_heldout(scores: Result) -> None:
    flattered = "" if scores["is_clean"] else ", which also chose it (data.validation avoids that)"
    text.say(
        f"Step {scores['step']:,} ({scores['weights']}) will be used. "
        f"On the {scores['examples']:,} held-out rows{flattered}:"
    )
    names = [name for name in ["accuracy", "auc", "rmse", "r2"] if name in scores] or ["loss"]
    text.pairs((name, number(scores.get(name)) + text.beside(scores, name)) for name in names)
    if twins := scores.get("twins"):
        text.say(f"{twins:.1%} of those rows have a twin among the training rows.")


def _show_changes(changes: Result, folder: str) -> None:
    from trainer.core.engine.storage.start import Change

    scores = [Change(**each) for each in changes["scores"]]
    header = ["score", "step 0", f"step {changes['step']:,}", ""]
    text.table(header, [each.cells for each in scores], right=1)
    if changes["can_blend"] and {"better", "worse"} <= {each.verdict for each in scores}:
        blends = command_line("eval", folder, "--blend", 0.3, "--blend", 0.6)
        text.say(f"To trade the one against the other: {blends}")


def _is_shown(key: str, result: Result) -> bool:
    """The scores of other weights are left to the table of targets."""
    side, _, name = key.partition("/")
    if side == "train":
        return is_training_loss(key) or name == "skipped" or f"eval/{name}" in result["metrics"]
    tabled = [f"{row['weights']}/{each}" for row in result["targets"] for each in row["scores"]]
    return side == "eval" and name not in tabled


def show_outcome(result: Result) -> None:
    step = f"step {result['step']:,}"
    cause = signal.Signals(result["signal"]).name if result["signal"] else "run.max_time"
    headline = {
        "finished": f"Finished at {step}.",
        "early_stopped": f"Stopped early at {step}: the metric was no longer improving.",
        "stopped": f"Stopped and saved at {step} of {result['steps']:,}.",
    }.get(
        result["status"],
        f"Stopped by {cause} at {step} of {result['steps']:,}; every step is saved.",
    )
    text.say(headline.replace("Finished", "Ended") if result["doubts"] else headline)
    metrics = result["metrics"]
    is_over = result["status"] in ("finished", "early_stopped")
    if metrics and not is_over:
        text.say("As last logged:")
    changes = result["changes"]
    is_compared = changes and changes["step"] == result["step"]
    compared = [f"eval/{each['metric']}" for each in changes["scores"]] if is_compared else []
    text.pairs(
        (k, number(v)) for k, v in metrics.items() if _is_shown(k, result) and k not in compared
    )
    if result["targets"]:
        text.table(*table_of_targets(result["targets"]), right=1)
    if best := result["best"]:
        text.say(f"Best {best['metric']}: {number(best['value'])} at step {best['step']:,}.")
    if changes:
        _show_changes(changes, result["dir"])
    if skipped := [each["skip_steps"] for each in result["rewinds"]]:
        stretches = ", ".join(f"{first:,} to {last:,}" for first, last in skipped)
        text.say(f"Rewinding has left out the steps {stretches}.")
    if "heldout" in result:
        _show_heldout(result["heldout"])
    if result["doubts"]:
        text.say("\n  ".join(["Something is wrong with this run.", *result["doubts"]]))
    command, *options = _next_command(result, is_over)
    text.say(f"Next: {command_line(command, result['dir'], *options)}")


def _next_command(result: Result, is_over: bool) -> list[str]:
    from trainer.core.engine.inference.trained import text_codec
    from trainer.core.engine.loop.diagnostics import BEHIND
    from trainer.core.engine.storage.stored import StoredRun

    if result["doubts"] and all(BEHIND in doubt for doubt in result["doubts"]):
        return ["eval", "--weights", "model"]
    if result["doubts"] or not is_over:
        return ["explain" if result["doubts"] else "resume"]
    run = StoredRun.open(result["dir"])
    data = run.stored_recipe.as_dict().get("data", {})
    file = str(data.get("eval_path") or data.get("path"))
    is_scored = any(key.startswith("eval/") for key in result["metrics"])
    if "heldout" in result and Path(file).is_file():
        return ["predict", os.path.relpath(file), "--out", text.unused("predictions.csv")]
    if "train/tokens_per_second" in result["metrics"] and text_codec(run):
        return ["sample", "--chat"] if run.data_schema.encoder.get("turns") else ["sample"]
    if run.folder.snapshots.exists() and is_scored:
        return ["ema"]
    if run.folder.media.exists() or result["targets"]:
        return ["report", "--out", text.unused("report.html")]
    return ["eval"] if is_scored else ["export", "--out", text.unused("model.safetensors")]
