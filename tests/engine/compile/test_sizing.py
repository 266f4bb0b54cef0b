"""`--dry-run --on`, and `microbatches = "auto"`."""

import importlib.util
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trainer.core.engine.compile import estimate, hlo
from trainer.core.engine.compile.gpus import KINDS

ON = "run", "r.toml", "--dry-run", "--on", "h100"


def wide(sh, **run):
    """Its activations take far more memory than its weights."""
    tables = {"model": {"hidden": [2048]}, "eval": None, "devices": {"kernels": "jax"}}
    sh.recipe(run={"batch_size": 512, "steps": 2, **run}, **tables)


def needs(sh, microbatches):
    return sh.json(*ON, "--set", f"run.microbatches={microbatches}")["needed"]


def limit(monkeypatch, size):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", str((size + 0.5) / KINDS["h100"].memory))
    monkeypatch.setattr("trainer.core.engine.runs.sizing.memory_of", lambda device: size)


@pytest.mark.slow
def test_auto_and_the_suggestion_take_the_fewest_microbatches_that_fit(
    sh, monkeypatch, cpu_as_any_gpu
):
    wide(sh)
    four = needs(sh, 4)
    assert needs(sh, 2) > four
    limit(monkeypatch, four)
    report = sh.json(*ON)
    assert (report["fits"], report["suggestion"]) == (False, ["run.microbatches=4"])
    assert "It does with: --set run.microbatches=4" in sh(*ON).out

    wide(sh, microbatches="auto")
    report = sh.json(*ON)
    assert (report["fits"], report["suggestion"]) == (True, None)
    assert report["recipe"]["run"]["microbatches"] == 4
    sh("run", "r.toml", "--stop-at", 1)
    limit(monkeypatch, 2**40)
    sh("run", "r.toml", "--resume")
    assert tomllib.loads(Path("runs/r/recipe.toml").read_text())["run"]["microbatches"] == 4
    again = sh("resume", "runs/r", "--set", "run.microbatches=auto", "--set", "run.steps=3")
    assert "run.microbatches: 4 -> 1" in again.err

    limit(monkeypatch, 1000)
    assert [sh.json(*ON)[field] for field in ("fits", "suggestion")] == [False, None]
    assert "no number of micro-batches" in sh("run", "r.toml", "--dir", "no", status=1).err
    assert not Path("no").exists()


def test_an_evaluation_that_is_too_large_does_not_fit(sh, monkeypatch, cpu_as_any_gpu):
    sh.recipe(run={"batch_size": 2}, model={"hidden": [2048]}, data={"holdout": 0.9})
    small = sh.json(*ON, "--set", "eval.batch_size=1")["needed"]
    limit(monkeypatch, small)
    report = sh.json(*ON, "--set", "eval.batch_size=90")
    assert report["memory"]["total"] <= report["available"] < report["needed"]
    assert report["suggestion"] == ["eval.batch_size=1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--on h100", "Add --dry-run"),
        ("--dry-run --on h10", "the kinds are t4"),
        ("--dry-run --on h100:0", "must be from 1"),
        ("--dry-run --on h100:8 --set devices.count=2", "devices.count asks for 2"),
        ("--dry-run --on H100:8", "the `cuda` extra"),
        ("--set run.microbatches=many", 'or "auto"'),
    ],
)
def test_what_cannot_be_compiled_is_refused(sh, monkeypatch, words, message):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if "cuda" in n else find(n))
    assert message in sh("run", sh.recipe(), *words.split(), status=2).err


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs `cuda`")
def test_nvidias_compiler_needs_no_gpu(sh, users_environment):
    sh.recipe(eval={"batch_size": 24})
    command = [sys.executable, "-m", "trainer", *ON[:-1], "h100:8", "--json"]
    ended = subprocess.run(command, capture_output=True, text=True, env=users_environment)
    report = json.loads(ended.stdout)
    assert "Traceback" not in ended.stderr
    assert (report["fits"], report["devices"]) == (True, "8 x NVIDIA H100 80GB HBM3")
    # An all-reduce of the 67 gradients, and of a few sums.
    assert report["estimate"]["communication_bytes"] == pytest.approx(67 * 4 * 2 * 7 / 8, rel=0.1)


def test_a_programs_products_are_counted_and_timed_by_the_formula():
    def program(x, w):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=5)[0]

    text = (
        jax.jit(program).lower(np.ones((32, 64), "f"), np.ones((64, 64), "f")).compile().as_text()
    )
    (product,) = [each for each in hlo.kernels(text) if each.kind == "products"]
    assert (product.times, product.operations, product.dtype) == (5, 2 * 32 * 64 * 64, "f32")
    large = product._replace(dtype="bf16", operations=989e12)
    seconds = estimate.seconds_by_kind([large], KINDS["h100"])
    assert seconds["products"] == pytest.approx(5 / 0.7, rel=1e-4)


@pytest.mark.slow
def test_on_a_mesh_each_device_does_its_share_and_sends_no_more_for_a_larger_batch(sh):
    script = Path(__file__).with_name("meshes.py")
    found = json.loads(subprocess.check_output([sys.executable, script]))
    for program in ("step", "odd evaluation"):
        assert found["2x4"][program]["operations"] == pytest.approx(
            found["1"][program]["operations"], rel=0.1
        )
    assert found["8"]["step"]["sent"] == pytest.approx(found["4"]["step"]["sent"] * 7 / 6, rel=0.1)
