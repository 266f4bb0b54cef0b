"""layers.jsonl: the statistics of each parameter, and what they say about its layer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from statistics import median

import jax

from trainer.config.errors import listing
from trainer.core.engine.learner import probe
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.loop.progress import Record, finite_or_none
from trainer.core.engine.protocols.spec import Batch, PyTree

_WAKING = 10  # A layer behind one that starts at zero has no gradient in the first steps.


class Probe:
    """Measures the step that follows a state, from the first batch of a feed."""

    def __init__(self, learner: Learner, compile: Callable[[jax.stages.Traced], PyTree]) -> None:
        self._learner = learner
        self._compile = compile
        self._program: Callable[..., PyTree] | None = None
        self._order: list[str] = []

    def __call__(self, state: TrainState, feed: Batch) -> tuple[dict[str, float], list[Record]]:
        """The losses, and a record for each parameter in the order in which they are used."""
        batch = first_batch(feed)
        if self._program is None:
            look = jax.jit(partial(probe.look_at_step, self._learner))
            self._program = self._compile(look.trace(state, batch))
            self._order = probe.order_of_use(self._learner, state, batch)
        losses, statistics = jax.tree.map(float, self._program(state, batch))
        step = int(state.step) + 1
        return losses, [
            {"step": step, "name": name, **jax.tree.map(finite_or_none, statistics[name])}
            for name in self._order
        ]


@jax.jit
def first_batch(feed: Batch) -> Batch:
    return {name: array[0] for name, array in feed.items()}


def layer_of(parameter: str) -> str:
    return parameter.rpartition("/")[0] or parameter


def by_layer(records: Iterable[Record]) -> dict[str, dict[int, dict[str, float]]]:
    """For each layer and step, the norms of its parameters together. None counts as infinite."""
    layers: dict[str, dict[int, dict[str, float]]] = defaultdict(dict)
    for record in records:
        norms = layers[layer_of(record["name"])].setdefault(record["step"], defaultdict(float))
        for key in ("grad_norm", "update_norm", "weight_norm"):
            norms[key] = math.hypot(norms[key], math.inf if record[key] is None else record[key])
    return layers


def findings(records: Sequence[Record]) -> list[str]:
    """Sentences about the layers that are dead, exploding or barely moving at the last step."""
    layers = {name: list(steps.values()) for name, steps in by_layer(records).items()}
    return list(_findings(layers, records[-1]["step"])) if records else []


def _findings(layers: dict[str, list[dict[str, float]]], step: int) -> Iterator[str]:
    dead = [name for name, norms in layers.items() if not any(n["grad_norm"] for n in norms[-3:])]
    if dead and step > _WAKING:
        *before, last = dead
        others = f" Nor does any reach {listing(before, 4)}, before it." if before else ""
        yield f"The layer {last} is dead: no gradient reaches it, so it cannot learn.{others}"
    exploding = [
        name
        for name, (first, *_, last) in ((name, norms * 2) for name, norms in layers.items())
        if last["weight_norm"] > 100 * max(first["weight_norm"], 1)
        or last["grad_norm"] > 1000 * max(first["grad_norm"], 1)
    ]
    if exploding:
        yield f"The weights or gradients of {listing(exploding, 4)} are exploding."
    paces = {
        name: max(each["update_norm"] / max(each["weight_norm"], 1e-3) for each in norms[-3:])
        for name, norms in layers.items()
        if name not in dead and len(norms) > 1
    }
    slowest = max(median(paces.values() or [0]) / 1000, 1e-7)
    if (slow := [name for name, pace in paces.items() if pace < slowest]) and not exploding:
        yield f"The weights of {listing(slow, 4)} are barely moving. Check their learning rate."
