"""Scoring weights on held-out data: every example once, whatever the batch size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from trainer.core.compile.options import compile_for
from trainer.core.devices.sharding import Layout
from trainer.core.devices.stopping import Stop
from trainer.core.learner.forward import ModelAndTask, Scores
from trainer.core.learner.state import EvalState
from trainer.core.loop.hooks import run_hooks
from trainer.core.protocols import checks
from trainer.core.protocols.data import Dataset, Source
from trainer.core.protocols.hook import Image
from trainer.core.protocols.spec import Batch
from trainer.core.protocols.task import Metrics


class Scorer:
    """A whole evaluation, in training or afterwards: the task on held-out data, then the hooks."""

    def __init__(
        self,
        model_and_task: ModelAndTask,
        data: Dataset,
        hooks: Sequence[Callable[..., object]],
        batch_size: int,
        layout: Layout,
    ) -> None:
        self.model_and_task = model_and_task
        self.layout = layout
        self.hooks = hooks
        self._data = data
        self.evaluator = (
            Evaluator(model_and_task, data.heldout, batch_size, layout) if data.heldout else None
        )

    def __bool__(self) -> bool:
        """Whether there is anything to evaluate."""
        return bool(self.evaluator or self.hooks)

    def __call__(self, state: EvalState, stop: Stop) -> tuple[Metrics, dict[str, Image | str]]:
        """The metrics, and the hooks' pictures and text."""
        metrics = self.evaluator(state, stop) if self.evaluator else {}
        if not self.hooks:
            return metrics, {}
        stop.check()
        numbers, media = run_hooks(self.hooks, self.model_and_task, state, self._data, metrics)
        return metrics | numbers, media


class Evaluator:
    """The last batch is scored at its own length, never padded, so any loss is exact on it."""

    def __init__(
        self, model_and_task: ModelAndTask, source: Source, batch_size: int, layout: Layout
    ) -> None:
        self._task = model_and_task.task
        self._source = source
        self._batch_size = batch_size
        self._layout = layout

        def score(state: EvalState, batch: Batch, index: jax.Array) -> Scores:
            return model_and_task.score(state, layout.spread(batch), index)

        self.scoring = jax.jit(score, out_shardings=layout.replicated)
        self.compile: Callable[[jax.stages.Traced], Any] = lambda traced: compile_for(
            traced.lower(), layout.hardware.platform
        )
        self._compiled: dict[int, Callable[..., Any]] = {}

    def __call__(self, eval_state: EvalState, stop: Stop) -> Metrics:
        """The task's metrics and the number of `examples`. Raises Interrupted if told to stop."""
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        kept = defaultdict(list)
        for index, start in enumerate(range(0, len(self._source), self._batch_size)):
            stop.check()
            rows = np.arange(start, min(start + self._batch_size, len(self._source)))
            scores = self.score(eval_state, rows, index, stop)
            checks.raise_failure(scores.checks, "In evaluation")
            for name, pair in scores.sums.items():
                sums[name] += pair
            for name, array in scores.kept.items():
                kept[name].append(array)
        means = {name: float(t / w) if w else float("nan") for name, (t, w) in sums.items()}
        whole = {name: np.concatenate(parts) for name, parts in kept.items()}
        return {"examples": len(self._source), **self._task.summarize(means, whole)}

    def batch_shapes(self) -> list[dict[str, jax.ShapeDtypeStruct]]:
        """Those of a whole batch, and of the last one if that is shorter."""
        count = len(self._source)
        lengths = {min(self._batch_size, count), count % self._batch_size} - {0}
        example = self._source[np.arange(1)]
        return [
            {
                name: jax.ShapeDtypeStruct(
                    (length, *array.shape[1:]), array.dtype, sharding=self._layout.along(0, length)
                )
                for name, array in example.items()
            }
            for length in sorted(lengths, reverse=True)
        ]

    def score(self, eval_state: EvalState, rows: np.ndarray, index: int, stop: Stop) -> Scores:
        """These examples as one batch, whose random numbers `index` picks."""
        arrays = self._source[rows[self._layout.share(len(rows))]]
        arguments = eval_state, self._layout.place(arrays, 0, len(rows)), np.int32(index)
        if len(rows) not in self._compiled:
            self._compiled[len(rows)] = stop.abandonable(
                partial(self.compile, self.scoring.trace(*arguments))
            )
        return jax.device_get(self._compiled[len(rows)](*arguments))
