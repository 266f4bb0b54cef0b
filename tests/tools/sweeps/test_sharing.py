"""Searching, pruning, and several workers on one folder."""

import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from trainer.config.grid import Span
from trainer.core.tools.sweeps.scores import Ranking
from trainer.core.tools.sweeps.search import Study
from trainer.core.tools.sweeps.trials import Sweep

SEARCH = "optimizer.learning_rate=loguniform(1e-4,1)", "run.seed=int(0,9)", "--prune", "--dir"


@pytest.mark.slow
def test_a_search_prunes_and_goes_on_as_if_it_had_never_stopped(sh):
    sh.recipe(eval={"every": 5, "metric": "loss"}, optimizer={"kind": "sgd"})
    rows = sh.json("sweep", "r.toml", "--search", 6, *SEARCH, "whole")["rows"]
    assert all(1e-4 <= row["settings"]["optimizer.learning_rate"] <= 1 for row in rows)
    pruned = [row["runs"][0] for row in rows if row["pruned"]]
    assert (len(rows), rows[0]["pruned"], bool(pruned)) == (6, 0, True)
    assert all(sh.json("inspect", run)["step"] < 20 for run in pruned)
    sh("sweep", "r.toml", "--search", 2, *SEARCH, "parts")
    again = sh.json("sweep", "r.toml", "--search", 6, *SEARCH, "parts")["rows"]
    assert [row | {"runs": 0} for row in again] == [row | {"runs": 0} for row in rows]
    assert sh.json("resume", pruned[0])["status"] == "finished"
    assert (
        "other ranges"
        in sh("sweep", "r.toml", "--search", 9, "run.seed=int(0,5)", "--dir", "parts", status=2).err
    )


@pytest.mark.slow
def test_a_fused_search_draws_no_setting_twice(sh):
    rows = sh.json(
        "sweep", sh.recipe(), "optimizer.learning_rate=0.01,0.02,0.03", "--search", 9, "--fuse"
    )["rows"]
    assert sorted(row["settings"]["optimizer.learning_rate"] for row in rows) == [0.01, 0.02, 0.03]


@pytest.mark.parametrize("seeds", [1, 4])
def test_the_first_eight_settings_are_random_whatever_the_seeds(sh, seeds):
    """Up to then, no draw depends on how the trials before it have ended."""
    sweep = Sweep(Path(sh.recipe()), Path("s"), {}, seeds)
    axes = {"optimizer.learning_rate": Span("uniform", 0, 1)}
    study, fresh = (Study(Ranking("eval/loss"), axes, seeds) for _ in range(2))
    study._told = lambda trial: study.optuna.trial.create_trial(
        params=(point := {key: trial.settings[key] for key in axes}),
        distributions=study._distributions(),
        value=sum(point.values()),
    )
    are_random = []
    for number in range(10):
        point = study.draw(number, 0)
        are_random.append(point == fresh.draw(number, 0))
        study.trials += sweep.at(point)
    assert are_random == [True] * 8 + [False] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.dropout=uniform(0,0.5)"], "Add --search"),
        (["model.dropout=uniform(0,2)", "--search=3"], "model.dropout"),
        (["model.dropout=loguniform(0,1)", "--search=3"], "0 < a < b"),
        (["--prune"], "eval.every"),
        (["data.holdout=uniform(0.1,0.5)", "--search=3"], "differ in data.holdout"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_trial(sh, words, message):
    assert message in sh("sweep", sh.recipe(), *words, status=2).err
    assert not Path("runs").exists()


@pytest.mark.slow
def test_three_workers_of_which_one_is_killed_train_each_step_once(sh):
    Path("note.py").write_text(
        "import os, time\n"
        "def log(record, run):\n"
        "    print(run.name, record['step'], file=open('steps', 'a'))\n"
        "    while 'VICTIM' in os.environ:\n"
        "        open('stuck', 'w'), time.sleep(1)\n"
    )
    sh.recipe(log={"logger": "note.py:log"})
    command = [sys.executable, "-m", "trainer", "sweep", "r.toml", "--seeds=5"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(["env", "VICTIM=1", *command], **quiet)]
    try:
        while not Path("stuck").exists():
            assert workers[0].poll() is None, workers[0].stderr.read()
            time.sleep(0.05)
        workers += [subprocess.Popen(command, **quiet) for _ in range(2)]
        while "Waiting for other workers" not in workers[1].stderr.readline():
            assert workers[1].poll() is None
        workers[0].kill()
        assert [worker.wait(120) for worker in workers[1:]] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    steps = Counter(Path("steps").read_text().splitlines())
    assert steps == Counter(
        ["seed=0 5", *(f"seed={s} {n}" for s in range(5) for n in (5, 10, 15, 20))]
    )
