"""What a recipe says of how a run is carried out, as against what it learns."""

import math
from dataclasses import dataclass

from trainer.config import schema
from trainer.core.engine.assembly.cadence import Cadence
from trainer.core.engine.devices import machine
from trainer.core.engine.evaluation.goal import Goal
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.writer import Retention

REACH = 128  # No rewind skips a step that lies further back.


@dataclass(frozen=True)
class Settings:
    """The launch and the loop read these, and never the recipe.

    Attributes:
        order: The seed of the examples' order, if they are shuffled.
        finds_microbatches: Whether their number is still to be found, as the fewest that fit.
        per_microbatch: Whether the user means a micro-batch to count as a batch of its own.
        evaluated: "model", or the target whose weights are evaluated.
        also: Others that are scored in each evaluation.
        goal: None unless the `metric` has a mode.
        timeout: The seconds to wait for other processes.
        skip_steps: The first and the last step of each stretch that is not trained on.
    """

    seed: int
    order: int | None
    batch_size: int
    finds_microbatches: bool
    per_microbatch: bool
    precision: str
    deterministic: bool
    eval_batch_size: int
    evaluated: str
    also: list[str]
    metric: str | None
    goal: Goal | None
    cadence: Cadence
    retention: Retention
    max_seconds: float
    timeout: float
    tensorboard: bool
    is_tracked: bool
    on_spike: str
    skip_steps: list[list[int]]


def settings_of(recipe: schema.Recipe, steps: int, evaluates: bool = True) -> Settings:
    run = recipe.run
    metric = recipe.eval.metric
    mode = recipe.eval.mode
    reach = REACH if run.on_spike == "rewind" else None
    return Settings(
        seed=run.seed,
        order=run.seed if recipe.data and recipe.data.shuffle else None,
        batch_size=run.batch_size,
        finds_microbatches=run.microbatches == "auto",
        per_microbatch=bool(run.per_microbatch),
        precision=run.precision,
        deterministic=recipe.devices.deterministic,
        eval_batch_size=recipe.eval.batch_size or run.batch_size // run.microbatch_count,
        evaluated=recipe.eval.weights,
        also=recipe.also_scored,
        metric=metric,
        goal=Goal(metric, mode, recipe.eval.patience) if metric and mode else None,
        cadence=_cadence(recipe, steps, evaluates),
        retention=Retention(recipe.checkpoint.keep, recipe.checkpoint.keep_every, reach),
        max_seconds=schema.seconds(run.max_time) if run.max_time else math.inf,
        timeout=timeout_of(recipe),
        tensorboard=recipe.log.tensorboard,
        is_tracked=bool(recipe.log.trackers),
        on_spike=run.on_spike,
        skip_steps=run.skip_steps or [],
    )


def _cadence(recipe: schema.Recipe, steps: int, evaluates: bool) -> Cadence:
    every = recipe.checkpoint.every
    targets = recipe.targets.items()
    return Cadence(
        steps=steps,
        log_every=recipe.log.every,
        eval_every=recipe.eval.every if evaluates else None,
        save_every=tuple(p for p in (every, recipe.checkpoint.keep_every) if isinstance(p, int)),
        layers_every=recipe.log.layers,
        snapshot_every={name: t.snapshot_every for name, t in targets if t.snapshot_every},
        save_seconds=schema.seconds(every) if isinstance(every, str) else math.inf,
    )


def timeout_of(recipe: schema.Recipe) -> float:
    return schema.seconds(recipe.devices.timeout)


def start_jax(recipe: schema.Recipe, run: StoredRun | None = None) -> int:
    """Set JAX up, with the threads that `run` had unless the recipe now asks for others."""
    if run and recipe.devices.threads == run.recipe.devices.threads:
        recipe = recipe.with_values({"devices.threads": None})
    return machine.configure(recipe.devices, run.metadata.threads if run else None)
