"""The step may not promote a dtype or a rank implicitly, nor move an array without saying so."""

import jax
import optax
import pytest

from trainer.core.engine.learner.optimizer import Group
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.learner.task import FullTask
from trainer.core.engine.loop.driver import Driver


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    def promoting(function, dtypes, ranks):
        return jax.numpy_dtype_promotion(dtypes)(jax.numpy_rank_promotion(ranks)(function))

    def lenient(rule):
        return type(rule)(rule.init, promoting(rule.update, "standard", "allow"))

    monkeypatch.setattr(Learner, "step", promoting(Learner.step, "strict", "raise"))
    # Users' losses and Optax's schedules and rules are not held to this.
    for owner, name in ((FullTask, "prepare"), (FullTask, "loss"), (Group, "rate")):
        monkeypatch.setattr(owner, name, promoting(getattr(owner, name), "standard", "allow"))
    extend = optax.with_extra_args_support
    monkeypatch.setattr(optax, "with_extra_args_support", lambda rule: lenient(extend(rule)))
    monkeypatch.setattr(Driver, "_take_chunk", jax.transfer_guard("disallow")(Driver._take_chunk))
