"""Where an export came from: its run's `id`, its `step` and which `weights` it holds."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError
from trainer.core.engine.host import files, notices
from trainer.core.engine.host.tensors import metadata_of

# A folder has it in this file. A safetensors or ONNX file has it in its own metadata.
ORIGIN = "trainer.json"


def is_export(path: Path) -> bool:
    return path.is_file() or (path / ORIGIN).is_file()


def write_origin(folder: Path, origin: Mapping[str, str]) -> None:
    files.write_text(folder / ORIGIN, json.dumps(origin, indent=1) + "\n")


def read_origin(path: Path) -> dict[str, Any]:
    """A file that names no origin has that of the exported folder which it is in."""
    found = _metadata(path) if path.is_file() else {}
    file = (path.parent if path.is_file() else path) / ORIGIN
    try:
        if not found.keys() & {"step", "weights"} and file.is_file():
            found = dict(json.loads(file.read_bytes()))
        step = int(found["step"]) if "step" in found else None
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: its origin cannot be read ({files.reason(error)}).") from None
    if not found.keys() & {"step", "weights"}:
        raise InputError(f"{path} is neither a run nor one of trainer's exports.")
    return {"export": path, "id": None, "weights": None, **found, "step": step}


def _metadata(file: Path) -> dict[str, str]:
    if file.suffix.lower() == ".safetensors":
        found = metadata_of(file)
    elif file.suffix.lower() == ".onnx":
        onnx = notices.import_extra("onnx", "Reading an ONNX file", "trainer[export]")
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load(file, load_external_data=False)
        except (OSError, DecodeError) as error:
            raise InputError(f"{file}: cannot be read as ONNX: {files.reason(error)}.") from None
        found = {each.key: each.value for each in model.metadata_props}
    else:
        return {}
    return {key: found[key] for key in ("id", "step", "weights") if key in found}
