"""An experiment with its step traced: what a run would be, before anything is written."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import RecipeError, RunError, listing
from trainer.core.assembly.experiment import Experiment, eval_batch_size
from trainer.core.compile.options import compile_for, compile_steps
from trainer.core.compile.strides import OneLoop, Strides
from trainer.core.devices import machine
from trainer.core.devices.peaks import peak_of
from trainer.core.devices.stopping import Stop
from trainer.core.devices.utilization import Speeds, operations
from trainer.core.host import notices
from trainer.core.learner.forward import Problem, Scores
from trainer.core.learner.state import TrainState, from_leaves, to_leaves
from trainer.core.loop.feed import Feed
from trainer.core.protocols.model import HostWeights
from trainer.core.protocols.spec import Batch
from trainer.core.runs.scoring import Scorer
from trainer.core.runs.stored import versions
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.folder import RunFolder
from trainer.core.storage.writer import check_room

_LONGEST_STRIDE = 100
_LESS_MEMORY = (
    'Set run.microbatches = "auto" (the update stays the same), or try run.precision = "bfloat16", '
    'model.remat = true for a transformer, devices.sharding = "fsdp" or devices.mesh on several '
    "devices, a lower eval.batch_size, or a smaller model."
)


class Plan:
    """An experiment ready to be traced, which is the last check before a folder is made.

    Attributes:
        shapes: The state's shapes, dtypes and shardings.
        order: The seed of the examples' order, if they are shuffled.
        weights: The first weights that are not drawn at random, for "model" and for teachers.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.weights: dict[str, HostWeights] = {}
        recipe, learner, layout = experiment.recipe, experiment.learner, experiment.layout
        self.order = recipe.run.seed if recipe.data and recipe.data.shuffle else None
        self.feed = Feed(experiment.data, recipe.run.batch_size, self.order, layout)
        if experiment.data.workers:
            notices.import_extra("grain", "data.workers")
        self.scorer = Scorer(
            learner.problem, experiment.data, experiment.hooks, eval_batch_size(recipe), layout
        )
        self._init = jax.jit(learner.init)  # Finding its shapes and running it share one trace.
        shapes = self._init.eval_shape(np.uint32(0), {})
        self._shardings = layout.of_state(shapes)
        self.shapes: TrainState = jax.tree.map(
            lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
            shapes,
            self._shardings,
        )
        self.compile_other: Callable[[jax.stages.Traced], Any] = lambda traced: compile_for(
            traced.lower(), layout.hardware.platform
        )
        if recipe.eval.metric and recipe.eval.metric not in learner.problem.task.modes:
            self._check_metric(recipe.eval.metric)

    @cached_property
    def steps(self) -> OneLoop | Strides:
        """The traced steps, ready to compile."""
        outputs = self._shardings, self.experiment.layout.replicated
        return self.trace_steps(
            self.experiment.learner, self.shapes, self.feed.shapes, self.feed.capacity, outputs
        )

    def trace_steps(
        self, learner: Any, state: TrainState, feed: Any, capacity: int, outputs: Any
    ) -> OneLoop | Strides:
        platform = self.experiment.layout.hardware.platform
        if platform != "gpu":
            return OneLoop(learner, state, feed, capacity, outputs, platform)
        recipe = self.experiment.recipe
        quiet = 0 if recipe.devices.deterministic else recipe.log.every - 1
        return Strides(learner, state, feed, min(quiet, capacity, _LONGEST_STRIDE), outputs)

    def share_programs(self, compile: Callable[[jax.stages.Traced], Any]) -> None:
        """Have its initialization and evaluation compiled by something that other plans use too."""
        self.compile_other = compile
        if self.scorer.evaluator:
            self.scorer.evaluator.compile = compile

    def lower_scoring(self, problem: Problem) -> jax.stages.Lowered:
        """The evaluation of one batch, from shapes alone."""
        recipe, data = self.experiment.recipe, self.experiment.data
        source = data.heldout or data.train
        assert source is not None
        batch = source[np.arange(min(eval_batch_size(recipe), len(source)))]

        def scores(state: TrainState, batch: Batch) -> Scores:
            return problem.score(state.for_evaluation(recipe.eval.weights, {}), batch, jnp.int32(0))

        return jax.jit(scores).lower(self.shapes, batch)

    def trace_evaluations(self) -> list[jax.stages.Traced]:
        """The evaluation of a whole held-out batch, and of the last one if that is shorter."""
        evaluator, weights = self.scorer.evaluator, self.experiment.recipe.eval.weights
        if evaluator is None:
            return []

        def scores(state: TrainState, batch: Batch, index: jax.Array) -> Scores:
            return evaluator.scoring(state.for_evaluation(weights, {}), batch, index)

        return [
            jax.jit(scores, keep_unused=True).trace(self.shapes, batch, np.int32(0))
            for batch in evaluator.batch_shapes()
        ]

    def _check_metric(self, metric: str) -> None:
        """Refuse a metric that the task does not declare, unless it reports it and has a mode."""
        problem, settings = self.experiment.learner.problem, self.experiment.recipe.eval
        if not settings.hooks:  # What those return is known only once they have run.
            known = {**problem.task.modes, **self.lower_scoring(problem).out_info.sums}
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

    def compile(self, program: jax.stages.Lowered) -> jax.stages.Compiled:
        learner = self.experiment.learner
        return compile_steps(program, learner.platform, by_rows=bool(learner.optimizer.tables))

    @property
    def frozen(self) -> list[str]:
        """The stored names of the frozen parameters, and of the targets that never move."""
        names = [f"model/{name}" for name in self.experiment.frozen]
        for name, target in self.experiment.learner.targets.items():
            names += [f"targets/{name}/{each}" for each in target.names if target.every is None]
        leaves = to_leaves(self.shapes)
        return [name for name in names if leaves[name].size]

    def speeds(self, is_fused: bool) -> Speeds:
        experiment, devices = self.experiment, self.experiment.layout.devices
        examples = experiment.recipe.run.batch_size
        peak = None if is_fused else peak_of(devices[0].device_kind)
        tokens = experiment.learner.problem.task.tokens_per_example
        return Speeds(
            examples,
            tokens and tokens * examples,
            peak and operations(self.steps.traced.jaxpr) / (peak * len(devices)),
            [device for device in devices if device.process_index == jax.process_index()],
        )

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
        sizes = {name: a.size * a.dtype.itemsize for name, a in to_leaves(self.shapes).items()}
        once = sum(sizes[name] for name in self.frozen)
        for_good = self.experiment.steps // (recipe.checkpoint.keep_every or 2**31)
        copies = recipe.checkpoint.keep + 1 + bool(recipe.eval.metric) + for_good
        check_room(folder, sum(sizes.values()) - once, copies, once)

    def first_state(self, start: Checkpoint | None, stop: Stop) -> TrainState:
        """The state of a checkpoint, or else a new one with the first weights."""
        if start:
            return from_leaves(arrays.restore(start, to_leaves(self.shapes)), self.shapes)
        seed, layout = np.uint32(self.experiment.recipe.run.seed), self.experiment.layout
        inputs = seed, layout.place_weights(self.weights)
        init = jax.jit(self._init, donate_argnums=1, out_shardings=self._shardings)
        return stop.abandonable(partial(self.compile_other, init.trace(*inputs)))(*inputs)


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
