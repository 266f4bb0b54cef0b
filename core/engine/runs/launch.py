"""The one launch, for `run`, `resume` and `sweep`: build the run, open its folder, and train."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from trainer.config.errors import TrainerError
from trainer.config.places import as_url
from trainer.config.recipe import in_recipe
from trainer.config.schema import Recipe
from trainer.config.secrets import check_expanded
from trainer.core.built_in import PARTS, built_in
from trainer.core.engine.assembly.amending import amended, with_device_count
from trainer.core.engine.assembly.resolve import resolve
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.assembly.settings import settings_of, start_jax, timeout_of
from trainer.core.engine.data import cache
from trainer.core.engine.devices import cluster
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.restoring.state import Initialization, read_initialization
from trainer.core.engine.runs.building import build, checked
from trainer.core.engine.runs.coupling import check_microbatches
from trainer.core.engine.runs.outcome import Controls, Outcome, outcome, with_diagnostics
from trainer.core.engine.runs.provenance import this_launch
from trainer.core.engine.runs.recording import check_plugins_can_be_copied, record_new
from trainer.core.engine.runs.resuming import Resumption
from trainer.core.engine.runs.sizing import check_space
from trainer.core.engine.runs.training import OpenRun, train
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.undoing import complete_rewind


def launch(
    given: Recipe,
    source: Path,
    folder: RunFolder,
    controls: Controls,
    stored: StoredRun | None = None,
) -> Outcome:
    """Train the recipe that was read from `source` in `folder`. A refusal changes nothing.

    With `stored`, go on from where that stands: in its own folder, or in another as a fork.
    """
    with open_run(given, source, folder, controls, stored) as opened:
        if isinstance(opened, Outcome):
            return opened
        run = opened.run
        cause, divergences = train({0: opened}, run.programs.compile_stepper, run.feed)
        if divergences:
            raise divergences[0]
        if not cluster.is_alone():  # The others are about to read the folder.
            cluster.by_leader(folder.store.flush)
        ended = outcome(folder, run.settings, opened.progress, cause)
        return with_diagnostics(ended, folder, opened.progress, run.learner)


@contextmanager
def open_run(
    given: Recipe,
    source: Path,
    folder: RunFolder,
    controls: Controls,
    stored: StoredRun | None,
    built: Run | None = None,
) -> Iterator[OpenRun | Outcome]:
    """The run, with its folder held meanwhile, or its outcome if it has nothing left to do.

    A fused sweep has `built` its runs already.
    """
    in_place = stored is not None and stored.folder is folder
    if not in_place:
        folder.check_unused()
    with in_recipe(source):
        recipe = amended(stored, given, controls.anew) if stored else given
    threads = start_jax(recipe, stored)
    cluster.join(controls.membership, timeout_of(recipe))
    folder.verify_hashes |= cluster.is_alone()

    with ExitStack() as held, in_recipe(source):
        # Find where it starts, and build it. All that can be refused is refused here.
        start: Checkpoint | Initialization
        if stored is None:
            resumption = None
            progress = Progress()
            run, start = new_run(recipe, built)
        else:
            if in_place:
                cluster.by_leader(lambda: held.enter_context(folder.store.locked()))
                cluster.by_leader(partial(complete_rewind, folder))
            resumption = Resumption(stored, folder, controls.stop_at, held)
            recipe = with_device_count(recipe, stored)
            if ended := resumption.outcome_if_unchanged(recipe):
                if settings_of(recipe, ended.steps).is_tracked:  # It may have fallen behind.
                    _track(resolve(recipe).recipe, folder, held)
                yield ended
                return
            run, start = resumption.build_run(recipe, built)
            progress = resumption.progress

        if isinstance(start, Initialization) and start.is_scored:
            progress.pending = {"step": 0}

        # Then the leader makes the folder, or takes it back to that start.
        def write_folder() -> None:
            check_space(run, folder)
            if not in_place:
                held.enter_context(folder.store.locked())
            launches = list(stored.metadata.launches) if stored else []
            launches.append(
                this_launch(recipe, source, progress.step, run.layout.hardware.is_fused)
            )
            metadata = run.metadata | {"threads": threads, "launches": launches}
            if isinstance(start, Initialization):
                metadata["start"] = start.start(run, progress.step)
            is_same = stored and in_place and not _is_copy(stored)
            metadata["id"] = stored.metadata.id if stored and is_same else secrets.token_hex(8)
            metadata["home"] = None if folder.store.is_remote else str(folder.path.resolve())
            if resumption:
                resumption.write_folder(run, given, metadata)
            else:
                record_new(folder, run, given, metadata)
            folder.store.flush()

        cluster.by_leader(write_folder)
        ended = resumption.outcome_under(run) if resumption else None
        if run.settings.is_tracked:
            _track(run.recipe, folder, held)
        yield ended or OpenRun(run, folder, start, progress, controls)


def _is_copy(stored: StoredRun) -> bool:
    """Whether the same run is also still where it last trained, so that the two may part ways."""
    if (home := stored.metadata.home) and not as_url(home):
        with suppress(TrainerError, OSError):
            is_there = RunFolder(Path(home)).read_metadata().id == stored.metadata.id
            return is_there and (
                stored.folder.store.is_remote or not stored.folder.path.samefile(home)
            )
    return False


def _track(recipe: Recipe, folder: RunFolder, held: ExitStack) -> None:
    if cluster.is_leader():
        held.enter_context(built_in("tracker", "follow")(recipe, folder))


@cache.trimming_afterwards()
def new_run(recipe: Recipe, built: Run | None = None) -> tuple[Run, Initialization]:
    """A run that has passed every check, and the weights that it loads. Nothing is written."""
    check_expanded(recipe.as_dict())
    run = built or checked(build(recipe, None))
    check_microbatches(run)
    check_plugins_can_be_copied(run)
    start = read_initialization(run)
    for kit in PARTS["proof"]:
        built_in("proof", kit)(run, lambda: start.weights.get("model", {}))
    return run, start
