"""Spikes, skipped steps, rewinds, the log of layers, and what a run says at its end."""

import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest

from trainer.core.engine.learner.metrics import StepMetrics
from trainer.core.engine.loop.progress import Progress
from trainer.core.engine.loop.spikes import find_spikes
from trainer.core.engine.storage.store import Store

OWN = """
import jax.numpy as jnp
import optax

def loss(model, batch, step, training, bad: list[int] = (), factor: float = 1e3):
    logits = model(batch["x"])
    y = batch["y"]
    is_bad = training & jnp.isin(step + 1, jnp.array(bad, int))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(is_bad, 2 - y, y))
    return losses * jnp.where(is_bad, factor, 1)

def rows(): return (([n / 9 % 1, n % 3], n % 3) for n in range(999))
"""


def poisoned(sh, bad=(31,), factor=1e3, run=(), **tables):
    Path("own.py").write_text(OWN)
    usual = {
        "run": {"steps": 60, **dict(run)},
        "task": {"kind": "own.py:loss", "bad": list(bad), "factor": factor},
        "eval": {"every": 6, "metric": "loss"},
        "targets": {"a": {"kind": "power", "snapshot_every": 10}},
    }
    return sh.recipe(**usual | tables)


def summary(sh, run):
    report = sh.json("inspect", run, "--verify")
    assert report["damaged"] == {}
    snapshots = {path.name: data for path, data in sh.contents(f"{run}/snapshots").items()}
    return report["digest"], report["best_step"], sh.history(run), snapshots.keys()


def spikes_in(losses, cuts=()):
    progress, found = Progress(), []
    for part in np.split(np.float32(losses), cuts):
        sums = {"loss": np.stack([part, np.ones_like(part)], axis=1)}
        metrics = StepMetrics(sums, {}, {}, np.ones(len(part), bool), {})
        found += find_spikes(progress, metrics, len(part), ["loss"], 1)
        progress.step += len(part)
    return found


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_spike_and_where_chunks_end_changes_nothing(seed):
    random = np.random.default_rng(seed)
    losses = 2 + 2 * np.exp(-np.arange(3000) / 100) + 0.05 * random.normal(size=3000)
    assert spikes_in(losses) == []
    losses[[3, 1500, 1501, 1502]] += [100, 0.4, 0.45, 1]
    found = spikes_in(losses)
    assert [(spike.step, spike.onset) for spike in found][-1] == (1503, 1501)
    assert found[0].step == 4
    assert found[-1].usual == pytest.approx(np.sort(losses[1502 - 128 : 1502])[63])
    assert spikes_in(losses, np.unique(random.integers(1, 3000, 200))) == found


@pytest.mark.slow
def test_by_default_a_spike_warns_and_keeps_the_checkpoint_before_it(sh):
    told = sh("run", poisoned(sh, checkpoint={"every": 10, "keep": 1})).err
    assert "A spike at step 31" in told and "trainer explain runs/r --step 31" in told
    assert 30 in sh.json("inspect", "runs/r")["checkpoints"]
    assert sh.json("explain", "runs/r")["step"] == 31
    stopped = sh("run", "r.toml", "--dir", "s", "--set", "run.on_spike=stop", status=1).err
    assert "spiked at step 31" in stopped and "Step 30 is saved" in stopped


@pytest.mark.slow
def test_skipped_steps_change_nothing_and_the_data_moves_on(sh):
    poisoned(sh, run={"skip_steps": [[31, 33]]}, optimizer={"schedule": "linear"})
    sh("run", "r.toml", "--stop-at", 30)
    before = sh.weights("runs/r", "--step", "latest")
    sh("resume", "runs/r", "--stop-at", 33)
    after = sh.weights("runs/r", "--step", "latest")
    assert all(np.array_equal(before[name], after[name]) for name in before)
    assert "spike" not in sh("resume", "runs/r").err
    record = next(record for record in sh.history("runs/r") if record["step"] == 35)
    assert record["train/skipped"] == 3
    assert record["train/learning_rate"] == pytest.approx(0.02 * (1 - 34 / 60))
    told = sh("run", "r.toml", "--set", "run.skip_steps=[3, 4]", "--dry-run", status=2).err
    assert "a first and a last step" in told


@pytest.mark.slow
def test_skip_leaves_out_just_the_spike_and_can_be_turned_on_later(sh):
    sh("run", poisoned(sh, run={"skip_steps": [[31, 31]]}), "--dir", "named")
    sh("run", poisoned(sh), "--stop-at", 10)
    assert "was skipped" in sh("resume", "runs/r", "--set", "run.on_spike=skip").err
    expected = sh.weights("named", "--step", "latest")
    for name, array in sh.weights("runs/r", "--step", "latest").items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5)


STREAM = {"kind": "stream", "source": {"kind": "own.py:rows"}, "eval_examples": 20}


@pytest.mark.parametrize(
    ("bad", "factor", "more"),
    [
        (range(31, 44), 1e3, {}),
        pytest.param(
            [31],
            math.nan,
            {"data": STREAM | {"path": None, "holdout": None}},
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_a_rewound_run_is_the_run_with_those_skip_steps(sh, bad, factor, more):
    poisoned(sh, bad, factor, {"on_spike": "rewind", "steps": 70}, **more)
    ended = sh.json("run", "r.toml", "--set", "checkpoint.every=2", "--set", "checkpoint.keep=1")
    skipped = [rewind["skip_steps"] for rewind in ended["rewinds"]]
    assert skipped == [[29, 39], [36, 56]][: 1 + (factor == 1e3)]
    assert Path("runs/r/discarded/1/checkpoints/30").is_dir()
    sh("run", "r.toml", "--dir", "seldom")
    sh(
        "run",
        "r.toml",
        "--dir",
        "named",
        f"--set=run.skip_steps={skipped}",
        "--set=run.on_spike=warn",
    )
    assert summary(sh, "runs/r") == summary(sh, "seldom") == summary(sh, "named")
    found = sh.json("explain", "runs/r", "--step", 31)
    assert (found["reproduced"], found["loss"] is None) == (True, math.isnan(factor))


@pytest.mark.slow
def test_a_rewind_that_is_cut_short_at_any_write_is_completed(sh, monkeypatch):
    sh("run", poisoned(sh, run={"on_spike": "rewind"}), "--dir", "whole")
    move_to, put = Store.move_to, Store.put
    for failing in range(3):
        writes = []

        def cut(method, writes=writes, failing=failing):
            def write(store, *arguments):
                if writes or "discarded" in str(arguments[0]):
                    writes.append(store)
                    if len(writes) > 2 * failing:
                        raise KeyboardInterrupt
                return method(store, *arguments)

            return write

        with monkeypatch.context() as patch:
            patch.setattr(Store, "move_to", cut(move_to))
            patch.setattr(Store, "put", cut(put))
            sh("run", "r.toml", "--dir", failing, status=130)
        assert not json.loads(Path(f"{failing}/run.json").read_text())["rewinds"][0]["done"]
        assert sh.json("inspect", failing)["step"] < 29
        sh("resume", failing)
        assert summary(sh, str(failing)) == summary(sh, "whole")


def test_it_gives_up_when_spikes_keep_coming(sh):
    sh.recipe(run={"steps": 100, "on_spike": "rewind"}, optimizer={"learning_rate": 1000.0})
    told = sh("run", "r.toml", status=1).err
    assert "given up after 2 rewind(s)" in told and "Too high a learning rate" in told


@pytest.mark.slow
def test_one_trial_of_a_fused_sweep_rewinds_alone(sh):
    poisoned(sh, run={"on_spike": "rewind"}, log={"layers": 20})
    sh("sweep", "r.toml", "task.factor=0.01,1000.0", "--fuse", "--dir", "a")
    keys = "--set=run.on_spike=warn", "--set=run.skip_steps=[[29, 39]]"
    sh("sweep", "r.toml", "task.factor=0.01,1000.0", "--fuse", "--dir", "b", *keys)
    assert summary(sh, "a/factor=1000.0,seed=0") == summary(sh, "b/factor=1000.0,seed=0")
    assert "train/skipped" not in sh.history("a/factor=0.01,seed=0")[-1]


@pytest.mark.slow
def test_layers_add_up_to_the_logged_norms_and_change_no_bit(sh):
    groups = [{"match": "output", "learning_rate": 1e-12}]
    sh("run", sh.recipe(optimizer={"groups": groups}), "--dir", "plain")
    sh("run", "r.toml", "--set", "log.layers=5", "--stop-at", 9)
    assert "output are barely moving" in sh("resume", "runs/r").out
    assert sh.digest("runs/r") == sh.digest("plain")
    records = list(map(json.loads, Path("runs/r/layers.jsonl").read_text().splitlines()))
    assert [record["step"] for record in records] == np.repeat([5, 10, 15, 20], 4).tolist()
    for key in ("grad_norm", "update_norm", "weight_norm"):
        together = math.hypot(*(record[key] for record in records[4:8]))
        assert together == pytest.approx(sh.history("runs/r")[1][f"train/{key}"], 1e-4)
    sh("report", "runs/r", "--out", "r.html")
    assert "1: hidden/layers/0; 2: output" in Path("r.html").read_text()


def test_an_average_that_is_far_behind_is_named(sh):
    sh.recipe(targets={"ema": {"kind": "ema", "decay": 0.999}}, eval={"weights": "ema"})
    (doubt,) = sh.json("run", "r.toml")["doubts"]
    assert "'ema' is far behind" in doubt


def test_a_run_records_what_made_it_and_no_secret(sh, monkeypatch):
    def git(*words):
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    git("init", "-q")
    git("add", sh.recipe())
    git("commit", "-qm", "A recipe")
    monkeypatch.setenv("MY_TOKEN", "hunter22")
    monkeypatch.setattr("sys.argv", ["trainer", "run", "--key=hunter22"])
    sh("run", "r.toml", "--stop-at", 5)
    sh.recipe(log={"every": 2})
    sh("run", "r.toml", "--resume")
    first, second = sh.json("inspect", "runs/r")["launches"]
    assert first["commit"] == second["commit"] == git("rev-parse", "HEAD")
    assert (first["clean"], second["clean"], second["step"]) == (True, False, 5)
    assert first["command"][-1] == "--key=<secret>"
    assert first["started"] <= first["ended"] <= second["started"]
    assert not any(b"hunter22" in content for content in sh.contents("runs").values())
