"""A run's programs, traced from shapes alone: its initialization, its steps and its evaluation."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.assembly.feed import Feed
from trainer.core.engine.assembly.settings import Settings
from trainer.core.engine.compile.lowering import lowered
from trainer.core.engine.compile.options import compile_for, compile_steps
from trainer.core.engine.compile.strides import (
    DynamicLoop,
    FixedScan,
    Shapes,
    SingleStepper,
    Step,
    Stepper,
)
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.evaluation.scorer import Scorer
from trainer.core.engine.learner import schedule_free
from trainer.core.engine.learner.forward import ModelAndTask, Scores
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.spec import Batch

_LONGEST_STRIDE = 100


class Programs:
    """Nothing is traced or compiled until it is asked for, but for the state's shapes.

    Attributes:
        init: From a seed and the weights that are loaded to a new state.
        shapes: The state's shapes, dtypes and shardings.
        compile_other: Compiles a program other than the steps.
    """

    def __init__(
        self, learner: Learner, layout: Layout, settings: Settings, feed: Feed, scorer: Scorer
    ) -> None:
        self._learner = learner
        self._layout = layout
        self._settings = settings
        self._feed = feed
        self._scorer = scorer
        self.init = jax.jit(learner.init)  # Finding its shapes and running it share one trace.
        shapes = self.init.eval_shape(np.uint32(0), {})
        self.shardings = layout.of_state(shapes)
        self.shapes: TrainState = jax.tree.map(
            lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
            shapes,
            self.shardings,
        )
        self.compile_other: Callable[[jax.stages.Traced], Any] = lambda traced: compile_for(
            lowered(traced, layout.hardware), layout.hardware.platform
        )

    @cached_property
    def eval_weights(self) -> Callable[[TrainState], Weights]:
        """Those that replace a state's own in evaluation."""
        return schedule_free.eval_weights(self._learner, self._feed.sample)

    @cached_property
    def steps(self) -> DynamicLoop | FixedScan:
        """The traced steps, ready to compile."""
        replicated = self._layout.replicated
        shapes = Shapes(self.shapes, self._feed.shapes, self._feed.capacity, replicated)
        return self.trace_steps(self._learner.step, shapes)

    def trace_steps(self, step: Step, shapes: Shapes) -> DynamicLoop | FixedScan:
        hardware = self._layout.hardware
        if hardware.platform != "gpu":
            return DynamicLoop(step, shapes, hardware)
        settings = self._settings
        quiet = 0 if settings.deterministic else settings.cadence.log_every - 1
        return FixedScan(step, shapes, min(quiet, shapes.capacity, _LONGEST_STRIDE))

    def compile_stepper(self) -> Stepper:
        return SingleStepper(self.steps.compiled(self.compile))

    def share(self, compile: Callable[[jax.stages.Traced], Any]) -> None:
        """Have its initialization and evaluation compiled by something that other runs use too."""
        self.compile_other = compile
        if self._scorer.evaluator:
            self._scorer.evaluator.compile = compile

    def lower_scoring(self, model_and_task: ModelAndTask) -> jax.stages.Lowered:
        """The evaluation of one batch, from shapes alone."""
        settings = self._settings
        data = self._scorer.data
        source = data.heldout or data.train
        assert source is not None
        batch = source[np.arange(min(settings.eval_batch_size, len(source)))]

        def scores(state: TrainState, batch: Batch) -> Scores:
            return model_and_task.score(
                state.for_evaluation(settings.evaluated, {}), batch, jnp.int32(0)
            )

        return jax.jit(scores).lower(self.shapes, batch)

    def trace_evaluations(self) -> list[jax.stages.Traced]:
        """The evaluation of a whole held-out batch, and of the last one if that is shorter."""
        evaluator = self._scorer.evaluator
        weights = self._settings.evaluated
        if evaluator is None:
            return []

        def scores(state: TrainState, batch: Batch, index: jax.Array) -> Scores:
            return evaluator.scoring(state.for_evaluation(weights, {}), batch, index)

        return [
            jax.jit(scores, keep_unused=True).trace(self.shapes, batch, np.int32(0))
            for batch in evaluator.batch_shapes()
        ]

    def compile(self, program: jax.stages.Lowered) -> jax.stages.Compiled:
        learner = self._learner
        tables = [self.shapes.params[name] for name in learner.optimizer.partly_updated]
        if self._layout.hardware.native:  # Its kernels take the float32 tables.
            tables = [table for table in tables if table.dtype != jnp.float32]
        return compile_steps(program, learner.platform, by_rows=bool(tables))
