"""A stopped run goes on exactly, and what may change when it does."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import trainer
from trainer.core.engine.data.order import examples_at
from trainer.core.engine.evaluation.scorer import Evaluator
from trainer.core.engine.host.notices import TrainerWarning

EVERYTHING = {
    "run": {"steps": 40},
    "model": {"dropout": 0.2, "batch_norm": True},
    "optimizer": {"schedule": {"kind": "cosine", "warmup_steps": 4, "final_fraction": 0.1}},
    "targets": {"ema": {"kind": "ema", "decay": 0.9}, "old": {"kind": "periodic", "every": 7}},
    "eval": {"every": 6, "weights": "ema", "metric": "loss"},
}


def same_run(sh, a, b):
    keys = ("digest", "step", "best_step", "best_value")
    first, second = (sh.json("inspect", run) for run in (a, b))
    assert [first[key] for key in keys] == [second[key] for key in keys]
    assert sh.history(a) == sh.history(b)


def test_stops_anywhere_give_the_unbroken_run(sh):
    sh("run", sh.recipe(**EVERYTHING), "--dir", "straight")
    assert "trainer resume runs/r" in sh("run", "r.toml", "--stop-at", 17).out
    assert sh.digest("runs/r") != sh.digest("straight")
    sh("resume", "runs/r")
    same_run(sh, "runs/r", "straight")
    # An epoch is 10 steps: one before its end, at it, and one after.
    for stop in (9, 10, 11, 40):
        sh("run", "r.toml", "--dir", "pieces", "--resume", "--stop-at", stop)
    same_run(sh, "pieces", "straight")
    before = sh.contents("pieces")
    assert "already finished" in sh("resume", "pieces").err
    assert sh.contents("pieces") == before


def test_cadence_never_changes_the_weights(sh):
    trainer.run(sh.recipe(**EVERYTHING), "a")
    trainer.run("r.toml", "b", {"log.every": 1, "eval.every": 13, "checkpoint.every": 9})
    assert sh.digest("a") == sh.digest("b")
    losses = np.reshape([record["train/loss"] for record in sh.history("b")], (8, 5))
    means = [record["train/loss"] for record in sh.history("a") if "train/loss" in record]
    assert means == pytest.approx(losses.mean(axis=1), 1e-12)


def test_patience_survives_a_stop_and_the_best_is_kept(sh):
    evaluation = {"every": 2, "metric": "loss", "mode": "max", "patience": 3}
    outcome = trainer.run(
        sh.recipe(eval=evaluation, checkpoint={"every": 1, "keep": 1}), "straight"
    )
    assert (outcome.status, outcome.step, outcome.best["step"]) == ("early_stopped", 8, 2)
    trainer.run("r.toml", "pieces", stop_at=5)
    trainer.resume("pieces")
    same_run(sh, "pieces", "straight")
    assert sh.json("inspect", "pieces")["checkpoints"] == [2, 8]
    assert sh.json("eval", "pieces")["loss"] == outcome.best["value"]
    assert sh.json("eval", "pieces", "--step", "latest")["step"] == 8


def test_a_signal_during_evaluation_saves_and_the_evaluation_is_done_later(sh, monkeypatch):
    sh("run", sh.recipe(**EVERYTHING), "--dir", "straight")
    evaluate = Evaluator.__call__

    def interrupted(self, eval_state, stop):
        if eval_state.step in at:
            at.remove(eval_state.step)
            signal.raise_signal(signal.SIGTERM)
        return evaluate(self, eval_state, stop)

    at = [30, 40]
    monkeypatch.setattr(Evaluator, "__call__", interrupted)
    assert sh.json("run", "r.toml", status=143)["step"] == 30
    assert sh.json("resume", "runs/r", status=143)["step"] == 40
    sh("resume", "runs/r")
    same_run(sh, "runs/r", "straight")


def test_max_time_stops_cleanly(sh):
    recipe = sh.recipe(run={"steps": 10**9, "max_time": "0.001s"})
    assert sh.json("run", recipe)["status"] == "out_of_time"
    assert sh.json("resume", "runs/r", "--set", "run.max_time=1h", "--stop-at", 3)["step"] == 3


def counting(sh, steps, **source):
    data = {"kind": sh.plugin("Counting"), "path": None, "holdout": 0, "shuffle": False, **source}
    tables = {"run": {"steps": steps}, "log": {"every": 1000}, "task": {"kind": "regression"}}
    return sh.recipe(data=data, model=sh.model("Line"), **tables)


def test_a_resume_at_step_5000_reads_no_earlier_batch(sh, seen):
    sh("run", counting(sh, 5010, length=50_000), "--stop-at", 5000)
    seen.clear()
    sh("resume", "runs/r")
    read = {index for note in seen if note[0] == "read" for index in note[1]}
    # The last examples are read to tell whether the data has changed.
    assert read == {*range(40_000, 40_080), *range(49_992, 50_000)}


def test_a_failing_source_costs_no_finished_step(sh):
    with pytest.raises(ConnectionError):
        sh("run", counting(sh, 100, length=1000, fail_from=16))
    assert sh.json("inspect", "runs/r")["step"] == 2


@given(st.integers(1, 500), st.integers(0, 2**32 - 1))
def test_each_epoch_has_every_example_once(length, seed):
    epochs = examples_at(np.arange(3 * length), length, seed).reshape(3, length)
    assert_array_equal(np.sort(epochs), np.tile(np.arange(length), (3, 1)))
    assert length < 20 or not np.array_equal(epochs[0], epochs[1])


def test_shuffles_are_even():
    epochs = examples_at(np.arange(7 * 7000), 7, 0).reshape(-1, 7)
    counts = (epochs[:, :, None] == np.arange(7)).sum(axis=0)
    assert np.abs(counts - 1000).max() < 4 * np.sqrt(1000)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.hidden=[9]", "model/hidden/layers/0/bias: was float32[8], is now float32[9]"),
        ("params.freeze=['output']", "is now absent"),
        ("targets.ema.kind=ema", "targets/ema/output/bias: was absent"),
        ("optimizer.kind=adamw", 'optimizer.kind: was "adam"'),
        ("run.batch_size=4", "run.batch_size: was 8"),
        ("data.holdout=0.5", "data.holdout: was 0.2"),
        ("data.path=other.npz", "The data has changed"),
        ("run.steps=5", "already at step 10"),
    ],
)
@pytest.mark.sampled(1)
def test_changes_that_would_break_the_run_are_refused(sh, override, words):
    sh("run", sh.recipe(), "--stop-at", 10)
    np.savez("other.npz", x=np.zeros((100, 4)), y=np.arange(100) % 3)
    before = sh.contents("runs")
    assert words in sh("resume", "runs/r", "--set", override, status=2).err
    assert sh.contents("runs") == before


def test_a_moved_run_with_moved_data_goes_on(sh):
    sh("run", sh.recipe(), "--dir", "straight")
    sh("run", "r.toml", "--stop-at", 10)
    shutil.move("runs/r", "elsewhere")
    shutil.move("blobs.npz", "moved.npz")
    assert "--set data.path" in sh("resume", "elsewhere", status=2).err
    sh("resume", "elsewhere", "--set", "data.path=moved.npz")
    same_run(sh, "elsewhere", "straight")
    assert sh.json("eval", "elsewhere")["examples"] == 20


def test_going_back_needs_a_fork_and_leaves_the_original(sh):
    sh("run", sh.recipe(**EVERYTHING, checkpoint={"every": 10, "keep": 2, "keep_every": 15}))
    best = sh.json("inspect", "runs/r")
    assert best["checkpoints"] == sorted({15, 30, 36, 40, best["best_step"]})
    before = sh.contents("runs")
    assert "--dir" in sh("resume", "runs/r/checkpoints/30", status=2).err
    sh("resume", "runs/r/checkpoints/30", "--dir", "fork")
    assert sh.contents("runs") == before
    same_run(sh, "fork", "runs/r")


def test_a_run_uses_its_own_copies_of_plugins_and_their_neighbours(sh):
    Path("sizes.py").write_text("OUTPUTS = 3\n")
    Path("net.py").write_text(
        "from flax import nnx\nimport sizes\n"
        "def make(rngs): return nnx.Linear(4, sizes.OUTPUTS, rngs=rngs)\n"
    )
    sh("run", sh.recipe(model={"kind": "net.py:make", "hidden": None}), "--dir", "straight")
    sh("run", "r.toml", "--stop-at", 7)
    Path("sizes.py").write_text("raise SystemExit('edited')\n")
    assert "sizes.py has changed" in sh("run", "r.toml", "--resume", "--stop-at", 9).err
    for name in ("net.py", "sizes.py"):
        Path(name).unlink()
    sh("resume", "runs/r", "--dir", "fork")
    shutil.rmtree("runs")
    same_run(sh, "fork", "straight")
    assert trainer.load("fork").predict(np.zeros((2, 4)))["prediction"].shape == (2,)


def test_python_warns_when_jax_has_started_with_other_threads(sh, monkeypatch):
    trainer.run(sh.recipe(devices={"platform": "cpu"}), stop_at=3)
    monkeypatch.setenv("PJRT_NPROC", "977")
    with pytest.warns(TrainerWarning, match="already started with 977"):
        trainer.resume("runs/r")


def test_warm_start_takes_matching_weights_and_reports(sh):
    sh("run", sh.recipe(), "--dir", "first")
    trained = sh.weights("first")
    sh("run", sh.recipe(warm_start={"path": "first", "include": ["hidden"]}), "--stop-at", 0)
    started = sh.weights("runs/r")
    assert_array_equal(started["hidden/layers/0/kernel"], trained["hidden/layers/0/kernel"])
    assert not started["output/bias"].any()

    save_file({"output/bias": np.ones(3, "f"), "extra": np.ones(1, "f")}, "part.safetensors")
    recipe = sh.recipe(warm_start={"path": "part.safetensors"})
    err = sh("run", recipe, "--dir", "second", "--stop-at", 0).err
    assert all(words in err for words in ("1 loaded: output/bias", "3 missing", "1 unused: extra"))
    narrower = sh.recipe(warm_start={"path": "first"}, model={"hidden": [7]})
    assert "(8,) there and (7,) here" in sh("run", narrower, "--dir", "third", status=2).err


def test_a_new_metric_brings_its_own_direction_and_a_finished_runs_best_is_safe(sh):
    sh("run", sh.recipe(eval={"every": 5, "metric": "accuracy"}), "--stop-at", 10)
    best = sh.json("resume", "runs/r", "--set", "eval.metric=loss")["best"]
    assert best["value"] == min(record["eval/loss"] for record in sh.history("runs/r")[2:])
    before = sh.contents("runs")
    assert "discard the best" in sh("resume", "runs/r", "--set", "eval.metric=auc", status=2).err
    assert sh.contents("runs") == before


@pytest.mark.parametrize(("every", "saved"), [(None, 20), (5, 5)])
def test_a_failed_evaluation_costs_no_step(sh, monkeypatch, every, saved):
    def failing(*given):
        raise trainer.RunError("In evaluation")

    monkeypatch.setattr(Evaluator, "__call__", failing)
    sh("run", sh.recipe(eval={"every": every}), status=1)
    assert sh.json("inspect", "runs/r")["step"] == saved


def test_defaults_that_do_not_fit_their_annotations_still_resume(sh):
    recipe = sh.recipe(model=sh.model("misdeclared"))
    sh("run", recipe, "--stop-at", 5)
    assert sh.json("resume", "runs/r")["step"] == 20
    assert "model.bias" in sh("run", recipe, "--dir", "n", "--set", "model.bias=1", status=2).err


def test_a_change_to_what_the_weights_compute_needs_steps_and_a_new_best(sh):
    sh("run", sh.recipe(eval={"every": 5, "metric": "loss"}))
    before, change = sh.contents("runs/r"), ("--set", "model.activation=tanh")
    assert "no step is left" in sh("resume", "runs/r", *change, status=2).err
    assert sh.contents("runs/r") == before
    ended = sh("resume", "runs/r", *change, "--set", "run.steps=25", "--json")
    assert "still read with the old model" in ended.err
    assert ended.json["best"]["step"] == 25


def test_a_best_checkpoint_that_is_gone_is_chosen_anew(sh):
    worst = {"every": 5, "metric": "loss", "mode": "max"}
    assert sh.json("run", sh.recipe(eval=worst), "--stop-at", 10)["best"]["step"] == 5
    Path("runs/r/checkpoints/5/checkpoint.json").write_text("{")
    assert sh.json("resume", "runs/r")["best"]["step"] == 15
    assert sh.json("eval", "runs/r", "--step", "best")["step"] == 15


def test_a_source_that_goes_wrong_later_fails_the_run_and_keeps_its_steps(sh):
    data = {"kind": sh.plugin("Shrinking"), "path": None, "holdout": 0, "shuffle": False}
    recipe = sh.recipe(data=data, model=sh.model("Line"), task={"kind": "regression"})
    assert "in training it is (4,)" in sh("run", recipe, status=1).err
    assert 0 < sh.json("inspect", "runs/r")["step"] <= 6


@pytest.mark.parametrize("scale", ["float(FILE.read_text())", "2.0 if FILE.exists() else 1.0"])
@pytest.mark.sampled(1)
def test_a_plugin_that_needs_a_file_beside_it_is_refused_before_it_trains(sh, scale):
    code = "from pathlib import Path\nFILE = Path(__file__).with_name('scale')\n"
    loss = "def loss(model, batch): return model(batch['x']).mean() * SCALE\n"
    Path("scale").write_text("2")
    Path("near.py").write_text(f"{code}SCALE = {scale}\n{loss}")
    assert "uses __file__" in sh("run", sh.recipe(task={"kind": "near.py:loss"}), status=2).err
    assert not Path("runs").exists()
    Path("near.py").write_text(f"{code}SCALE = 2.0\n{loss}")
    sh("run", "r.toml", "--stop-at", 0)
