"""Scheduled floats, layer decay and unfreezing, against a loop written by hand with Optax."""

import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tomli_w
from numpy.testing import assert_allclose

OWN = """
import jax.numpy as jnp
def halving(step, every: int = 5): return 0.5 ** (step // every)
def scaled(model, batch, by: float = 1.0): return by + 0 * model(batch["x"]).sum(axis=1)
def branching(model, batch, by: float = 1.0): return scaled(model, batch, 1 if by else 2)
def shifted(batch, key, by: float = 0.0): return batch | {"x": batch["x"] * by}
"""
DECAY = {"key": "optimizer.weight_decay", "points": [[0, 0.04], [150, 0.4]], "kind": "cosine"}
THAW = {"key": "optimizer.groups.0.learning_rate", "points": [[0, 0], [50, 0.01]], "kind": "step"}


def with_schedules(sh, schedules, **tables):
    Path("own.py").write_text(OWN)
    sh.recipe(**tables)
    recipe = tomllib.loads(Path("r.toml").read_text())
    Path("r.toml").write_text(tomli_w.dumps(recipe | {"schedules": schedules}))


def by_hand(weights, highest):
    data = np.load("blobs.npz")
    x, y = data["x"].astype("f"), data["y"]

    def loss(w, rows):
        hidden = jnp.asarray(x)[rows]
        for layer in ("hidden/layers/0", "hidden/layers/1"):
            hidden = jax.nn.relu(hidden @ w[f"{layer}/kernel"] + w[f"{layer}/bias"])
        logits = hidden @ w["output/kernel"] + w["output/bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(y)[rows]).mean()

    def decay(step):
        return highest - (highest - 0.04) * optax.cosine_decay_schedule(1.0, 150)(step)

    rates = {
        "hidden/layers/0": lambda step: jnp.where(step < 50, 0, 0.01 * 0.5**2),
        "hidden/layers/1": 0.003 * 0.5,
        "output": 0.003,
    }
    rules = {
        k: optax.inject_hyperparams(optax.adamw)(r, weight_decay=decay) for k, r in rates.items()
    }
    rule = optax.partition(rules, {name: name.rpartition("/")[0] for name in weights})

    def step(carry, number):
        w, state = carry
        changes, state = rule.update(
            jax.grad(loss)(w, (8 * number + jnp.arange(8)) % 100), state, w
        )
        return (optax.apply_updates(w, changes), state), None

    return jax.lax.scan(step, (weights, rule.init(weights)), jnp.arange(200))[0][0]


@pytest.mark.slow
def test_weight_decay_layer_decay_and_unfreezing_match_optax_alone_and_fused(sh):
    with_schedules(
        sh,
        [DECAY, THAW],
        run={"steps": 200},
        data={"holdout": 0, "shuffle": False},
        model={"hidden": [8, 8]},
        optimizer={"kind": "adamw", "learning_rate": 0.003, "groups": [{"match": "layers/0"}]},
        params={"layer_decay": {"rate": 0.5, "layers": r"layers/(\d+)/"}},
    )
    sh("run", "r.toml", "--stop-at", 0)
    first = sh.weights("runs/r")
    sh("resume", "runs/r")
    sh(
        "sweep",
        "r.toml",
        "schedules.0.points=[[0,0.04],[150,0.4]],[[0,0.04],[150,2.0]]",
        "--fuse",
        "--dir",
        "s",
    )
    fused = sorted(Path("s").glob("points*"))
    for run, highest in (("runs/r", 0.4), (fused[0], 0.4), (fused[1], 2.0)):
        expected = by_hand(first, highest)
        for name, array in sh.weights(run).items():
            assert_allclose(array, expected[name], atol=2e-5)
    logged = {record["step"]: record for record in sh.history("runs/r")}
    assert logged[200]["train/optimizer.weight_decay"] == 0.4
    assert [logged[n]["train/optimizer.groups.0.learning_rate"] for n in (50, 55)] == [0, 0.01]


def test_a_loss_an_augmentation_a_target_and_the_rate_follow_their_schedules(sh):
    schedules = [
        {"key": "task.by", "points": [[0, 0], [10, 1]]},
        {"key": "targets.ema.decay", "points": [[0, 1], [19, 1], [19, 0]]},
        {"key": "augment.0.by", "kind": "own.py:halving", "every": 2},
    ]
    tables = {"task": {"kind": "own.py:scaled"}, "targets": {"ema": {"kind": "ema"}}}
    with_schedules(
        sh, schedules, optimizer={"kind": "adamw", "schedule": "own.py:halving"}, **tables
    )
    sh("run", "r.toml", "--set", "augment=[{kind='own.py:shifted'}]", "--stop-at", 7)
    Path("own.py").unlink()
    sh("resume", "runs/r")
    first, _, third, _ = sh.history("runs/r")
    assert first["train/loss"] == pytest.approx(np.mean([0, 0.1, 0.2, 0.3, 0.4]))
    assert (third["train/learning_rate"], third["train/augment.0.by"]) == pytest.approx(
        (0.005, 2**-7)
    )
    averaged = sh.weights("runs/r", "--weights", "ema")
    assert all(np.array_equal(a, averaged[name]) for name, a in sh.weights("runs/r").items())


def test_a_built_in_task_takes_a_schedule_too(sh):
    with_schedules(sh, [{"key": "task.label_smoothing", "points": [[0, 0.3]]}])
    sh("run", "r.toml")
    sh("run", sh.recipe(task={"label_smoothing": 0.3}), "--dir", "fixed")
    assert sh.history("runs/r")[-1]["train/loss"] == pytest.approx(
        sh.history("fixed")[-1]["train/loss"]
    )


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ({"key": "optimizer.b1", "points": [[0, 0.9], [5, 1.5]]}, "optimizer.b1: must be less"),
        ({"key": "optimizer.b11", "points": [[0, 0.9]]}, "Did you mean 'b1'"),
        ({"key": "model.dropout", "points": [[0, 0.1]]}, "cannot follow a schedule"),
        ({"key": "optimizer.groups.0.b1", "points": [[0, 0.1]]}, "no table optimizer.groups.0"),
        ({"key": "task.by", "points": [[5, 1], [0, 2]]}, "in order"),
        ({"key": "task.by", "points": [[0, 1], [5, 2]]}, "Use jnp.where"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(sh, schedule, words):
    with_schedules(sh, [schedule], task={"kind": "own.py:branching"})
    assert words in sh("run", "r.toml", status=2).err


def test_tokens_give_the_length_and_z_loss_adds_its_gradient(sh):
    Path("t.txt").write_text("abc" * 50)
    data = {"kind": "text", "path": "t.txt", "context": 4, "holdout": 0, "shuffle": False}
    Path("own.py").write_text(
        "import jax.numpy as jnp\n"
        "def logits(): return jnp.arange(3.0), lambda w, x: jnp.broadcast_to(w, (*x.shape, 3))"
    )
    sh.recipe(
        run={"steps": None, "tokens": 20, "batch_size": 3},
        data=data,
        model={"kind": "own.py:logits", "hidden": None},
        task={"kind": "language", "z_loss": 0.1},
        optimizer={"kind": "sgd", "learning_rate": 1.0},
    )
    assert sh.json("run", "r.toml")["metrics"]["train/tokens"] == 24
    w = np.arange(3.0)
    for _ in range(2):
        total = np.exp(w).sum()
        w = w - (np.exp(w) / total * (1 + 0.2 * np.log(total)) - 1 / 3)
    assert_allclose(sh.weights("runs/r")["params"], w, atol=1e-5)
