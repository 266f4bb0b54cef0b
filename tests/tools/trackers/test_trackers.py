"""One tracked run goes on through kills, and no curve has a step twice."""

import json
import os
import shutil
import signal
import socket
import struct
import threading
from pathlib import Path

import pytest

from trainer.core.built_in import PARTS
from trainer.core.tools.trackers import following

OWN = """
import json, os, signal, time
import jax.numpy as jnp
import optax

def loss(model, batch, step, training):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])
    return losses + jnp.where(training & (step == 51), 1e4, 0)

def log(record, run):
    '''Each of these steps waits until the trackers have it. A kill leaves them ahead of the run.'''
    step = record["step"]
    if str(step) in os.environ.get("WAIT_AT", "").split():
        while min(json.loads(f.read_text())["through"] for f in run.glob("tracked/*.json")) < step:
            time.sleep(0.02)
    if str(step) == os.environ.get("KILL_AT"):
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def spiking(sh, **trackers):
    Path("own.py").write_text(OWN)
    return sh.recipe(
        run={"steps": 80, "on_spike": "rewind"},
        task={"kind": "own.py:loss"},
        eval={"every": 5},
        checkpoint={"every": 20, "keep": 9},
        log={"logger": "own.py:log", **trackers},
    )


def losses(sh, run):
    return [
        (r["step"], r["train/loss"]) for r in sh.history(run) if r.get("train/loss") is not None
    ]


@pytest.fixture(autouse=True)
def quiet_clients(monkeypatch, tmp_path, users_environment):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    users_environment.update(os.environ | settings)
    monkeypatch.setattr(following, "_given_up", {})


class Memory:
    """A tracker that keeps its curves in `runs`, and answers only while it `is_up`."""

    check = staticmethod(lambda settings: None)

    def __init__(self, settings, tracked, name, recipe):
        self.is_up.wait()
        self.run = self.runs.setdefault(tracked.id, {"parent": tracked.parent, "losses": {}})

    def send(self, records):
        for record in records:
            if record.get("train/loss") is not None:
                self.run["losses"].setdefault(record["step"], record["train/loss"])

    def close(self, status):
        self.run["status"] = status


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setitem(PARTS["tracker"], "mlflow", f"{__name__}:Memory")
    monkeypatch.setattr(following, "PERIOD", 0.01)
    Memory.runs = {}
    Memory.is_up = threading.Event()
    Memory.is_up.set()
    yield Memory.runs
    Memory.is_up.set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "count"),
    [("checkpoint.keep=5", 1), ("optimizer.b1=0.5", 2), ("log.every=2", 2), ("run.steps=12", 2)],
)
def test_repeated_steps_begin_a_new_tracked_run_only_if_they_differ(sh, memory, change, count):
    sh("run", sh.recipe(log={"mlflow": True}, checkpoint={"every": 5}), "--stop-at", 15)
    shutil.rmtree("runs/r/checkpoints/15")  # As a kill before that save leaves it.
    sh("resume", "runs/r", "--set", change)
    assert len(memory) == count
    *earlier, last = memory
    assert list(memory[last]["losses"].items()) == losses(sh, "runs/r")
    assert memory[last]["parent"] == next(iter(earlier), None)
    assert memory[last]["status"] == "finished"


@pytest.mark.slow
def test_a_copied_run_goes_on_as_another_and_a_moved_one_as_itself(sh, memory):
    sh("run", sh.recipe(log={"mlflow": True}), "--stop-at", 10)
    first = sh.json("inspect", "runs/r")["id"]
    shutil.copytree("runs/r", "copy")
    sh("resume", "copy", "--set", "optimizer.learning_rate=0.3")
    Path("runs/r").rename("moved")
    sh("resume", "moved")
    assert sh.json("inspect", "moved")["id"] == first
    for run, parent in (("moved", None), ("copy", first)):
        tracked = memory[sh.json("inspect", run)["id"]]
        assert (list(tracked["losses"].items()), tracked["parent"]) == (losses(sh, run), parent)


def test_a_tracker_that_hangs_holds_nothing_up_and_catches_up_later(sh, memory, monkeypatch):
    Memory.is_up.clear()
    with monkeypatch.context() as briefly:
        briefly.setattr(following, "PATIENCE", 0.01)
        ended = sh("run", sh.recipe(log={"mlflow": True}))
    assert "Finished at step 20" in ended.out and "lacks some" in ended.err
    Memory.is_up.set()
    following._given_up.clear()
    assert "lacks some" not in sh("resume", "runs/r").err
    assert [list(run["losses"].items()) for run in memory.values()] == [losses(sh, "runs/r")]

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("stranger").absolute()))
    assert "send its recipe and history to log.mlflow" in sh("resume", "runs/r", status=2).err


def mlflow_runs(uri):
    import mlflow

    client = mlflow.MlflowClient(uri)
    runs = client.search_runs(["0"])
    names = {run.info.run_id: run.data.tags["trainer.id"] for run in runs}
    return {
        names[run.info.run_id]: (
            names.get(run.data.tags.get("mlflow.parentRunId")),
            {
                key: sorted(
                    (p.step, p.value) for p in client.get_metric_history(run.info.run_id, key)
                )
                for key in run.data.metrics
            },
        )
        for run in runs
    }


def wandb_records(file):
    """After a header of 7 bytes, it is a LevelDB log: pieces of records in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        length, kind = struct.unpack_from("<HB", content, at + 4)
        whole += content[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def wandb_runs():
    runs = {}
    for file in Path("wandb").glob("offline-run-*/*.wandb"):
        records = list(wandb_records(file))
        run = next(record.run for record in records if record.HasField("run"))
        config = {item.key: json.loads(item.value_json) for item in run.config.update}
        curves = runs.setdefault(run.run_id, (config["trainer"]["parent"], {}))[1]
        for history in (record.history for record in records if record.HasField("history")):
            for item in history.item:
                key = item.key or "/".join(item.nested_key)
                curves.setdefault(key, []).append((history.step.num, json.loads(item.value_json)))
    return runs


@pytest.mark.faults
def test_three_kills_a_rewind_and_a_fork(sh, user, users_environment):
    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    recipe = spiking(sh, mlflow={"tracking_uri": uri}, wandb={"mode": "offline"})
    secret = "--set=log.wandb.settings.api_key=" + "5ec2e7" * 6 + "0000"
    for step in (15, 30, 35):
        users_environment.update(WAIT_AT=str(step), KILL_AT=str(step))
        user("run", recipe, "--resume", secret, status=-signal.SIGKILL)
    users_environment.update(WAIT_AT="50 80", KILL_AT="")
    assert "Going back to step 40" in user("resume", "runs/r", secret).err
    user("resume", "runs/r/checkpoints/60", "--dir=fork", "--set=optimizer.b1=0.5", secret)

    first, fork = (sh.json("inspect", run)["id"] for run in ("runs/r", "fork"))
    rewound = f"{first}-1"
    for runs in (mlflow_runs(uri), wandb_runs()):
        parents = {id: parent for id, (parent, _) in runs.items()}
        assert parents == {first: None, rewound: first, fork: rewound}
        for _, curves in runs.values():
            assert all(len(dict(curve)) == len(curve) for curve in curves.values())
        assert [step for step, _ in runs[first][1]["train/loss"]] == list(range(5, 55, 5))
        assert runs[rewound][1]["train/loss"] == losses(sh, "runs/r")
        assert runs[fork][1]["train/loss"] == losses(sh, "fork")
    sent = [*Path("wandb").glob("*/*.wandb"), *Path("wandb").glob("*/files/*"), Path("mlflow.db")]
    assert not any(b"5ec2e7" in file.read_bytes() for file in [*sent, *sh.contents("runs")])


@pytest.mark.faults
def test_real_clients_whose_servers_never_answer(sh, user):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        settings = {"base_url": f"http://{address}", "api_key": "0" * 40}
        trackers = {"mlflow": {"tracking_uri": f"http://bob:hunter22@{address}"}}
        trackers["wandb"] = {"mode": "online", "settings": settings}
        ended = user("run", sh.recipe(log=trackers))
    assert "Finished at step 20" in ended.out and "hunter22" not in ended.err
    assert all(f"log.{name}: the tracker lacks some" in ended.err for name in trackers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("mlflow.tracking_url=x", "Did you mean 'tracking_uri'"),
        ("wandb.projet=x", "Did you mean 'project'"),
        ("wandb.id=x", "trainer sets this"),
        ("wandb.mode=of", "log.wandb: mode:"),
        ("wandb=3", "must be true, false or a table"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_folder_is_made(sh, key, words):
    assert words in sh("run", sh.recipe(), "--set", f"log.{key}", status=2).err
    assert not Path("runs").exists()


@pytest.mark.slow
def test_mlflow_takes_its_experiments_id_from_the_environment(sh, monkeypatch):
    uri = f"sqlite:///{Path('mlflow.db').absolute()}"
    client = pytest.importorskip("mlflow").MlflowClient(uri)
    experiment = client.create_experiment("ads")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
    sh("run", sh.recipe(log={"mlflow": {"tracking_uri": uri}}))
    assert len(client.search_runs([experiment])) == 1
