"""A run against the trained weights that it started from: before and after, and blends."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from trainer.core.engine.parameters.lora import merged


def fine_tune(sh, *keys, **tables):
    """From a classifier of the blobs to one of other blobs, whose classes have moved on by one."""
    sh("run", sh.recipe(), "--dir", "base")
    random = np.random.default_rng(1)
    y = np.arange(100) % 3
    np.savez("moved.npz", x=random.normal(size=(100, 4)) + 2 * np.eye(4)[y], y=(y + 1) % 3)
    tables = {"warm_start": {"path": "base"}, "checkpoint": {"every": 5, "keep": 1}} | tables
    evaluation = {"sets": [{"name": "old", "path": "fresh.npz"}]}
    sh.recipe(data={"path": "moved.npz"}, eval=evaluation, **tables)
    return sh("run", "r.toml", *keys)


@pytest.mark.slow
def test_a_score_that_fell_is_shown_and_a_blend_trades_it(sh):
    said = fine_tune(sh).out
    first, *_, last = sh.history("runs/r")
    base = sh.json("eval", "base", "--data", "fresh.npz")
    assert (first["step"], first["eval/old/loss"]) == (0, pytest.approx(base["loss"]))
    cells = [f"{record['eval/old/accuracy']:.4g}" for record in (first, last)]
    rows = [line.split() for line in said.splitlines()]
    assert ["old/accuracy", *cells, "worse"] in rows
    assert [row[-1] for row in rows if row[:1] == ["loss"]] == ["better"]
    sh("report", "runs/r", "--out", "r.html")
    assert "<td>".join(f"{c}</td>" for c in [*cells, "worse"]) in Path("r.html").read_text()

    start, trained = sh.weights("base"), sh.weights("runs/r")
    shutil.rmtree("base")
    for name, array in sh.weights("runs/r", "--blend", 0.25).items():
        assert_allclose(array, start[name] + 0.25 * (trained[name] - start[name]), atol=1e-6)
    rows = sh.json("eval", "runs/r", "--blend", 0, "--blend", 1)["rows"]
    assert [(row["blend"], row["old/loss"]) for row in rows] == [
        (0, pytest.approx(first["eval/old/loss"])),
        (1, pytest.approx(last["eval/old/loss"])),
    ]


@pytest.mark.slow
def test_the_start_is_scored_once_and_is_never_the_best(sh):
    fine_tune(sh, "--stop-at", 0, "--set=eval.metric=old/loss", "--set=eval.every=10")
    alone = sh.json("eval", "r.toml")
    assert [path.name for path in Path("runs").iterdir()] == ["r"]
    ended = sh.json("resume", "runs/r")
    assert [record["step"] for record in sh.history("runs/r")] == [0, 5, 10, 15, 20]
    assert ended["best"]["step"] == ended["changes"]["step"] == 10
    assert {s["metric"]: s["before"] for s in ended["changes"]["scores"]}["loss"] == alone["loss"]
    assert sh.json("compare", "runs/r")["rows"][0]["mean"] == ended["best"]["value"]
    assert "eval.at_start" in sh("resume", "runs/r", "--set=eval.at_start=false", status=2).err
    assert sh.json("run", "r.toml", "--dir", "a", "--set=eval.at_start=false")["changes"] is None
    assert "no trained weights" in sh("eval", "base", "--blend", 0.5, status=2).err


@pytest.mark.slow
def test_a_fork_keeps_the_start_but_not_the_scores_of_a_set_that_changed(sh):
    fine_tune(sh)
    shutil.copy("fresh.npz", "other.npz")
    keys = "--set=eval.sets.0.path=other.npz", "--set=run.steps=25"
    scores = sh.json("resume", "runs/r", "--dir", "f", *keys)["changes"]["scores"]
    assert {each["metric"].partition("/")[0] for each in scores} & {"loss", "old"} == {"loss"}
    assert_array_equal(
        *(w["output/bias"] for w in (sh.weights("f", "--blend", 0), sh.weights("base")))
    )


@pytest.mark.slow
def test_a_blend_scales_the_change_of_adapters_and_leaves_a_new_head_whole(sh):
    lora = {"match": "layers", "rank": 2, "alpha": 4}
    fine_tune(sh, lora=lora, warm_start={"path": "base", "exclude": ["output"]})
    start = sh.weights("base")
    trained = merged(sh.weights("runs/r"), 2)
    blend = merged(sh.weights("runs/r", "--blend", 0.25), 2)
    name = "hidden/layers/0/kernel"
    assert abs(trained[name] - start[name]).max() > 0.1
    assert_allclose(blend[name], 0.75 * start[name] + 0.25 * trained[name], atol=1e-6)
    assert_array_equal(blend["output/kernel"], trained["output/kernel"])

    sh(
        "run",
        "r.toml",
        "--dir",
        "more",
        "--set=warm_start={path='runs/r'}",
        "--set=lora.train=['^output/kernel$', '^output/bias$']",
    )
    blend = merged(sh.weights("more", "--blend", 0.25), 2)
    for name, array in merged(sh.weights("more"), 2).items():
        assert_allclose(blend[name], 0.75 * trained[name] + 0.25 * array, atol=1e-6)
    assert sh.json("eval", "more", "--blend", 0)["loss"] == pytest.approx(
        sh.history("more")[0]["eval/loss"]
    )


@pytest.mark.slow
def test_a_blend_leaves_the_adapters_and_statistics_of_new_layers_whole(sh):
    model = {"batch_norm": True}
    sh("run", sh.recipe(model=model), "--dir", "base")
    warm_start = {"path": "base", "exclude": ["output", "norm"]}
    sh("run", sh.recipe(model=model, warm_start=warm_start, lora={"match": ".", "rank": 2}))
    trained, blend = (merged(sh.weights("runs/r", "--blend", share), 2) for share in (1, 0))
    assert any(name.endswith("/mean") for name in trained)
    for name, array in sh.weights("base").items():
        is_new = "output" in name or "norm" in name
        assert_allclose(blend[name], trained[name] if is_new else array, atol=1e-6)


@pytest.mark.slow
def test_a_file_of_weights_is_blended_from_the_start(sh):
    fine_tune(sh, lora={"match": "layers", "rank": 2, "alpha": 4})
    sh("run", "r.toml", "--dir", "other", "--set=run.seed=1")
    sh("average", "runs/r", "other", "--out", "mean.safetensors")
    loss = sh.json("eval", "runs/r", "--weights", "mean.safetensors", "--blend", 0)["old/loss"]
    assert loss == pytest.approx(sh.history("runs/r")[0]["eval/old/loss"], 1e-5)


@pytest.mark.slow
def test_a_blend_leaves_a_new_scalar_whole(sh):
    model = sh.model("Tempered")
    sh("run", sh.recipe(model=model), "--dir", "base")
    sh("run", sh.recipe(model=model, warm_start={"path": "base", "exclude": ["temperature"]}))
    assert (
        sh.weights("runs/r", "--blend", 0)["temperature"]
        == sh.weights("runs/r")["temperature"]
        != 1
    )
