"""One suite over every shipped recipe and task, and what is particular to some."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import trainer
from trainer.config.recipe import SHIPPED
from trainer.core.engine.learner.step import Learner
from trainer.core.engine.storage.checkpoint import Checkpoint
from trainer.core.engine.storage.store import Store
from trainer.core.engine.storage.weights import section

SMALL = {"model.hidden": [32], "eval.batch_size": 1024}
ONE_BATCH = {"run.batch_size": 32, "eval.batch_size": 1024}
SAMPLES = {"optimizer.learning_rate": 0.01, "eval.hooks.0.samples": 200, **ONE_BATCH}
# For each: overrides that make it small, and a metric with the bar that it must clear.
RECIPES = {
    "digits": ({"run.steps": 300, **SMALL}, "accuracy", 0.85),
    "penguins": ({"run.steps": 200, **SMALL}, "accuracy", 0.9),
    "mean_teacher": (
        {
            "run.steps": 200,
            "run.batch_size": 64,
            "data.labels": 30,
            "targets.teacher.decay": 0.9,
            "model.hidden": [32],
        },
        "accuracy",
        0.7,
    ),
    "clicks": (
        {
            "run.steps": 100,
            "run.batch_size": 256,
            "data.examples": 10_000,
            "data.users": 300,
            "data.items": 50,
            **SMALL,
        },
        "auc",
        0.75,
    ),
    "shakespeare": (
        {
            "run.steps": 200,
            "data.path": "text.txt",
            "model.layers": 1,
            "model.width": 16,
            "model.context": 8,
            "optimizer.learning_rate": 0.02,
        },
        "perplexity",
        -2.0,
    ),
    "cartpole": (
        {
            "run.steps": 2500,
            "run.batch_size": 32,
            "task.buffer_size": 2000,
            "task.steps_per_update": 2,
            "task.epsilon_steps": 1000,
            "task.eval_episodes": 8,
            "optimizer.learning_rate": 0.002,
            "eval.every": 500,
            **SMALL,
        },
        "return",
        50,
    ),
    "diffusion": (
        {"run.steps": 200, "model.width": 32, "model.blocks": 1, **SAMPLES},
        "distance",
        -0.1,
    ),
    "gan": ({"run.steps": 200, "model.width": 16, **ONE_BATCH}, "critic/accuracy", 0.5),
    "byol": ({"run.steps": 60, "model.width": 32, **ONE_BATCH}, "neighbour_accuracy", 0.8),
    "sac": ({"run.steps": 300, "run.batch_size": 16, "model.width": 8}, "return", -1800),
    "shakespeare_fast": (
        {
            "run.steps": 40,
            "data.path": "text.txt",
            "model.layers": 1,
            "model.width": 16,
            "model.context": 8,
        },
        "loss",
        -2,
    ),
    "images": (
        {"run.steps": 100, "model.channels": [16], "augment": [], "eval.batch_size": 1024},
        "accuracy",
        0.5,
    ),
    "ppo": ({"run.steps": 600, "task.episodes": 8}, "return", 100),
    "sorting": (
        {
            "run.steps": 150,
            "model.layers": 1,
            "model.width": 16,
            "optimizer.learning_rate": 0.005,
            "optimizer.schedule.warmup_steps": 1,
        },
        "reward",
        0.2,
    ),
    "regression": (
        {"run.steps": 200, "data.label": "body_mass_g", "task.kind": "regression", **SMALL},
        "r2",
        0.7,
    ),
    "cnn": (
        {
            "run.steps": 150,
            "run.batch_size": 16,
            "model.kind": "cnn",
            "model.channels": [8],
            "model.batch_norm": True,
            "run.precision": "bfloat16",
            "targets.ema.decay": 0.9,
            "optimizer.schedule.warmup_steps": 5,
            **SMALL,
        },
        "accuracy",
        0.7,
    ),
}
ELSEWHERE = {"distill", "pendulum"}  # One needs a download, and the other is a case of ppo.
BASES = {"regression": "penguins", "cnn": "digits"}


def test_the_suite_covers_every_shipped_recipe():
    assert {path.stem for path in SHIPPED.glob("*.toml")} - ELSEWHERE == set(RECIPES) - set(BASES)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.sampled(1)
def test_it_is_traced_once_resumes_exactly_and_learns(sh, name, monkeypatch):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 50)
    overrides, metric, bar = RECIPES[name]
    traces, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: (traces.append(1), step(*given))[1])
    trainer.run(BASES.get(name, name), "straight", overrides)
    assert len(traces) == 1
    trainer.run(BASES.get(name, name), "pieces", overrides, stop_at=17)
    trainer.resume("pieces")
    assert sh.digest("pieces") == sh.digest("straight")
    assert sh.history("pieces") == sh.history("straight")
    value = sh.json("eval", "pieces")[metric]
    assert (value if metric == "return" else np.sign(bar) * value) > bar


def test_evaluation_covers_every_row_once_whatever_the_batch_size(sh):
    sh("run", sh.recipe(data={"holdout": None, "eval_path": "fresh.npz"}, eval={"batch_size": 7}))
    data, w = np.load("fresh.npz"), sh.weights("runs/r")
    hidden = np.maximum(data["x"] @ w["hidden/layers/0/kernel"] + w["hidden/layers/0/bias"], 0)
    logits = hidden @ w["output/kernel"] + w["output/bias"]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(100), data["y"]]
    record = sh.history("runs/r")[-1]
    assert record["eval/loss"] == pytest.approx(losses.mean(), 1e-5)
    assert record["eval/accuracy"] == np.mean(logits.argmax(axis=1) == data["y"])


def test_a_label_of_minus_one_is_refused(sh):
    sh.recipe()
    np.savez("blobs.npz", x=np.zeros((4, 2)), y=[0, 1, -1, 1])
    assert "'y' holds -1" in sh("run", "r.toml", status=2).err


@pytest.mark.slow
def test_a_linen_model_trains_its_statistics_and_an_annotated_one_needs_no_mesh(sh):
    assert sh.json("run", sh.recipe(model=sh.model("Old")))["metrics"]["eval/accuracy"] > 0.6
    assert np.abs(sh.weights("runs/r")["BatchNorm_0/mean"]).max() > 0.1
    assert sh.json("count-params", "runs/r")["total"] == 40 + 16 + 27
    outcome = sh.json("run", sh.recipe(model=sh.model("Annotated")), "--dir", "annotated")
    assert outcome["metrics"]["eval/accuracy"] > 0.6


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.slow
def test_dqn_bootstraps_through_truncation_but_not_termination(sh, double):
    task = {
        "kind": "dqn",
        "env": sh.plugin("Corridor"),
        "discount": 0.5,
        "double": double,
        "buffer_size": 500,
        "epsilon_end": 1.0,
        "steps_per_update": 2,
        "envs": 2,
    }
    target = {"kind": "ema", "decay": 0.9} if double else {"kind": "periodic", "every": 20}
    optimizer = {"schedule": {"kind": "cosine"}}
    sh(
        "run",
        sh.recipe(
            run={"steps": 1000, "batch_size": 32},
            data=None,
            model={"hidden": []},
            task=task,
            targets={"slow": target},
            optimizer=optimizer,
        ),
    )
    q = trainer.load("runs/r").predict(np.eye(4)[:3])["prediction"]
    assert_allclose(q, [[1 / 8, 1 / 4], [1 / 8, 1 / 2], [1 / 4, 1]], atol=0.01)
    assert sh.json("eval", "runs/r")["return"] == 1
    replay = section(Checkpoint.open(Store(Path("runs/r/checkpoints/1000"))), "carry/replay")
    assert (replay["terminated"] == (replay["next_x"][:, 3] == 1)).all()


def test_the_sac_recipes_pendulum_is_gymnaxs():
    import gymnax

    from trainer.recipes import sac

    env, params = gymnax.make("Pendulum-v1")
    observation, theirs = env.reset(key := jax.random.key(0), params)
    ours, swing = np.float32([theirs.theta, theirs.theta_dot]), jax.jit(sac.swing)
    for action in np.random.default_rng(0).uniform(0, 1, (40, 1)):
        assert_allclose(sac.observe(ours), observation, atol=1e-3)
        observation, theirs, reward, *_ = env.step(key, theirs, 2 * action, params)
        ours, our_reward = swing(ours, action)
        assert our_reward == pytest.approx(float(reward), abs=1e-3)
    assert params.max_steps_in_episode == sac.LENGTH


def test_shipped_plug_ins_use_only_the_public_api():
    used = {
        n
        for path in SHIPPED.glob("*.py")
        for n in re.findall(r"\btrainer\.(\w+)", path.read_text())
    }
    assert used <= set(trainer.__all__)
