"""`shakespeare` reads a text in order, and meets a poisoned stretch at steps 652 and 1,959."""

from pathlib import Path

import pytest


@pytest.mark.quality
def test_a_run_that_rewinds_ends_as_well_as_one_on_clean_text(user, real_data):
    def train(run, path, *more):
        keys = "data.shuffle=false", "eval.every=2000", "checkpoint.every=250", f"data.path={path}"
        ended = user.json("run", "shakespeare", "--dir", run, *(f"--set={k}" for k in keys + more))
        print(f"{run}: held-out loss {ended['metrics']['eval/loss']:.3f}")
        return ended["metrics"]["eval/loss"], [each["skip_steps"] for each in ended["rewinds"]]

    text = real_data("tinyshakespeare.txt").read_text()
    Path("poisoned.txt").write_text(text[:500_000] + "QXZ$J" * 4000 + text[520_000:])
    clean, _ = train("clean", real_data("tinyshakespeare.txt"))
    harmed, _ = train("harmed", "poisoned.txt")
    healed, skipped = train("healed", "poisoned.txt", "run.on_spike=rewind")
    assert skipped and healed < clean + 0.02 and healed < harmed
    train("skipping", "poisoned.txt", f"run.skip_steps={skipped}", "checkpoint.every=999")
    assert user.digest("skipping") == user.digest("healed")
