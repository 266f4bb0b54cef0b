"""The number of the run folder's format, and JSON that holds a hash of itself."""

import json
from typing import Any

from trainer.config.errors import InputError
from trainer.core.engine.host import files
from trainer.core.engine.storage.store import Store

FORMAT = 4
SEAL = "sha256"


def check_format(path: Store, version: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this trainer reads up to format {FORMAT}. "
            "Open it with a newer trainer."
        )


def seal_of(content: dict[str, Any]) -> str:
    return files.sha256_text(json.dumps(content))


def sealed(content: dict[str, Any]) -> str:
    """The content with its own hash, so that both can be replaced in one atomic write."""
    return json.dumps(content | {SEAL: seal_of(content)}, indent=1) + "\n"
