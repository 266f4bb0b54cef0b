"""The examples that were used by the runs that a run's weights, or its teachers', come from."""

from contextlib import suppress

from trainer.config.errors import TrainerError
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
    return merged(*map(lineage_of_run, runs))


def lineage_of_run(run: StoredRun) -> Lineage:
    """As the run recorded it or, failing that, from its data and its ancestors' where they are."""
    if run.stored_recipe.data is None:
        return Lineage()
    if recorded := run.lineage("whole"):
        return recorded
    own = Lineage(is_complete=False)
    with suppress(TrainerError), notices.hushed():
        own = lineage_of(open_data(resolve_components(run.recipe), run.data_schema)[1])
        parent = run.metadata.parent
        if not parent:
            return merged(own, ancestors_of(run.stored_recipe))
        if absolute(parent.dir) != absolute(run.folder.path):  # Else it took its parent's name.
            return merged(own, lineage_of_run(StoredRun.open(parent.dir)))
    return Lineage(own.trained, is_complete=False)
