"""run.json: what a run knows about itself. Writing it is what commits a start or a change."""

import importlib.metadata
import json
import math
import platform
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from trainer import __version__
from trainer.config.errors import RunError
from trainer.config.validation import dotted
from trainer.core.engine.storage import migrate
from trainer.core.engine.storage.formats import SEAL, check_format, seal_of, sealed
from trainer.core.engine.storage.store import Store

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class StoredParameter(_Strict):
    names: list[str]
    shape: list[int]
    dtype: str | None = None


class Earlier(_Strict):
    """The text of the recipe with which the run trained `through` this step."""

    through: int
    recipe: str


class Rewind(_Strict):
    """The spike at `step` made the run skip the steps `first` to `last`.

    Attributes:
        to: The checkpoint that it went back to, or None for its first weights.
        done: Whether all that came after that has been set aside.
    """

    step: int
    first: int
    last: int
    to: int | None
    done: bool = False


class Seen(_Strict):
    """What had been trained on at `step`. The `examples` are those of the run's present data."""

    step: int = 0
    examples: int = 0
    tokens: int = 0


class Parent(_Strict):
    """The run that this one was forked from, and what became of the arrays of its state."""

    dir: str
    step: int
    id: str | None = None
    kept: list[str] = []
    grown: list[str] = []
    made: list[str] = []
    dropped: list[str] = []


class Start(_Strict):
    """The checkpoint of the trained weights that a run began with.

    Attributes:
        loaded: For each weight that was drawn at random, wholly or in part, the shape of the rest.
    """

    step: int
    loaded: dict[str, list[int]]


class Launch(_Strict):
    """One process that trained the run. `ended` stays None if it was killed.

    `commit` is that of the git repository around the recipe, which was `clean` or had changes.
    """

    command: list[str]
    commit: str | None
    clean: bool | None
    step: int
    fused: bool
    started: str
    ended: str | None = None


class Metadata(_Strict):
    """A folder of an earlier format may lack any field that has a default.

    Attributes:
        id: Names the run in its exports and to trackers. A fork has its own.
        threads: The number of XLA's CPU threads.
        counted: The number of its parameters that count.
        home: The local folder in which it last trained, by which a copy knows that it is one.
        plugins: For each copy of a plug-in file, where the original was.
        devices: The recipe's `platform` and `count`, which belong to the machine.
        began: The format in which the run was started.
        recorded_after: Its recipes are in `earlier` only for the steps after this one.
        failed: The error, other than divergence, that ended its last stretch of training.
        pruned: Whether a search stopped it as hopeless.
        recipe: The text of recipe.toml as it was last accepted.
        hashes: The SHA-256 of data.json, of the lineage and of each plug-in file.
        kept: Its `start`, and the steps that an earlier recipe kept for good or as its best.
        scored_after: Evaluations up to this step do not compare with later ones.
        since: The step from which it has trained as its recipe now says. No replay begins earlier.
        seen: Where it stood when a fork last changed its batch or its data.
        eval_sets: The fingerprint of each of [[eval.sets]] that is made of files.
        held_out: A hash that tells two choices of held-out examples from the same data apart.
        given: The text of the recipe as the user gave it, before any default was filled in.
        environment: The hash of each value from there that decides what the run computes.
        trained_since: For each weight whose optimizer state began in a fork, that step.
    """

    format: int
    id: str = ""
    home: str | None = None
    versions: dict[str, str]
    threads: int
    steps: int
    counted: int
    parameters: dict[str, StoredParameter]
    plugins: dict[str, str]
    devices: dict[str, Any]
    has_saved: bool = False
    finished: bool = False
    diverged: str | None = None
    began: int
    has_lazy_targets: bool = True
    recorded_after: int = 0
    failed: str | None = None
    pruned: bool = False
    recipe: str | None = None
    hashes: dict[str, str] = {}
    kept: list[int] = []
    scored_after: int = -1
    earlier: list[Earlier] = []
    since: int = 0
    rewinds: list[Rewind] = []
    launches: list[Launch] = []
    parent: Parent | None = None
    seen: Seen = Seen()
    tokens_per_step: int = 0
    eval_sets: dict[str, str] = {}
    held_out: str | None = None
    given: str | None = None
    environment: dict[str, str] = {}
    trained_since: dict[str, int] = {}
    start: Start | None = None
    is_quantized: bool = False

    @property
    def last_step_to_keep(self) -> float:
        """A rewind that was cut short has disowned the checkpoints after this."""
        if not self.rewinds or self.rewinds[-1].done:
            return math.inf
        return -1 if self.rewinds[-1].to is None else self.rewinds[-1].to


def read_metadata(file: Store) -> tuple[Metadata, bool]:
    """The metadata, and whether it has lost the hash that it was written with."""
    stored = file.get_json()
    seal = stored.pop(SEAL, None) if isinstance(stored, dict) else None
    check_format(file.parent, stored.get("format") if isinstance(stored, dict) else None)
    try:
        metadata = Metadata.model_validate(migrate.metadata(stored))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise RunError(
            f"{file} is damaged ({dotted(error['loc']) or 'all of it'}: {error['msg']}). "
            "Restore it from a backup."
        ) from None
    if seal not in (None, seal_of(stored)):
        raise RunError(
            f"{file} has changed since it was written. Restore it from a backup or, if all that "
            f'it says is right, remove its last entry, "{SEAL}".'
        )
    return metadata, seal is None and migrate.is_sealed(stored)


def write_metadata(file: Store, metadata: Metadata) -> None:
    file.put(sealed(metadata.model_dump()))


def update_metadata(file: Store, changes: dict[str, Any]) -> None:
    """Only these fields are written, so the folder keeps its format until it next trains."""
    metadata = read_metadata(file)[0]
    if any(getattr(metadata, name) != value for name, value in changes.items()):
        stored = {name: value for name, value in file.get_json().items() if name != SEAL}
        stored |= metadata.model_copy(update=changes).model_dump(include=set(changes))
        file.put(sealed(stored) if migrate.is_sealed(stored) else json.dumps(stored, indent=1))


def versions() -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"trainer": __version__, "python": platform.python_version(), **found}
