"""An experiment with its step traced: what a run would be, before anything is written."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config import schema
from trainer.config.errors import RecipeError, RunError, listing
from trainer.core.assembly.experiment import Experiment, eval_batch_size, goal_of
from trainer.core.devices import cluster, machine
from trainer.core.devices.stopping import Stop, in_background
from trainer.core.host import notices
from trainer.core.learner.state import TrainState, from_leaves, to_leaves
from trainer.core.learner.step import Scores, score
from trainer.core.loop.averaged import Averaged
from trainer.core.loop.cadence import Cadence
from trainer.core.loop.evaluation import Evaluator
from trainer.core.loop.feed import Feed
from trainer.core.loop.loop import Loop
from trainer.core.loop.progress import Progress
from trainer.core.parameters.network import Network
from trainer.core.protocols.model import HostWeights
from trainer.core.protocols.spec import Batch
from trainer.core.protocols.task import Task
from trainer.core.runs.coupling import warn_of_coupling
from trainer.core.runs.stored import versions
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import History
from trainer.core.storage.writer import CheckpointWriter, Retention, check_room

_LESS_MEMORY = (
    'Raise run.microbatches (the update stays the same), or try run.precision = "bfloat16", '
    'remat = true for gpt, devices.sharding = "fsdp" on several devices, or a smaller model.'
)


class Plan:
    """An experiment whose step has been traced, which is the last check before a folder is made.

    Attributes:
        shapes: The state's shapes, dtypes and shardings.
        program: The traced steps, ready to compile.
        weights: The first weights that are not drawn at random.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.weights: HostWeights = {}
        recipe, learner, layout = experiment.recipe, experiment.learner, experiment.layout
        seed = recipe.run.seed if recipe.data and recipe.data.shuffle else None
        self._feed = Feed(experiment.data, recipe.run.batch_size, seed, layout)
        heldout, size = experiment.data.heldout, eval_batch_size(recipe)
        self._evaluator = (
            Evaluator(learner.network, learner.task, heldout, size, layout) if heldout else None
        )
        self._init = jax.jit(learner.init)  # Finding its shapes and running it share one trace.
        shapes = self._init.eval_shape(np.uint32(0), {})
        self._shardings = layout.of_state(shapes)
        self.shapes: TrainState = jax.tree.map(
            lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
            shapes,
            self._shardings,
        )
        steps = jax.jit(
            learner.steps, donate_argnums=0, out_shardings=(self._shardings, layout.replicated)
        )
        logged = np.zeros(self._feed.capacity, bool)
        self.program = steps.lower(self.shapes, self._feed.shapes, logged, np.int32(0))
        if recipe.eval.metric and recipe.eval.metric not in learner.task.modes:
            self._check_metric(recipe.eval.metric)

    def lower_scoring(self, network: Network, task: Task) -> jax.stages.Lowered:
        """The evaluation of one batch, from shapes alone."""
        recipe, data = self.experiment.recipe, self.experiment.data
        source = data.heldout or data.train
        assert source is not None
        batch = source[np.arange(min(eval_batch_size(recipe), len(source)))]

        def scores(state: TrainState, batch: Batch) -> Scores:
            chosen = self.experiment.learner.eval_state(state, recipe.eval.weights, {})
            return score(network, task, chosen, batch, jnp.int32(0))

        return jax.jit(scores).lower(self.shapes, batch)

    def _check_metric(self, metric: str) -> None:
        """Refuse a metric that the task does not declare, unless it reports it and has a mode."""
        learner, settings = self.experiment.learner, self.experiment.recipe.eval
        reported = self.lower_scoring(learner.network, learner.task).out_info.sums
        known = {**learner.task.modes, **reported}
        if metric not in known:
            raise RecipeError(
                f"eval.metric: this task has no {metric!r}. It has: {listing(known)}."
            )
        if settings.mode is None:
            raise RecipeError(f'eval.mode: is required for the metric {metric!r}: "min" or "max".')

    @property
    def origin(self) -> dict[str, Any]:
        """What a checkpoint records about the set-up that wrote it."""
        devices = self.experiment.layout.devices
        return {
            "devices": len(devices),
            "device_kind": devices[0].device_kind,
            "versions": versions(),
        }

    def compile(self) -> jax.stages.Compiled:
        device, learner = self.experiment.layout.devices[0], self.experiment.learner
        return machine.compile_steps(self.program, device, by_rows=bool(learner.optimizer.tables))

    def check_space(self, folder: RunFolder) -> None:
        """Refuse a state that cannot fit in memory or on the disk."""
        needed = device_bytes(self.shapes)
        available = machine.memory_of(self.experiment.layout.devices[0])
        if available and needed > available:
            raise RunError(
                f"Out of memory: the weights, optimizer state and targets need "
                f"{notices.size_text(needed)} on each device, which has "
                f"{notices.size_text(available)}. "
                'Use devices.sharding = "fsdp" on more devices, fewer targets, a leaner optimizer '
                "such as adafactor, or a smaller model."
            )
        recipe = self.experiment.recipe
        size = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(self.shapes))
        for_good = self.experiment.steps // (recipe.checkpoint.keep_every or 2**31)
        check_room(folder, size, recipe.checkpoint.keep + 1 + bool(recipe.eval.metric) + for_good)

    def loop(
        self,
        folder: RunFolder,
        start: Checkpoint | None,
        progress: Progress,
        stop: Stop,
        stop_at: int | None,
    ) -> Loop:
        """Compile, and take the state from a checkpoint or make it with the first weights."""
        experiment, recipe = self.experiment, self.experiment.recipe
        compiling = in_background(self.compile)
        if start:
            state = from_leaves(arrays.restore(start, to_leaves(self.shapes)), self.shapes)
        else:
            inputs = np.uint32(recipe.run.seed), experiment.layout.place_weights(self.weights)
            init = jax.jit(self._init, donate_argnums=1, out_shardings=self._shardings)
            state = stop.abandonable(init.lower(*inputs).compile)(*inputs)
        retention, newest = Retention.of(recipe.checkpoint, folder), start.step if start else None

        learner, averaged = experiment.learner, Averaged(experiment.learner, self._feed)
        warn_of_coupling(experiment, learner.eval_state(state, "model", {}), stop)

        def evaluate(state: TrainState) -> dict[str, Any]:
            assert self._evaluator
            return self._evaluator(
                learner.eval_state(state, recipe.eval.weights, averaged(state)), stop
            )

        return Loop(
            learner=learner,
            advance=stop.abandonable(compiling.result),
            averaged=averaged,
            evaluate=evaluate if self._evaluator else None,
            feed=self._feed,
            history=History(folder.history if cluster.is_leader() else None),
            checkpoints=CheckpointWriter(folder, retention, self.origin, newest, stop.timeout),
            cadence=_cadence(recipe, experiment.steps, stop_at, self._evaluator is not None),
            goal=goal_of(recipe),
            stop=stop,
            state=state,
            progress=progress,
        )


def device_bytes(shapes: Any) -> int:
    """The memory that these arrays take on one device."""
    return sum(
        int(np.prod(a.sharding.shard_shape(a.shape), dtype=np.int64)) * a.dtype.itemsize
        for a in jax.tree.leaves(shapes)
    )


@contextmanager
def memory_may_run_out() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
        text = str(error)
        if not (
            isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", text)
        ):
            raise
        raise RunError(
            f"Out of memory ({(text.splitlines() or [''])[0][:160]}). {_LESS_MEMORY}"
        ) from None


def _cadence(recipe: schema.Recipe, steps: int, stop_at: int | None, evaluates: bool) -> Cadence:
    every = recipe.checkpoint.every
    return Cadence(
        steps=steps,
        log_every=recipe.log.every,
        eval_every=recipe.eval.every if evaluates else None,
        save_every=tuple(p for p in (every, recipe.checkpoint.keep_every) if isinstance(p, int)),
        save_seconds=schema.seconds(every) if isinstance(every, str) else float("inf"),
        stop_at=stop_at,
    )
