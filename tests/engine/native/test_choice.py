"""A run records which kernels it began with, and keeps to them."""

import shutil
from pathlib import Path

import jax
import pytest

from trainer.core.engine.native import library

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="There is no compiler.")


@pytest.fixture
def calls(monkeypatch):
    names = []
    call = jax.ffi.ffi_call
    monkeypatch.setattr(
        "jax.ffi.ffi_call",
        lambda name, *given, **named: names.append(name) or call(name, *given, **named),
    )
    return names


@pytest.mark.slow
def test_a_run_keeps_to_its_kernels_or_says_that_it_cannot(sh, monkeypatch, calls):
    sh.recipe(model={"hidden": [11]})  # No other test has traced its kernels.
    with monkeypatch.context() as without:
        without.setattr(library, "is_built", lambda: False)
        assert "kernels" not in sh("run", "r.toml", "--dir", "jax", "--stop-at", 5).err
    sh("run", "r.toml", "--dir", "jax", "--resume")
    assert 'kernels = "jax"' in Path("jax/recipe.toml").read_text()
    assert calls == []

    sh("run", "r.toml", "--dir", "native", "--stop-at", 5)
    assert calls
    monkeypatch.setattr(library, "is_built", lambda: False)
    assert "no C++ kernels" in sh("resume", "native").err
    assert 'kernels = "native"' in Path("native/recipe.toml").read_text()
