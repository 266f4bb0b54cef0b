"""Frozen weights: stored once, hashed, and part of a run wherever it goes."""

import shutil
from pathlib import Path

import pytest

FROZEN = {"model": {"hidden": [512, 512]}, "params": {"freeze": ["^hidden"]}}


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.fixture
def run(sh):
    sh("run", sh.recipe(**FROZEN, checkpoint={"every": 5}), "--stop-at", 12)


def test_they_are_stored_once_and_go_with_a_move_or_a_fork(sh, run):
    assert size("runs/r/checkpoints") < 0.1 * size("runs/r/frozen") < 0.11 * 4 * 517 * 513
    sh("resume", "runs/r/checkpoints/10", "--dir", "fork")
    shutil.move("runs/r", "moved")
    sh("resume", "moved")
    sh("run", "r.toml", "--dir", "whole")
    assert sh.digest("moved") == sh.digest("fork") == sh.digest("whole")
    assert [len(list(Path(each, "frozen").iterdir())) for each in ("moved", "fork")] == [1, 1]


def test_a_flipped_bit_in_them_is_found(sh, run):
    path = max(Path("runs/r/frozen").rglob("*"), key=lambda each: each.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "runs/r/frozen/5" in sh.json("inspect", "runs/r", "--verify", status=1)["damaged"]["12"]
    assert "has changed" in sh("resume", "runs/r", status=1).err


def test_a_live_run_writes_them_anew_if_they_go(sh):
    Path("wreck.py").write_text(
        "import shutil\ndef log(record, run): record['step'] == 15 and shutil.rmtree(run / "
        "'frozen')"
    )
    recipe = sh.recipe(**FROZEN, checkpoint={"every": 10}, log={"logger": "wreck.py:log"})
    assert "Writing them anew" in sh("run", recipe).err
    assert list(sh.json("inspect", "runs/r", "--verify", status=1)["damaged"]) == ["10"]


def test_a_weight_that_thaws_is_stored_afresh(sh):
    sh(
        "run",
        sh.recipe(**FROZEN, optimizer={"kind": "sgd"}, checkpoint={"keep": 1}),
        "--stop-at",
        5,
    )
    before = sh.weights("runs/r")
    sh("resume", "runs/r", "--set", "params.freeze=['layers/1']")
    after = sh.weights("runs/r")
    assert [
        (before[n] == after[n]).all() for n in (f"hidden/layers/{i}/kernel" for i in (0, 1))
    ] == [False, True]
    assert [path.name for path in Path("runs/r/frozen").iterdir()] == ["20"]


def inodes(run):
    files = [path for path in Path(run, "frozen").rglob("*") if path.is_file()]
    return {path.stat().st_ino for path in files}


def test_runs_side_by_side_share_sound_ones_and_outlive_each_other(sh, run):
    sh("run", "r.toml", "--dir", "runs/same", "--stop-at", 0)
    sh("run", "r.toml", "--dir", "runs/other", "--stop-at", 0, "--set=run.seed=1")
    assert inodes("runs/same") == inodes("runs/r")
    assert inodes("runs/other").isdisjoint(inodes("runs/r"))
    shutil.rmtree("runs/r")
    sh("inspect", "runs/same", "--verify")

    path = max(Path("runs/same/frozen").rglob("*"), key=lambda each: each.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    sh("run", "r.toml", "--dir", "runs/late", "--stop-at", 0)
    assert inodes("runs/late").isdisjoint(inodes("runs/same"))
