"""A checkpoint that was reported saved can be read, and whatever decides a result is checked."""

import json
import os
import shutil
from pathlib import Path

import pytest

from trainer.core.engine.runs import resuming
from trainer.core.engine.storage import arrays, scores
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.engine.storage.metadata import Rewind

BEST_FIRST = {"every": 5, "metric": "loss", "mode": "max"}


@pytest.fixture
def stopped(sh):
    sh("run", sh.recipe(eval=BEST_FIRST), "--stop-at", 10)


def test_any_name_that_the_file_system_allows_works(sh, stopped):
    odd = os.fsdecode(b"lr[0.1]/a\\b *?{x} %41#/gs:/.__lock/new\nline \xff\x1b")
    assert "\x1b" not in sh("run", "r.toml", "--dir", odd, "--stop-at", 5).out
    sh("resume", odd, "--stop-at", 10)
    assert Path(odd, "checkpoints/10/arrays/manifest.ocdbt").exists()
    assert sh.digest(odd) == sh.digest("runs/r")


def test_an_old_checkpoint_stays_unless_the_new_one_opens(sh, monkeypatch):
    sh("run", sh.recipe(checkpoint={"keep": 1}), "--stop-at", 10)
    monkeypatch.setattr(arrays, "_PLAIN", arrays.re.compile(".*"))
    Path("runs/r").rename("r[1]")
    assert "Could not save step 20" in sh("resume", "r[1]", status=1).err
    assert RunFolder(Path("r[1]")).steps() == [10]


def test_a_stale_marker_never_costs_a_run(sh, stopped):
    Path("runs/r/.unfinished").touch()
    shutil.copytree("runs/r", "torn")
    Path("torn/recipe.toml").unlink()
    assert "not empty" in sh("run", "r.toml", "--dir", "torn", "--resume", status=2).err
    sh("resume", "runs/r")
    assert not Path("runs/r/.unfinished").exists()


def test_what_was_kept_outlives_a_change_of_recipe(sh):
    sh("run", sh.recipe(eval=BEST_FIRST, checkpoint={"keep": 1, "keep_every": 4}), "--stop-at", 11)
    changes = ["--set", "checkpoint.keep_every=18", "--set", "eval.metric=accuracy"]
    err = sh("resume", "runs/r", *changes, "--stop-at", 11).err
    assert "stay: 4, 8" in err and "step 5 stays" in err
    assert sh.json("inspect", "runs/r")["best_step"] is None
    assert sh.json("compare", "runs/r")["rows"][0]["values"] == []
    best = sh.json("resume", "runs/r")["best"]
    assert sh.json("inspect", "runs/r")["checkpoints"] == sorted({4, 5, 8, 18, 20, best["step"]})
    assert sh.json("compare", "runs/r")["rows"][0]["values"] == [best["value"]]


def test_a_fork_takes_checkpoints_that_the_live_run_retires_meanwhile(sh, stopped, monkeypatch):
    sh("resume", "runs/r", "--dir", "calm")
    checked = resuming.checked

    def slowly(*given):
        shutil.rmtree("runs/r/checkpoints")
        return checked(*given)

    monkeypatch.setattr(resuming, "checked", slowly)
    sh("resume", "runs/r", "--dir", "fork")
    assert sh.json("inspect", "fork", "--verify")["checkpoints"] == [5, 10, 20]
    assert (sh.digest("fork"), sh.history("fork")) == (sh.digest("calm"), sh.history("calm"))


def test_verify_names_any_other_file_that_changed_or_went(sh):
    sh("run", sh.recipe(model=sh.model("Annotated")))
    for name in ("data.json", "recipe.toml", "metrics.jsonl", "plugins/plugins.py"):
        path = Path("runs/r", name)
        content = path.read_bytes()
        for spoilt in (content.replace(b"e", b"a", 1), content + b"\n", None):
            path.write_bytes(spoilt) if spoilt else path.unlink()
            assert list(sh.json("inspect", "runs/r", "--verify", status=1)["damaged"]) == [name]
        path.write_bytes(content)
    Path("runs/r/data.json").write_text("{}")
    assert (
        "data.json has changed"
        in sh("predict", "runs/r", "blobs.npz", "--out", "p.csv", status=1).err
    )


SHOWING = """
def loss(model, batch, step):
    return (model(batch["x"]) ** 2).mean() / (step != 12)

def show(model):
    return {"words": "hello"}
"""


def test_verify_checks_all_that_a_run_has_shown_through_a_rewind_and_a_fork(sh):
    Path("own.py").write_text(SHOWING)
    sh.recipe(
        run={"steps": 30, "on_spike": "rewind"},
        task={"kind": "own.py:loss"},
        eval={"every": 5, "hooks": [{"kind": "own.py:show"}]},
        log={"layers": 5},
        checkpoint={"every": 5},
    )
    sh("run", "r.toml", "--stop-at", 25)
    sh("resume", "runs/r", "--dir", "fork", "--stop-at", 27)
    assert sh.json("inspect", "runs/r", "--verify")["unchecked"] == ["discarded"]
    Path("fork/spikes.jsonl").write_text('{"step": 3, "name": "loss"}\n')
    assert sh.json("inspect", "fork", "--verify")["unchecked"] == ["spikes.jsonl"]
    sh("resume", "fork", "--set", "run.steps=31")
    sh("eval", "fork", "--watch")
    assert "Every file is sound" in sh("inspect", "fork", "--verify").out
    for name in ("layers.jsonl", "spikes.jsonl", "media/5/words.txt", "scores/watched/31.json"):
        path = Path("fork", name)
        content = path.read_bytes()
        for spoilt in (content.replace(b"e", b"a", 1), content + b"\n", content[:-1]):
            path.write_bytes(spoilt)
            assert list(sh.json("inspect", "fork", "--verify", status=1)["damaged"]) == [name]
        path.write_bytes(content)
    Path("fork/layers.jsonl").unlink()
    Path("fork/media/10/words.txt").write_text("jello")
    sh("resume", "fork", "--set", "run.steps=32")  # A later save does not adopt the damage.
    damaged = sh.json("inspect", "fork", "--verify", status=1)["damaged"]
    assert damaged == {"layers.jsonl": "is missing", "media/10/words.txt": "has changed"}


def test_verify_says_what_an_old_run_has_no_hash_of(sh):
    out = sh("inspect", Path(__file__).parents[2] / "format-1/text", "--verify").out
    assert "lack of a hash: data.json, metrics.jsonl, recipe.toml, run.json." in out
    assert "Every other file is sound" in out


def test_a_score_goes_with_the_checkpoint_that_a_rewind_discards(sh, stopped):
    folder = RunFolder(Path("runs/r"))
    for step in (5, 10):
        scores.write(folder, "a", folder.open(step), {"loss": 1.0})
    folder.update_metadata(rewinds=[Rewind(step=11, first=9, last=12, to=5, done=True)])
    assert scores.as_records(folder) == [{"step": 5, "scores/a/loss": 1.0}]
    scores.write(folder, "a", folder.open(10), {"loss": 2.0})
    assert {"step": 10, "scores/a/loss": 2.0} in scores.as_records(folder)


def test_damaged_metadata_is_named_by_every_command(sh, stopped):
    path = Path("runs/r/run.json")
    stored = json.loads(path.read_text())
    for content in ([], {"format": 2}, stored | {"steps": "many"}, stored | {"scored_after": 99}):
        path.write_text(json.dumps(content))
        for command in ("inspect", "eval", "resume", "compare", "count-params"):
            assert "run.json" in sh(command, "runs/r", status=1).err
    del stored["sha256"]
    path.write_text(json.dumps(stored))
    assert "run.json has lost its hash" in sh("inspect", "runs/r", "--verify", status=1).out
    sh("resume", "runs/r")
    sh("inspect", "runs/r", "--verify")


def test_an_edit_of_the_recipe_goes_through_the_rules_of_set(sh, stopped):
    path, before = Path("runs/r/recipe.toml"), sh.json("eval", "runs/r")
    text = path.read_text()
    path.write_text(text.replace('"relu"', '"tanh"').replace("seed = 0", "seed = 1", 1))
    ended = sh("eval", "runs/r", "--json")
    assert ended.json == before and "recipe.toml has changed" in ended.err
    err = sh("resume", "runs/r", status=2).err
    assert "run.seed: was 0" in err and "delete it and resume" in err
    path.unlink()
    sh("resume", "runs/r", "--stop-at", 10)
    assert path.read_text() == text
    path.write_text(text.replace("steps = 20", "steps = 25"))
    assert "run.steps: 20 -> 25" in sh("resume", "runs/r").err
    sh("inspect", "runs/r", "--verify")


def test_a_damaged_history_is_reported_and_does_not_stop_the_run(sh, stopped):
    path = Path("runs/r/metrics.jsonl")
    path.write_text(spoilt := path.read_text().replace("0.", "9.", 1))
    assert "metrics.jsonl has changed" in sh("compare", "runs/r").err
    assert "metrics.jsonl has changed" in sh("resume", "runs/r").err
    assert Path("runs/r/damaged/metrics.jsonl").read_text() == spoilt
    sh("inspect", "runs/r", "--verify")


def test_inspect_holds_only_a_part_of_the_state(sh, monkeypatch):
    sh("run", sh.recipe(), "--stop-at", 0)
    whole, parts, read = sh.digest("runs/r"), [], arrays._read
    monkeypatch.setattr(arrays, "_LARGE", 256)
    monkeypatch.setattr(
        arrays, "_read", lambda c, wanted: parts.append(read(c, wanted)) or parts[-1]
    )
    assert sh.digest("runs/r") == whole
    assert max(sum(array.nbytes for array in part.values()) for part in parts) < 256 + 128
