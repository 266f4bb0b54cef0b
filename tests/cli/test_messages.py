"""An expected failure is a message."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import trainer


@pytest.mark.parametrize("path", ["~nouser/x", "n" * 300, "loop"])
def test_a_path_that_leads_nowhere_is_a_message(sh, path):
    Path("loop").symlink_to("loop")
    sh.recipe()
    for command in ("run", "resume", "eval", "count-params", "compare", "inspect"):
        assert path[:20] in sh(command, path, status=2).err
    sh("run", "r.toml", "--set", f"data.path={path}", status=2)
    sh("diff", path, path, status=2)


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 5000 + "]" * 5000, "a = " + "[" * 300 + "]" * 300, "a." * 900 + "a = 1"],
    ids=len,
)
def test_a_deeply_nested_recipe_is_refused(sh, text):
    Path("deep.toml").write_text(text)
    assert "nested too deeply" in sh("run", "deep.toml", status=2).err
    assert "nested too deeply" in sh("run", sh.recipe(), "--set", text, status=2).err


def test_a_regex_that_would_take_for_ever_is_given_up(sh, monkeypatch):
    monkeypatch.setattr("trainer.core.engine.parameters.names._PATIENCE", 0.05)
    model = nnx.Dict()
    setattr(model, "a" * 60 + "b", trainer.SparseEmbed(2, 2, rngs=nnx.Rngs(0)))
    with pytest.warns(UserWarning, match="matches no parameter"):
        assert trainer.count_params(model, exclude="(a+)+$").total == 4
    with pytest.raises(trainer.InputError, match="takes over"):
        trainer.count_params(model, exclude="(a|aa)+$")


@pytest.mark.parametrize("code", ["class log:\n def __init__(self, url): pass", "def log(): pass"])
def test_a_logger_that_cannot_be_called_makes_no_folder(sh, code):
    Path("own.py").write_text(code)
    assert "log.logger" in sh("run", sh.recipe(log={"logger": "own.py:log"}), status=2).err
    assert not Path("runs").exists()


def test_numpys_values_are_taken_and_an_export_follows_the_umask(sh):
    values = {"run.steps": np.int64(20), "model.hidden": np.array([8]), "data.shuffle": np.True_}
    assert trainer.run(sh.recipe(), set=values, stop_at=np.int32(3)).step == 3
    assert trainer.load("runs/r", step=np.int64(3)).recipe["model"]["hidden"] == [8]
    with pytest.raises(trainer.InputError, match=r"model\.hidden"):
        trainer.run("r.toml", "other", set={"model.hidden": {8}})
    before = os.umask(0o027)
    try:
        sh.weights("runs/r")
    finally:
        os.umask(before)
    assert Path("export.safetensors").stat().st_mode & 0o777 == 0o640


def test_an_escape_in_a_columns_name_never_reaches_the_terminal(sh):
    rows = "".join(f"{n % 7},same,{'ab'[n % 2]}\n" for n in range(30))
    Path("t.csv").write_text(f"x\x1b[2J,\x1b]0;z\x07,y\n{rows}")
    commands = ["init t.csv --label y --out r.toml", "count-params r.toml"]
    shown = [sh(*command.split()) for command in commands]
    shown.append(sh("init", "t.csv", "--label", "q", "--out", "q.toml", status=2))
    assert "\x1b" not in "".join(e.out + e.err for e in shown) + Path("r.toml").read_text()
    assert "x\\x1b[2J" in shown[0].out


@pytest.mark.parametrize(
    ("closing", "status"), [(">&-", 0), ("2>&-", 0), ("| true", 0), (">/dev/full", 1)]
)
@pytest.mark.sampled(1)
def test_a_closed_or_full_output_gives_no_traceback(closing, status):
    sweep = Path(__file__).parents[1] / "format-1/sweep"
    command = f"set -o pipefail; '{sys.executable}' -m trainer compare '{sweep}' {closing}"
    ended = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert (ended.returncode, "Traceback" in ended.stderr) == (status, False)


def test_an_ascii_terminal_gets_other_letters_spelt_out(sh):
    sh("run", sh.recipe(), "--dir", "café")
    command = [sys.executable, "-m", "trainer", "inspect", "café"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"caf\\xe9" in subprocess.check_output(command, env=ascii_only)
