"""sweep, compare, report, diff, average and the loggers."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from trainer import InputError
from trainer.config.grid import parse_axis
from trainer.core.engine.loop.saving import Saver


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.1,1e-2", [0.1, 0.01]),
        ("adam, sgd", ["adam", "sgd"]),
        ("[8],[8,8]", [[8], [8, 8]]),
        ("linspace(0.1,0.7,4)", [0.1, 0.3, 0.5, 0.7]),
        ("linspace(1,2,1)", [1]),
        ("logspace(3e-4,0.3,4)", [3e-4, 3e-3, 3e-2, 0.3]),
        ("logspace(16,64,3)", [16, 32, 64]),
        ("range(1,7,2)", [1, 3, 5]),
        ("range(0,0.3,0.1)", [0.0, 0.1, 0.2]),
        ("range(3,0,-1)", [3, 2, 1]),
    ],
)
def test_grid_values(text, values):
    assert repr(parse_axis(f"k={text}")) == repr(("k", values))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1,,2",
        "1,1",
        "range(1,1,1)",
        "range(0,1,0)",
        "range(0,1e9,1)",
        "logspace(0,1,3)",
        "linspace(1,2+3,2)",
        "print(1)",
    ],
)
def test_a_wrong_grid_is_refused(text):
    with pytest.raises(InputError, match="--grid"):
        parse_axis(f"k={text}")


@pytest.mark.slow
def test_a_sweep_survives_a_crash_and_a_divergence_and_its_statistics_match_scipy(sh, monkeypatch):
    sh.recipe(run={"seed": 5}, optimizer={"kind": "sgd"}, checkpoint={"every": 10})
    sweep = ["sweep", "r.toml", "--seeds", 3, "--grid", "optimizer.learning_rate=1e30,0.001,0.1"]
    assert "-1" in sh(*sweep[:-1], "optimizer.learning_rate=0.1,-1", "--dir", "none", status=2).err
    assert "3 classes" in sh(*sweep, "model.outputs=3,2", "--dir", "none", status=2).err
    assert not Path("none").exists()
    best, worse, diverged = sh.json(*sweep, "--dir", "whole")["rows"]
    assert (best["settings"], best["seeds"]) == ({"optimizer.learning_rate": 0.1}, [5, 6, 7])
    assert (diverged["diverged"], diverged["mean"]) == (3, None)
    a, b = ([sh.history(run)[-1]["eval/loss"] for run in row["runs"]] for row in (best, worse))
    assert best["mean"] == pytest.approx(np.mean(a))
    assert best["interval"] == pytest.approx(
        scipy.stats.t.interval(0.95, 2, np.mean(a), scipy.stats.sem(a))
    )
    assert worse["p_value"] == pytest.approx(scipy.stats.ttest_ind(a, b, equal_var=False).pvalue)

    save, halves = Saver.save, []

    def crashing(saver, state):
        save(saver, state)
        halves.extend([1] * (saver.progress.step == 10))
        if len(halves) == 2:
            saver.wait()
            raise SystemExit(9)

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", crashing)
        sh(*sweep, "--dir", "broken", status=9)
    again = sh(*sweep, "--dir", "broken", "--set", "run.max_time=1h")
    assert again.err.count("has already") == 4
    assert "from step 10" in again.err
    assert sh("compare", "broken").out == sh("compare", "whole").out.replace("whole", "broken")
    assert (
        "another run.steps" in sh(*sweep, "--dir", "whole", "--set", "run.steps=30", status=2).err
    )
    sh("report", "whole", "--out", "sweep.html")
    assert "3 diverged" in Path("sweep.html").read_text()


def test_compare_ranks_by_the_metric_else_the_losses(sh):
    for name, rate in (("slow", 1e-4), ("fast", 0.02)):
        sh(
            "run",
            sh.recipe(optimizer={"learning_rate": rate}, eval={"metric": "accuracy"}),
            "--dir",
            name,
        )
    result = sh.json("compare", "slow", "fast")
    assert (result["metric"], result["keys"]) == ("eval/accuracy", ["optimizer.learning_rate"])
    assert [row["runs"] for row in result["rows"]] == [["fast"], ["slow"]]
    sh("run", sh.recipe(data={"holdout": 0}), "--dir", "blind")
    assert sh.json("compare", "slow", "blind")["metric"] == "train/loss"


def test_the_report_is_self_contained_and_keeps_text_as_text(sh):
    hostile = "[bias]|<script>alert(1)</script>"
    sh(
        "run",
        sh.recipe(params={"exclude": [hostile]}, eval={"every": 5, "metric": "loss"}),
        "--dir",
        "<b>",
    )
    sh("report", "<b>", "--out", "r.html")
    page = Path("r.html").read_text()
    assert not re.search(r"<script|<b>|https?:|src=", page)
    assert "[bias]|&lt;script&gt;" in page
    assert "at step 20" in page
    assert "hidden/layers/0/kernel" in page.replace("<wbr>", "")
    for key in ("train/loss", "eval/accuracy", "train/learning_rate", "train/grad_norm"):
        assert f"<figcaption>{key}</figcaption><svg" in page


@pytest.mark.slow
def test_diff_and_average_match_numpy(sh):
    sh("run", sh.recipe(checkpoint={"every": 10}, targets={"ema": {"kind": "ema", "decay": 0.9}}))
    early = "runs/r/checkpoints/10"
    a, b, ema = sh.weights(early), sh.weights("runs/r"), sh.weights("runs/r", "--weights", "ema")
    cases = [
        ([early, "runs/r"], a, b, list(a)),
        (
            ["runs/r", "runs/r:ema", "--scope", "output", "--exclude", "bias"],
            b,
            ema,
            ["output/kernel"],
        ),
    ]
    for arguments, first, second, names in cases:
        x, y = (
            np.concatenate([w[name].ravel() for name in names], dtype=float)
            for w in (first, second)
        )
        result = sh.json("diff", *arguments)
        expected = [
            np.abs(x - y).sum(),
            np.linalg.norm(x - y),
            np.abs(x - y).max(),
            x @ y / np.linalg.norm(x) / np.linalg.norm(y),
        ]
        assert_allclose(
            [result[key] for key in ("l1", "l2", "max", "cosine")], expected, rtol=1e-10
        )
        assert {p["name"] for p in result["parameters"]} == set(names)

    sh("average", early, "runs/r", "--shares", "1,3", "--out", "mean.safetensors")
    mean = load_file("mean.safetensors")
    for name in a:
        assert_allclose(mean[name], a[name] / 4 + 3 * b[name] / 4, atol=1e-6)
    losses = [
        sh.json("eval", *words)["loss"]
        for words in ([early], ["runs/r", "--weights", "mean.safetensors"], ["runs/r"])
    ]
    assert losses[0] > losses[1] > losses[2]
    sh(
        "run",
        "r.toml",
        "--set",
        "warm_start.path=mean.safetensors",
        "--dir",
        "next",
        "--stop-at",
        0,
    )
    assert_array_equal(sh.weights("next")["output/kernel"], mean["output/kernel"])
    sh("run", "r.toml", "--set", "model.hidden=[9]", "--dir", "wide", "--stop-at", 0)
    assert (
        "(8,) against (9,)"
        in sh("average", "runs/r", "wide", "--out", "x.safetensors", status=2).err
    )


def test_tensorboard_shows_each_step_once_after_a_resume_and_a_logger_gets_every_record(sh, seen):
    log = {"tensorboard": True, "logger": sh.plugin("logger")}
    sh("run", sh.recipe(log=log, checkpoint={"every": 5}), "--stop-at", 15)
    records = [json.loads(line) for line in Path("runs/r/metrics.jsonl").read_text().splitlines()]
    assert [note[1] for note in seen] == records
    shutil.rmtree("runs/r/checkpoints/15")
    sh("resume", "runs/r")
    events = [
        e
        for file in Path("runs/r/tensorboard").iterdir()
        for e in LegacyEventFileLoader(str(file)).Load()
    ]
    found = [
        (e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "train/loss"
    ]
    assert_allclose(found, [(r["step"], r["train/loss"]) for r in sh.history("runs/r")], rtol=1e-6)


@pytest.mark.slow
def test_a_tie_has_the_same_winner_in_the_terminal_and_the_report(sh):
    sh.recipe(run={"steps": 4})
    swept = sh.json("sweep", "r.toml", "--grid", "optimizer.clip_norm=9e9,8e9")  # Neither clips.
    first, second = (row["mean"] for row in swept["rows"])
    assert first == second
    sh("report", swept["dir"], "--out", "r.html")
    assert f" in {Path(swept['winner']['dir']).name}" in Path("r.html").read_text()
