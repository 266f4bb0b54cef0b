"""What `run`, `resume` and `sweep` share."""

import shlex
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from trainer.cli import process, text
from trainer.cli.output import Result
from trainer.cli.progress import TrainingDisplay, is_training_loss
from trainer.cli.text import number, tell
from trainer.config.places import user_path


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
    from trainer.core.tools.commands.eval import closing_scores

    return vars(ended) | {"heldout": scores} if (scores := closing_scores(ended)) else ended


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
        text.say(
            f"To trade the one against the other: trainer eval {folder} --blend 0.3 --blend 0.6"
        )


def show_outcome(result: Result) -> None:
    from trainer.core.engine.storage.folder import RunFolder

    run = RunFolder(Path(result["dir"]))
    folder = shlex.quote(result["dir"])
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
        (k, number(v))
        for k, v in metrics.items()
        if (k.startswith("eval/") and k not in compared)
        or is_training_loss(k)
        or k == "train/skipped"
    )
    if best := result["best"]:
        text.say(f"Best {best['metric']}: {number(best['value'])} at step {best['step']:,}.")
    if changes:
        _show_changes(changes, folder)
    if skipped := [each["skip_steps"] for each in result["rewinds"]]:
        stretches = ", ".join(f"{first:,} to {last:,}" for first, last in skipped)
        text.say(f"Rewinding has left out the steps {stretches}.")
    if "heldout" in result:
        _show_heldout(result["heldout"])
    if result["doubts"]:
        text.say("\n  ".join(["Something is wrong with this run.", *result["doubts"]]))
        text.say(f"Next: trainer explain {folder}")
    elif "heldout" in result:
        text.say(f"Next: trainer predict {folder} FILE --out predictions.csv")
    elif not is_over:
        text.say(f"Next: trainer resume {folder}")
    elif "train/tokens_per_second" in metrics:
        chat = b'"turns": true' in run.data.get()[-4096:]
        flag = " --chat" if chat else ""
        text.say(f"Next: trainer sample {folder}{flag} --prompt TEXT")
    elif run.snapshots.exists():
        text.say(f"Next: trainer ema {folder}")
    elif run.media.exists():
        text.say(f"Next: trainer report {folder} --out report.html")
    elif any(key.startswith("eval/") for key in metrics):
        text.say(f"Next: trainer eval {folder}")
    else:
        text.say(f"Next: trainer export {folder} --out model.safetensors")
