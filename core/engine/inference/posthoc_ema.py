"""A power average of any width, as it would have stood at a run's last snapshot."""

import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.learner import power
from trainer.core.engine.parameters.names import select
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.snapshots import snapshots_in
from trainer.core.engine.storage.stored import StoredRun

TOLERANCE = 0.05  # Of the fit's relative error.


class Averages:
    """A run's snapshots, up to the checkpoint that its path may name.

    Attributes:
        step: That of the last snapshot.
        tracked: The widths of the targets that have a snapshot at that step.
    """

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        targets = run.recipe.targets
        widths = {name: target.width for name, target in targets.items() if target.width}
        found = [s for s in snapshots_in(run.folder.snapshots) if s.target in widths]
        self._snapshots = [s for s in found if run.pinned is None or s.step <= run.pinned]
        if not self._snapshots:
            raise InputError(
                f'{run.folder.path} has no snapshots. They come from targets with kind = "power" '
                "and snapshot_every; two, of widths 0.05 and 0.1, serve well."
            )
        self._profiles = [power.Profile(s.step, widths[s.target]) for s in self._snapshots]
        self.step = self._snapshots[-1].step
        self._last = {widths[s.target]: s for s in self._snapshots if s.step == self.step}
        self.tracked = sorted(self._last)
        self._averaged: set[str] = set()
        self._names: list[str] = []

    def describe(self, network: Network) -> None:
        """Learn which arrays the targets average. Running statistics are never combined."""
        parameters = network.parameters
        targets = self._run.recipe.targets
        learnable = {p.name for p in parameters if p.learnable}
        chosen = [
            select(parameters, targets[name].include or [""], name)
            - select(parameters, targets[name].exclude, name)
            for name in {snapshot.target for snapshot in self._snapshots}
        ]
        if any(names & learnable != chosen[0] & learnable for names in chosen):
            raise InputError(
                "The power targets average different parameters, so they cannot be combined."
            )
        self._averaged = chosen[0] & learnable
        self._names = [p.name for p in parameters]

    def fit(self, width: float) -> tuple[np.ndarray, float]:
        return power.fit(self._profiles, power.Profile(self.step, width))

    def rebuild(self, width: float) -> HostWeights:
        """All the model's arrays. The snapshots are read one array at a time.

        Those that are not averaged come from the last snapshot of the nearest width.
        """
        weights = dict(self._last[min(self._last, key=lambda w: abs(w - width))].arrays())
        summed = self._averaged & set(weights)
        for name in summed:
            weights[name] = np.zeros(weights[name].shape, np.float32)
        for snapshot, share in zip(self._snapshots, self.fit(width)[0], strict=True):
            for name, array in snapshot.arrays(summed):
                array *= np.float32(share)
                weights[name] += array
        frozen = [f"model/{name}" for name in self._names if name not in weights]
        still = self._run.folder.read("latest", lambda c: arrays.read(c, frozen)) if frozen else {}
        return weights | {name.removeprefix("model/"): array for name, array in still.items()}
