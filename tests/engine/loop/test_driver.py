"""The driver alone, with a stepper that counts and recorders that note what they are asked."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from trainer.config.errors import DivergedError
from trainer.core.engine.assembly.cadence import Cadence
from trainer.core.engine.devices.stopping import Stop
from trainer.core.engine.loop.chunks import Chunks
from trainer.core.engine.loop.driver import Driver

CADENCE = Cadence(steps=12, log_every=1, eval_every=4)


@dataclass
class Run:
    """Both a recorder and a saver. A state is the number of its step."""

    start: int = 0
    happens: dict = field(default_factory=dict)
    best: tuple = ()
    owes_evaluation: bool = False
    skips_next_step: bool = False

    def __post_init__(self):
        self.step = self.start
        self.notes = []

    is_at_last_step = is_over = property(lambda self: self.step == CADENCE.steps)
    is_at_best_step = property(lambda self: self.step in self.best)

    def record(self, state, metrics, is_logged, seconds):
        self.step += len(is_logged)
        assert state == self.step
        self.happens.get(("record", state), int)()
        self.owes_evaluation = CADENCE.evaluates(state)
        return self

    def evaluate(self, state, stop):
        self.owes_evaluation = False
        return self

    def announce(self, event):
        self.happens.get(("announce", event.step), int)()

    def before_chunk(self, state, batches):
        return state

    def rewind(self, error):
        return None

    def is_due(self):
        return False

    def __getattr__(self, name):
        return lambda *given: self.notes.append((name, *given))


def drive(*runs, stop=None):
    reads = []

    def start(states, batches, is_logged, count):
        reads.append("step")
        return lambda: {run: (state + count, None) for run, state in states.items()}

    feed = SimpleNamespace(capacity=4, take=lambda step, count: reads.append(step))
    chunks = Chunks(feed, CADENCE, 1000, lambda: [run.step for run in runs])
    states = {number: run.start for number, run in enumerate(runs)}
    stepper = SimpleNamespace(start=start)
    numbered = dict(enumerate(runs))
    cause = Driver(stepper, chunks, states, numbered, numbered, stop or Stop()).run()
    return cause, reads


def raising(error):
    def fail():
        raise error

    return fail


def test_a_best_is_saved_and_so_is_the_state_before_the_last_evaluation():
    run = Run(best=(4,))
    cause, reads = drive(run)
    assert run.notes == [("save_best", 4), ("save", 12), ("finish", 12), ("settle",)]
    assert not any(cause)
    assert reads == [0, "step", 1, "step", 2, "step", 4, "step", 8, "step"]


def test_a_signal_saves_every_run_at_the_end_of_its_chunk():
    stop = Stop()
    runs = Run(happens={("record", 8): lambda: setattr(stop, "signal", 15)}), Run(), Run(start=11)
    assert drive(*runs, stop=stop)[0].signal == 15
    assert [run.notes[0] for run in runs] == [("finish", 8), ("finish", 8), ("finish", 11)]


def test_a_divergence_ends_one_run_unsaved_and_a_resumed_one_joins_at_its_step():
    error = DivergedError("NaN")
    diverging, late = Run(happens={("record", 4): raising(error)}), Run(start=7)
    drive(diverging, Run(), late)
    assert diverging.notes == [("abandon", error), ("settle",)]
    assert late.notes == [("save", 12), ("finish", 12), ("settle",)]


@pytest.mark.parametrize(("where", "own"), [("announce", [("rescue", 8)]), ("record", [])])
def test_another_error_saves_only_the_states_that_have_been_recorded(where, own):
    runs = Run(), Run(happens={(where, 8): raising(ValueError())}), Run()
    with pytest.raises(ValueError):
        drive(*runs)
    assert [run.notes[:-1] for run in runs] == [[("rescue", 8)], own, [("rescue", 4)]]
