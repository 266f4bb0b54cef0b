"""Several losses in one step, and tasks that carry state."""

import os
import subprocess
import sys
from functools import cache

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

STEPS = 200


def pair(sh, every=1, normed=False, **tables):
    sh.recipe(
        data={"shuffle": False, "holdout": None, "eval_path": "fresh.npz"},
        model=sh.model("Pair", normed=normed),
        task=None,
        optimizer={"clip_norm": 0.5, "schedule": {"kind": "linear"}},
        eval={"batch_size": 100},
        **tables,
    )
    with open("r.toml", "a") as file:
        for name, kind, period in (("critic", "judging", 1), ("maker", "making", every)):
            file.write(f"[[losses]]\nname = '{name}'\nkind = '{sh.plugin(kind)}'\n")
            file.write(f"train = '^{name}/'\nevery = {period}\n")
    return "r.toml"


def by_hand(first, every):
    """The weights, their EMA and each loss's values, from a loop written with Optax alone."""

    def layer(w, name, x):
        return x @ w[f"{name}/layers/0/kernel"] + w[f"{name}/layers/0/bias"]

    def critic(own, w, x):
        w = w | own
        return (
            (layer(w, "critic", x) - 1) ** 2 + layer(w, "critic", layer(w, "maker", x)) ** 2
        ).mean()

    def maker(own, w, x):
        return ((layer(w, "critic", layer(w | own, "maker", x)) - 1) ** 2).mean()

    rule = optax.chain(optax.clip_by_global_norm(0.5), optax.scale_by_adam())

    @cache
    def update(loss):
        def once(own, w, state, x, rate):
            value, grads = jax.value_and_grad(loss)(own, w, x)
            changes, state = rule.update(grads, state)
            return optax.tree.add_scale(own, -rate, changes), state, value

        return jax.jit(once)

    def part(w, loss):
        return {name: a for name, a in w.items() if name.startswith(loss.__name__)}

    w, ema, data = first, first, np.load("blobs.npz")["x"].astype("f")
    states = {loss: rule.init(part(w, loss)) for loss in (critic, maker)}
    values = {"critic": [], "maker": []}
    for n in range(1, STEPS + 1):
        x, rate = data[(8 * (n - 1) + np.arange(8)) % 100], 0.02 * (1 - (n - 1) / STEPS)
        for loss in (critic, maker) if n % every == 0 else (critic,):
            own, states[loss], value = update(loss)(part(w, loss), w, states[loss], x, rate)
            w = w | jax.device_get(own)
            values[loss.__name__].append(float(value))
        ema = {name: 0.9 * ema[name] + 0.1 * w[name] for name in w}
    return w, ema, values, float(maker({}, w, np.load("fresh.npz")["x"].astype("f")))


@pytest.mark.parametrize(
    ("every", "parts", "devices"),
    [(1, 1, 1), (5, 1, 1), (1, 2, 1), pytest.param(5, 2, 2, marks=pytest.mark.slow)],
)
@pytest.mark.sampled(1)
def test_two_losses_match_a_loop_written_by_hand(sh, every, parts, devices):
    tables = {"run": {"steps": STEPS, "microbatches": parts}, "log": {"every": 20}}
    sh(
        "run",
        pair(sh, every, targets={"ema": {"kind": "ema", "decay": 0.9}}, **tables),
        "--stop-at",
        0,
    )
    weights, ema, values, held_out = by_hand(sh.weights("runs/r"), every)
    if devices == 1:
        sh("resume", "runs/r")
    else:
        command = [
            sys.executable,
            "-m",
            "trainer",
            "resume",
            "runs/r",
            "--set=devices.sharding=fsdp",
        ]
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
        subprocess.run(command, env=environment, check=True, capture_output=True)
        assert sh.json("inspect", "runs/r")["devices"] == 2
    for found, expected in (
        (sh.weights("runs/r"), weights),
        (sh.weights("runs/r", "--weights", "ema"), ema),
    ):
        for name in expected:
            assert_allclose(found[name], expected[name], atol=2e-5)
    history = sh.history("runs/r")
    for name, each in values.items():
        means = np.reshape(each, (10, -1)).mean(axis=1)
        assert_allclose([record[f"train/{name}/loss"] for record in history], means, rtol=1e-4)
    assert history[-1]["eval/maker/loss"] == pytest.approx(held_out, 1e-4)


def test_a_loss_changes_only_the_statistics_that_it_trains_and_logs_only_when_it_ran(sh):
    sh("run", pair(sh, every=5, normed=True, log={"every": 2}), "--stop-at", 4)
    weights = sh.weights("runs/r")
    assert weights["critic/layers/1/mean"].any()
    assert_array_equal(weights["maker/layers/1/mean"], 0)
    sh("resume", "runs/r", "--stop-at", 10)
    assert sh.weights("runs/r")["maker/layers/1/mean"].any()
    history = sh.history("runs/r")
    assert [record["train/maker/loss"] is None for record in history] == [
        True,
        True,
        False,
        True,
        False,
    ]
    assert ["train/maker/grad_norm" in record for record in history] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("losses.1.train=maker.*bias", "no loss trains maker/layers/0/kernel"),
        ("losses.1.train=[maker,bias]", "critic/layers/0/bias (critic and maker)"),
        ("losses.1.train=makr", "matches no parameter"),
        ("params.freeze=[maker]", "losses.1.train: all that it matches is frozen"),
        ("losses.1.name=critic", "a name of its own"),
        ("losses.0.margn=2", "Did you mean 'margin'?"),
        ("eval.metric=loss", "It has: critic/loss, maker/loss, maker/noise"),
    ],
)
def test_losses_that_do_not_share_the_parameters_out_are_refused(sh, override, words):
    assert words in sh("run", pair(sh), "--set", override, status=2).err


def test_a_task_of_ones_own_carries_state_through_a_resume_and_into_evaluation(sh):
    data = {"shuffle": False, "split": "order"}
    sh(
        "run",
        sh.recipe(data=data, task={"kind": sh.plugin("Queue")}, log={"every": 1}),
        "--stop-at",
        7,
    )
    sh("resume", "runs/r")
    labels = np.arange(100) % 3
    totals = np.cumsum(np.tile(labels[:80], 2).reshape(20, 8).sum(axis=1))
    for name in ("total", "carried"):
        assert [record[f"train/{name}"] for record in sh.history("runs/r")] == totals.tolist()
    scores = sh.json("eval", "runs/r")
    assert (scores["carried"], scores["total"]) == (totals[-1], totals[-1] + labels[80:].sum())
    err = sh("run", "r.toml", "--dir", "no", "--set", "task.wrong=true", status=2).err
    assert "int32[]" in err and "prepare returns" in err
