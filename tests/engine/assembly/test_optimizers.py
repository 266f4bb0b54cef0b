"""Optax's optimizers train as their documentation says."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from trainer import InputError
from trainer.config import schema
from trainer.core.engine.assembly.optax_rules import FRAGILE, known_optimizers
from trainer.core.engine.assembly.optimizers import build_optimizer
from trainer.core.engine.learner.optimizer import UpdateContext
from trainer.core.engine.learner.schedule_free import averaged_params
from trainer.core.engine.learner.state import TrainState
from trainer.core.engine.parameters.names import Parameter
from trainer.core.engine.sparse.rows import ROW_RULES

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(64, 3)).astype("f")
START = {"kernel": np.float32(RANDOM.normal(0, 0.3, (3, 2))), "bias": np.zeros(2, "f")}
Y = X @ np.float32(START["kernel"] + RANDOM.normal(0, 0.2, (3, 2))) + 0.1


def optimizer_for(params, roles=(), **settings):
    parameters = [
        Parameter((n,), a.shape, a.dtype, dict(roles).get(n, "weight")) for n, a in params.items()
    ]
    return build_optimizer(schema.Optimizer(**settings), parameters, set())


def loss(params):
    return ((X @ params["kernel"] + params["bias"] - Y) ** 2).mean()


def first_state(optimizer, params, step=0):
    return TrainState(np.int32(step), None, params, {}, optimizer.init(params), {}, {})


def change(optimizer, params, grads, step=0):
    def update():
        state = first_state(optimizer, params, step)
        return optimizer.update(grads, state, UpdateContext(np.float32(1), True, "cpu")).changes

    return jax.jit(update)()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(known_optimizers().keys() - ROW_RULES))
@pytest.mark.sampled(3)
def test_every_optimizer_learns_at_its_defaults_with_and_without_a_warm_up(name):
    def trained(warmup):
        optimizer = optimizer_for(START, kind=name, schedule={"warmup_steps": warmup})

        def step(index, state):
            value, grads = jax.value_and_grad(loss)(state.params)
            update = optimizer.update(grads, state, UpdateContext(value, True, "cpu"))
            return update.state._replace(step=state.step + 1)

        state = jax.lax.fori_loop(0, 2000, step, first_state(optimizer, START))
        return state.params | averaged_params(optimizer, state)

    for params in jax.jit(lambda: [trained(0), *([] if name == "rprop" else [trained(100)])])():
        assert {n: a.shape for n, a in params.items()} == {n: a.shape for n, a in START.items()}
        assert loss(jax.device_get(params)) < loss(START) / 2


def test_rprop_takes_its_first_step_and_says_what_it_is_for():
    assert optax.rprop in FRAGILE
    with pytest.warns(UserWarning, match="full batches"):
        optimizer = optimizer_for(START, kind="rprop", learning_rate=0.5)
    assert_allclose(change(optimizer, START, START)["kernel"], -0.5 * np.sign(START["kernel"]))


def test_muon_leaves_embeddings_to_adam_at_the_scheduled_rate():
    params = {"words/embedding": START["kernel"], "kernel": START["kernel"]}
    optimizer = optimizer_for(
        params, kind="muon", adam_learning_rate=0.2, schedule={"warmup_steps": 4}
    )
    changes, adam = change(optimizer, params, params, step=1), optax.adam(0.05, nesterov=True)
    expected, _ = adam.update(START["kernel"], adam.init(START["kernel"]))
    assert_allclose(changes["words/embedding"], expected, rtol=1e-4)
    assert not np.allclose(np.abs(changes["kernel"]), np.abs(changes["kernel"][0, 0]))


def test_a_mask_is_a_regex():
    params, still = (
        {name: np.ones_like(a) for name, a in START.items()},
        optax.tree.zeros_like(START),
    )
    optimizer = optimizer_for(params, learning_rate=0.1, weight_decay=1.0, mask="kernel")
    changes = change(optimizer, params, still)
    assert_allclose([changes["kernel"].mean(), changes["bias"].mean()], [-0.1, 0], rtol=1e-6)
    with pytest.raises(InputError, match="matches no parameter"):
        optimizer_for(params, mask="kernal")


def test_a_factor_is_not_handed_down_as_a_rate():
    groups = [{"match": "bias", "kind": "sgd"}]
    params = START | {"table": START["kernel"]}
    optimizer = optimizer_for(params, {"table": "table"}, kind="prodigy", groups=groups)
    rates = {name: group.learning_rate for name, group in optimizer.groups.items()}
    assert rates == {"main": 1, "main_tables": 1e-3, "group0": 1e-3}
    with pytest.raises(InputError, match=r"optimizer\.b1: must be greater than 0"):
        optimizer_for(START, kind="schedule_free_adamw", b1=0)
