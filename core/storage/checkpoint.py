"""One checkpoint folder: its manifest, and whether its files are what the manifest says."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, RunError
from trainer.core.host import files

FORMAT = 1
MANIFEST = "checkpoint.json"


class DamagedError(RunError):
    """A checkpoint's files are not the ones that were written."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {fault}.")
        self.fault = fault


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose manifest has been read and found intact."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def arrays(self) -> dict[str, dict[str, Any]]:
        """The shape and dtype of each stored array."""
        return self.manifest["arrays"]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        try:
            content = (folder / MANIFEST).read_bytes()
            manifest = json.loads(content)
            seal, version = manifest.pop("sha256", None), manifest["format"]
        except OSError as error:
            raise DamagedError(
                folder, f"{MANIFEST} cannot be read ({files.reason(error)})"
            ) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(folder, f"{MANIFEST} has changed") from None
        # One flipped bit can make our format's number look like a later one.
        flipped = isinstance(version, int) and (version ^ FORMAT).bit_count() == 1
        if not (flipped and seal == _seal(manifest | {"format": FORMAT})):
            check_format(folder, version)
        if content != manifest_text(manifest).encode():
            raise DamagedError(folder, f"{MANIFEST} has changed")
        if folder.name != str(manifest["step"]):
            raise DamagedError(folder, f"it holds step {manifest['step']}")
        return cls(folder, manifest)

    def verify(self) -> "Checkpoint":
        """This checkpoint, if every file is as it was written. Orbax would not notice otherwise."""
        for name, expected in self.manifest["files"].items():
            try:
                size = (self.folder / name).stat().st_size
                if size != expected["bytes"]:
                    raise DamagedError(
                        self.folder, f"{name} has {size} of {expected['bytes']} bytes"
                    )
                if files.sha256(self.folder / name) != expected["sha256"]:
                    raise DamagedError(self.folder, f"{name} has changed")
            except OSError as error:
                fault = f"{name} cannot be read ({files.reason(error)})"
                raise DamagedError(self.folder, fault) from None
        return self


def check_format(path: Path, version: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this trainer reads up to format {FORMAT}. "
            "Open it with a newer trainer."
        )


def hash_files(folder: Path) -> dict[str, dict[str, Any]]:
    return {
        path.relative_to(folder).as_posix(): {
            "bytes": path.stat().st_size,
            "sha256": files.sha256(path),
        }
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


def manifest_text(manifest: dict[str, Any]) -> str:
    """The manifest with a hash of itself, so that it can be replaced in one atomic write."""
    return json.dumps(manifest | {"sha256": _seal(manifest)}, indent=1) + "\n"


def _seal(manifest: dict[str, Any]) -> str:
    return files.sha256_text(json.dumps(manifest))
