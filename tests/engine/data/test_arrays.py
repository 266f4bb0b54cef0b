"""Scoring and predicting with arrays that are not quite like those of training."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trainer

PIXELS = np.random.default_rng(5).integers(0, 256, (100, 4), np.uint8)
LABELS = np.arange(100) % 3


@pytest.mark.parametrize(("trained", "given"), [("uint8", "float64"), ("float32", "uint8")])
@pytest.mark.sampled(1)
def test_the_same_values_in_another_dtype_give_the_same_results(sh, trained, given):
    np.savez("a.npz", x=PIXELS.astype(trained), y=LABELS)
    np.savez("b.npz", x=PIXELS.astype(given), y=LABELS)
    sh("run", sh.recipe(data={"path": "a.npz"}))
    a, b = (sh.json("eval", "runs/r", "--data", name) for name in ("a.npz", "b.npz"))
    assert a == b
    loaded = trainer.load("runs/r")
    expected = loaded.predict("a.npz")["probability_0"]
    for same in ("b.npz", PIXELS.tolist()):
        assert_allclose(loaded.predict(same)["probability_0"], expected)
    if trained == "uint8":
        with pytest.raises(trainer.InputError, match="in training it is uint8"):
            loaded.predict(PIXELS / 255)


def test_a_category_beyond_those_of_training_is_reported(sh):
    np.savez("a.npz", x=PIXELS, ids=PIXELS[:, :2] % 5, y=LABELS)
    np.savez("b.npz", x=PIXELS, ids=PIXELS[:, :2] % 6, y=LABELS)
    sh("run", sh.recipe(data={"path": "a.npz"}))
    for command in (["eval", "--data", "b.npz"], ["predict", "b.npz", "--out", "p.csv"]):
        err = sh(command[0], "runs/r", *command[1:], status=1).err
        assert "outside categories/small/embedding" in err


def test_a_loss_may_map_the_mlp_over_examples_with_categories(sh):
    np.savez("a.npz", x=PIXELS, ids=PIXELS[:, :2] % 5, y=LABELS)
    recipe = sh.recipe(data={"path": "a.npz"}, task={"kind": sh.plugin("one_by_one")})
    assert sh.json("run", recipe)["step"] == 20


@pytest.mark.slow
def test_a_nan_in_the_data_is_not_blamed_on_the_learning_rate(sh):
    np.savez("a.npz", x=np.where(np.arange(100)[:, None] == 17, np.nan, PIXELS), y=LABELS)
    err = sh("run", sh.recipe(data={"path": "a.npz", "holdout": 0, "shuffle": False}), status=1).err
    assert "step 3" in err and "holds NaN in 'x'" in err and "learning_rate" not in err


def test_predict_explains_that_it_needs_x(sh):
    np.savez("a.npz", image=PIXELS / 255)
    task = {"kind": sh.plugin("on_images")}
    sh("run", sh.recipe(data={"path": "a.npz"}, model=sh.model("Line"), task=task))
    assert "model(x)" in sh("predict", "runs/r", "a.npz", "--out", "p.csv", status=2).err


def test_eval_refuses_to_split_again_and_load_leaves_the_threads_alone(sh, monkeypatch):
    sh("run", sh.recipe(devices={"threads": 1}))
    assert "trained on" in sh("eval", "runs/r", "--set", "data.split_seed=1", status=2).err
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    monkeypatch.setattr("trainer.core.engine.devices.machine._has_started", lambda: False)
    trainer.load("runs/r")
    assert "PJRT_NPROC" not in os.environ
