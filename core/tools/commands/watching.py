"""`eval --watch`: score each checkpoint of a run as it appears, from any machine."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, RunError
from trainer.config.overrides import Overrides
from trainer.core.engine.data.inputs import content_of
from trainer.core.engine.host import files, notices
from trainer.core.engine.learner.metrics import numbers_in
from trainer.core.engine.storage import scores
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.buckets.client import BucketError
from trainer.core.tools.commands.eval import evaluate_run

_SECONDS = 2.0


def watch_run(
    path: Path,
    data: str | None,
    weights: str | None,
    set: Overrides | None,
    show: Callable[[dict[str, Any]], None],
) -> dict[str, Any]:
    """It returns once the run has ended and its last checkpoint is scored."""
    folder = StoredRun.open(path).folder
    found = []
    name = ""
    while True:
        try:
            run = StoredRun.open(path, set)  # Anew, as a resume may have changed eval.weights.
            metadata = run.metadata
            which = weights or run.recipe.eval.weights
            if not name or scores.unscored(folder, name):  # Not while it waits, as it reads data.
                name = _name(run, data, which)
            for checkpoint in scores.unscored(folder, name):
                try:
                    found.append(evaluate_run(path, data, which, checkpoint.step, set))
                except (InputError, RunError):
                    if checkpoint.step in folder.steps():  # Else the run has retired it meanwhile.
                        raise
                    continue
                finally:
                    checkpoint.folder.forget()
                numbers = numbers_in(found[-1])
                del numbers["step"]
                scores.write(folder, name, checkpoint, numbers)
                show(found[-1])
        except RunError as error:
            if not (isinstance(error, BucketError) and error.may_pass):
                raise
            notices.say(f"{error} Trying again.")
        else:
            if metadata.finished or metadata.diverged or metadata.failed or metadata.pruned:
                return {"dir": folder.path, "scores": found}
        time.sleep(_SECONDS)


def _name(run: StoredRun, data: str | None, weights: str) -> str:
    """Scores share a name only if they are of the same weights, on the same data read alike."""
    if run.names_a_file(weights):
        raise InputError(
            f"--weights {weights}: --watch scores each checkpoint's own weights, so name model or "
            "a target."
        )
    parts = []
    if data or run.overrides:
        content = data
        with suppress(InputError):  # A plug-in's `path` need not be a file.
            content = data and content_of(data)
        reading = str([content, sorted(run.overrides.items())])
        parts += [Path(data or "heldout").stem, files.sha256_text(reading)[:6]]
    if weights != "model":
        parts.append(weights)
    return "-".join(parts) or "watched"
