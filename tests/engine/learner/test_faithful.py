"""The recipe trains what it says."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

SGD = {"kind": "sgd"}


@pytest.mark.parametrize(
    ("model", "freeze"),
    [("Normed", ["^norm/"]), ("OldFlags", ["^norm/"]), ("Normed settled", [])],
)
@pytest.mark.sampled(1)
def test_a_frozen_or_settled_batch_norm_keeps_and_uses_its_statistics(sh, model, freeze):
    name, *settled = model.split()
    tables = {"params": {"freeze": freeze}, "data": {"shuffle": False, "holdout": 0}}
    sh.recipe(
        model=sh.model(name, **dict.fromkeys(settled, True)),
        optimizer=SGD,
        log={"every": 1},
        **tables,
    )
    sh("run", "r.toml", "--stop-at", 0)
    first, data = sh.weights("runs/r"), np.load("blobs.npz")
    sh("resume", "runs/r")
    last = sh.weights("runs/r")
    assert_array_equal([last["norm/mean"], last["norm/var"]], [[0] * 3, [1] * 3])
    logits = data["x"][:8] @ first["dense/kernel"] + first["dense/bias"]
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(8), data["y"][:8]])
    assert sh.history("runs/r")[0]["train/loss"] == pytest.approx(loss, 1e-3)


@pytest.mark.parametrize("model", ["Normed", "OldFlags"])
@pytest.mark.sampled(1)
def test_a_model_that_asks_for_its_mode_is_told(sh, seen, model):
    sh("run", sh.recipe(model=sh.model(model), optimizer=SGD))
    assert all(seen[-2][1:]) and not any(seen[-1][1:])
    assert sh.weights("runs/r")["norm/mean"].any()


def test_splitting_a_batch_whose_examples_are_coupled_is_refused_unless_it_is_meant(sh):
    def start(loss, *keys, status=0):
        sh.recipe(task={"kind": sh.plugin(loss)}, optimizer=SGD, run={"microbatches": 2})
        return sh("run", "r.toml", "--dir", loss, "--stop-at", 0, *keys, status=status).err

    assert "Showing it 4 at a time" in start("contrastive", status=2)
    assert not Path("contrastive").exists()
    start("contrastive", "--set=run.per_microbatch=true")
    start("scaled")
    recipe = sh.recipe(run={"microbatches": 8}, model={"batch_norm": True})
    assert "BatchNorm normalizes it against itself" in sh("run", recipe, status=2).err


def test_bfloat16_rounds_only_what_the_model_reads(sh, seen):
    np.savez("t.npz", x=np.ones((8, 4)), time=np.full(8, 100_001.0))
    tables = {"data": {"path": "t.npz", "holdout": 0}, "task": {"kind": sh.plugin("timed")}}
    sh(
        "run",
        sh.recipe(run={"precision": "bfloat16"}, model=sh.model("Line"), optimizer=SGD, **tables),
    )
    assert sh.history("runs/r")[0]["train/late"] == 1
    assert set(seen) == {("dtypes", "bfloat16", "bfloat16")}


def test_rows_of_weight_zero_count_for_nothing(sh):
    rows = [f"{n},1,{3 * n}" if n < 8 else "1e9,0,-999999" for n in range(24)]
    Path("t.csv").write_text("\n".join(["n,w,y", *rows]))
    data = {
        "kind": "table",
        "path": "t.csv",
        "label": "y",
        "weight": "w",
        "holdout": 0,
        "shuffle": False,
    }
    tables = {"task": {"kind": "regression"}, "model": {"hidden": []}, "log": {"every": 1}}
    sh(
        "run",
        sh.recipe(run={"steps": 30}, data=data, optimizer=SGD | {"learning_rate": 0.4}, **tables),
    )
    losses = [record["train/loss"] for record in sh.history("runs/r")]
    assert losses[0] > 0 and losses[1:3] == [None, None]
    assert sh.json("eval", "runs/r", "--data", "t.csv")["rmse"] < 0.01


def test_a_metric_that_is_undefined_has_no_interval_and_uses_no_patience(sh):
    np.savez("a.npz", x=np.ones((100, 4)), y=np.arange(100) % 3, weight=np.arange(100) < 80)
    evaluation = {"every": 2, "metric": "auc", "patience": 1}
    ended = sh(
        "run", sh.recipe(data={"path": "a.npz", "split": "order"}, eval=evaluation), "--json"
    )
    assert ended.json["step"] == 20 and "auc is undefined" in ended.err
    result = sh.json("eval", "runs/r")
    assert result["accuracy"] is None and "accuracy_interval" not in result


@pytest.mark.slow
def test_a_run_that_skips_every_step_fails(sh):
    np.savez("a.npz", x=np.full((100, 4), np.nan), y=np.arange(100) % 3)
    recipe = sh.recipe(run={"on_nonfinite": "skip"}, data={"path": "a.npz"}, optimizer=SGD)
    assert "all 20 steps were skipped" in sh("run", recipe, status=1).err


def test_each_target_has_its_own_random_numbers_and_a_loss_knows_its_mode(sh):
    targets = {name: {"kind": "ema"} for name in "ab"}
    task, evaluation = {"kind": sh.plugin("noises")}, {"batch_size": None}
    sh(
        "run",
        sh.recipe(
            model=sh.model("Noisy"), task=task, targets=targets, optimizer=SGD, eval=evaluation
        ),
    )
    record = sh.history("runs/r")[-1]
    assert record["train/gap"] > 0
    assert (record["train/training"], record["eval/training"]) == (1, 0)


def test_schedule_free_weights_get_statistics_of_their_own(sh):
    tables = {"run": {"batch_size": 100}, "data": {"holdout": 0}, "model": sh.model("Normed")}
    sh("run", sh.recipe(optimizer={"kind": "schedule_free_sgd", "learning_rate": 2.0}, **tables))
    weights = sh.weights("runs/r")
    hidden = np.load("blobs.npz")["x"] @ weights["dense/kernel"] + weights["dense/bias"]
    assert_allclose(weights["norm/mean"], hidden.mean(axis=0), atol=1e-3)
    assert_allclose(weights["norm/var"], hidden.var(axis=0), rtol=1e-3)
