"""Devices, clusters and doctor."""

import os
import socket
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import trainer
from trainer.config.schema import Devices
from trainer.core.engine.compile import options
from trainer.core.engine.devices import cluster, machine, peaks, probes
from trainer.core.engine.devices.launchers import Membership


@pytest.mark.slow
def test_doctor_passes_here(sh):
    report = sh.json("doctor")
    assert all(check["ok"] for check in report["checks"])
    names = {check["name"].split(" on ")[0] for check in report["checks"]}
    assert {
        "betainc float64",
        "matmul bfloat16",
        "linspace bfloat16",
        "clip uint8",
        "select complex64",
    } <= names
    assert report["gflops"]["float32"] > 0
    assert report["float32_product_bits"] == 24


def test_doctor_names_what_differs(sh, monkeypatch):
    monkeypatch.setattr(jnp, "clip", lambda x, low, high: jnp.maximum(x, low))
    for group, dtypes in (("FLOATS", ()), ("INTEGERS", ("int32",)), ("COMPLEX", ())):
        monkeypatch.setattr(probes, group, dtypes)
    out = sh("doctor", status=1).out
    assert "FAILED clip int32" in out
    assert "entry 4 is 8, expected 6" in out


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_a_missing_gpu_is_an_error_and_an_unused_one_a_warning(sh, monkeypatch):
    assert "found no GPU" in sh("run", sh.recipe(devices={"platform": "gpu"}), status=2).err
    monkeypatch.setattr(machine, "has_gpu", lambda: True)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(machine, "cuda_extra", lambda: "cuda12")
    advice = f"{sys.executable} -m pip install 'jax[cuda12]=={jax.__version__}'"
    assert advice in " ".join(sh("run", sh.recipe(), "--dry-run").err.split())


def test_running_out_of_memory_says_what_to_change(sh, monkeypatch):
    assert "fsdp" in sh("run", sh.recipe(model={"hidden": [10**6, 10**6]}), status=1).err

    def exhausted(self):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr("trainer.core.engine.loop.driver.Driver._take_chunk", exhausted)
    assert "run.microbatches" in sh("run", sh.recipe(), status=1).err


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [  # From the makers' data sheets, without sparsity.
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU v6 lite", 918),
        ("Tesla T4", 65),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_device_gets_its_own_peak_rate_or_none(name, teraflops):
    assert peaks.peak_of(name) == (teraflops and teraflops * 1e12)


def test_without_a_clusters_settings_no_socket_is_opened(sh, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")  # As in a batch script, outside srun.
    monkeypatch.setattr(jax.distributed, "initialize", None)
    for method in ("bind", "connect"):
        monkeypatch.setattr(socket.socket, method, None, raising=False)
    assert sh.json("run", sh.recipe())["step"] == 20
    assert "together" in sh("run", "r.toml", "--dir", "other", "--processes", 2, status=2).err


@pytest.fixture
def joined(monkeypatch):
    """The arguments with which JAX would be told to connect. Nothing does."""

    def join(*given):
        calls = []
        monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
        cluster.join(Membership(*given), 30)
        return calls[0]

    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"])
    return join


def test_srun_hands_over_to_jaxs_slurm_support(monkeypatch, joined):
    job = {"STEP_NODELIST": "node[07-08]", "NTASKS": 4, "JOB_ID": 1, "PROCID": 0, "LOCALID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    given, named = joined()
    assert given == ("node07:61441", 4, None)  # JAX adds the job's number to 61440.
    assert (named["cluster_detection_method"], named["heartbeat_timeout_seconds"]) == ("slurm", 30)
    assert named["coordinator_bind_address"] == "node07:61441"


def test_the_coordinator_listens_only_at_its_own_address(monkeypatch, joined):
    assert joined("node07:9876", 2, 0)[1]["coordinator_bind_address"] == "node07:9876"
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "inner:9876")
    assert joined("node07:9876", 2, 0)[1]["coordinator_bind_address"] == "inner:9876"


def test_a_setting_that_comes_after_jax_has_started_is_refused(sh, monkeypatch):
    jax.devices()
    monkeypatch.setenv("PJRT_NPROC", "3")
    exact = {"deterministic": True, "threads": 5}
    assert (
        "deterministic: it needs PJRT_NPROC=5" in sh("run", sh.recipe(devices=exact), status=2).err
    )
    with pytest.raises(trainer.InputError, match=r"devices\.threads"):
        machine.configure(Devices(threads=5), threads=3)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert machine.configure(Devices(**exact)) == 3
    monkeypatch.setenv("XLA_FLAGS", "")
    assert "deterministic: it needs XLA_FLAGS" in sh("run", "r.toml", status=2).err
    assert machine.configure(Devices(**exact), trains=False) == 3
    assert not Path("runs").exists()


def test_the_compiler_knows_our_options_and_an_unknown_one_does_no_harm(monkeypatch):
    (cpu, *_), ours = jax.devices("cpu"), options.CPU_STEPS | options.CPU_ROWS
    one = jax.device_put(1.0, cpu)
    program = jax.jit(lambda x: x + 1).lower(one)
    assert program.compile(ours)(one) == 2
    monkeypatch.setitem(options.CPU_STEPS, "xla_cpu_long_gone", True)
    assert options.compile_steps(program, "cpu", by_rows=True)(one) == 2


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "kernal", "axes": ["", "model"]}, "matches no parameter"),
        ({"match": "kernel", "axes": ["model"]}, "needs 2 entries"),
        ({"match": "kernel", "axes": ["", "modle"]}, "Did you mean 'model'"),
        ({"match": "kernel", "axes": ["model", "model"]}, "only once"),
    ],
)
def test_a_rule_that_cannot_split_is_refused(sh, rule, message):
    recipe = sh.recipe(devices={"mesh": {"model": 1}, "rules": [rule]})
    assert message in sh("run", recipe, status=2).err
    assert "multiply to 4096" in sh("run", recipe, "--set", "devices.mesh.data=4096", status=2).err
