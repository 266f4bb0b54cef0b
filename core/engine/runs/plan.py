"""An experiment with its step traced: what a run would be, before anything is written."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from trainer.config.errors import RecipeError, RunError, listing
from trainer.config.recipe import recipe_text
from trainer.config.schema import Recipe
from trainer.core.engine.assembly.ancestry import ancestors_of
from trainer.core.engine.assembly.experiment import Experiment, Past, assemble
from trainer.core.engine.assembly.first_weights import (
    first_weights,
    inherited_encoder,
    left_random,
    training_too,
    with_teachers,
)
from trainer.core.engine.assembly.resolve import resolve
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
from trainer.core.engine.devices import memory
from trainer.core.engine.devices.peaks import peak_of
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.devices.utilization import Speeds, operations
from trainer.core.engine.host import notices
from trainer.core.engine.learner.forward import ModelAndTask, Scores
from trainer.core.engine.learner.state import TrainState, from_leaves, overwritten, to_leaves
from trainer.core.engine.loop.evaluation import Scorer
from trainer.core.engine.loop.feed import Feed
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.model import HostWeights
from trainer.core.engine.protocols.spec import Batch
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.metadata import versions
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.writer import check_disk_space

_LONGEST_STRIDE = 100


def build(recipe: Recipe, run: StoredRun | None, layout: Layout | None = None) -> Experiment:
    """Resolve the recipe and build its objects, for a new run or to go on with `run`."""
    recipe_text(recipe.as_dict())  # It must be possible to store it.
    if run:
        metadata = run.metadata
        past = Past(
            run.data_schema, None, metadata.initial_format, metadata.seen, metadata.trained_since
        )
        return assemble(resolve(recipe), past, layout)
    past = Past(inherited=inherited_encoder(recipe), ancestors=ancestors_of(recipe))
    experiment = assemble(resolve(with_teachers(recipe)), past, layout)
    return training_too(experiment, left_random(experiment))


class Plan:
    """An experiment ready to be traced, which is the last check before a folder is made.

    Attributes:
        shapes: The state's shapes, dtypes and shardings.
        is_fused: Whether it is a trial of a fused sweep.
        loads_weights: Whether some of its first weights are not drawn at random.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.is_fused = experiment.layout.hardware.is_fused
        self.loads_weights = False
        self._loaded: dict[str, HostWeights] | None = None
        self._rest: Callable[[], Weights] = dict
        settings = experiment.settings
        learner = experiment.learner
        layout = experiment.layout
        self.feed = Feed(
            experiment.data, settings.batch_size, settings.order, layout, 1, experiment.offset
        )
        if experiment.data.workers:
            notices.import_extra("grain", "data.workers")
        self.scorer = Scorer(
            learner.model_and_task,
            experiment.data,
            experiment.hooks,
            settings.eval_batch_size,
            layout,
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
            lowered(traced, layout.hardware), layout.hardware.platform
        )
        if settings.metric and not learner.model_and_task.task.promises(experiment.own_metric):
            self._check_metric(experiment.own_metric)

    @cached_property
    def steps(self) -> DynamicLoop | FixedScan:
        """The traced steps, ready to compile."""
        replicated = self.experiment.layout.replicated
        shapes = Shapes(self.shapes, self.feed.shapes, self.feed.capacity, replicated)
        return self.trace_steps(self.experiment.learner.step, shapes)

    def trace_steps(self, step: Step, shapes: Shapes) -> DynamicLoop | FixedScan:
        hardware = self.experiment.layout.hardware
        if hardware.platform != "gpu":
            return DynamicLoop(step, shapes, hardware)
        settings = self.experiment.settings
        quiet = 0 if settings.deterministic else settings.cadence.log_every - 1
        return FixedScan(step, shapes, min(quiet, shapes.capacity, _LONGEST_STRIDE))

    def compile_stepper(self) -> Stepper:
        return SingleStepper(self.steps.compiled(self.compile))

    def share_programs(self, compile: Callable[[jax.stages.Traced], Any]) -> None:
        """Have its initialization and evaluation compiled by something that other plans use too."""
        self.compile_other = compile
        if self.scorer.evaluator:
            self.scorer.evaluator.compile = compile

    def lower_scoring(self, model_and_task: ModelAndTask) -> jax.stages.Lowered:
        """The evaluation of one batch, from shapes alone."""
        settings = self.experiment.settings
        data = self.experiment.data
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
        evaluator = self.scorer.evaluator
        weights = self.experiment.settings.evaluated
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
        model_and_task = self.experiment.learner.model_and_task
        if not self.experiment.hooks:  # What those return is known only once they have run.
            task = model_and_task.task
            known = dict.fromkeys(filter(task.promises, task.modes))
            known |= self.lower_scoring(model_and_task).out_info.sums
            if metric not in known:
                raise RecipeError(
                    f"eval.metric: this task has no {metric!r}. It has: {listing(known)}."
                )
        if self.experiment.settings.goal is None:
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
        tables = [self.shapes.params[name] for name in learner.optimizer.partly_updated]
        if self.experiment.layout.hardware.native:  # Its kernels take the float32 tables.
            tables = [table for table in tables if table.dtype != jnp.float32]
        return compile_steps(program, learner.platform, by_rows=bool(tables))

    @property
    def frozen(self) -> list[str]:
        """The stored names of the frozen parameters, and of the targets that never move."""
        names = [f"model/{name}" for name in self.experiment.frozen]
        for name, target in self.experiment.learner.targets.items():
            names += [f"targets/{name}/{each}" for each in target.names if target.every is None]
        leaves = to_leaves(self.shapes)
        return [name for name in names if leaves[name].size]

    def speeds(self) -> Speeds:
        experiment = self.experiment
        devices = self.experiment.layout.devices
        examples = experiment.settings.batch_size
        peak = None if self.is_fused else peak_of(devices[0].device_kind)
        tokens = experiment.learner.model_and_task.task.tokens_per_example
        return Speeds(
            examples,
            tokens and tokens * examples,
            peak and operations(self.steps.traced.jaxpr) / (peak * len(devices)),
            [device for device in devices if device.process_index == jax.process_index()],
        )

    def check_space(self, folder: RunFolder) -> None:
        """Refuse a state that cannot fit in memory or on the disk."""
        needed = memory.device_bytes(self.shapes)
        available = memory.memory_of(self.experiment.layout.devices[0])
        if available and needed > available:
            raise RunError(
                f"Out of memory: the weights, optimizer state and targets need "
                f"{notices.size_text(needed)} on each device, which has "
                f"{notices.size_text(available)}. "
                'Use devices.sharding = "fsdp" on more devices, fewer targets, a leaner optimizer '
                "such as adafactor, or a smaller model."
            )
        settings = self.experiment.settings
        sizes = {name: a.size * a.dtype.itemsize for name, a in to_leaves(self.shapes).items()}
        once = sum(sizes[name] for name in self.frozen)
        for_good = self.experiment.steps // (settings.retention.every or 2**31)
        copies = settings.retention.last + 1 + bool(settings.metric) + for_good
        check_disk_space(folder, sum(sizes.values()) - once, copies, once)

    def read_first_weights(self) -> None:
        self._loaded = first_weights(self.experiment)
        self.loads_weights = bool(self._loaded)

    def carry(self, weights: dict[str, HostWeights], rest: Callable[[], Weights]) -> None:
        """Start from these weights, and from the `rest` of an earlier state by its stored names."""
        self._loaded = weights
        self._rest = rest
        self.loads_weights = True

    def first_state(self, start: Checkpoint | None, stop: Stop) -> TrainState:
        """The state of a checkpoint, or a new one with the first weights, which are then let go."""
        if start:
            return self._restored(start)
        if self._loaded is None:
            self.read_first_weights()
        loaded = self.experiment.layout.place_weights(self._loaded)
        self._loaded = None
        return self._initialized(loaded, self._rest(), stop)

    def random_state(self) -> TrainState:
        """A state to try the run on, with no weights loaded."""
        return self._initialized({}, {}, Stop())

    def _initialized(self, loaded: dict[str, Weights], rest: Weights, stop: Stop) -> TrainState:
        given = np.uint32(self.experiment.settings.seed), loaded, rest
        init = jax.jit(self._made_from, donate_argnums=(1, 2), out_shardings=self._shardings)
        with warnings.catch_warnings():  # An array that has grown cannot be written in place.
            warnings.filterwarnings("ignore", "Some donated buffers")
            return stop.abandonable(partial(self.compile_other, init.trace(*given)))(*given)

    def _made_from(self, seed: jax.Array, loaded: dict[str, Weights], rest: Weights) -> TrainState:
        state = self._init(seed, loaded)
        return from_leaves(overwritten(to_leaves(state), rest), state)

    def _restored(self, start: Checkpoint) -> TrainState:
        """A run that has only now begun to skip spikes has yet to learn what is usual."""
        wanted = to_leaves(self.shapes)
        leaves = arrays.restore(start, {n: like for n, like in wanted.items() if n in start.arrays})
        if len(leaves) < len(wanted):
            learner = self.experiment.learner
            init = partial(learner.guard.init, learner.loss_names)
            blank = jax.jit(init, out_shardings=self._shardings.guard)
            leaves = to_leaves(self.shapes._replace(guard=blank())) | leaves
        return from_leaves(leaves, self.shapes)
