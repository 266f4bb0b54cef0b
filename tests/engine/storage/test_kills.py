"""A real process gets SIGKILL, and resuming gives the run that was never killed."""

import itertools
import random
from pathlib import Path
from signal import SIGKILL

import pytest
from forked import RECIPE, Command

# Its labels are wrong for some stretches of steps, each of which makes the run rewind.
POISON = """
import jax.numpy as jnp
import optax

def loss(model, batch, step, training):
    is_bad = training & (step % 900 > 500) & (step % 900 < 516)
    labels = jnp.where(is_bad, 9 - batch["y"], batch["y"])
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), labels)
"""
REWINDING = ["task.kind=poison.py:loss", "eval.metric=loss", "run.on_spike=rewind"]


def outcome(sh, run):
    report = sh.json("inspect", run, "--verify")
    kept = {key: report[key] for key in ("digest", "best_step", "checkpoints", "damaged")}
    return kept | {"history": sh.history(run), "rewinds": sh.json("resume", run)["rewinds"]}


def is_saving(run):
    return any(Path(run).glob(".staging/*"))


def test_a_run_that_is_killed_as_it_saves_goes_on_from_its_last_checkpoint(sh):
    sh.recipe(run={"steps": 10**9}, checkpoint={"every": 5})
    command = Command("run", "r.toml", "--dir", "killed")
    command.wait_for(lambda: any(Path("killed").glob("checkpoints/*")) and is_saving("killed"))
    command.send(SIGKILL)
    command.ended(-SIGKILL)
    end = sh.json("inspect", "killed")["step"] + 10
    assert "damaged" not in sh("resume", "killed", "--stop-at", end).err
    sh("run", "r.toml", "--dir", "unbroken", "--stop-at", end)
    assert sh.digest("killed") == sh.digest("unbroken")
    assert sh.history("killed") == sh.history("unbroken")


def wait_for_a_moment(command, run, moment, chance):
    if moment == "starting":
        command.wait(chance.uniform(0, 1.5))
        return
    command.wait_for(lambda: "examples/s" in command.said)
    command.wait(chance.uniform(0, 0.5))
    if moment == "saving":
        command.wait_for(lambda: is_saving(run))
        command.wait(chance.uniform(0, 0.1))


@pytest.mark.faults
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("keys", [[], REWINDING], ids=["plain", "rewinding"])
def test_kills_at_random_moments_lose_nothing(sh, keys, seed):
    Path("r.toml").write_text(RECIPE)
    Path("poison.py").write_text(POISON)
    words = ["run", "r.toml", "--resume", *(f"--set={key}" for key in keys), "--dir"]
    Command(*words, "unbroken").ended(0)
    expected = outcome(sh, "unbroken")
    assert bool(expected["rewinds"]) == bool(keys)
    chance = random.Random(seed)
    for kills, moment in enumerate(itertools.cycle(["saving", "training", "starting"])):
        command = Command(*words, "killed")
        if kills < 30:
            wait_for_a_moment(command, "killed", moment, chance)
            command.send(SIGKILL)
        status = command.ended(0, -SIGKILL)
        assert "damaged" not in command.said and "warning" not in command.said
        if status == 0:
            break
    assert kills > 0
    assert outcome(sh, "killed") == expected
