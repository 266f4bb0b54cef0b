"""`prune` frees disk, and loses nothing that a run needs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainer.core.engine.storage.folder import RunFolder

KILLING = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from trainer.core.tools.commands.prune import prune

for last in itertools.count():
    shutil.copytree("runs/r", f"killed/{last}")
    if not os.fork():
        operations = itertools.count()
        def kill(event, arguments):
            changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
            if changes and next(operations) == last:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        prune(Path(f"killed/{last}"), True)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


def trained(sh, **checkpoint):
    """The first evaluation has the highest loss, and so stays the best."""
    return sh.recipe(
        run={"steps": 40},
        eval={"every": 5, "metric": "loss", "mode": "max"},
        checkpoint={"every": 5, "keep": 9, **checkpoint},
        params={"freeze": ["bias"]},
        targets={"a": {"kind": "power", "snapshot_every": 10}},
    )


def test_it_lists_and_then_deletes_all_but_what_is_needed(sh):
    sh("run", trained(sh, keep_every=15), "--stop-at", 35)
    for name in ("live", "torn"):
        shutil.copytree("runs/r", f"runs/more/{name}")
    next(Path("runs/more/torn/checkpoints/35/arrays/d").iterdir()).write_bytes(b"")
    before = sh.contents("runs")
    sizes = {run["dir"]: run["bytes"] for run in sh.json("ls")["runs"]}
    assert sizes["runs/r"] == sum(map(len, sh.contents("runs/r").values()))

    listed = sh.json("prune", "runs/r")
    assert listed["runs"][0]["paths"] == [f"checkpoints/{step}" for step in (10, 20, 25)]
    assert sh.contents("runs") == before
    with RunFolder(Path("runs/more/live")).store.locked():
        live, torn, _ = sh.json("prune", "runs", "--yes", status=1)["runs"]
    assert "in use" in live["skipped"] and "damaged" in torn["skipped"]
    after = sh.contents("runs")
    assert after.items() <= before.items()
    assert {path.parts[1] for path in before.keys() - after.keys()} == {"r"}
    assert sum(map(len, before.values())) - sum(map(len, after.values())) == listed["bytes"]
    report = sh.json("inspect", "runs/r", "--verify")
    assert (report["checkpoints"], report["damaged"]) == ([5, 15, 30, 35], {})
    assert "holds none" in sh("prune", "cache", status=2).err


@pytest.mark.faults
def test_killed_at_each_file_operation_it_leaves_a_run_that_resumes(sh):
    sh("run", trained(sh), "--dir", "whole")
    sh("run", "r.toml", "--stop-at", 20)
    Path("runs/r/damaged").mkdir()
    Path("runs/r/damaged/metrics.jsonl").write_text("set aside")
    subprocess.run([sys.executable, "-c", KILLING], check=True)
    runs = list(Path("killed").iterdir())
    assert len(runs) > 30
    print(f"{len(runs) - 1} kills")
    for run in runs:
        assert sh.json("inspect", run, "--verify")["damaged"] == {}
        shutil.copytree(run, again := Path("again", run.name))
        sh("prune", again, "--yes")
        assert RunFolder(again).steps() == [5, 20] and not RunFolder(again).staging.files()
        sh("resume", run)
        assert sh.digest(run) == sh.digest("whole")
