"""A whole evaluation, in training or afterwards: the task on held-out data, and then the hooks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax

from trainer.config.errors import InputError
from trainer.core.assembly import components
from trainer.core.assembly.experiment import build_problem, eval_batch_size
from trainer.core.assembly.resolve import open_data, resolve_components
from trainer.core.devices import machine
from trainer.core.devices.sharding import Layout
from trainer.core.devices.stopping import Stop
from trainer.core.learner.forward import Problem
from trainer.core.learner.state import EvalState, TrainState, from_leaves, to_leaves
from trainer.core.loop.evaluation import Evaluator
from trainer.core.loop.hooks import run_hooks
from trainer.core.protocols.data import Dataset
from trainer.core.protocols.spec import definite
from trainer.core.protocols.task import asked_for
from trainer.core.runs.stored import StoredRun
from trainer.core.storage import arrays
from trainer.core.storage.checkpoint import Checkpoint
from trainer.core.storage.weights import read_copy, read_weights


class Scorer:
    def __init__(
        self,
        problem: Problem,
        data: Dataset,
        hooks: Sequence[Callable[..., Any]],
        batch_size: int,
        layout: Layout,
    ) -> None:
        self.problem, self.layout, self._data, self._hooks = problem, layout, data, hooks
        self.evaluator = (
            Evaluator(problem, data.heldout, batch_size, layout) if data.heldout else None
        )

    def __bool__(self) -> bool:
        """Whether there is anything to evaluate."""
        return bool(self.evaluator or self._hooks)

    def __call__(self, state: EvalState, stop: Stop) -> tuple[dict[str, Any], dict[str, Any]]:
        """The metrics, and the hooks' pictures and text."""
        metrics = self.evaluator(state, stop) if self.evaluator else {}
        if not self._hooks:
            return metrics, {}
        stop.check()
        numbers, media = run_hooks(self._hooks, self.problem, state, self._data, metrics)
        return metrics | numbers, media

    @classmethod
    def of(cls, run: StoredRun, step: int, path: str | None = None) -> "Scorer":
        """For a stored run's model at this step, on its held-out data or the file at `path`."""
        recipe, schema = run.recipe_at(step), run.data_schema
        resolved = resolve_components(recipe)
        if path is not None and not (
            resolved.data and {"path", "source"} & set(resolved.data.arguments)
        ):
            raise InputError(f"--data {path}: this run's data does not come from a file.")
        hooks = [hook.partial for hook in resolved.hooks]
        data, task = Dataset(None, None, schema), None
        if path is None or any("data" in asked_for(hook, 1) for hook in hooks):
            _, data, task = open_data(resolved, schema)
        source = data.fresh or data.heldout
        if path is not None and resolved.data:
            source = components.build_data(resolved.data).read(path, schema)
        task = task or resolved.build_task(schema.spec)
        devices = recipe.devices
        if math.prod((devices.mesh or {}).values()) > jax.device_count():
            devices = devices.model_copy(update={"mesh": None, "rules": None})
        resolved = replace(resolved, recipe=resolved.recipe.model_copy(update={"devices": devices}))
        problem, layout = build_problem(resolved, schema.spec, task, machine.find_layout(devices))
        return cls(problem, replace(data, heldout=source), hooks, eval_batch_size(recipe), layout)

    @cached_property
    def reads_other_weights(self) -> bool:
        """Whether evaluation looks at any weights beside those that are being evaluated."""
        task = self.problem.task
        own = [
            getattr(task.own, name) for name in ("prepare", "evaluate") if hasattr(task.own, name)
        ]
        functions = [*own, *task.losses.values(), *self._hooks]
        return any("targets" in asked_for(f, 0) for f in functions)

    def surroundings(self, checkpoint: Checkpoint, targets: Sequence[str]) -> EvalState:
        """All of a checkpoint that evaluation reads, with no weights chosen yet."""
        carry = jax.eval_shape(lambda: definite(self.problem.task.init(jax.random.key(0))))
        counters: Any = arrays.read(checkpoint, ["step", "key"])
        like = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self.layout.replicated),
            TrainState(counters["step"], counters["key"], {}, {}, {}, {}, carry),
        )
        state = from_leaves(arrays.restore(checkpoint, to_leaves(like)), like).for_evaluation(
            "model", {}
        )
        if not self.reads_other_weights:
            return state
        model, copies = (
            read_weights(checkpoint, "model", []),
            {n: read_copy(checkpoint, n) for n in targets},
        )
        return state._replace(
            weights=self.layout.place_weights(model), targets=self.layout.place_weights(copies)
        )
