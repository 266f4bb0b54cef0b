"""`eval --watch`: score each checkpoint of a run as it appears, from any machine."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, RunError
from trainer.config.overrides import Overrides
from trainer.core.commands.eval import evaluate_run
from trainer.core.host import notices
from trainer.core.storage import scores
from trainer.core.storage.bucket.client import BucketError
from trainer.core.storage.stored import StoredRun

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
    name = "-".join(filter(None, [Path(data).name.partition(".")[0] if data else "", weights]))
    found = []
    while True:
        try:
            metadata = folder.read_metadata()
            new = scores.unscored(folder, name or "watched")
            for checkpoint in new:
                try:
                    found.append(evaluate_run(path, data, weights, checkpoint.step, set))
                except (InputError, RunError):
                    if checkpoint.step in folder.steps():  # Else the run has retired it meanwhile.
                        raise
                    continue
                finally:
                    checkpoint.folder.forget()
                scores.write(folder, name or "watched", checkpoint, found[-1])
                show(found[-1])
        except RunError as error:
            if not (isinstance(error, BucketError) and error.may_pass):
                raise
            notices.say(f"{error} Trying again.")
        else:
            if metadata.finished or metadata.diverged or metadata.pruned:
                return {"dir": folder.path, "scores": found}
        time.sleep(_SECONDS)
