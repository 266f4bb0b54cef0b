"""The first thing that `explain` names is the fault that was planted."""

import os
from pathlib import Path

import planted
import pytest


@pytest.mark.parametrize("plant", planted.FAULTS)
@pytest.mark.sampled(1)
def test_the_planted_cause_is_named_first(sh, plant):
    Path("own.py").write_text(planted.OWN)
    cause, words, index = plant(sh)
    fails = plant in (planted.nan_cell, planted.sqrt_at_0)
    ended = sh("run", "r.toml", status=int(fails))
    before = sh.contents("runs")
    found = sh.json("explain", "runs/r")
    if kept := os.environ.get("SHOW"):
        shown = f"$ trainer run r.toml\n{ended.err}{ended.out}$ trainer explain runs/r\n"
        Path(kept, plant.__name__).write_text(shown + sh("explain", "runs/r").out)
    assert (found["cause"], found["reproduced"]) == (cause, cause != "randomness")
    assert words in found["finding"]
    assert index is None or found["examples"][0]["index"] == index
    assert sh.contents("runs") == before
    if fails:
        assert words in ended.err.partition("error: ")[2].splitlines()[0]
        assert "Nothing had been saved yet" in ended.err
        assert "Lower" not in ended.err
    if plant in (planted.arrays, planted.dead_layer, planted.high_rate):
        assert words in ended.out.partition("Something is wrong with this run.")[2].splitlines()[1]
