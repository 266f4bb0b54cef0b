"""snapshots/<target>/<step>.safetensors: a power average as it stood, kept for `trainer ema`."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import safetensors

from trainer.config.errors import InputError, RunError
from trainer.core.engine.host import files
from trainer.core.engine.host.tensors import open_safetensors, write_safetensors
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.storage.store import Store

_UNREADABLE = (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError, InputError)


@dataclass(frozen=True)
class Snapshot:
    """One file, whose own metadata has a hash of each array."""

    file: Store

    @property
    def target(self) -> str:
        return self.file.parent.name

    @property
    def step(self) -> int:
        return int(self.file.name.removesuffix(".safetensors"))

    @classmethod
    def of(cls, snapshots: Store, target: str, step: int) -> "Snapshot":
        return cls(snapshots / target / f"{step}.safetensors")

    def write(self, weights: HostWeights) -> None:
        hashes = {name: self._hash(array) for name, array in weights.items()}
        write_safetensors(self.file.local(), weights, sha256=json.dumps(hashes))

    def arrays(self, names: Collection[str] | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Those with these names, or all, one at a time and each checked."""
        try:
            with safetensors.safe_open(self.file.local(), "numpy") as file:
                hashes = json.loads(file.metadata()["sha256"])
            tensors = open_safetensors(self.file.local())
            for name, digest in hashes.items():
                if names is None or name in names:
                    if self._hash(array := tensors[name].read()) != digest:
                        raise ValueError(f"{name} has changed")
                    yield name, array
        except _UNREADABLE as error:
            raise RunError(
                f"The snapshot {self.file} is damaged ({files.reason(error)})."
            ) from None

    def is_sound(self) -> bool:
        try:
            return all(True for _ in self.arrays())
        except RunError:
            return False

    def _hash(self, array: np.ndarray) -> str:
        digest = hashlib.sha256(f"{self.target} {self.step} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def snapshots_in(snapshots: Store) -> list[Snapshot]:
    names = [name for name in snapshots.files() if re.fullmatch(r"[^/]+/\d+\.safetensors", name)]
    found = [Snapshot(snapshots / name) for name in names]
    return sorted(found, key=lambda snapshot: (snapshot.step, snapshot.target))
