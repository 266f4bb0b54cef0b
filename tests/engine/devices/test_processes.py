"""What needs real processes: kills, signals, cores, devices, and hosts on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[3]
ENDLESS = {"run": {"steps": 10**9}, "checkpoint": {"every": "1h"}}


@contextmanager
def started(*commands, **environment):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "trainer", *map(str, command), "--json"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        )
        for command in commands
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def ended(process, status):
    out, err = process.communicate(timeout=120)
    assert process.returncode == status, err
    assert "Traceback" not in err
    return json.loads(out) if out else None


def wait_for(condition, *processes):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def has_logged(past=0):
    path = Path("runs/r/metrics.jsonl")
    return path.exists() and path.read_bytes().count(b"\n") > past


def test_ctrl_c_saves_every_finished_step(sh):
    with started(["run", sh.recipe(**ENDLESS)]) as (process,):
        wait_for(has_logged, process)
        assert "in use" in sh("resume", "runs/r", status=2).err
        process.send_signal(signal.SIGINT)
        step = ended(process, 130)["step"]
    assert sh.json("inspect", "runs/r")["checkpoints"] == [step]
    assert sh.history("runs/r")[-1]["step"] == step - step % 5


@pytest.mark.slow
def test_a_closed_terminal_saves_too(sh):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "trainer", "run", sh.recipe(**ENDLESS)]
    process = subprocess.Popen(
        command,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.close(theirs)
    try:
        while not has_logged():
            os.read(ours, 4096)
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 129
    finally:
        process.kill()
    assert sh.json("inspect", "runs/r")["step"] >= sh.history("runs/r")[-1]["step"]


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_at_once(sh):
    Path("slow.py").write_text("import time\ndef log(record): open('stuck', 'w'); time.sleep(999)")
    with started(["run", sh.recipe(log={"logger": "slow.py:log"})]) as (process,):
        wait_for(Path("stuck").exists, process)
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.3)
        ended(process, 130)


def test_a_signal_abandons_a_compilation(sh, monkeypatch):
    def slow(self, options=None):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
        raise AssertionError("The run waited for its compilation.")

    with monkeypatch.context() as patch:
        patch.setattr("jax.stages.Lowered.compile", slow)
        assert sh.json("run", sh.recipe(), status=143)["step"] == 0
    assert "from step 0" in sh("resume", "runs/r").err


@pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2,
    reason="needs two cores",
)
@pytest.mark.slow
def test_a_run_started_on_two_cores_and_resumed_on_one_is_the_same(sh, monkeypatch):
    monkeypatch.delenv("PJRT_NPROC", raising=False)
    np.savez("big.npz", x=np.random.default_rng(0).normal(size=(4096, 128)), y=np.arange(4096) % 3)
    sh.recipe(
        run={"steps": 4, "batch_size": 4096},
        data={"path": "big.npz", "holdout": 0},
        model={"hidden": [256], "batch_norm": True},
    )
    cores = os.sched_getaffinity(0)
    commands = [
        (2, ["run", "r.toml", "--set", "checkpoint.every=2"]),
        (1, ["resume", "runs/r/checkpoints/2", "--dir", "one"]),
    ]
    try:
        for count, command in commands:
            os.sched_setaffinity(0, sorted(cores)[:count])
            with started(command) as (process,):
                ended(process, 0)
    finally:
        os.sched_setaffinity(0, cores)
    assert sh.digest("one") == sh.digest("runs/r")


def hosts(*command, present=(0, 1)):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return started(
        *(
            [*command, "--coordinator", address, "--processes", 2, "--process-id", i]
            for i in present
        )
    )


@pytest.mark.slow
def test_two_processes_stop_together_survive_a_kill_and_resume_on_one(sh):
    devices = {"sharding": "fsdp", "timeout": "20s"}
    optimizer = {"kind": "sgd", "momentum": 0.5}
    sh.recipe(
        run=ENDLESS["run"],
        checkpoint={"every": 40},
        devices=devices,
        optimizer=optimizer,
        eval={"every": 25},
    )
    with hosts("run", "r.toml", "--resume") as processes:
        wait_for(has_logged, *processes)
        processes[1].send_signal(signal.SIGTERM)
        first, second = (ended(process, 143)["step"] for process in processes)
    saved = sh.json("inspect", "runs/r")
    assert (first, second, saved["devices"]) == (saved["step"], saved["step"], 2)

    with hosts("run", "r.toml", "--resume") as processes:
        wait_for(lambda: has_logged(first // 5 + 12), *processes)
        processes[1].kill()
        processes[0].communicate(timeout=90)
        assert processes[0].returncode != 0

    end = sh.json("inspect", "runs/r", "--verify")["step"] + 20
    sh("resume", "runs/r", "--stop-at", end)
    sh("run", "r.toml", "--dir", "alone", "--stop-at", end)
    for name, array in sh.weights("alone").items():
        assert_allclose(sh.weights("runs/r")[name], array, atol=1e-4)
    for together, alone in zip(sh.history("runs/r"), sh.history("alone"), strict=True):
        assert together == pytest.approx(alone, rel=1e-2, abs=1e-4)


@pytest.mark.slow
def test_two_processes_rewind_in_a_mixture_and_fork_as_one_does(sh):
    Path("own.py").write_text(
        "import jax.numpy as jnp\n"
        "def loss(model, batch, step):\n"
        "    error = model(batch['x'])[:, 0] - batch['y']\n"
        "    return error**2 * jnp.where(step == 24, jnp.nan, 1)\n"
    )
    sources = [{"name": "a"}, {"name": "b", "weight": 2}]
    sh.recipe(
        run={"steps": 40, "on_spike": "rewind"},
        data={"kind": "mixture", "sources": sources},
        task={"kind": "own.py:loss"},
        optimizer={"kind": "sgd"},
        checkpoint={"every": 10},
        devices={"sharding": "fsdp", "timeout": "20s"},
    )
    sh("run", "r.toml", "--dir", "alone")
    fork = "--set", "run.steps=44", "--set", "run.batch_size=4", "--set", "targets.a.kind=ema"
    sh("resume", "alone", "--dir", "expected", *fork)
    for command in (["run", "r.toml"], ["resume", "runs/r", "--dir", "fork", *fork]):
        with hosts(*command) as processes:
            for process in processes:
                assert ended(process, 0)["rewinds"] == [{"step": 25, "skip_steps": [23, 33]}]
    for name, array in sh.weights("expected", "--weights", "a").items():
        assert_allclose(sh.weights("fork", "--weights", "a")[name], array, atol=1e-5)


@pytest.mark.slow
def test_a_process_that_never_joins_ends_the_wait_with_a_message(sh):
    with hosts("run", sh.recipe(devices={"timeout": "1s"}), present=[0]) as (process,):
        assert "joined within 1 s" in ended(process, 1)["error"]
    assert not Path("runs").exists()


@pytest.mark.parametrize("family", ["dense", "sparse", "language"])
@pytest.mark.slow
def test_layouts_agree_and_spread_the_state(sh, family):
    random = np.random.default_rng(0)
    np.savez("clicks.npz", ids=random.integers(0, 200, (4000, 2)), y=random.integers(0, 2, 4000))
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 21)
    tables = {
        "dense": {"model": {"hidden": [32], "dropout": 0.1, "batch_norm": True}},
        "sparse": {
            "data": {"path": "clicks.npz", "holdout": 0.002},
            "model": {"kind": "deepfm", "embedding_dim": 3},
        },
        "language": {
            "data": {"kind": "text", "path": "text.txt", "holdout": 0.02},
            "model": {
                "kind": "gpt",
                "hidden": None,
                "layers": 1,
                "heads": 2,
                "width": 8,
                "context": 8,
            },
            "task": {"kind": "language"},
        },
    }[family]
    optimizer = {"kind": "sgd", "momentum": 0.9, "clip_norm": 1.0}
    rules = {  # The transformer brings its own.
        "dense": [{"match": "hidden.*kernel", "axes": ["", "model"]}],
        "sparse": [{"match": "embedding/table", "axes": ["model", ""]}],
    }
    Path("rules.json").write_text(json.dumps(rules.get(family, [])))
    sh.recipe(
        run={"steps": 6, "batch_size": 16, "microbatches": 2},
        optimizer=optimizer,
        targets={"ema": {"kind": "ema", "decay": 0.5}},
        **tables,
    )
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    result = subprocess.run(
        [sys.executable, ROOT / "tests/engine/devices/layouts.py"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    shares = json.loads(result.stdout)
    assert max(shares["data"]) > 0.99
    assert max(shares["fsdp"]) <= 0.3
    assert max(shares["mesh"]) <= 0.8
    assert shares["moved"] == shares["mesh"]
    reference = sh.weights("one", "--weights", "ema")
    for run in ("data", "fsdp", "mesh", "moved"):
        assert sh.json("inspect", run)["devices"] == 8
        assert sh.history(run)[-1] == pytest.approx(sh.history("one")[-1], rel=1e-3)
        for name, array in sh.weights(run, "--weights", "ema").items():
            assert_allclose(array, reference[name], atol=2e-5)
    # On a machine that has too few devices for the mesh.
    assert sh.json("eval", "mesh")["loss"] == pytest.approx(
        sh.history("one")[-1]["eval/loss"], 1e-3
    )
