"""Scoring weights on held-out data: every example once, whatever the batch size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from trainer.core.engine.compile.options import compile_for
from trainer.core.engine.data.sources import ArraySource, Subset
from trainer.core.engine.devices import cluster
from trainer.core.engine.devices.sharding import Layout
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.evaluation.goal import MOST_EXAMPLES, Estimate, smoothed
from trainer.core.engine.evaluation.hooks import run_hooks
from trainer.core.engine.learner.forward import ModelAndTask, Scores
from trainer.core.engine.learner.metrics import plain
from trainer.core.engine.learner.state import EvalState
from trainer.core.engine.learner.task import FullTask
from trainer.core.engine.parameters.tables import overlay
from trainer.core.engine.protocols import checks
from trainer.core.engine.protocols.data import Arrays, Dataset, Source
from trainer.core.engine.protocols.hook import Image
from trainer.core.engine.protocols.scores import Subject
from trainer.core.engine.protocols.spec import Batch
from trainer.core.engine.protocols.task import Metrics


class Scorer:
    """A whole evaluation, in training or afterwards: the task on held-out data, then the hooks."""

    def __init__(
        self,
        model_and_task: ModelAndTask,
        data: Dataset,
        hooks: Sequence[Callable[..., object]],
        batch_size: int,
        layout: Layout,
        is_pretrained: bool = False,
    ) -> None:
        self._batch_size = batch_size
        self._is_pretrained = is_pretrained
        self._mappers: dict[Callable[..., jax.Array], Evaluator] = {}
        self.model_and_task = model_and_task
        self.layout = layout
        self.hooks = hooks
        self.data = data
        source = data.heldout or next(iter(data.sets.values()), None)
        self.evaluator = Evaluator(model_and_task, source, batch_size, layout) if source else None

    def __bool__(self) -> bool:
        """Whether there is anything to evaluate."""
        return bool(self.data.is_scored or self.hooks)

    def __call__(
        self, state: EvalState, stop: Stop, also: Sequence[str] = ()
    ) -> tuple[Metrics, dict[str, Image | str]]:
        """The metrics, those of the weights `also` under their names, and the hooks' media."""
        metrics = self.score(state, stop)
        for name in also:
            other = overlay(state.weights, state.targets.get(name, {}))
            metrics |= _under(name, self.score(state._replace(chosen=other), stop))
        shown = {name: value for name, value in metrics.items() if isinstance(value, Image | str)}
        metrics = {name: value for name, value in metrics.items() if name not in shown}
        if not self.hooks:
            return metrics, shown
        stop.check()
        numbers, media = run_hooks(self.hooks, self.model_and_task, state, self.data, metrics)
        return metrics | numbers, shown | media

    def score(self, state: EvalState, stop: Stop) -> Metrics:
        """The task's metrics on the held-out data, and by name on its parts and on other sets."""
        metrics = self._by_task(state, stop)
        for name, questions in self.data.questions.items():
            stop.check()
            model = self.model_and_task.network.bind(state.chosen, jax.random.key(0), batched=True)
            subject = Subject(model, partial(self._map, state, stop), self._is_pretrained)
            scores = questions.score(subject)
            metrics |= _under(name, cluster.by_leader(scores.copy))  # All must agree on the best.
        return metrics

    def _map(
        self, state: EvalState, stop: Stop, function: Callable[..., jax.Array], arrays: Arrays
    ) -> np.ndarray:
        """Rows repeat to fill the last batch, so that there is one size to compile."""
        source = ArraySource(arrays)
        count = len(source)
        size = min(self._batch_size, count)
        whole = Subset(source, np.arange(count + -count % size) % count)
        if function not in self._mappers:
            own = SimpleNamespace(
                batched=True, evaluate=lambda *given: ({}, {"": function(*given)})
            )
            mapping = replace(self.model_and_task, task=FullTask(own, {}))
            self._mappers[function] = Evaluator(mapping, whole, size, self.layout)
        batches = self._mappers[function].scores(state, whole, stop)
        return np.concatenate([scores.kept[""] for _, scores in batches])[:count]

    def _by_task(self, state: EvalState, stop: Stop) -> Metrics:
        data = self.data
        if (evaluator := self.evaluator) is None:
            return {}
        named = {
            n: evaluator.scores(state, s, stop) for n, s in {**data.parts, **data.sets}.items()
        }
        if data.parts:
            metrics = evaluator.summarize([each for name in data.parts for each in named[name]])
        else:
            metrics = evaluator(state, stop) if data.heldout else {}
        for name, scores in named.items():
            metrics |= _under(name, evaluator.summarize(scores))
        return metrics


def _under(name: str, metrics: Metrics) -> Metrics:
    return {f"{name}/{key}": value for key, value in metrics.items()}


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
        self._compiled: dict[object, Callable[..., Any]] = {}

    def __call__(self, state: EvalState, stop: Stop) -> Metrics:
        return self.summarize(self.scores(state, self._source, stop))

    def scores(self, state: EvalState, source: Source, stop: Stop) -> list[tuple[int, Scores]]:
        """The length and the scores of each batch. Raises Interrupted if told to stop."""
        found = []
        for index, start in enumerate(range(0, len(source), self._batch_size)):
            stop.check()
            rows = np.arange(start, min(start + self._batch_size, len(source)))
            found.append((len(rows), self.score(state, rows, index, stop, source)))
            checks.raise_failure(found[-1][1].checks, "In evaluation")
        return found

    def summarize(self, batches: list[tuple[int, Scores]]) -> Metrics:
        """The task's metrics and the number of `examples`."""
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        kept = defaultdict(list)
        for _, scores in batches:
            for name, pair in scores.sums.items():
                sums[name] += pair
            for name, array in scores.kept.items():
                kept[name].append(array)
        means = {name: float(t / w) if w else float("nan") for name, (t, w) in sums.items()}
        whole = {name: np.concatenate(parts) for name, parts in kept.items()}
        examples = sum(length for length, _ in batches)
        metrics = {"examples": examples, **self._task.summarize(means, whole)}
        metrics = {name: jax.tree.map(plain, value) for name, value in metrics.items()}
        for name, value in metrics.items() if examples <= MOST_EXAMPLES else ():
            each = [scores.examples[name] for _, scores in batches if name in scores.examples]
            if isinstance(value, float) and len(each) == len(batches) > 0:
                totals, weights = np.concatenate(each, axis=1)
                if name == "loss" and self._task.label == "classes":
                    totals = smoothed(totals, weights)
                metrics[name] = Estimate.of(value, totals, weights)
        return metrics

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

    def score(
        self,
        state: EvalState,
        rows: np.ndarray,
        index: int,
        stop: Stop,
        source: Source | None = None,
    ) -> Scores:
        """These examples as one batch, whose random numbers `index` picks."""
        arrays = (source or self._source)[rows[self._layout.share(len(rows))]]
        arguments = state, self._layout.place(arrays, 0, len(rows)), np.int32(index)
        dtypes = [array.dtype for array in state.chosen.values()]  # An average's are float32.
        form = (len(rows), *dtypes, *((n, a.shape, a.dtype) for n, a in arrays.items()))
        if form not in self._compiled:
            self._compiled[form] = stop.abandonable(
                partial(self.compile, self.scoring.trace(*arguments))
            )
        return jax.device_get(self._compiled[form](*arguments))
