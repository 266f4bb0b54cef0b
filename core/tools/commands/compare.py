"""`compare`: runs side by side, best first."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.core.tools.sweeps.ranking import compare_runs
from trainer.core.tools.sweeps.scores import find_runs


def compare(paths: Sequence[Path]) -> dict[str, Any]:
    return compare_runs(find_runs(paths))
