"""The examples that were used by the runs that a run's weights, or its teachers', come from."""

from collections.abc import Sequence
from contextlib import suppress

from trainer.config.errors import InputError, TrainerError
from trainer.config.places import absolute
from trainer.config.schema import Recipe
from trainer.core.engine.assembly.resolve import open_data, resolve_components
from trainer.core.engine.data.hashing import merged
from trainer.core.engine.data.unseen import lineage_of
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.lineage import Lineage
from trainer.core.engine.storage.stored import StoredRun, is_run


def ancestors_of(recipe: Recipe) -> Lineage:
    """Those of its warm start and its teachers. A file of weights does not say what it has seen."""
    paths = [target.path for target in recipe.targets.values()]
    if recipe.warm_start:
        paths.append(recipe.warm_start.path)
    runs = [StoredRun.open(path) for path in paths if path and is_run(path)]
    return merged(*(lineage_of_run(run, files_of(recipe)) for run in runs))


def files_of(recipe: Recipe) -> list[str]:
    data = recipe.as_dict().get("data", {})
    paths = [data.get("path"), data.get("eval_path"), *(s.path for s in recipe.eval.sets or ())]
    return [path for path in paths if path]


def lineage_of_run(run: StoredRun, files: Sequence[str] = ()) -> Lineage:
    """As the run recorded it or, failing that, from its data and its ancestors' where they are.

    Data that has moved may be among these `files`.
    """
    if run.stored_recipe.data is None:
        return Lineage()
    if recorded := run.lineage("whole"):
        return recorded
    own = Lineage(is_complete=False)
    with suppress(TrainerError), notices.hushed():
        own = _own_lineage(run, files)
        parent = run.metadata.parent
        if not parent:
            return merged(own, ancestors_of(run.stored_recipe))
        if absolute(parent.dir) != absolute(run.folder.path):  # Else it took its parent's name.
            return merged(own, lineage_of_run(StoredRun.open(parent.dir), files))
    return Lineage(own.trained, is_complete=False)


def _own_lineage(run: StoredRun, files: Sequence[str]) -> Lineage:
    """Opening a file fails unless it has the fingerprint that the run stored."""
    for moved in [{}, *({"data.path": file} for file in files)]:
        with suppress(InputError):
            resolved = resolve_components(run.recipe.with_values(moved))
            return lineage_of(open_data(resolved, run.data_schema)[1])
    return Lineage(is_complete=False)
