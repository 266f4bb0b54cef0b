"""Damage, full disks, two writers and the stored format."""

import errno
import fcntl
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from trainer.core.engine.host import files
from trainer.core.engine.storage.checkpoint import Checkpoint, DamagedError
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.formats import sealed
from trainer.core.engine.storage.store import Store

LATEST = Path("runs/r/checkpoints/15")


@pytest.fixture
def stopped(sh):
    sh("run", sh.recipe(checkpoint={"every": 5}), "--stop-at", 15)


def flip(path, position, bit=1):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= bit
    path.write_bytes(content)


def largest_file():
    return max(
        (p for p in (LATEST / "arrays").rglob("*") if p.is_file()), key=lambda p: p.stat().st_size
    )


def test_a_flipped_bit_in_any_file_is_named(sh, stopped):
    paths = [path for path in LATEST.rglob("*") if path.is_file()]
    assert len(paths) > 5
    for path in paths:
        flip(path, 101)
        before = sh.contents("runs")
        report = sh.json("inspect", "runs/r", "--verify", status=1)
        assert path.name in report["damaged"]["15"]
        assert (report["step"], list(report["damaged"])) == (10, ["15"])
        assert sh.contents("runs") == before
        flip(path, 101)
    assert "sound" in sh("inspect", "runs/r", "--verify").out


def test_no_bit_of_the_manifest_can_flip_unnoticed(stopped):
    manifest = LATEST / "checkpoint.json"
    size = manifest.stat().st_size
    cases = [(p, 1 << b) for p in range(20) for b in range(8)] + [
        (p, 1 << p % 8) for p in range(20, size, 7)
    ]
    for position, bit in cases:
        flip(manifest, position, bit)
        with pytest.raises(DamagedError):
            Checkpoint.open(Store(LATEST))
        flip(manifest, position, bit)


DAMAGE = {
    "flipped": lambda: flip(largest_file(), -9),
    "truncated": lambda: largest_file().write_bytes(b"1"),
    "missing": lambda: largest_file().unlink(),
    "empty": lambda: (shutil.rmtree(LATEST), LATEST.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.sampled(1)
def test_resume_sets_damage_aside_and_uses_the_previous_checkpoint(sh, stopped, damage):
    sh("resume", "runs/r", "--dir", "sound")
    DAMAGE[damage]()
    with open("runs/r/metrics.jsonl", "a") as history:
        history.write('{"step": 20, "train/lo')
    err = sh("resume", "runs/r").err
    assert "checkpoints/15 is damaged" in err
    assert "from step 10" in err
    assert Path("runs/r/damaged/15").is_dir()
    assert sh.digest("runs/r") == sh.digest("sound")
    assert sh.history("runs/r") == sh.history("sound")


def test_with_no_sound_checkpoint_nothing_starts_afresh(sh, stopped):
    for step in (5, 10, 15):
        flip(Path(f"runs/r/checkpoints/{step}/checkpoint.json"), 50)
    before = sh.contents("runs")
    for command in (["resume", "runs/r"], ["run", "r.toml", "--resume"]):
        assert "no sound checkpoint" in sh(*command, status=1).err
    assert sh.contents("runs") == before
    shutil.rmtree("runs/r/checkpoints")
    assert "no sound checkpoint" in sh("resume", "runs/r", status=1).err


def test_commands_that_read_change_nothing_and_work_beside_a_writer(sh, stopped):
    before = sh.contents("runs")
    with Store(Path("runs/r")).locked():
        assert "in use" in sh("resume", "runs/r", status=2).err
        for command in ("inspect", "eval", "count-params", "compare"):
            sh(command, "runs/r")
        sh("predict", "runs/r", "blobs.npz", "--out", "p.csv")
        sh.weights("runs/r")
    assert sh.contents("runs") == before


def test_a_reader_chooses_again_if_its_checkpoint_is_retired(stopped):
    def use(checkpoint):
        if checkpoint.step == 15:
            shutil.rmtree(LATEST)
            raise FileNotFoundError
        return checkpoint.step

    assert RunFolder(Path("runs/r")).read("latest", use) == 10


def test_too_little_room_is_reported_at_the_start(sh, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
    assert "Too little room" in sh("run", sh.recipe(), status=1).err
    assert not Path("runs").exists()


def test_a_last_write_that_the_kernel_refuses_leaves_the_previous_checkpoint(sh):
    """A limit on file size stands in for a full disk, which only root could mount."""
    sh("run", sh.recipe(model={"hidden": [20_000]}), "--stop-at", 10)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        err = sh("resume", "runs/r", status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Could not save step 20 in runs/r: File too large. The checkpoint at step 10" in err
    assert sh.json("inspect", "runs/r", "--verify")["checkpoints"] == [10]
    assert sh.json("resume", "runs/r")["step"] == 20


def test_a_disk_that_fills_under_the_log_is_one_short_message(sh, stopped, monkeypatch):
    real = Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda p, mode="r", *a, **k: real(
            Path("/dev/full") if (p.name, mode) == ("metrics.jsonl", "ab") else p, mode, *a, **k
        ),
    )
    err = sh("resume", "runs/r", status=1).err
    assert err.endswith("error: Could not write runs/r/metrics.jsonl: No space left on device.\n")
    monkeypatch.setattr(Path, "open", real)
    assert "damaged" not in sh("resume", "runs/r").err
    assert [record["step"] for record in sh.history("runs/r")] == [5, 10, 15, 20]


def test_a_checkpoint_is_durable_before_an_old_one_goes(sh, monkeypatch):
    events, sync, remove = [], files.sync, shutil.rmtree
    monkeypatch.setattr(
        files,
        "sync",
        lambda p: (events.append((str(p), RunFolder(Path("runs/r")).steps())), sync(p)),
    )
    monkeypatch.setattr(
        shutil,
        "rmtree",
        lambda p, **k: (events.append((f"remove {p}", None)), remove(p, **k)),
    )
    sh("run", sh.recipe(checkpoint={"every": 10, "keep": 1}))
    staged = [
        f"runs/r/.staging/20/{name}"
        for name in RunFolder(Path("runs/r")).open(20).manifest["files"]
    ]
    committed = events.index(("runs/r/checkpoints", [10, 20]))
    for path in (*staged, "runs/r/.staging/20/checkpoint.json"):
        assert events.index((path, [10])) < committed
    assert [path for path, _ in events[:committed]].count("runs/r/metrics.jsonl") >= 2
    assert committed < events.index(("remove runs/r/.staging/retired-10", None))


def test_the_leftovers_of_a_killed_start_or_save_need_no_cleaning(sh):
    Path("runs/r/.staging/20/arrays").mkdir(parents=True)
    for name in (".unfinished", ".lock", "run.json"):
        Path("runs/r", name).touch()
    sh("run", sh.recipe(), "--stop-at", 5)
    Path("runs/r/.staging/20/arrays").mkdir(parents=True)
    assert sh.json("resume", "runs/r")["step"] == 20


def test_a_newer_format_is_refused_by_name(sh, stopped):
    manifest = Checkpoint.open(Store(LATEST)).manifest
    (LATEST / "checkpoint.json").write_text(sealed(manifest | {"format": 5}))
    before = sh.contents("runs")
    assert "has format 5" in sh("resume", "runs/r", status=2).err
    assert sh.contents("runs") == before
    RunFolder(Path("runs/r")).update_metadata(format=5)
    assert "has format 5" in sh("inspect", "runs/r", status=2).err


READERS = (
    ["eval"],
    ["export", "--out", "w.safetensors"],
    ["predict", "blobs.npz", "--out", "p.csv"],
)


def test_no_reader_takes_another_checkpoint_for_a_damaged_best(sh):
    sh("run", sh.recipe(eval={"every": 5, "metric": "loss", "mode": "max"}))
    shutil.copytree("runs/r", "late")
    shutil.copytree("runs/r", "gone")
    flip(Path("runs/r/checkpoints/5/checkpoint.json"), 50)
    shutil.rmtree("gone/checkpoints/5")
    for run in ("runs/r", "gone"):
        for command, *more in READERS:
            assert "--step N" in sh(command, run, *more, status=2).err
        assert list(sh.json("inspect", run, "--verify", status=1)["damaged"]) == ["5"]
    assert not (Path("w.safetensors").exists() or Path("p.csv").exists())
    assert "damaged" in sh("eval", "runs/r", "--step", "best", status=1).err
    assert sh.json("eval", "runs/r", "--step", "latest")["step"] == 20
    Path("late/checkpoints/20/arrays/manifest.ocdbt").unlink()
    assert sh.json("eval", "late")["step"] == 5
    shutil.rmtree("late/checkpoints/20")  # It alone knew which was the best in the end.
    assert "checkpoints/20" in sh("eval", "late", status=2).err


def test_no_reader_takes_another_checkpoint_for_a_damaged_latest(sh, stopped):
    flip(largest_file(), -9)
    for command, *more in (*READERS, ["diff", "runs/r/checkpoints/5"]):
        assert "The others are: 5, 10." in sh(command, "runs/r", *more, status=2).err
    assert "15 is damaged" in sh("inspect", "runs/r", status=1).err
    assert sh.json("eval", "runs/r", "--step", 10)["step"] == 10
    shutil.rmtree(LATEST)
    (LATEST / "shards").mkdir(parents=True)  # As in a copy of a bucket, made during an upload.
    assert sh.json("eval", "runs/r")["step"] == 10


def test_a_folder_that_cannot_be_locked_is_refused(sh, stopped, monkeypatch):
    def unsupported(file, operation):
        raise OSError(errno.ENOLCK, "")

    before = sh.contents("runs")
    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert "cannot be locked (No locks available)" in sh("resume", "runs/r", status=2).err
    assert sh.contents("runs") == before


def test_no_command_makes_a_folder_of_an_address(sh, stopped):
    Path("t.csv").write_text("x,y\n1,a\n2,b\n3,a\n")
    commands = [
        "run r.toml --dir @",
        "run r.toml --dir new --set data.path=@.npz",
        "run r.toml --dir new --set warm_start.path=@",
        "run r.toml --dir new --set targets.t.kind=frozen --set targets.t.path=@",
        "resume runs/r --dir @",
        "sweep r.toml --dir @",
        "init t.csv --label y --out @.toml",
        "schema --out @.json",
        "eval runs/r --media @",
        "predict runs/r blobs.npz --out @.csv",
        "export runs/r --out @.safetensors",
        "export runs/r --format jax --out @",
        "average runs/r runs/r --out @.safetensors",
        "report runs/r --out @.html",
        "ls @",
    ]
    before = set(os.listdir()) | {"cache"}
    for scheme in ("az", "s3a", "simplecache::s3"):
        for command in commands:
            words = command.replace("@", f"{scheme}://id:SECRET@place/key").split()
            err = sh(*words, status=2).err
            assert "not a kind of address" in err and "SECRET" not in err, command
    for command in (each for each in commands if "--out" in each or "--media" in each):
        assert "bucket" in sh(*command.replace("@", "s3://b/k").split(), status=2).err
    assert set(os.listdir()) <= before


def test_a_state_too_large_for_the_host_is_saved_in_parts(sh, monkeypatch):
    sh("run", sh.recipe(checkpoint={"every": 5}), "--dir", "whole")
    monkeypatch.setattr("trainer.core.engine.storage.arrays.host_memory", lambda: 40)
    sh("run", "r.toml")
    assert sh.json("inspect", "runs/r", "--verify")["digest"] == sh.digest("whole")
