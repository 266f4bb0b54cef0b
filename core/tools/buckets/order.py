"""The order in which a bucket follows a run's folder, so that it holds a whole run at all times."""

import json
import re
from collections.abc import Callable, Collection
from pathlib import Path

from trainer.core.engine.storage.checkpoint import MANIFEST

_METADATA = "run.json"
_NOT_URGENT = ("discarded/", "damaged/", "tensorboard/", "profile/")


def step_of(name: str) -> int | None:
    found = re.match(r"checkpoints/(\d+)/", name)
    return int(found[1]) if found else None


def is_manifest(name: str) -> bool:
    return step_of(name) is not None and name.endswith(f"/{MANIFEST}")


def is_bulk(name: str) -> bool:
    """Whether a writer fetches it only if it comes to need it."""
    return "/" in name and not (name.startswith("plugins/") or is_manifest(name))


def needed_steps(names: Collection[str], path_of: Callable[[str], Path]) -> list[int]:
    """The best step and then the latest, which are all that a resume needs."""
    steps = {step_of(name) or 0: name for name in names if is_manifest(name)}
    if not steps:
        return []
    manifest = json.loads(path_of(steps[max(steps)]).read_bytes())
    best = (manifest.get("progress") or manifest["journal"])["best_step"]
    return sorted({best, max(steps)} & steps.keys())


def latest_step(names: Collection[str]) -> int:
    """-1 if there is no checkpoint."""
    return max((step_of(name) or 0 for name in names if is_manifest(name)), default=-1)


def upload_order(names: Collection[str], needed: list[int]) -> list[list[str]]:
    """Stages, each of which must be complete before the next begins."""

    def checkpoint(step: int) -> list[list[str]]:
        own = [name for name in names if step_of(name) == step]
        return [[n for n in own if not is_manifest(n)], [n for n in own if is_manifest(n)]]

    later = [name for name in names if name.startswith(_NOT_URGENT)]
    shared = [n for n in names if step_of(n) is None and n not in (_METADATA, *later)]
    others = {step for name in names if (step := step_of(name)) is not None} - set(needed)
    stages = [
        shared,
        *(stage for step in needed for stage in checkpoint(step)),
        *(stage for step in sorted(others) for stage in checkpoint(step)),
        # It may name any of them, as where a rewind goes.
        [_METADATA] if _METADATA in names else [],
        later,
    ]
    return [stage for stage in stages if stage]


def deletion_order(names: Collection[str]) -> list[list[str]]:
    """A checkpoint ceases to exist with its manifest."""
    first = [name for name in names if is_manifest(name) or name == _METADATA]
    return [stage for stage in (first, sorted(set(names) - set(first))) if stage]
