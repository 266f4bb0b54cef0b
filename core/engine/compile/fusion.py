"""The steps of many trials as one program, which has a lane for each trial that it is given.

An accelerator takes all the trials at once, under `vmap`. A CPU gains nothing from that, as each
trial alone fills a core and its cache. There the program has one lane on each core, and the trials
take turns.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from trainer.core.engine.compile.jaxprs import Program, run_one
from trainer.core.engine.compile.strides import BASE, Advance, Results, Shapes, Stepper, joined
from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols.hardware import DATA
from trainer.core.engine.protocols.spec import Batch, PyTree

TRIALS = "/trials"  # In a batch, the number of the trial in each lane.


def _but_for_step(step: PyTree, others: PyTree) -> PyTree:
    """All trials are at one step, so a branch on its number is still a branch under vmap."""
    return TrainState(step, *[others] * (len(TrainState._fields) - 1))


@dataclass(frozen=True, eq=False)
class FusedStep:
    """A step whose state has the lanes along the first axis of each array.

    Attributes:
        traces: For each trial, from `is_logged` (None for a traced one) to its step and its result.
        feeds: For each trial, which of the stacked batches is its own.
        cores: On a CPU, the mesh that has a device for each lane.
    """

    traces: Sequence[Callable[[bool | None], tuple[Program, PyTree]]]
    feeds: Sequence[int]
    cores: PyTree

    def __call__(
        self, state: TrainState, batches: Batch, is_logged: jax.Array | bool
    ) -> tuple[TrainState, StepMetrics]:
        fixed = is_logged if isinstance(is_logged, bool) else None
        programs, (result, *_) = zip(*(trace(fixed) for trace in self.traces), strict=True)
        distinct = list({program.numbers: program for program in programs}.values())
        numbers = [program.numbers for program in distinct]
        settings = jnp.array([numbers.index(program.numbers) for program in programs])

        def lane(state: TrainState, trial: PyTree, shared: PyTree) -> PyTree:
            batches, base, is_logged = shared
            state = state._replace(buffers=state.buffers | base)
            feed = jnp.array(self.feeds)[trial] if any(self.feeds) else 0
            batch = {name: array[feed] for name, array in batches.items()}
            outputs = run_one(
                distinct, settings[trial], *jax.tree.leaves((state, batch, is_logged))
            )
            state, metrics = jax.tree.unflatten(jax.tree.structure(result), outputs)
            return state.without(base), metrics

        batches = dict(batches)
        trials = batches.pop(TRIALS, np.arange(len(self.traces)))
        base: PyTree = batches.pop(BASE, {})
        shared = batches, base, is_logged if fixed is None else None
        if self.cores:
            return _on_each_core(lane, self.cores)(state, trials, shared)
        mapped = _but_for_step(None, 0)
        return jax.vmap(lane, (mapped, 0, None), (mapped, 0))(state, trials, shared)


def _on_each_core(lane: Callable[..., PyTree], cores: PyTree) -> Callable[..., PyTree]:
    def on_one(state: TrainState, trials: jax.Array, shared: PyTree) -> PyTree:
        state, metrics = lane(_lane_of(state, 0), trials[0], shared)
        return stacked(state, 1), jax.tree.map(lambda array: array[None], metrics)

    split = jax.P(DATA)
    states = _but_for_step(jax.P(), split)
    return jax.shard_map(
        on_one,
        mesh=cores,
        in_specs=(states, split, jax.P()),
        out_specs=(states, split),
        check_vma=False,
    )


class TakingTurns:
    """Gives the cores one trial each, until every trial has taken its steps.

    A trial that has ended has no more turns. No trial's bits depend on its lane or its neighbours.
    """

    chunk_seconds = 1.0  # Each run's account of a chunk takes the host some time.

    def __init__(self, advance: Advance, shapes: Shapes) -> None:
        self._advance = advance
        self._shapes = shapes
        self._shardings = jax.tree.map(lambda array: array.sharding, shapes.state)

    def start(
        self, states: Mapping[int, TrainState], batches: Batch, is_logged: np.ndarray, count: int
    ) -> Callable[[], Results]:
        runs = list(states)
        lanes = len(self._shapes.state.key)
        home = states[runs[0]].step.sharding
        batches = jax.device_put(batches, self._shapes.replicated)
        turns = []
        for first in range(0, len(runs), lanes):
            trials = np.resize(runs[first : first + lanes], lanes).tolist()
            whole = jax.tree.map(_side_by_side, *(states[n] for n in trials))
            whole = jax.device_put(whole._replace(step=whole.step[0]), self._shardings)
            feed: PyTree = batches | {TRIALS: np.full((len(is_logged), lanes), trials, np.int32)}
            turns.append((trials, *self._advance(whole, feed, is_logged, count)))

        def results() -> Results:
            found = {}
            for trials, whole, parts in turns:
                whole, metrics = jax.device_get(whole), joined(parts, count)
                for lane, run in enumerate(trials):
                    state = jax.device_put(_lane_of(whole, lane), home)
                    found[run] = state, _metrics_of(metrics, lane)
            return found

        return results


class AllAtOnce:
    """Run number i has lane i. The lanes never change, so that the program's bits do not.

    The work of a lane whose run has ended, or stands at a later step, is dropped.
    """

    chunk_seconds = TakingTurns.chunk_seconds

    def __init__(self, advance: Advance, shapes: Shapes) -> None:
        shardings = jax.tree.map(lambda array: array.sharding, shapes.state)
        self._advance = advance
        self._spread = partial(jax.device_put, device=shapes.replicated)
        self._fill = jax.jit(partial(stacked, lanes=len(shapes.state.key)), out_shardings=shardings)
        self._enter = jax.jit(_with_lane, donate_argnums=0, out_shardings=shardings)
        self._leave = jax.jit(_lane_of, out_shardings=shapes.replicated)
        self._whole: TrainState | None = None
        self._in_lanes: dict[int, TrainState] = {}

    def start(
        self, states: Mapping[int, TrainState], batches: Batch, is_logged: np.ndarray, count: int
    ) -> Callable[[], Results]:
        first = next(iter(states.values()))
        whole = self._whole or self._fill(self._spread(first))
        for lane, state in states.items():
            if state is not self._in_lanes.get(lane):
                whole = self._enter(whole, lane, self._spread(state))
        self._whole, parts = self._advance(whole, self._spread(batches), is_logged, count)

        def results() -> Results:
            metrics = joined(parts, count)
            self._in_lanes = {
                lane: jax.device_put(self._leave(self._whole, lane), first.step.sharding)
                for lane in states
            }
            return {
                lane: (state, _metrics_of(metrics, lane)) for lane, state in self._in_lanes.items()
            }

        return results


class OnOneBase:
    """Steps trials whose states hold the same frozen arrays, of which no lane has a copy."""

    def __init__(self, stepper: Stepper, shapes: Shapes) -> None:
        self.chunk_seconds = stepper.chunk_seconds
        self._stepper = stepper
        self._shapes = shapes
        self._base: Weights = {}
        self._spread: PyTree = {}

    def start(
        self, states: Mapping[int, TrainState], batches: Batch, is_logged: np.ndarray, count: int
    ) -> Callable[[], Results]:
        if not self._base:
            first = next(iter(states.values()))
            self._base = {name: first.buffers[name] for name in self._shapes.feed[BASE]}
            self._spread = jax.tree.map(self._on_all_devices, self._base)
        own = {run: state.without(self._base) for run, state in states.items()}
        wait = self._stepper.start(own, batches | {BASE: self._spread}, is_logged, count)
        return lambda: {
            run: (state._replace(buffers=state.buffers | self._base), metrics)
            for run, (state, metrics) in wait().items()
        }

    def _on_all_devices(self, array: jax.Array) -> jax.Array:
        """A CPU's devices take a view of the one copy."""
        replicated = self._shapes.replicated
        if next(iter(array.devices())).platform != "cpu":
            return jax.device_put(array, replicated)
        view = np.asarray(array)
        views = [jax.device_put(view, each, may_alias=True) for each in replicated.device_set]
        return jax.make_array_from_single_device_arrays(array.shape, replicated, views)


def stacked(state: TrainState, lanes: int) -> TrainState:
    """A state with this one in every lane."""
    whole = jax.tree.map(lambda a: jnp.broadcast_to(a, (lanes, *a.shape)), state)
    return whole._replace(step=state.step)


def _side_by_side(*arrays: jax.Array) -> PyTree:
    """NumPy is far quicker at this than JAX, but cannot hold random keys."""
    is_key = jnp.issubdtype(arrays[0].dtype, jax.dtypes.prng_key)
    return jnp.stack(arrays) if is_key else np.stack(arrays)


def _metrics_of(metrics: StepMetrics, lane: int) -> StepMetrics:
    return jax.tree.map(lambda rows: rows[:, lane], metrics)


def _lane_of(whole: TrainState, lane: jax.Array | int) -> TrainState:
    return jax.tree.map(lambda a: a[lane], whole._replace(step=None))._replace(step=whole.step)  # type: ignore[arg-type]


def _with_lane(whole: TrainState, lane: jax.Array, state: TrainState) -> TrainState:
    others, own = (each._replace(step=None) for each in (whole, state))  # type: ignore[arg-type]
    return jax.tree.map(lambda a, b: a.at[lane].set(b), others, own)._replace(step=state.step)
