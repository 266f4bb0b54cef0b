"""Recipes as dicts with live objects, loggers with arguments, and `ls`."""

import re
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

import trainer
from trainer.core.engine.assembly import plugins
from trainer.core.engine.storage.store import Store


def live_recipe(sh):
    sh.recipe()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Linear(4, 3, rngs=rngs)

        def __call__(self, x):
            return self.layer(x)

    def loss(model, batch):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])

    return {
        "run": {"steps": 60},
        "data": dict(np.load("blobs.npz"), holdout=0.2),
        "model": {"kind": Net},
        "task": loss,
        "optimizer": optax.adam(0.1),
    }


def test_live_objects_train_and_resume_once_they_are_made_again(sh, capsys):
    recipe = live_recipe(sh)
    whole = trainer.run(recipe)
    said = capsys.readouterr().err
    assert "cannot hold your live data, model, task, optimizer" in said
    assert re.search(r"\rstep 60/60  loss [\d.]+  eval/loss", said)
    assert np.mean(whole.model(recipe["data"]["x"]).argmax(1) == recipe["data"]["y"]) > 0.8
    assert [record["step"] for record in whole.history] == [50, 60]

    part = trainer.run(recipe, stop_at=7).dir
    plugins.LIVE.clear()  # As in a new process.
    assert "resume=True" in sh("resume", part, status=2).err
    assert len(sh.weights(part)) == 2
    with pytest.raises(trainer.InputError, match="data has changed"):
        trainer.run(
            recipe | {"data": recipe["data"] | {"y": recipe["data"]["y"][::-1]}}, part, resume=True
        )
    trainer.run(live_recipe(sh), part, resume=True)
    assert sh.digest(part) == sh.digest(whole.dir)


def test_a_live_model_starts_from_its_own_weights_and_a_list_is_a_data_set(sh):
    recipe, model = live_recipe(sh), nnx.Linear(4, 3, rngs=nnx.Rngs(7))
    pairs = list(zip(recipe["data"]["x"], recipe["data"]["y"], strict=True))
    ended = trainer.run(recipe | {"model": model, "data": pairs}, stop_at=0, progress=False)
    np.testing.assert_array_equal(ended.model.kernel[...], model.kernel[...])


@pytest.mark.slow
def test_ls_tells_each_state(sh):
    sh.recipe(eval={"metric": "accuracy"})
    best = sh.json("run", "r.toml", "--dir", "runs/a/done")["best"]
    for name in ("live", "paused", "torn"):
        sh("run", "r.toml", "--dir", f"runs/{name}", "--stop-at", 5)
    sh("run", "r.toml", "--dir", "runs/wild", "--set", "optimizer.learning_rate=1e30", status=1)
    Path("runs/torn/run.json").write_text("{")
    with Store(Path("runs/live")).locked():
        runs = sh.json("ls")["runs"]
    assert [(run["dir"], run["status"], run["step"]) for run in runs] == [
        ("runs/a/done", "finished", 20),
        ("runs/live", "running", 5),
        ("runs/paused", "stopped", 5),
        ("runs/torn", "failed", None),
        ("runs/wild", "failed", 0),
    ]
    assert runs[0]["best"] == best
    assert re.search(r"runs/paused +stopped +5/20 ", sh("ls", "runs").out)
