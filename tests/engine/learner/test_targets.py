"""Targets against their formulas, and rebuilding an average of another width."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from scipy.optimize import brentq

from trainer.core.engine.sparse.lazy_ema import LazyEMA


def power(width, **more):
    return {"kind": "power", "width": width, **more}


def test_scheduled_power_and_frozen_targets_match_numpy(sh):
    targets = {
        "byol": {"kind": "ema", "decay": 0.5, "final_decay": 1.0, "include": ["^w"]},
        "power": power(0.1),
        "first": {"kind": "frozen"},
    }
    tables = {
        "task": {"kind": sh.plugin("descend")},
        "optimizer": {"kind": "sgd", "learning_rate": 1.0},
    }
    sh("run", sh.recipe(model=sh.model("Line"), data={"holdout": 0}, targets=targets, **tables))
    length = "--set", "optimizer.schedule.steps=20"  # The decay keeps that, and then holds.
    sh("resume", "runs/r", "--set", "run.steps=25", *length)
    g = brentq(lambda g: (g + 1) / ((g + 2) ** 2 * (g + 3)) - 0.1**2, 0, 100)
    byol = average = 0.5
    for t in range(1, 26):
        decay, b = 1 - 0.5 * (np.cos(np.pi * min(t - 1, 20) / 20) + 1) / 2, (1 - 1 / t) ** (g + 1)
        byol, average = decay * byol + (1 - decay) * (0.5 + t), b * average + (1 - b) * (0.5 + t)
    for name, expected in (("byol", byol), ("power", average), ("first", 0.5)):
        assert_allclose(sh.weights("runs/r", "--weights", name)["w"], expected, rtol=1e-5)


def test_other_widths_are_rebuilt_from_two_targets_snapshots(sh):
    kept = {name: power(width, snapshot_every=20) for name, width in (("a", 0.05), ("b", 0.1))}
    evaluation = {"hooks": [{"kind": sh.plugin("size")}], "metric": "size", "mode": "min"}
    sh.recipe(
        run={"steps": 320},
        data={"holdout": 0},
        model=sh.model("Line"),
        task={"kind": sh.plugin("wander")},
        optimizer={"kind": "sgd"},
        targets=kept | {"narrow": power(0.075), "wide": power(0.15)},
        eval=evaluation,
    )
    sh("run", "r.toml", "--stop-at", 130)
    sh("resume", "runs/r", "--dir", "fork")
    model = sh.weights("fork")["w"]
    for name, width in (("narrow", 0.075), ("wide", 0.15)):
        (row,) = sh.json("ema", "fork", "--width", width, "--out", "w.safetensors")["rows"]
        real, rebuilt = sh.weights("fork", "--weights", name)["w"], load_file("w.safetensors")["w"]
        assert np.linalg.norm(rebuilt - real) < 0.01 * np.linalg.norm(model - real)
        assert row["size"] == pytest.approx(np.abs(real).sum(), 1e-2) and row["error"] < 0.01

    ended = sh("ema", "fork", "--json")
    assert ended.json["best"] == min(ended.json["rows"], key=lambda row: row["size"])["width"]
    assert "cannot fit the width 0.01" in ended.err and len(ended.json["rows"]) > 8
    ended = sh("ema", "fork", "--width", 0.01, "--out", "poor.safetensors", status=2)
    assert "cannot fit the width 0.01" in ended.err and not Path("poor.safetensors").exists()
    assert "0.2887" in sh("ema", "fork", "--width", 0.5, status=2).err
    assert "old value" in sh("resume", "fork", "--set", "targets.a.width=0.2", status=2).err

    path = Path("fork/snapshots/a/40.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    assert "40.safetensors is damaged" in sh("ema", "fork", status=1).err
    assert "snapshots/a/40.safetensors" in sh("inspect", "fork", "--verify", status=1).out


def test_statistics_are_not_combined_and_frozen_weights_are_not_lost(sh):
    targets = {"a": power(0.05, snapshot_every=5), "b": power(0.1, snapshot_every=5)}
    tables = {"params": {"freeze": ["dense/bias"]}, "optimizer": {"kind": "sgd"}}
    sh("run", sh.recipe(model=sh.model("Normed"), targets=targets, **tables))
    sh("ema", "runs/r", "--width", 0.12, "--out", "w.safetensors")
    rebuilt, nearest = load_file("w.safetensors"), sh.weights("runs/r", "--weights", "b")
    assert [n for n in nearest if (rebuilt[n] == nearest[n]).all()] == [
        "dense/bias",
        "norm/mean",
        "norm/var",
    ]
    shutil.rmtree("runs/r/snapshots")
    assert "has no snapshots" in sh("ema", "runs/r", status=2).err


def test_a_teacher_of_another_form_comes_from_another_run_and_outlives_it(sh):
    sh("run", sh.recipe(model=sh.model("Annotated")), "--dir", "taught")
    theirs = sh.weights("taught")
    data = {"holdout": None, "eval_path": "fresh.npz"}
    sh.recipe(
        data=data,
        task={"kind": sh.plugin("imitate")},
        targets={"teacher": {"kind": "frozen", "path": "taught"}},
    )
    sh("run", "r.toml", "--stop-at", 5)
    shutil.rmtree("taught")
    sh("run", "r.toml", "--resume")
    expected = (np.load("fresh.npz")["x"] @ theirs["dense/kernel"] + theirs["dense/bias"]).mean()
    assert sh.history("runs/r")[-1]["eval/taught"] == pytest.approx(expected, 1e-4)
    assert sh.json("eval", "runs/r")["taught"] == pytest.approx(expected, 1e-4)
    assert "a model of its own" in sh("eval", "runs/r", "--weights", "teacher", status=2).err

    from_file = ["run", "r.toml", "--dry-run", "--set", "targets.teacher.path=export.safetensors"]
    assert "[targets.teacher.model]" in sh(*from_file, status=2).err
    sh(*from_file, "--set", f"targets.teacher.model.kind={sh.plugin('Annotated')}")


def test_a_lazy_average_keeps_its_precision_late_in_a_long_run():
    def later(lag):
        return jax.lax.fori_loop(0, 100_000, lambda _, lag: lag.decayed(1e-2), lag)

    lag = jax.jit(later)(LazyEMA.none(np.zeros((1, 1)))).moved(np.array([0]), np.float32([[-1]]))
    assert_allclose(lag.decayed(1e-5).added_to(np.zeros((1, 1))), 1 - 1e-5, rtol=3e-7)
    assert_array_equal(lag.decayed(1.0).added_to(np.ones((1, 1))), 1)
