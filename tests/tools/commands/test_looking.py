"""What a user is shown of runs and exports."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from trainer.core.engine.loop.listeners import ChunkEnded
from trainer.core.engine.runs.outcome import Started
from trainer.core.tools.commands import charts, diagnosis
from trainer.core.tools.commands.progress import TrainingDisplay
from trainer.core.tools.sweeps.ranking import _name

TARGETS = {"ema": {"kind": "ema", "decay": 0.9}, "old": {"kind": "periodic", "every": 8}}


def test_each_target_is_scored_beside_the_model_with_its_distance(sh):
    result = sh.json("run", sh.recipe(targets=TARGETS, eval={"every": 10, "weights": "ema"}))
    model = sh.weights("runs/r", "--weights", "model")
    assert [row["weights"] for row in result["targets"]] == ["model", "ema", "old"]
    for row in result["targets"]:
        name = row["weights"]
        assert row["scores"]["loss"] == sh.json("eval", "runs/r", "--weights", name)["loss"]
        own = sh.weights("runs/r", "--weights", name)
        gap = np.concatenate([(own[key] - model[key]).ravel() for key in model])
        share = np.linalg.norm(gap) / np.linalg.norm(np.concatenate(list(model.values()), None))
        assert (row["distance"] or 0) == pytest.approx(share, rel=1e-4)
    assert re.search(r"\n *old +[\d.]+ +[\d.]+ +[\d.]+ +[\d.]+%", sh("resume", "runs/r").out)


@pytest.mark.parametrize(
    ("form", "out"),
    [
        ("safetensors", "a.safetensors"),
        pytest.param("onnx", "a.onnx", marks=pytest.mark.slow),
        pytest.param("jax", "a", marks=pytest.mark.slow),
    ],
)
def test_an_export_names_its_run_step_and_weights(sh, form, out):
    sh("run", sh.recipe(targets=TARGETS, eval={"every": 10, "weights": "ema"}), "--stop-at", 10)
    id = sh.json("inspect", "runs/r")["id"]
    sh("resume", "runs/r")
    fork = sh.json("resume", "runs/r", "--dir", "fork")
    assert fork["parent"]["id"] == id != sh.json("inspect", "fork")["id"]
    sh("export", "runs/r", "--format", form, "--out", out, "--step", 10, "--weights", "old")
    assert sh.json("inspect", out) == {"export": out, "id": id, "step": 10, "weights": "old"}
    assert "neither a run nor" in sh("inspect", "r.toml", status=2).err


def test_ls_gives_the_loss_and_the_time_left(sh):
    sh("run", sh.recipe(), "--stop-at", 5)
    speed = sh.json("resume", "runs/r", "--stop-at", 5)["metrics"]["train/examples_per_second"]
    (run,) = sh.json("ls")["runs"]
    assert run["loss"] == sh.history("runs/r")[-1]["train/loss"]
    assert run["seconds_left"] == pytest.approx(15 * 8 / speed)


def test_the_progress_line_has_the_tasks_own_figure(capsys):
    with TrainingDisplay() as display:
        display(Started(Path("r"), 0, 4, 9, "cpu", ["train/reward"], "eval/reward", []))
        display(
            ChunkEnded(4, {"loss": 0.0}, [{"step": 4, "train/loss": 0.0, "train/reward": 0.75}])
        )
    assert capsys.readouterr().err.endswith("step 4/4  reward 0.75\n")


def test_rows_are_named_by_what_sets_them_apart():
    usual = {
        "optimizer.learning_rate": 0.1,
        "model.hidden": [8],
        "run.batch_size": 8,
        "data.path": "/a/b",
    }
    changes = [{}, {"optimizer.learning_rate": 1}, {"model.hidden": [8, 8]}, {"data.path": "/a/c"}]
    rows = [{"settings": usual | each, "runs": [f"runs/{n}"]} for n, each in enumerate(changes)]
    _name(rows, list(usual))
    assert [row["name"] for row in rows] == ["0", "learning_rate=1", "hidden=[8,8]", "data.path=c"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([3, 2, 1], "linear"),
        ([3, 0.1, 1e-4], "log"),
        ([3, 1e-5, 0], "symlog"),
        ([3, 0.01, -1], "linear"),
    ],
)
def test_a_loss_that_falls_by_orders_of_magnitude_gets_a_log_axis(values, scale):
    charts.lines("train/loss", [[list(enumerate(values))]], axes := charts.new_axes())
    assert axes.get_yscale() == scale


@pytest.mark.slow
def test_a_confusion_matrix_of_many_classes_is_an_image_with_the_worst_pairs():
    truth = np.arange(1000) % 100
    figure = diagnosis._confusion(truth, np.where(truth == 97, 3, truth), np.arange(100))
    assert "<table" not in figure and "mistakes: 97 taken for 3 (10)." in figure


@pytest.mark.slow
def test_the_report_has_the_targets_and_says_when_it_lacks_trust(sh, monkeypatch):
    shutil.copy(Path(__file__).parents[3] / "recipes/data/penguins.csv", "p.csv")
    Path("own.py").write_text("def log(record): pass")
    data = {"kind": "table", "path": "p.csv", "label": "species"}
    sh("run", sh.recipe(data=data, targets=TARGETS, log={"logger": "own.py:log"}))
    sh("report", "runs/r", "--out", "mine.html")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("stranger").absolute()))
    sh("compare", "runs/r", "--out", "theirs.html")
    mine, theirs = (Path(f"{name}.html").read_text() for name in ("mine", "theirs"))
    assert "confusion matrix" in mine and "needs your trust" not in mine
    assert "confusion matrix" not in theirs and "needs your trust" in theirs
    assert "<h2>Targets, at step 20" in theirs and "distance from the model, as" in theirs
