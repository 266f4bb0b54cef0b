"""`sweep`: one ordinary run for each setting of a grid or a search, and each seed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax

from trainer.config.errors import InputError, listing
from trainer.config.grid import MAX_TRIALS, Span
from trainer.config.places import user_path
from trainer.core.engine.assembly.run import Run
from trainer.core.engine.assembly.settings import start_jax
from trainer.core.engine.devices import machine
from trainer.core.engine.devices.launchers import Membership
from trainer.core.engine.host import notices
from trainer.core.engine.runs.building import build
from trainer.core.engine.runs.launch import new_run
from trainer.core.engine.runs.outcome import Controls
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.tools.sweeps.comparability import differences, meaning_of
from trainer.core.tools.sweeps.grouping import group
from trainer.core.tools.sweeps.ranking import compare_runs, winner_of
from trainer.core.tools.sweeps.scores import Ranking, find_runs
from trainer.core.tools.sweeps.search import Pruner, Search, Study
from trainer.core.tools.sweeps.trials import Sweep, Trial
from trainer.core.tools.sweeps.worker import Signalled, Work, Worker

_FUSED_ROUND = 8  # The settings that a fused search draws at once.


def run_sweep(
    sweep: Sweep,
    given: Sequence[tuple[str, list[Any] | Span]],
    controls: Controls,
    fuse: bool = False,
    count: int | None = None,
    prune: bool = False,
) -> dict[str, Any]:
    """Run what has not ended, and compare all. The result has `signal` if one stopped it."""
    axes: dict[str, Any] = dict(given)
    sweep = replace(sweep, is_fused=fuse, folder=user_path(sweep.folder))
    _check_request(sweep, given, count)
    trials = _extremes(sweep, axes) if count else sweep.grid(axes)
    first = next((trial for trial in trials if trial.folder.exists), trials[0])
    if fuse:
        machine.one_device_a_core(sweep.cores.get_json() if sweep.cores.exists() else None)
    start_jax(first.recipe, first.run)
    _check(sweep, trials, traces=bool(count) or not fuse)
    with sweep.about(first):
        run = build(first.recipe, first.run)
    ranking = _ranking(run, prune)
    if count:
        _check_comparable(sweep, trials, ranking)
    study = Study(ranking, axes, sweep.seeds) if count or prune else None
    search = Search(sweep, axes, count, study) if count and study else None
    if study:
        study.trials = trials
        controls = replace(controls, should_prune=Pruner(study).should_prune) if prune else controls

    @cache
    def work_of(number: int) -> Sequence[Work]:
        some = rounds()[number]
        for trial in some if search else ():
            sweep.check_unchanged(trial)
        if not fuse or all(trial.ending for trial in some):
            return some
        groups = group(sweep, some)
        if jax.default_backend() == "cpu" and not sweep.cores.exists():
            with sweep.claim(["cores"]) as is_ours:
                if is_ours:
                    sweep.cores.put_json(jax.device_count())
        return groups

    def rounds() -> list[list[Trial]]:
        return search.rounds() if search else [trials]

    # Under srun or mpirun, each process is a worker of its own.
    controls = replace(controls, membership=Membership(processes=1))
    try:
        Worker(sweep, controls, ranking, count * sweep.seeds if count else len(trials)).work(
            lambda: [work for number in range(len(rounds())) for work in work_of(number)],
            lambda: bool(search and search.draw(_FUSED_ROUND if fuse else 1)),
        )
    except Signalled as stopped:
        return {"dir": sweep.folder, "signal": stopped.args[0], "rows": []}
    runs = find_runs([e.folder.path for each in rounds() for e in each if e.folder.exists])
    comparison = compare_runs(runs)
    return {"dir": sweep.folder, **comparison, "winner": winner_of(runs, comparison)}


def _check_request(sweep: Sweep, given: Sequence[tuple[str, Any]], count: int | None) -> None:
    keys = [key for key, _ in given]
    if len(set(keys)) < len(keys):
        raise InputError("--grid: a key is given twice. List all its values in one --grid.")
    if "run.seed" in keys and sweep.seeds > 1:
        raise InputError("--seeds and --grid run.seed both choose seeds. Use one of them.")
    if count and not (keys and count * sweep.seeds <= MAX_TRIALS):
        raise InputError(
            f"--search: it needs a --grid to draw from, and at most {MAX_TRIALS:,} trials."
        )
    for key in (key for key, axis in given if isinstance(axis, Span) and not count):
        raise InputError(
            f"--grid {key}: a range has no list of values. Add --search N to draw N of them."
        )
    if RunFolder(sweep.folder).exists:
        raise InputError(f"{sweep.folder} is a run. A sweep needs a folder of its own.")


def _extremes(sweep: Sweep, axes: dict[str, Any]) -> list[Trial]:
    """Trials at each end of a range and each value of a list, to be checked though not trained."""
    values = {key: [a.low, a.high] if isinstance(a, Span) else a for key, a in axes.items()}
    longest = max(map(len, values.values()))
    return [
        sweep.at({k: v[min(i, len(v) - 1)] for k, v in values.items()})[0] for i in range(longest)
    ]


def _check(sweep: Sweep, trials: list[Trial], traces: bool) -> None:
    """Hold each trial that has begun to its recipe, and trace each other setting once."""
    traced = set()
    for trial in trials:
        sweep.check_unchanged(trial)
        setting = str(trial.written.with_values({"run.seed": 0}))
        if traces and not trial.folder.exists and setting not in traced:
            traced.add(setting)
            with sweep.about(trial):
                new_run(trial.written)


def _check_comparable(sweep: Sweep, trials: list[Trial], ranking: Ranking) -> None:
    """A search would otherwise go for whatever makes the test easiest."""
    meanings = []
    for trial in trials:
        with sweep.about(trial), notices.hushed():
            run = build(trial.written, None)
        sets = run.metadata["eval_sets"]
        meaning = meaning_of(ranking.metric, run.recipe, run.data.schema, sets)
        meanings.append(meaning | {"eval.metric": _ranking(run, prunes=False)})
    if unlike := differences(meanings):
        raise InputError(
            f"--search: {ranking.metric} would not compare between the trials, as they differ in "
            f"{listing(unlike)}. Keep that fixed, or choose another eval.metric."
        )


def _ranking(run: Run, prunes: bool) -> Ranking:
    settings = run.recipe.eval
    loss = f"{run.learner.objectives[0].prefix}loss"
    is_scored = run.data.heldout is not None
    if prunes and not (settings.every and (is_scored or settings.metric)):
        raise InputError(
            "--prune: it goes by evaluations, so it needs held-out data and eval.every."
        )
    if settings.metric:
        return Ranking(f"eval/{settings.metric}", settings.mode or "min", best=True)
    return Ranking(f"{'eval' if is_scored else 'train'}/{loss}")
