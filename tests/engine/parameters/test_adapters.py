"""NNX, Linen, Equinox and plain JAX, through the one protocol."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trainer

FILE = Path(__file__).with_name("frameworks.py")


def model(name, **arguments):
    return {"kind": f"{FILE}:{name}", "hidden": None, **arguments}


def resumes_exactly(sh, run):
    sh("run", "r.toml", "--dir", run, "--stop-at", 7)
    sh("resume", run)
    sh("run", "r.toml", "--dir", f"{run}-whole")
    return sh.digest(run) == sh.digest(f"{run}-whole")


@pytest.mark.slow
def test_one_network_in_four_frameworks_trains_alike(sh):
    groups = [{"match": "^second/", "learning_rate": 0.05}]
    for name in ("Nnx", "Linen", "Equinox", "plain"):
        sh.recipe(
            model=model(name),
            optimizer={"groups": groups},
            params={"freeze": ["^first/(bias|1)"]},
            targets={"ema": {"kind": "ema", "decay": 0.5}},
            eval={"weights": "ema"},
        )
        assert resumes_exactly(sh, name)
        assert sh.json("count-params", "r.toml")["total"] == 4 * 8 + 8 * 3 + 3
        for ours, reference in zip(sh.history(name), sh.history("Nnx"), strict=True):
            assert ours == pytest.approx(reference, rel=1e-4)
        chances = [trainer.load(run).predict("blobs.npz")["probability_1"] for run in (name, "Nnx")]
        assert_allclose(*chances, atol=1e-5)
    assert_allclose(
        sh.weights("Equinox")["first/weight"].T, sh.weights("plain")["first/0"], atol=1e-5
    )
    assert trainer.count_params(trainer.load("Equinox").model).total == 67


@pytest.mark.slow
def test_equinox_state_follows_the_data_under_a_built_in_task_and_under_ones_own_loss(sh):
    sh.recipe(model=model("Stateful"), run={"batch_size": 80})  # Each batch is all the data.
    assert resumes_exactly(sh, "built-in")
    assert sh.json("eval", "built-in") == sh.json("eval", "built-in-whole")
    own = {"model": model("with_state", rate=0.0), "run": {"batch_size": 80}}
    sh("run", sh.recipe(task={"kind": f"{FILE}:stateful_loss"}, **own), "--dir", "own")
    x = np.load("blobs.npz")["x"]
    for run in ("built-in", "own"):
        assert_allclose(sh.weights(run)["norm/batch_state_index.0"], x.mean(axis=0), atol=0.15)
    assert trainer.load("own").model.dropout.inference
    sh("run", sh.recipe(model=model("Stateful"), params={"freeze": ["^norm/"]}), "--dir", "frozen")
    assert not sh.weights("frozen")["norm/batch_state_index.0"].any()


@pytest.mark.parametrize("loss", ["forgetful_loss", "stale_loss"])
def test_a_loss_that_drops_the_new_equinox_state_is_refused_unless_that_is_frozen(sh, loss):
    sh.recipe(model=model("with_state", rate=0.0), task={"kind": f"{FILE}:{loss}"})
    assert "must return (loss, state)" in sh("run", "r.toml", status=2).err
    assert not Path("runs").exists()
    sh("run", "r.toml", "--dry-run", "--set", "params.freeze=['^norm/']")


def test_linen_takes_several_inputs_keeps_other_collections_and_sows(sh):
    sh.recipe(model=model("Busy"))
    arrays = dict(np.load("blobs.npz"), mask=np.tile([1.0, 1, 0, 1], (100, 1)))
    np.savez("blobs.npz", **arrays)
    sh("run", "r.toml")
    weights = sh.weights("runs/r")
    assert (sorted(weights), weights["calls"]) == (["Dense_0/kernel", "calls"], 20)
    sh(
        "run",
        "r.toml",
        "--dir",
        "sown",
        "--set",
        f"task.kind={FILE}:sown_loss",
        "--set",
        "run.steps=200",
    )
    kernel = sh.weights("sown")["Dense_0/kernel"]
    assert np.abs(kernel[[0, 1, 3]]).max() < 0.02 < np.abs(kernel[2]).max()
    assert "example arguments" in sh("count-params", sh.recipe(model=model("Timed")), status=2).err
    assert sh.json("count-params", sh.recipe(model=model("timed")))["total"] == 20


@pytest.mark.parametrize("name", ["TakesRngs", "noisy"])
@pytest.mark.sampled(1)
def test_a_model_that_asks_for_randomness_gets_it_only_in_training(sh, name):
    sh.recipe(model=model(name), run={"batch_size": 80}, optimizer={"learning_rate": 0.0})
    assert resumes_exactly(sh, name)
    assert len({round(record["train/loss"], 4) for record in sh.history(name)}) == 4
    loaded, x = trainer.load(name).model, np.ones((2, 4), "f")
    assert_allclose(loaded(x), loaded(x))
