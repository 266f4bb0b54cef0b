"""Fused sweeps, against the same trials trained one by one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from trainer.core.engine.compile.strides import DynamicLoop
from trainer.core.engine.loop.saving import DeferringSaver, Saver

RATES = "optimizer.learning_rate=0.01,0.03"
STEPS = ["--set", "run.steps=100", "--set", "eval.every=50", "--set", "log.every=20"]
CASES = {
    "a table": (
        "penguins",
        [
            "model.dropout=0.1,0.3",
            "optimizer.weight_decay=0.1",
            "--set=model.hidden=[8]",
            "--set=targets.a.kind=ema",
            "targets.a.decay=0.5",
        ],
    ),
    "a plug-in loss": (
        "mean_teacher",
        ["task.consistency=1.5,4.0", "--set=model.hidden=[8]", "--set=run.microbatches=1"],
    ),
    "two losses": (
        "gan",
        [
            "optimizer.learning_rate=1e-4,3e-4",
            "--set=model.width=8",
            "--set=losses.1.every=2",
            "--set=run.batch_size=8",
            "--set=eval.batch_size=8",
        ],
    ),
    "dqn": (
        "cartpole",
        [
            "task.discount=0.5,0.9",
            "--set=model.hidden=[8]",
            "--set=task.buffer_size=64",
            "--set=task.warmup=64",
            "--set=task.eval_episodes=2",
            "--set=task.epsilon_steps=50",
        ],
    ),
}


def assert_alike(sh, fused, alone):
    for ours, theirs in zip(sh.history(fused), sh.history(alone), strict=True):
        assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-4)
    reference = sh.weights(alone, "--step", "latest")
    for name, array in sh.weights(fused, "--step", "latest").items():
        assert_allclose(array, reference[name], atol=3e-4)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_fused_trial_is_the_trial_alone(sh, case, gpu_programs):
    if case in ("a table", "dqn"):  # These run under vmap, and the others take turns.
        gpu_programs()
    recipe, words = CASES[case]
    ended = sh("sweep", recipe, *words, *STEPS, "--seeds", 2, "--fuse", "--dir", "fused", "--json")
    assert "Group 1: 4 trials as one program" in ended.err
    last = max(run for row in ended.json["rows"] for run in row["runs"])
    sh("run", f"{last}/recipe.toml", "--dir", "alone")
    assert_alike(sh, last, "alone")
    assert len({str(sh.history(run)) for row in ended.json["rows"] for run in row["runs"]}) == 4


@pytest.mark.slow
def test_groups_follow_shapes_and_no_trial_touches_another(sh):
    sh.recipe(
        run={"steps": 60, "microbatches": 2},
        eval={"every": 5, "metric": "loss", "patience": 2},
        optimizer={"kind": "sgd"},
    )
    grid = "optimizer.learning_rate=0.0,0.1,1e30", "model.hidden=[8],[4]"
    ended = sh("sweep", "r.toml", *grid, "--fuse", "--dir", "s")
    assert (
        "Group 2: 3 trials as one program, differing in optimizer.learning_rate; model.hidden = [4]"
        in ended.err
    )
    states = sorted((run["status"], run["step"]) for run in sh.json("ls", "s")["runs"])
    assert states[:4] == [("failed", 0)] * 2 + [("finished", 15)] * 2
    assert all(state == "finished" and step > 40 for state, step in states[4:])
    winner = next(line for line in ended.out.splitlines() if "trainer resume" in line).split()[6:]
    sh("run", f"{winner[1]}/recipe.toml", "--dir", "alone")
    assert_alike(sh, winner[1], "alone")
    assert sh.json(*winner)["step"] == 120
    sh("report", "s", "--out", "s.html")
    assert "eval/loss against model.hidden" in Path("s.html").read_text()


@pytest.mark.slow
def test_a_fused_sweep_that_dies_between_two_trials_saves_resumes_bit_for_bit(sh, monkeypatch):
    sh.recipe(
        run={"steps": 30},
        model={"dropout": 0.1},
        checkpoint={"every": 10},
        eval={"every": 4, "metric": "accuracy"},
    )
    command = "sweep", "r.toml", RATES, "--seeds", 2, "--fuse", "--dir"
    sh(*command, "whole")
    write, saves = DeferringSaver.write, []

    def dying(saver, state):
        saves.append(1)
        if len(saves) > 6:  # Two trials have saved step 20, and two only step 10.
            raise KeyboardInterrupt
        write(saver, state)

    with monkeypatch.context() as patch:
        patch.setattr(DeferringSaver, "write", dying)
        patch.setattr(DeferringSaver, "rescue", lambda saver, state: None)
        patch.setattr(DeferringSaver, "settle", Saver.settle)
        sh(*command, "parts", status=130)
    assert [run["step"] for run in sh.json("ls", "parts")["runs"]] == [20, 20, 10, 10]
    sh(*command, "parts")
    for run in Path("whole").glob("learning*"):
        assert sh.digest(f"parts/{run.name}") == sh.digest(run)
        assert sh.history(f"parts/{run.name}") == sh.history(run)
        assert np.all(sh.json("eval", f"parts/{run.name}") == sh.json("eval", run))


def test_a_crash_in_a_fused_sweep_is_noted_and_costs_no_trial_its_steps(sh):
    Path("log.py").write_text("def log(record): assert record['step'] < 10, 'the logger broke'")
    sh.recipe(log={"logger": "log.py:log"}, eval={"every": 5})
    with pytest.raises(AssertionError, match="the logger broke"):
        sh("sweep", "r.toml", RATES, "--fuse", "--dir", "s")
    runs = sh.json("ls", "s")["runs"]
    assert [(run["status"], run["error"]) for run in runs] == [("failed", "the logger broke")] * 2
    assert [run["step"] for run in runs] == [10, 10]


def test_a_trial_that_has_ended_takes_no_more_turns(sh, monkeypatch):
    calls = []
    compiled = DynamicLoop.compiled

    def counting(loop, compile):
        advance = compiled(loop, compile)
        return lambda *given: calls.append(given[-1]) or advance(*given)

    monkeypatch.setattr(DynamicLoop, "compiled", counting)
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda platform=None: devices)
    sh.recipe(eval={"every": 2, "metric": "loss", "patience": 1})
    sh("sweep", "r.toml", "optimizer.learning_rate=0.0,0.02", "--fuse", "--dir", "s")
    assert [run["step"] for run in sh.json("ls", "s")["runs"]] == [4, 20]
    assert sum(calls) == 24


@pytest.mark.slow
def test_a_carry_may_hold_a_random_key(sh):
    Path("own.py").write_text(
        "import jax\n"
        "class Noisy:\n"
        "    def init(self, key): return key\n"
        "    def prepare(self, key, batch, model): return jax.random.fold_in(key, 1), batch\n"
        "    def loss(self, model, batch, carry):\n"
        "        return (model(batch['x']) - jax.random.normal(carry)) ** 2\n"
    )
    sh("sweep", sh.recipe(task={"kind": "own.py:Noisy"}), "--seeds", 2, "--fuse", "--dir", "s")
    sh("run", "r.toml", "--set", "run.seed=1")
    assert_alike(sh, max(Path("s").glob("*seed=*")), "runs/r")


@pytest.mark.slow
def test_lanes_spread_over_devices(sh):
    command = [
        sys.executable,
        "-m",
        "trainer",
        "sweep",
        sh.recipe(),
        "--seeds=3",
        "--fuse",
        "--json",
    ]
    result = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    sh("run", "r.toml", "--set", "run.seed=2")
    assert_alike(sh, json.loads(result.stdout)["rows"][0]["runs"][2], "runs/r")
