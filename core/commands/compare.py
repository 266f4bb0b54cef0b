"""`compare`: runs side by side, best first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.core.runs.ranking import compare_trials, find_trials


def compare(paths: Sequence[Path]) -> dict[str, Any]:
    return compare_trials(find_trials(paths))
