"""One run: its recipe as objects, before anything is allocated or written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from trainer.config import schema
from trainer.core.engine.assembly.arguments import Bound
from trainer.core.engine.assembly.feed import Feed
from trainer.core.engine.assembly.programs import Programs
from trainer.core.engine.assembly.resolve import mode_of, own_name
from trainer.core.engine.assembly.settings import Settings, settings_of
from trainer.core.engine.data.hashing import hashes_of
from trainer.core.engine.data.inputs import content_of
from trainer.core.engine.data.sources import origins_of
from trainer.core.engine.devices.peaks import peak_of
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.devices.utilization import Speeds, operations
from trainer.core.engine.evaluation.scorer import Scorer
from trainer.core.engine.host import files
from trainer.core.engine.learner.curves import Curve
from trainer.core.engine.learner.state import to_leaves
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.learner.task import FullTask
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.protocols.data import DataSchema, Dataset, Inherited, Source
from trainer.core.engine.protocols.lineage import Lineage
from trainer.core.engine.storage.metadata import Seen, versions


@dataclass(frozen=True)
class Past:
    """What a run has from before this launch.

    Attributes:
        schema: That which the data must still fit, if the run goes on with the data that it had.
        inherited: Otherwise, the encoder that its first weights were trained with.
        has_lazy_targets: Whether its averages of tables that are trained by rows are kept lazily.
        trained_since: For each weight whose optimizer state began in a fork, that step.
        ancestors: With new data, the examples that its weights and its teachers' have used.
    """

    schema: DataSchema | None = None
    inherited: Inherited | None = None
    has_lazy_targets: bool = True
    seen: Seen = field(default_factory=Seen)
    trained_since: Mapping[str, int] = field(default_factory=dict)
    ancestors: Lineage = field(default_factory=Lineage)


@dataclass(frozen=True)
class Run:
    """A run that is ready to compile.

    Attributes:
        recipe: The resolved recipe, with every default filled in.
        frozen: The parameters that are never trained.
        counted: The number of parameters, as `count-params` gives it.
    """

    recipe: schema.Recipe
    model: Bound
    data: Dataset
    learner: Learner
    layout: Layout
    steps: int
    frozen: set[str]
    counted: int
    hooks: list[Callable[..., Any]]
    logger: Callable[..., Any] | None
    curves: Mapping[str, Curve]
    past: Past

    @property
    def tokens_per_step(self) -> int:
        return (self.task.tokens_per_example or 0) * self.recipe.run.batch_size

    @property
    def offset(self) -> int:
        """How many examples further on it stands in its data than its steps alone would say."""
        return self.past.seen.examples - self.past.seen.step * self.recipe.run.batch_size

    def settings_at(self, step: int) -> dict[str, float]:
        """For the log: this step's scheduled values, and the tokens so far."""
        values = {curve.key: curve.at(step - 1) for curve in self.curves.values()}
        if self.tokens_per_step:
            seen = self.past.seen
            values["tokens"] = seen.tokens + (step - seen.step) * self.tokens_per_step
        return values

    @property
    def own_metric(self) -> str:
        return own_name(self.recipe.eval.metric or "", self.recipe, self.data)

    def mode_of(self, metric: str) -> str | None:
        """Whether its "min" or "max" is best, if that is known."""
        if metric == self.recipe.eval.metric:
            return self.recipe.eval.mode
        return mode_of(metric, self.recipe, self.data, self.task)

    @property
    def network(self) -> Network:
        return self.learner.model_and_task.network

    @property
    def task(self) -> FullTask:
        return self.learner.model_and_task.task

    @cached_property
    def feed(self) -> Feed:
        settings = self.settings
        return Feed(self.data, settings.batch_size, settings.order, self.layout, 1, self.offset)

    @cached_property
    def scorer(self) -> Scorer:
        size = self.settings.eval_batch_size
        model = self.learner.model_and_task
        return Scorer(model, self.data, self.hooks, size, self.layout, self.recipe.is_pretrained)

    @cached_property
    def programs(self) -> Programs:
        return Programs(self.learner, self.layout, self.settings, self.feed, self.scorer)

    @cached_property
    def settings(self) -> Settings:
        evaluates = bool(self.data.is_scored or self.hooks)
        settings = settings_of(self.recipe, self.steps, evaluates)
        rollouts = self.learner.rollouts
        period = rollouts.updates if rollouts.is_on_host else None
        return replace(settings, cadence=replace(settings.cadence, collect_every=period))

    def with_microbatches(self, count: int) -> "Run":
        recipe = self.recipe.with_values({"run.microbatches": count})
        return replace(self, recipe=recipe, learner=replace(self.learner, microbatches=count))

    @property
    def origin(self) -> dict[str, Any]:
        """What a checkpoint records about the set-up that wrote it."""
        devices = self.layout.devices
        return {
            "devices": len(devices),
            "device_kind": devices[0].device_kind,
            "versions": versions(),
        }

    @property
    def frozen_arrays(self) -> list[str]:
        """The stored names of the frozen parameters, and of the targets that never move."""
        names = [f"model/{name}" for name in self.frozen]
        for name, target in self.learner.targets.items():
            names += [f"targets/{name}/{each}" for each in target.names if target.every is None]
        leaves = to_leaves(self.programs.shapes)
        return [name for name in names if leaves[name].size]

    @property
    def base(self) -> list[str]:
        """The frozen parameters, if they are loaded, and so do not depend on the seed."""
        is_loaded = self.recipe.is_pretrained or self.recipe.warm_start
        stored = self.frozen_arrays if is_loaded else ()
        return [name.removeprefix("model/") for name in stored if name.startswith("model/")]

    def speeds(self) -> Speeds:
        devices = self.layout.devices
        examples = self.settings.batch_size
        peak = None if self.layout.hardware.is_fused else peak_of(devices[0].device_kind)
        tokens = self.task.tokens_per_example
        return Speeds(
            examples,
            tokens and tokens * examples,
            peak and operations(self.programs.steps.traced.jaxpr) / (peak * len(devices)),
            [device for device in devices if device.process_index == jax.process_index()],
        )

    @property
    def metadata(self) -> dict[str, Any]:
        """What a run folder records, so that some commands need not run the model's code."""
        learnable = [p for p in self.network.parameters if p.learnable]
        parameters = {
            p.name: {"names": list(p.names), "shape": list(p.shape), "dtype": p.dtype.name}
            for p in learnable
        }
        paths = {each.name: each.path for each in self.recipe.eval.sets or ()}
        return {
            "steps": self.steps,
            "counted": self.counted,
            "is_quantized": self.network.is_quantized,
            "parameters": parameters,
            "has_lazy_targets": self.past.has_lazy_targets,
            "seen": self.past.seen,
            "trained_since": dict(self.past.trained_since),
            "tokens_per_step": self.tokens_per_step,
            "held_out": _places_of(self.data.heldout),
            "eval_sets": {name: content_of(path) for name, path in paths.items()},
        }


def _places_of(source: Source | None) -> str | None:
    """A hash of where in the user's data some of these examples stand, and of their number."""
    if not source:
        return None
    sample = np.linspace(0, len(source) - 1, min(len(source), 64)).astype(int)
    places = [origin.position for each in origins_of(source, sample) for origin in each]
    return files.sha256_text(str([len(hashes_of(source).values), places]))[:12]
