"""What must not reach a run's state, its files or its ranking."""

import json
from pathlib import Path

import numpy as np
import optax
import pytest

import trainer

OWN = """
import jax.numpy as jnp, optax
def loss(model, batch, scale: float = 1.0):
    return scale * optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])
class Centred:
    def init(self, key): return {"mean": jnp.zeros(4), "steps": 0}
    def prepare(self, carry, batch, model, step):
        x = batch["x"] * jnp.where(step == 1, jnp.nan, 1)
        carry["mean"] = 0.9 * carry["mean"] + 0.1 * x.mean(0)
        return carry | {"steps": carry["steps"] + 1}, batch | {"x": x - carry["mean"]}
    loss = staticmethod(loss)
def meddle(model, carry):
    carry["steps"] += 100
    return {"steps": carry["steps"]}
"""


@pytest.fixture(autouse=True)
def own(sh):
    Path("own.py").write_text(OWN)


def test_neither_a_skipped_step_nor_a_hook_changes_the_carry(sh):
    hooks = {"every": 10, "hooks": [{"kind": "own.py:meddle"}]}
    sh("run", sh.recipe(run={"on_nonfinite": "skip"}, task={"kind": "own.py:Centred"}, eval=hooks))
    last = sh.history("runs/r")[-1]
    assert (last["train/skipped"], last["eval/steps"]) == (1, 100 + 19)


def test_a_snapshot_is_missed_when_it_has_gone_and_no_output_replaces_one(sh):
    sh("run", sh.recipe(targets={"a": {"kind": "power", "snapshot_every": 5}}))
    snapshot = Path("runs/r/snapshots/a/10.safetensors")
    assert "belongs to the run" in sh("export", "runs/r", "--out", snapshot, status=2).err
    sh("export", "runs/r", "--out", "runs/r/model.safetensors")
    snapshot.unlink()
    damaged = sh.json("inspect", "runs/r", "--verify", status=1)["damaged"]
    assert damaged == {"snapshots/a/10.safetensors": "is missing"}


@pytest.mark.slow
def test_a_search_passes_over_a_draw_that_cannot_be_trained(sh):
    sh.recipe(run={"steps": 1, "batch_size": 8})
    sh("sweep", "r.toml", "run.microbatches=int(2,4)", "--search", 3, "--dir", "s")
    rounds = json.loads(Path("s/search.json").read_text())["rounds"]
    assert sorted(point["run.microbatches"] for (point,) in rounds) == [2, 4]


@pytest.mark.slow
def test_a_finished_optimizer_logs_no_rate_and_a_model_that_needs_more_says_so(sh):
    data = {"x": np.ones((8, 2), "f"), "y": np.arange(8) % 2}
    recipe = {"run": {"steps": 1}, "data": data, "model": {"kind": "mlp", "hidden": []}}
    ended = trainer.run(recipe | {"optimizer": optax.sgd(0.3)}, "live", progress=False)
    assert "train/learning_rate" not in ended.metrics
    sh("run", "diffusion", "--stop-at", 0, "--set=model.width=4")
    np.savez("x.npz", x=np.zeros((1, 8, 8), np.uint8))
    assert "also needs" in sh("predict", "runs/diffusion", "x.npz", "--out", "p.csv", status=2).err
