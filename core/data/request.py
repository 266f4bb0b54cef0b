"""What a run asks of a kind of data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from trainer.config.errors import InputError, RecipeError
from trainer.core.data import inputs
from trainer.core.data.sources import Subset
from trainer.core.order import permute
from trainer.core.source import Dataset, Fitted, Source


@dataclass(frozen=True)
class Request:
    """The runner's keys of [data], and what the task and model need.

    Attributes:
        label: "classes", "values", or None to let the data decide.
        scale_label: Whether the task reports a scaled label in its own units again.
        takes_ids: Whether the model takes categories as `ids`; if not they join `x`, one-hot.
        fitted: What the run stored when it began, if it is being continued.
    """

    holdout: float = 0.0
    eval_path: str | None = None
    split: str = "random"
    split_seed: int = 0
    shuffle: bool = True
    label: str | None = None
    scale_label: bool = False
    takes_ids: bool = True
    fitted: Fitted | None = None

    def fingerprint(
        self, path: str, expand: Callable[[str], list[Path]] = inputs.expand
    ) -> dict[str, str]:
        """The fingerprints of the files at `path` and `eval_path`, checked to be unchanged."""
        paths = {"data.path": path, "data.eval_path": self.eval_path}
        found = {key: inputs.fingerprint(expand(path)) for key, path in paths.items() if path}
        self.check_unchanged(found)
        return found

    def check_unchanged(self, fingerprint: Mapping[str, str]) -> None:
        """Refuse data that is not what the run began with."""
        before = self.fitted.fingerprint if self.fitted else fingerprint
        if changes := [
            key for key in {**before, **fingerprint} if before.get(key) != fingerprint.get(key)
        ]:
            raise InputError(
                "The data has changed since this run began:",
                *(
                    f"  {key}: was {before.get(key)}, is now {fingerprint.get(key)}"
                    for key in changes
                ),
                "If the original has moved, point to it with --set data.path=FILE. To go on with "
                "new data, start a new run with [warm_start].",
            )

    def held_out(self, count: int) -> int:
        """How many of `count` examples to hold out: at least one, and never all."""
        if not self.holdout:
            return 0
        if count < 2:
            raise RecipeError(
                f"data.holdout: {count} example is too few to split. Set holdout = 0."
            )
        return min(max(round(self.holdout * count), 1), count - 1)

    def divide(self, count: int) -> tuple[np.ndarray | range, np.ndarray | range]:
        """The training and held-out positions among `count` examples, each in order."""
        if self.split == "group":
            raise RecipeError('data.split: "group" needs a table. Use "random" or "order".')
        kept = count - self.held_out(count)
        if self.split == "order" or kept == count:
            return range(kept), range(kept, count)
        held = permute(np.arange(count), count, self.split_seed) >= kept
        return np.flatnonzero(~held), np.flatnonzero(held)

    def dataset(self, kind: "DataKind", source: Source, fitted: Fitted) -> Dataset:
        """`source` to train on, less its held-out part or with `eval_path` as `kind` reads it."""
        if self.eval_path:
            return Dataset(source, kind.read(self.eval_path, fitted), fitted)
        train, held = self.divide(len(source))
        return Dataset(Subset(source, train), Subset(source, held) if len(held) else None, fitted)


class DataKind(Protocol):
    """A built-in kind of data, or a plug-in source in its wrapper."""

    def open(self, request: Request) -> Dataset:
        """Fit, encode and split."""

    def read(self, path: str, fitted: Fitted) -> Source:
        """All the labelled examples of another file, encoded as the run's own were."""
