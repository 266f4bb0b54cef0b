"""A score or an export is shown under the name of what made it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.export.model_card import model_card

pytestmark = pytest.mark.slow


def test_the_last_lines_and_the_card_give_no_score_of_other_weights(sh):
    sh("run", sh.recipe(targets={"ema": {"kind": "ema", "decay": 0.9}}))
    fork = ["resume", "runs/r", "--set", "run.steps=40", "--dir"]
    ended = sh.json(*fork, "unscored", "--set", "data.holdout=0")
    assert not ended["targets"] and all(key.startswith("train/") for key in ended["metrics"])
    assert "eval/ema/loss" not in sh.json(*fork, "alone", "--set", "eval.also=[]")["metrics"]

    sh(*fork, "other", "--set", "eval.weights=ema")
    loss = sh.json("eval", "other", "--step", 20, "--weights", "ema")["loss"]
    assert f"| loss | {loss:.4g} |" in model_card(StoredRun.open("other"), 20, "ema", "AutoModel")
    assert not sh.json("resume", "other", "--set", "eval.weights=model")["targets"]


def test_weights_from_a_file_keep_their_origin_and_their_scale(sh):
    sh("run", sh.recipe(lora={"match": ".*", "rank": 2, "alpha": 2}), "--dir", "a")
    sh("run", "r.toml", "--dir", "b", "--stop-at", 10)
    sh("export", "b", "--out", "b.safetensors")
    sh("export", "a", "--weights", "b.safetensors", "--out", "x.safetensors")
    origin = sh.json("inspect", "x.safetensors")
    assert (origin["id"], origin["step"]) == (sh.json("inspect", "b")["id"], 10)
    sh("run", "r.toml", "--dir", "c", "--set", "lora.alpha=16", "--stop-at", 0)
    assert "lora.alpha" in sh("eval", "c", "--weights", "b.safetensors", status=2).err


def test_compare_ranks_all_that_ls_lists_and_tells_environments_apart(sh, monkeypatch):
    sh.recipe(model={"activation": "${env:ACTIVATION}"})
    runs = {"relu": "runs/a", "tanh": "runs/later/b"}
    for seed, (activation, run) in enumerate(runs.items()):
        monkeypatch.setenv("ACTIVATION", activation)
        sh("run", "r.toml", "--dir", run, "--set", f"run.seed={seed}")
    rows = sh.json("compare", "runs")["rows"]
    assert sorted(row["runs"] for row in rows) == [["runs/a"], ["runs/later/b"]]

    code = "import sys, trainer.core.tools.commands.ls; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_runs_from_other_starts_in_the_environment_are_no_repeats(sh, monkeypatch):
    sh("run", sh.recipe(), "--dir", "a")
    sh("run", "r.toml", "--dir", "b", "--set=run.seed=1")
    sh.recipe(warm_start={"path": "${env:BASE}"}, data={"path": "${env:DATA}"})
    for seed, base in enumerate("aab"):
        monkeypatch.setenv("BASE", base)
        monkeypatch.setenv("DATA", shutil.copy("blobs.npz", f"{seed}.npz"))
        sh("run", "r.toml", "--dir", f"runs/{seed}", f"--set=run.seed={seed}")
    assert sorted(row["seeds"] for row in sh.json("compare", "runs")["rows"]) == [[0, 1], [2]]
    sh("eval", "runs/0")


@pytest.mark.slow
def test_a_column_that_the_environment_names_must_stay(sh, monkeypatch):
    Path("t.csv").write_text("x,a,b\n" + "".join(f"{n},{n % 2},{n % 3}\n" for n in range(40)))
    monkeypatch.setenv("LABEL", "a")
    data = {"kind": "table", "path": "t.csv", "label": "${env:LABEL}"}
    sh("run", sh.recipe(data=data), "--stop-at", 0)
    monkeypatch.setenv("LABEL", "b")
    assert "data.label: its environment variable" in sh("resume", "runs/r", status=2).err


@pytest.mark.slow
def test_so_must_the_metric_that_ranks_the_steps(sh, monkeypatch):
    monkeypatch.setenv("METRIC", "accuracy")
    sh("run", sh.recipe(eval={"metric": "${env:METRIC}"}), "--stop-at", 0)
    monkeypatch.setenv("METRIC", "loss")
    assert "eval.metric: its environment variable" in sh("resume", "runs/r", status=2).err


def test_the_report_that_a_sweep_advises_replaces_no_file(sh):
    Path("report.html").write_text("mine")
    assert "--out report-2.html" in sh("sweep", sh.recipe(), "run.steps=5").out
