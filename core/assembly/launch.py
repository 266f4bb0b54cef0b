"""From an experiment to a running loop: trace, compile, and make or restore the state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from trainer.config import schema
from trainer.config.errors import RecipeError, RunError, listing
from trainer.core import cluster, machine, notices
from trainer.core.assembly.experiment import Experiment, eval_batch_size, goal_of
from trainer.core.assembly.stored import versions
from trainer.core.cadence import Cadence
from trainer.core.evaluation import Evaluator
from trainer.core.feed import Feed
from trainer.core.journal import Journal
from trainer.core.loop import Loop
from trainer.core.state import State, from_leaves, to_leaves
from trainer.core.stopping import Stop, in_background
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.history import History
from trainer.core.storage.weights import HostWeights
from trainer.core.storage.writer import CheckpointWriter, Retention, check_room

_LESS_MEMORY = (
    'Raise run.microbatches (the update stays the same), or try run.precision = "bfloat16", '
    'remat = true for gpt, devices.sharding = "fsdp" on several devices, or a smaller model.'
)


class Launch:
    """An experiment whose step has been traced, which is the last check before a folder is made.

    Attributes:
        shapes: The state's shapes, dtypes and shardings.
        program: The traced steps, ready to compile.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        recipe, learner, layout = experiment.recipe, experiment.learner, experiment.layout
        seed = recipe.run.seed if recipe.data and recipe.data.shuffle else None
        self._feed = Feed(experiment.data, recipe.run.batch_size, seed, layout)
        self._init = jax.jit(learner.init)  # Finding its shapes and running it share one trace.
        shapes = self._init.eval_shape(np.uint32(0), {})
        self._shardings = layout.of_state(shapes)
        self.shapes: State = jax.tree.map(
            lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
            shapes,
            self._shardings,
        )
        steps = jax.jit(
            learner.steps, donate_argnums=0, out_shardings=(self._shardings, layout.replicated)
        )
        logged = np.zeros(self._feed.capacity, bool)
        self.program = steps.lower(self.shapes, self._feed.shapes, logged, np.int32(0))
        reported, metric = self.program.out_info[1].metrics, recipe.eval.metric
        if metric and metric not in {*reported, *learner.task.modes}:
            raise RecipeError(
                f"eval.metric: the loss reports no {metric!r}. It reports: {listing(reported)}."
            )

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
        needed, available = (
            device_bytes(self.shapes),
            machine.memory_of(self.experiment.layout.devices[0]),
        )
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
        start: Checkpoint | HostWeights,
        journal: Journal,
        stop: Stop,
        stop_at: int | None,
    ) -> Loop:
        """Compile, and take the state from a checkpoint or make it with these first weights."""
        experiment, recipe = self.experiment, self.experiment.recipe
        compiling = in_background(self.compile)
        if isinstance(start, Checkpoint):
            state = from_leaves(arrays.restore(start, to_leaves(self.shapes)), self.shapes)
        else:
            inputs = np.uint32(recipe.run.seed), experiment.layout.place_weights(start)
            init = jax.jit(self._init, donate_argnums=1, out_shardings=self._shardings)
            state = stop.abandonable(init.lower(*inputs).compile)(*inputs)
        retention = Retention.of(recipe.checkpoint)
        newest = start.step if isinstance(start, Checkpoint) else None
        return Loop(
            learner=experiment.learner,
            advance=stop.abandonable(compiling.result),
            evaluate=self._evaluator(stop),
            feed=self._feed,
            history=History(folder.history if cluster.is_leader() else None),
            checkpoints=CheckpointWriter(folder, retention, self.origin, newest, stop.timeout),
            cadence=_cadence(
                recipe, experiment.steps, stop_at, experiment.data.heldout is not None
            ),
            goal=goal_of(recipe),
            stop=stop,
            state=state,
            journal=journal,
        )

    def _evaluator(self, stop: Stop) -> Any:
        experiment, recipe = self.experiment, self.experiment.recipe
        learner, heldout = experiment.learner, experiment.data.heldout
        if heldout is None:
            return None
        evaluator = Evaluator(
            learner.network, learner.task, heldout, eval_batch_size(recipe), experiment.layout
        )
        return lambda state: evaluator(learner.subject(state, recipe.eval.weights), stop)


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
        if (
            not isinstance(error, MemoryError)
            and "RESOURCE_EXHAUSTED" not in text
            and "Out of memory" not in text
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
