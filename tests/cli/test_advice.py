"""Every command that a message advises works when it is pasted."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from trainer.cli.app import _GROUPS

ROOT = Path(__file__).parents[2]
RUN = "my runs/it's"
SLOW = pytest.mark.slow
BYTES = {
    "model": {"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 8},
    "task": {"kind": "language"},
    "run": {"steps": 2},
}


def follow(sh, ended, wanted):
    (advice,) = re.findall(
        r"(?:Next|Try|Continue it|continue it): trainer (.*)", ended.out + ended.err
    )
    words = shlex.split(advice)
    assert words[0] == wanted
    return sh(*words)


def test_each_message_that_advises_a_command_is_followed_here():
    files = [file for folder in ("cli", "config", "core") for file in (ROOT / folder).rglob("*.py")]
    advising = {f.name for f in files if re.search(r"Next: |Try(:| --| trainer)", f.read_text())}
    assert advising == {"training.py", "init.py", "sweep.py", "eval.py", "prune.py", "export.py"}


def test_help_groups_the_commands(sh):
    shown = sh("--help").out
    assert re.search(r"Train:\n  run .*\n  resume .*\n  count-params ", shown)
    assert all(f"\n{title}:\n" in shown for title in _GROUPS)


def test_after_a_stop_a_refusal_and_a_listing(sh):
    stopped = sh("run", sh.recipe(checkpoint={"every": 5}), "--dir", RUN, "--stop-at", 5)
    follow(sh, follow(sh, stopped, "resume"), "eval")
    follow(sh, sh("run", "r.toml", "--dir", RUN, status=2), "resume")
    follow(sh, sh("run", RUN, status=2), "resume")
    assert "Freed" in follow(sh, sh("prune", RUN), "prune").out


@SLOW
@pytest.mark.parametrize(
    ("wanted", "tables"),
    [
        (
            "export",
            {"data": {"holdout": 0}, "targets": {"a": {"kind": "power", "snapshot_every": 5}}},
        ),
        ("ema", {"targets": {"a": {"kind": "power", "snapshot_every": 5}}}),
        ("report", {"targets": {"a": {"kind": "ema"}}}),
        ("explain", {"run": {"steps": 40}, "optimizer": {"learning_rate": 0}}),
        ("sample", BYTES | {"data": {"kind": "text", "path": "a.txt", "context": 8}}),
        (
            "sample",
            BYTES
            | {"data": {"kind": "chat", "path": "a.jsonl", "context": 64, "tokenizer": "bytes"}},
        ),
        ("eval", BYTES | {"data": {"kind": "tokens", "path": "a.npy", "context": 8}}),
    ],
)
def test_after_a_run(sh, wanted, tables):
    Path("a.txt").write_text(" ".join(map(str, range(300))))
    Path("a.jsonl").write_text(
        "".join(f'{{"prompt": "{n}", "completion": "a"}}\n' for n in range(40))
    )
    np.save("a.npy", np.random.default_rng(0).integers(20, size=600))
    Path("model.safetensors").write_text("the user's own")
    follow(sh, sh("run", sh.recipe(**tables), "--dir", RUN), wanted)
    assert Path("model.safetensors").read_text() == "the user's own"


@SLOW
def test_from_a_table_to_its_predictions(sh):
    Path("my table.csv").write_text(
        "x,y\n" + "".join(f"{n % 47},{n % 47 > 20}\n" for n in range(90))
    )
    drafted = sh("init", "my table.csv", "--label", "y", "--set", "run.steps=60")
    assert "Wrote 90 predictions" in follow(sh, follow(sh, drafted, "run"), "predict").out


@SLOW
def test_after_a_sweep_a_watch_and_an_export_of_the_wrong_kind(sh):
    swept = sh("sweep", sh.recipe(), "optimizer.learning_rate=0.1,0.01", "--dir", "a sweep")
    follow(sh, swept, "report")
    sh(*shlex.split(re.search(r"winner on: trainer (.*)", swept.out)[1]))
    sh("run", "r.toml", "--dir", RUN)
    follow(sh, sh("eval", RUN, "--watch"), "report")
    follow(sh, sh("export", RUN, "--format", "transformers", "--out", "a b", status=2), "export")
