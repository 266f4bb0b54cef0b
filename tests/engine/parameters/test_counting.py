"""count-params."""

import subprocess
import sys
from pathlib import Path

import pytest
from flax import nnx

import trainer


def only_model(sh, name):
    Path("m.toml").write_text(f"[model]\nkind = '{sh.plugin(name)}'\n")
    return "m.toml"


@pytest.mark.parametrize(
    ("options", "total", "warns"),
    [
        ([], 18, False),
        (["--scope", "foo"], 12, False),
        (["--scope", "foo/"], 12, False),
        (["--scope", "foo/bar"], 2, False),
        (["--scope", "bar"], 0, True),
        (["--scope", "fo"], 0, True),
        (["--exclude", ".*"], 0, False),
        (["--exclude", "(^|/)foo/.*"], 6, False),
        (["--exclude", ".*/bar/.*"], 16, False),
        (["--exclude", "baz"], 18, True),
        (["--set", "params.exclude=['bar']", "--exclude", "^w"], 10, False),
        (["--set", "params.freeze=['bar']"], 16, False),
    ],
)
def test_scopes_and_patterns(sh, options, total, warns):
    ended = sh("count-params", only_model(sh, "nested"), *options, "--json")
    assert ended.json["total"] == total
    assert ("warning" in ended.err) == warns


def test_tied_weights_count_once_and_match_by_any_name(sh):
    count = sh.json("count-params", only_model(sh, "Tied"))
    assert count["total"] == 40 + 8
    assert count["parameters"][0]["name"] == "head/embedding"
    assert sh.json("count-params", "m.toml", "--exclude", "tokens")["total"] == 8
    assert sh.json("count-params", "m.toml", "--scope", "tokens")["total"] == 40


def test_the_tree_shows_a_pattern_as_it_was_written(sh):
    out = sh("count-params", only_model(sh, "nested"), "--exclude", "[bias]ar").out
    assert "Excluded by '[bias]ar': 2 in foo/bar/w" in out
    assert "5 x 2" in out
    assert "40 B" in out


def test_a_bare_array_is_explained(sh):
    ended = sh("count-params", only_model(sh, "Bare"), "--json")
    assert ended.json["total"] == 2
    assert "t is a bare array" in ended.err


def test_a_live_module_and_a_run_without_its_data(sh):
    assert trainer.count_params(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), exclude="bias").total == 6
    trainer.run(sh.recipe())
    Path("blobs.npz").unlink()
    assert trainer.count_params("runs/r").total == 4 * 8 + 8 + 8 * 3 + 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_billion_parameters_are_counted_in_under_a_gigabyte(sh, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    Path("m.toml").write_text('[model]\nkind="mlp"\ninputs=1e5\nhidden=[1e5]\noutputs=1')
    code = "import trainer; print(trainer.count_params('m.toml').total)\n"
    code += "print(open('/proc/self/status').read())"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert int(words[0]) == 10**10 + 2 * 10**5 + 1
    assert int(words[words.index("VmHWM:") + 1]) * 1024 < 10**9
