"""Scoring weights on held-out data: every example once, whatever the batch size."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from trainer.config.errors import RunError
from trainer.core.devices.sharding import Layout
from trainer.core.devices.stopping import Stop
from trainer.core.learner.step import EvalState, Scores, score
from trainer.core.parameters.embedding import NO_STRAY, stray_message
from trainer.core.parameters.network import Network
from trainer.core.protocols.data import Source
from trainer.core.protocols.task import Task


class Evaluator:
    """The last batch is scored at its own length, never padded, so any loss is exact on it."""

    def __init__(
        self, network: Network, task: Task, source: Source, batch_size: int, layout: Layout
    ) -> None:
        self._network, self._task, self._source, self._layout = network, task, source, layout
        self._batch_size = batch_size
        self._score = jax.jit(partial(score, network, task), out_shardings=layout.replicated)
        self._compiled: dict[int, Callable[..., Any]] = {}

    def __call__(self, eval_state: EvalState, stop: Stop) -> dict[str, Any]:
        """The task's metrics and the number of `examples`. Raises Interrupted if told to stop."""
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        kept = defaultdict(list)
        for index, start in enumerate(range(0, len(self._source), self._batch_size)):
            stop.check()
            rows = np.arange(start, min(start + self._batch_size, len(self._source)))
            scores = self.score(eval_state, rows, index, stop)
            report_strays(self._network, scores.strays, "In evaluation")
            for name, pair in scores.sums.items():
                sums[name] += pair
            for name, array in scores.kept.items():
                kept[name].append(array)
        means = {name: float(t / w) if w else float("nan") for name, (t, w) in sums.items()}
        whole = {name: np.concatenate(parts) for name, parts in kept.items()}
        return {"examples": len(self._source), **self._task.summarize(means, whole)}

    def score(self, eval_state: EvalState, rows: np.ndarray, index: int, stop: Stop) -> Scores:
        """These examples as one batch, whose random numbers `index` picks."""
        arrays = self._source[rows[self._layout.share(len(rows))]]
        arguments = eval_state, self._layout.place(arrays, 0, len(rows)), np.int32(index)
        if len(rows) not in self._compiled:
            self._compiled[len(rows)] = stop.abandonable(self._score.lower(*arguments).compile)
        return jax.device_get(self._compiled[len(rows)](*arguments))


def report_strays(network: Network, strays: Mapping[str, Any], where: str) -> None:
    """Raise if a lookup went outside its table."""
    for name, stray in strays.items():
        if stray != NO_STRAY:
            rows = next(p.shape[0] for p in network.parameters if p.name == name)
            raise RunError(f"{where}: {stray_message(name, int(stray), rows)}")
