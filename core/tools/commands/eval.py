"""`eval`: a checkpoint's metrics on its held-out data or on another file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config.errors import InputError, RecipeError, TrainerError, listing
from trainer.config.overrides import Overrides, parse_overrides
from trainer.config.places import absolute
from trainer.config.recipe import in_recipe, read_recipe
from trainer.config.secrets import check_expanded
from trainer.core.engine.assembly.settings import start_jax
from trainer.core.engine.data.unseen import shares_seen
from trainer.core.engine.devices import cluster, machine
from trainer.core.engine.devices.memory import memory_may_run_out
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.evaluation.scorer import Scorer
from trainer.core.engine.host import notices
from trainer.core.engine.inference.scoring import chosen_state, scorer_of
from trainer.core.engine.inference.trained import data_kind
from trainer.core.engine.protocols.data import HasColumns
from trainer.core.engine.restoring.ancestry import lineage_of_run
from trainer.core.engine.restoring.state import state_at
from trainer.core.engine.runs.building import build
from trainer.core.engine.runs.outcome import Outcome
from trainer.core.engine.storage.media import write_media
from trainer.core.engine.storage.outputs import check_unread
from trainer.core.engine.storage.store import Store
from trainer.core.engine.storage.stored import Step, StoredRun

_SPLIT_KEYS = ("data.holdout", "data.split", "data.split_seed")


def evaluate_run(
    path: Path,
    data: str | None = None,
    weights: str | None = None,
    step: Step = None,
    set: Overrides | None = None,
    media: Path | None = None,
    blends: Sequence[float] = (),
) -> dict[str, Any]:
    """The scores or, for several `blends`, `rows` of them."""
    run = StoredRun.open(path, set)
    resplit = [key for key in run.overrides if key in _SPLIT_KEYS]
    if resplit and data is None:
        raise InputError(
            f"--set {resplit[0]}: another split would score rows that the run trained on. "
            "Name a file to score with --data."
        )
    if media and blends[1:]:
        raise InputError("--media: it takes what one set of weights shows. Give one --blend.")
    if media:
        check_unread(media, flag="--media")
    machine.configure(run.recipe.devices, trains=False)
    run.report_changes()
    name = weights or run.recipe.eval.weights

    with in_recipe(run.source), memory_may_run_out():
        # The scorer is built before the weights are read, as a live run may retire them meanwhile.
        if not (scorer := scorer_of(run, run.step_of(step), data)):
            raise InputError(
                f"{run.folder.path} held no data out. Name a file to score with --data."
            )
        rows = []
        for blend in blends or (None,):
            read = partial(chosen_state, replace(run, blend=blend), name, scorer)
            state = run.folder.read(run.choose(step), read)
            metrics, shown = scorer(state, Stop())
            rows.append(metrics if blend is None else {"blend": blend, **metrics})
            step = int(state.step)  # A live run may go on meanwhile.
            del state
    _keep(shown, media, path, data)
    scores = {"rows": rows} if rows[1:] else rows[0]
    return {"step": step, "weights": name, **scores, **_overlap(run, scorer, data, name)}


def evaluate_start(source: Path, overrides: Overrides | None, media: Path | None) -> dict[str, Any]:
    """The scores of the weights that a recipe starts from. No run is made."""
    recipe = read_recipe(source, parse_overrides(overrides))
    start_jax(recipe)
    with in_recipe(source), memory_may_run_out():
        check_expanded(recipe.as_dict())
        run = build(recipe, None)
        if not run.scorer:
            raise RecipeError("eval.sets: there is none, and no data is held out to score.")
        state = state_at(run, None).for_evaluation(run.settings.evaluated, {})
        metrics, shown = run.scorer(state, Stop())
    _keep(shown, media, source)
    return {"step": 0, "weights": run.settings.evaluated, **metrics}


def _keep(shown: dict[str, Any], media: Path | None, *read: Path | str | None) -> None:
    if media:
        for key, value in shown.items():
            file = media / f"{key}.{'txt' if isinstance(value, str) else 'png'}"
            check_unread(file, *read, flag="--media")
        write_media(Store(media), shown)
    elif shown:
        notices.say(f"To keep the images and text ({listing(shown)}), add --media FOLDER.")


def _overlap(run: StoredRun, scorer: Scorer, data: str | None, weights: str) -> dict[str, float]:
    """The shares of the scored examples that were `trained_on`, and that have `twins` there."""
    if not (scorer.data.heldout and run.stored_recipe.data):
        return {}
    lineage = lineage_of_run(run, [str(absolute(data))] if data else [])
    shares = shares_seen(scorer.data.heldout, lineage)
    if data and shares["trained_on"]:
        notices.say(
            f"{shares['trained_on']:.1%} of {data} is training data, so this is no held-out score."
        )
    elif run.names_a_file(weights) and not shares["trained_on"]:
        notices.say(f"There is no telling whether {weights} was trained on these examples.")
        del shares["trained_on"]
    elif data and not lineage.is_complete:
        notices.say(f"There is no telling whether the run was trained on any of {data}.")
        return {}
    return {name: share for name, share in shares.items() if data or share}


def closing_scores(ended: Outcome) -> dict[str, Any] | None:
    """For a table's run that has ended, the checkpoint that will be used and how it scores."""
    run = StoredRun.open(ended.dir)
    data = run.recipe.as_dict().get("data", {})
    is_over = ended.status in ("finished", "early_stopped") and cluster.is_alone()
    if not (is_over and (data.get("holdout") or data.get("eval_path"))):
        return None
    if not isinstance(data_kind(run), HasColumns):
        return None
    is_clean = bool(data.get("validation")) or not run.recipe.eval.metric
    try:
        return evaluate_run(ended.dir) | {"is_clean": is_clean}
    except TrainerError as error:  # The run itself is whole, so this is no failure of it.
        notices.say(f"There is no closing score: {error}")
        return None
