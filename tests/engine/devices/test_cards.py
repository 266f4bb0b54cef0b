"""What the first command installs, and which cards a process takes. The cards are made up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from trainer import InputError
from trainer.config.schema import Devices
from trainer.core.engine.devices import cards, cluster, machine
from trainer.core.engine.devices.launchers import Place

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("card", "extra"),
    [
        (None, ""),
        ("580.65.06, 9.0", "[cuda]"),
        ("570.133.20, 9.0", "[cuda12]"),
        ("580.65.06, 7.0", "[cuda12]"),
        ("No devices were found", "[cuda]"),
    ],
)
def test_the_first_command_installs_the_cuda_that_suits_the_card_once(tmp_path, card, extra):
    sources = ["scripts/trainer", "scripts/environment.sh", "pyproject.toml", "setup.py"]
    sources += ["core/engine/devices/cards.py", "core/engine/native/kernels.cc"]
    for name in (*sources, "core/engine/native/work.h"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    with (tmp_path / "core/engine/devices/cards.py").open("a") as file:
        file.write(f"def has_gpu(): return {bool(card)}\n")
    tools = tmp_path / ".venv/bin"
    tools.mkdir(parents=True)
    for name, words in {"pip": "pip $*", "trainer": "trainer $*", "nvidia-smi": card}.items():
        (tools / name).write_text(f'#!/bin/sh\necho "{words}"\n')
        (tools / name).chmod(0o755)
    environment = {"PATH": f"{tools}:{os.environ['PATH']}", "PYTHON": sys.executable}
    first, second = (
        subprocess.run(
            [tmp_path / sources[0], "ls"], env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert first.stderr.endswith(f"pip install --quiet --editable {tmp_path}{extra}\n")
    assert (first.stdout, second.stdout, second.stderr) == ("trainer ls\n", "trainer ls\n", "")


@pytest.fixture
def told(monkeypatch):
    """JAX's settings, on a host with four cards on which it has not started."""
    settings = {"jax_platforms": None}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cards, "device_files", lambda: [f"/dev/nvidia{n}" for n in range(4)])
    monkeypatch.setattr(machine, "_has_started", lambda: False)
    monkeypatch.setattr(
        jax, "config", SimpleNamespace(values=settings, update=settings.__setitem__)
    )
    return settings


@pytest.mark.parametrize(
    ("variables", "own", "preallocates"),
    [
        ({}, None, None),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_LOCALID": "2"}, "2", None),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_GPUS_PER_TASK": "4"}, None, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, "2,3", None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, "0,1,2,3", "false"),
    ],
)
def test_workers_that_train_alone_share_a_hosts_cards(told, variables, own, preallocates):
    os.environ |= variables
    machine.configure(Devices())
    assert told.get("jax_cuda_visible_devices") == own
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocates


def test_processes_that_were_joined_by_hand_share_a_hosts_cards(told, monkeypatch):
    monkeypatch.setattr(cluster, "_connection", lambda: SimpleNamespace(process_id=2))
    monkeypatch.setattr(cluster, "gather", lambda own, *_: [own, ["another host"], own])
    cluster._divide_gpus(Place("deactivate"), 1)
    assert told["jax_cuda_visible_devices"] == "2,3"
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    with pytest.raises(InputError, match="2 of them share this host's 1 GPU"):
        cluster._divide_gpus(Place("deactivate"), 1)


@pytest.mark.parametrize(("version", "is_slow"), [("0.10.2", True), ("0.11.1", False)])
def test_a_release_with_a_slow_scatter_gets_its_remedy(told, monkeypatch, version, is_slow):
    monkeypatch.setattr(jax, "__version__", version)
    machine.configure(Devices(deterministic=True))
    assert ("-nvptx-allow-ftz-atomics" in os.environ["XLA_FLAGS"]) == is_slow
    assert "--xla_gpu_deterministic_ops=true" in os.environ["XLA_FLAGS"]
