"""A run against the trained weights that it started from: their scores, and blends of the two."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.parameters import lora, nf4
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.history import read_history
from trainer.core.engine.storage.weights import round_mean


class Change(NamedTuple):
    """A metric at step 0 and at a later one. The `verdict` is "better", "worse" or ""."""

    metric: str
    before: float
    after: float | None
    verdict: str

    @property
    def cells(self) -> list[str]:
        after = "-" if self.after is None else f"{self.after:.4g}"
        return [self.metric, f"{self.before:.4g}", after, self.verdict]


def score_changes(
    folder: RunFolder, step: int, first: Mapping[str, Any] | None = None
) -> list[Change]:
    """For each score of step 0 that was taken in the same way at this step.

    Those are the `first`, as in the loop's Progress. By default they come from its checkpoint.
    """
    if first is None:
        first = folder.open(step).progress.get("before", {}) if step in folder.steps() else {}
    records = read_history(folder.history) if first and step else ()
    scores = next((record for record in records if record["step"] == step), {})
    found = []
    for name, (before, mode) in first.items():
        after = scores.get(f"eval/{name}", before)
        verdict = ""
        if mode and after != before:
            is_better = after is not None and (after > before) == (mode == "max")
            verdict = "better" if is_better else "worse"
        if f"eval/{name}" in scores and (mode or after != before):
            found.append(Change(name, before, after, verdict))
    return found


def blended(
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    trained: HostWeights,
    share: float,
    parameters: list[Parameter],
) -> HostWeights:
    """`start + share * (trained - start)`. What the run drew at random stays as it was trained.

    The `trained` weights are a `checkpoint`'s or, for None, a file's, whose base may be another.
    """
    if not 0 <= share <= 1:
        raise InputError(f"--blend {share}: must be from 0, the start, to 1, the trained weights.")
    if (start := folder.read_metadata().start) is None:
        raise InputError(
            f"--blend: {folder.path} has kept no trained weights that it started from. A run does "
            "if it has model.pretrained or [warm_start]."
        )
    first = folder.verified(start.step)
    has_same_base = checkpoint and first.frozen == checkpoint.frozen
    unchanged = first.frozen.arrays if first.frozen and has_same_base else ()
    names = [name for name in trained if f"model/{name}" not in unchanged]
    stored = arrays.read(first, [f"model/{name}" for name in names])
    before = {name: stored[f"model/{name}"] for name in names}
    before = before if checkpoint else nf4.expanded(before, parameters)
    new = [name for name, shape in start.loaded.items() if not any(shape)]
    blend = trained | lora.blended(before, trained, share, new)
    for name in names:
        is_float = jnp.issubdtype(trained[name].dtype, jnp.floating)
        if is_float and name not in new and not lora.is_adapter(name):
            loaded = tuple(map(slice, start.loaded.get(name, trained[name].shape)))
            blend[name] = trained[name].astype(np.float32)
            was, now = before[name][loaded].astype(np.float32), blend[name][loaded]
            with np.errstate(invalid="ignore"):  # A mask may hold infinities.
                blend[name][loaded] = np.where(was == now, now, (1 - share) * was + share * now)
            blend[name] = round_mean(name, blend[name], trained[name].dtype)
    return blend
