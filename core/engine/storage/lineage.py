"""lineage.safetensors: the examples that a run's ancestors used, and those with its own added."""

import numpy as np
import safetensors.numpy

from trainer.core.engine.protocols.lineage import Lineage
from trainer.core.engine.storage.store import Store


def write_lineage(file: Store, ancestors: Lineage, whole: Lineage) -> None:
    arrays = {
        f"{part}/{role}": np.atleast_1d(hashes)
        for part, lineage in (("ancestors", ancestors), ("whole", whole))
        for role, hashes in vars(lineage).items()
    }
    file.put(safetensors.numpy.save(arrays))


def read_lineage(file: Store, part: str) -> Lineage:
    with safetensors.safe_open(file.local(), "numpy") as stored:
        arrays = {role: stored.get_tensor(f"{part}/{role}") for role in vars(Lineage())}
    return Lineage(is_complete=bool(arrays.pop("is_complete")[0]), **arrays)
