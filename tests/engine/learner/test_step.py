"""The step against loops written in NumPy."""

import math
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from trainer.config import schema
from trainer.core.engine.learner.schedules import build_schedule

X = np.random.default_rng(1).normal(size=(20, 4)).astype(np.float32)
Y = X @ np.float32([1, -2, 3, 0]) + 1


def line(sh, data=(), model=(), task=(), **tables):
    np.savez("line.npz", x=X, y=Y)
    return sh.recipe(
        data={"path": "line.npz", "holdout": 0, "shuffle": False, **dict(data)},
        model=sh.model("Line", **dict(model)),
        task={"kind": "regression", **dict(task)},
        **tables,
    )


def gradient(theta, step):
    """The loss of a batch, and its gradient for the weights and then the bias."""
    rows = (8 * step + np.arange(8)) % 20
    x = np.column_stack([X[rows], np.ones(8)])
    error = x @ theta - Y[rows]
    return np.mean(error**2), 2 * x.T @ error / 8


def theta_of(sh, *options):
    weights = sh.weights("runs/r", *options)
    return np.append(weights["w"], weights["b"])


def test_weights_targets_and_logs_match_numpy(sh, monkeypatch):
    monkeypatch.setattr(
        "trainer.core.engine.learner.metrics._LARGE", 4
    )  # So that w is large, and b is not.
    optimizer = {
        "kind": "adamw",
        "learning_rate": 0.1,
        "weight_decay": 0.1,
        "clip_norm": 2.0,
        "clip_value": 1.0,
        "bounds": [-0.25, 1.0],
        "schedule": {"kind": "cosine", "warmup_steps": 3, "final_fraction": 0.1},
        "groups": [{"match": "b", "kind": "sgd", "learning_rate": 0.05}],
    }
    targets = {
        "ema": {"kind": "ema", "decay": 0.9},
        "slow": {"kind": "ema", "decay": 0.3, "every": 4, "warmup": True, "exclude": ["b"]},
        "old": {"kind": "periodic", "every": 5},
    }
    saving = {"every": 1, "keep": 99}
    sh("run", line(sh, run={"steps": 17}, optimizer=optimizer, targets=targets, checkpoint=saving))

    theta = np.array([0.5] * 4 + [0])
    ema, slow, old, m, v = theta, theta, theta, 0, 0
    losses, records = [], {record["step"]: record for record in sh.history("runs/r")}
    for n in range(1, 18):
        loss, raw = gradient(theta, n - 1)
        losses.append(loss)
        factor = (n - 1) / 3 if n <= 3 else 0.1 + 0.45 * (1 + math.cos(math.pi * (n - 4) / 14))
        g = raw * min(1, 2 / np.linalg.norm(raw))
        m, v = 0.9 * m + 0.1 * g[:4].clip(-1, 1), 0.999 * v + 0.001 * g[:4].clip(-1, 1) ** 2
        adam = m / (1 - 0.9**n) / (np.sqrt(v / (1 - 0.999**n)) + 1e-8) + 0.1 * theta[:4]
        w = (theta[:4] - 0.1 * factor * adam).clip(-0.25, 1)
        before, theta = theta, np.append(w, theta[4] - 0.05 * factor * g[4])
        ema = 0.9 * ema + 0.1 * theta
        if n % 4 == 0:
            decay = min(0.3, (1 + n // 4) / (10 + n // 4))
            slow = decay * slow + (1 - decay) * theta
        old = theta if n in (5, 10, 15) else old
        assert_allclose(theta_of(sh, "--step", n, "--weights", "old"), old, atol=1e-5)
        if n in records:
            expected = {
                "loss": np.mean(losses),
                "learning_rate": 0.1 * factor,
                "grad_norm": np.linalg.norm(raw),
                "update_norm": np.linalg.norm(theta - before),
                "weight_norm": np.linalg.norm(theta),
            }
            assert {k: records[n][f"train/{k}"] for k in expected} == pytest.approx(expected, 1e-3)
            losses = []
    assert list(records) == [5, 10, 15, 17]
    assert_allclose(theta_of(sh), theta, atol=1e-5)
    assert_allclose(theta_of(sh, "--weights", "ema"), ema, atol=1e-5)
    assert_allclose(theta_of(sh, "--weights", "slow"), [*slow[:4], theta[4]], atol=1e-5)


def descent(sh, steps, rate, **model):
    tables = {
        "run": {"steps": steps},
        "optimizer": {"kind": "sgd", "learning_rate": rate},
        "targets": {"ema": {"kind": "ema", "decay": 0.5}},
    }
    sh(
        "run",
        line(sh, model={"start": 1.0, **model}, task={"kind": sh.plugin("descend")}, **tables),
    )
    return sh.weights("runs/r")["w"], sh.weights("runs/r", "--weights", "ema")["w"]


def test_an_ema_of_one_and_two_is_one_and_a_half(sh):
    model, ema = descent(sh, 1, 1.0)
    assert (model.tolist(), ema.tolist()) == ([2] * 4, [1.5] * 4)


def test_a_bfloat16_parameter_stays_so_and_small_updates_add_up(sh):
    model, ema = descent(sh, 6, 0.001, dtype="bfloat16")
    assert model.dtype.name == "bfloat16"
    assert float(model[0]) == 1 + 2**-7  # The bfloat16 nearest to 1.006, first reached at step 4.
    assert ema[0] == 1 + 2**-7 * (1 - 0.5**3)


def test_bfloat16_computes_low_and_keeps_float32(sh, seen):

    sh("run", line(sh, run={"precision": "bfloat16"}, optimizer={"kind": "sgd"}))
    assert set(seen) == {("dtypes", "bfloat16", "bfloat16")}
    theta = np.array([0.5] * 4 + [0])
    for step in range(20):
        theta = theta - 0.02 * gradient(theta, step)[1]
    assert sh.weights("runs/r")["w"].dtype == np.float32
    assert_allclose(theta_of(sh), theta, atol=0.02)


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.sampled(1)
def test_microbatches_of_1_99_and_0_tokens_give_the_whole_batchs_update(sh, parts):
    random = np.random.default_rng(2)
    x, y = random.normal(size=(3, 99, 4)), random.normal(size=(3, 99))
    mask = np.arange(99) < np.array([[1], [99], [0]])
    np.savez("tokens.npz", x=x, y=y, mask=mask)
    run, sgd = {"steps": 1, "batch_size": 3, "microbatches": parts}, {"kind": "sgd"}
    task = {"kind": sh.plugin("tokens")}
    sh("run", line(sh, {"path": "tokens.npz"}, task=task, run=run, optimizer=sgd))
    error = x[mask].sum(axis=1) * 0.5 - y[mask]
    assert_allclose(sh.weights("runs/r")["w"], 0.5 - 0.02 * 2 * error @ x[mask] / 100, atol=1e-6)
    (record,) = sh.history("runs/r")
    assert record["train/loss"] == pytest.approx(np.mean(error**2), 1e-5)
    assert record["train/size"] == pytest.approx(np.abs(y[mask]).mean(), 1e-5)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.sampled(1)
def test_a_loss_reads_its_targets_and_is_traced_once(sh, seen, parts):

    tables = {
        "run": {"microbatches": parts},
        "targets": {"ema": {"kind": "ema", "decay": 0.9}},
        "optimizer": {"kind": "sgd"},
        "checkpoint": {"every": 7},
    }
    sh("run", line(sh, task={"kind": sh.plugin("distil"), "strength": 2}, **tables))
    # With micro-batches, a small batch is also traced to learn whether the loss couples examples.
    assert seen.count(("traced",)) == parts
    theta = ema = np.array([0.5] * 4 + [0])
    for step in range(20):
        x = np.column_stack([X[(8 * step + np.arange(8)) % 20], np.ones(8)])
        theta = theta - 0.02 * (gradient(theta, step)[1] + 4 * x.T @ x @ (theta - ema) / 8)
        ema = 0.9 * ema + 0.1 * theta
    assert_allclose(theta_of(sh), theta, atol=1e-5)
    history = sh.history("runs/r")
    assert [record["train/step"] for record in history] == [2, 7, 12, 17]
    assert len({record["train/noise"] for record in history}) == 4


def test_frozen_weights_stay_and_an_optimizer_can_be_ones_own(sh):
    own = {"kind": sh.plugin("clipped_sgd"), "learning_rate": 1, "limit": 0.001}
    sh("run", line(sh, run={"steps": 2}, optimizer=own, params={"freeze": ["w"]}))
    expected = -sum(np.sign(gradient(np.array([0.5] * 4 + [0]), n)[1][4]) for n in (0, 1)) / 1000
    assert_allclose(theta_of(sh), [0.5] * 4 + [expected], atol=1e-7)


def test_a_schedule_free_optimizer_is_evaluated_on_its_own_weights(sh):
    optimizer = {"kind": "schedule_free_sgd", "learning_rate": 0.05}
    np.savez("other.npz", x=X + 1, y=Y)
    sh("run", line(sh, {"holdout": None, "eval_path": "other.npz"}, optimizer=optimizer))
    z = x = np.array([0.5] * 4 + [0])
    for step in range(20):
        z = z - 0.05 * gradient(0.9 * x + 0.1 * z, step)[1]
        x = x + (z - x) / (step + 1)
    assert_allclose(theta_of(sh), x, atol=1e-4)
    loss = pytest.approx(np.mean(((X + 1) @ x[:4] + x[4] - Y) ** 2), 1e-3)
    assert sh.history("runs/r")[-1]["eval/loss"] == loss
    assert sh.json("eval", "runs/r")["loss"] == loss


def test_muon_matches_optax_itself(sh):
    sh(
        "run",
        sh.recipe(
            optimizer={"kind": "muon"}, data={"shuffle": False, "holdout": 0}, model={"hidden": []}
        ),
        "--stop-at",
        0,
    )
    params, data = sh.weights("runs/r"), np.load("blobs.npz")
    sh("resume", "runs/r", "--stop-at", 1)

    def loss(p):
        logits = data["x"][:8] @ p["output/kernel"] + p["output/bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, data["y"][:8]).mean()

    muon = optax.contrib.muon(0.02)
    updates = jax.jit(lambda p: muon.update(jax.grad(loss)(p), muon.init(p), p)[0])(params)
    for name, array in sh.weights("runs/r").items():
        assert_allclose(array, params[name] + updates[name], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "curve"),
    [
        ("constant", lambda t: 1 + 0 * t),
        ("linear", lambda t: 1 - 0.9 * np.minimum((t - 10) / 90, 1)),
        ("cosine", lambda t: 0.55 + 0.45 * np.cos(np.pi * np.minimum((t - 10) / 90, 1))),
        ("warmup_stable_decay", lambda t: 1 - 0.9 * np.clip((t - 80) / 20, 0, 1)),
        ("inverse_sqrt", lambda t: np.sqrt(10 / np.maximum(t, 1))),
    ],
)
def test_schedules_follow_their_formulas(kind, curve):
    t = np.arange(130)
    schedule = build_schedule(
        schema.Schedule(kind=kind, warmup_steps=10, final_fraction=0.1, steps=100)
    )
    assert_allclose(jax.jit(schedule)(t), np.where(t < 10, t / 10, curve(t)), atol=1e-6)
    assert np.isfinite(build_schedule(schema.Schedule(kind=kind, warmup_steps=5, steps=5))(5))


@pytest.mark.parametrize(
    ("how", "words"), [("loss", "at step 13"), ("gradient", "at step 13"), ("state", "by step 15")]
)
@pytest.mark.sampled(1)
def test_a_non_finite_value_stops_the_run_and_is_never_saved(sh, how, words):
    recipe = line(sh, task={"kind": sh.plugin("spoiled"), "how": how}, checkpoint={"every": 5})
    assert words in sh("run", recipe, status=1).err
    assert sh.json("inspect", "runs/r", "--verify")["checkpoints"] == [5, 10]
    assert np.isfinite(theta_of(sh)).all()


def test_non_finite_steps_can_be_skipped_and_counted(sh):
    tables = {"run": {"on_nonfinite": "skip"}, "optimizer": {"kind": "sgd", "momentum": 0.5}}
    targets = {"ema": {"kind": "ema", "decay": 0.9}}
    sh(
        "run",
        line(sh, task={"kind": sh.plugin("spoiled"), "how": "gradient"}, targets=targets, **tables),
    )
    theta = ema = np.array([0.5] * 4 + [0])
    velocity = 0
    for step in [*range(12), *range(13, 20)]:
        velocity = 0.5 * velocity + gradient(theta, step)[1]
        theta = theta - 0.02 * velocity
        ema = 0.9 * ema + 0.1 * theta
    assert_allclose(theta_of(sh), theta, atol=1e-5)
    assert_allclose(theta_of(sh, "--weights", "ema"), ema, atol=1e-5)
    assert [record.get("train/skipped") for record in sh.history("runs/r")] == [None, None, 1, 1]


def test_profile_writes_a_trace(sh):
    sh("run", sh.recipe(), "--profile")
    assert list(Path("runs/r/profile").rglob("perfetto_trace.json.gz"))
