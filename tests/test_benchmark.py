"""The benchmark's inline programs call the engine, where no linter sees them."""

import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["SAMPLE", "BATCH"])
def test_a_program_that_times_sampling_gives_a_rate(sh, monkeypatch, capsys, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    monkeypatch.setattr(sys, "argv", ["-c", "20"])
    Path("text.txt").write_text("Once upon a time. " * 20)
    Path("prompts.json").write_text("[[1, 2], [3]]")
    recipe = sh.recipe(
        data={"kind": "text", "path": "text.txt", "tokenizer": "characters"},
        model={"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 4, "context": 32},
        task={"kind": "language"},
    )
    sh("run", recipe, "--dir", "tuned", "--stop-at", 0)
    exec(runpy.run_module("benchmarks.language")[name], {})
    assert float(capsys.readouterr().out.splitlines()[-1]) > 0
