"""One checkpoint folder: its manifest, and whether its files are what the manifest says."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.errors import RunError
from trainer.core.engine.host import files
from trainer.core.engine.storage import migrate
from trainer.core.engine.storage.formats import FORMAT, SEAL, check_format, seal_of, sealed
from trainer.core.engine.storage.store import Store

MANIFEST = "checkpoint.json"
FROZEN = "frozen"


class DamagedError(RunError):
    """A checkpoint's files are not the ones that were written."""

    def __init__(self, folder: Store, fault: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {fault}.")
        self.fault = fault


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest has been read and found intact."""

    folder: Store
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def arrays(self) -> dict[str, dict[str, Any]]:
        """The shape and dtype of each stored array."""
        return self.manifest["arrays"]

    @property
    def progress(self) -> dict[str, Any]:
        """The fields of the loop's Progress."""
        return migrate.progress(self.manifest)

    @property
    def frozen(self) -> "Checkpoint | None":
        """Those of its arrays that never change, which the run stores once for all checkpoints."""
        if not (stored := self.manifest.get(FROZEN)):
            return None
        forms = {name: self.arrays[name] for name in stored["names"]}
        folder = self.folder.parent.parent / FROZEN / str(stored["step"])
        return Checkpoint(folder, stored | {"arrays": forms})

    @classmethod
    def open(cls, folder: Store, byte_for_byte: bool = True) -> "Checkpoint":
        """Without `byte_for_byte`, which is slow, a change of white space goes unnoticed."""
        try:
            content = (folder / MANIFEST).get()
            manifest = json.loads(content)
            seal = manifest.pop(SEAL, None)
            version = manifest["format"]
        except OSError as error:
            raise DamagedError(
                folder, f"{MANIFEST} cannot be read ({files.reason(error)})"
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(folder, f"{MANIFEST} has changed") from None
        # One flipped bit can make our format's number look like a later one.
        ours = range(1, FORMAT + 1) if isinstance(version, int) else ()
        flipped = [number for number in ours if (version ^ number).bit_count() == 1]
        if not any(seal == seal_of(manifest | {"format": number}) for number in flipped):
            check_format(folder, version)
        if seal != seal_of(manifest) or (byte_for_byte and content != sealed(manifest).encode()):
            raise DamagedError(folder, f"{MANIFEST} has changed")
        if folder.name != str(manifest["step"]):
            raise DamagedError(folder, f"it holds step {manifest['step']}")
        return cls(folder, manifest)

    def amended(self, progress: dict[str, Any], history: dict[str, Any]) -> "Checkpoint":
        """The same arrays, with a later account of the run at their step."""
        return Checkpoint(
            self.folder,
            self.manifest | {"format": FORMAT, "progress": progress, "history": history},
        )

    def write_manifest(self, scratch: Store | None = None) -> None:
        (self.folder / MANIFEST).put(sealed(self.manifest), scratch)

    def fetch(self, name: str) -> Path:
        """Where one of its files can be read. One that comes from a bucket is checked first."""
        if self.folder.is_remote:
            self._check(name, hashes=True)
        return (self.folder / name).local()

    def _check(self, name: str, hashes: bool) -> None:
        expected = self.manifest["files"][name]
        try:
            if (size := (self.folder / name).status().size) != expected["bytes"]:
                raise DamagedError(self.folder, f"{name} has {size} of {expected['bytes']} bytes")
            if hashes and (self.folder / name).sha256() != expected["sha256"]:
                raise DamagedError(self.folder, f"{name} has changed")
        except OSError as error:
            fault = f"{name} cannot be read ({files.reason(error)})"
            raise DamagedError(self.folder, fault) from None

    def verify(self, hashes: bool = True) -> "Checkpoint":
        """This checkpoint, if every file is as it was written. Orbax would not notice otherwise."""
        for name in self.manifest["files"]:
            self._check(name, hashes)
        if frozen := self.frozen:
            try:
                frozen.verify(hashes)
            except DamagedError as error:
                raise DamagedError(self.folder, f"in {frozen.folder}, {error.fault}") from None
        return self


def hash_files(folder: Store) -> dict[str, dict[str, Any]]:
    def entry(name: str) -> tuple[str, dict[str, Any]]:
        return name, {"bytes": (folder / name).status().size, "sha256": (folder / name).sha256()}

    with ThreadPoolExecutor(4) as pool:
        return dict(pool.map(entry, folder.files()))
