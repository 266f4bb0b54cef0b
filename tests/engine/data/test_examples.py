"""`examples` and `stream`, against the same examples as arrays."""

from pathlib import Path

import numpy as np
import pytest
from sets import example, sharded

from trainer.core.engine.assembly.arguments import Bound
from trainer.core.engine.data.stream import StreamData
from trainer.core.engine.protocols.data import DataRequest

FILE = Path(__file__).with_name("sets.py")


def data(kind, name, /, keys=(), **arguments):
    source = {"kind": f"{FILE}:{name}", **arguments}
    return {"kind": kind, "path": None, "holdout": None, "source": source, **dict(keys)}


def as_arrays(sh, numbers, **keys):
    x, y = zip(*map(example, numbers), strict=True)
    np.savez("same.npz", x=x, y=y)
    sh("run", sh.recipe(data={"path": "same.npz", **keys}), "--dir", "arrays")
    return [record["train/loss"] for record in sh.history("arrays")]


def losses(sh, run):
    return pytest.approx([record["train/loss"] for record in sh.history(run)], rel=1e-5)


@pytest.mark.slow
def test_examples_train_as_arrays_do_and_resume_exactly_with_any_workers(sh):
    expected = as_arrays(sh, range(100))
    ended = sh("run", sh.recipe(data=data("examples", "Rows")), "--dir", "rows")
    assert "not arrays of numbers: id" in ended.err
    sh("run", sh.recipe(data=data("examples", "Pairs")), "--stop-at", 7)
    sh("resume", "runs/r", "--set", "data.workers=2")
    assert expected == losses(sh, "rows")
    assert sh.digest("runs/r") == sh.digest("rows")
    held = {"eval_source": {"kind": f"{FILE}:Pairs", "count": 20, "first": 100}}
    sh("run", sh.recipe(data=data("examples", "Pairs", held)), "--dir", "held")
    assert sh.json("eval", "held")["examples"] == 20


def test_an_example_that_fails_is_named_after_saving(sh):
    keys = {"shuffle": False, "holdout": 0, "outputs": 3}
    recipe = sh.recipe(data=data("examples", "Pairs", keys, count=10**5, broken=150))
    assert "Example 150 of Pairs could not be read: KeyError" in sh("run", recipe, status=1).err
    (run,) = sh.json("ls")["runs"]
    assert (run["status"], run["step"] > 0) == ("failed", True)
    recipe = sh.recipe(run={"steps": 500}, data=data("stream", "generated", broken=2003))
    assert "Example 2003: its 'x' has shape (5,)" in sh("run", recipe, "--dir", "s", status=1).err
    assert sh.json("inspect", "s")["step"] > 0


@pytest.mark.parametrize("name", ["generated", "mapped", "iterated"])
@pytest.mark.sampled(1)
def test_a_stream_is_read_in_order_again_and_again_and_resumes_exactly(sh, name):
    expected = as_arrays(sh, range(20, 70), holdout=0, shuffle=False)
    sh(
        "run",
        sh.recipe(data=data("stream", name, {"eval_examples": 20}, count=70)),
        "--dir",
        "whole",
    )
    sh("run", "r.toml", "--stop-at", 9)
    assert ("read again" in sh("resume", "runs/r").err) == (name == "generated")
    assert expected == losses(sh, "whole")
    assert sh.digest("runs/r") == sh.digest("whole")
    assert sh.json("eval", "runs/r")["examples"] == 20
    assert "no length" in sh("run", "r.toml", "--set", "run.epochs=1", "--dry-run", status=2).err


def test_each_host_reads_only_its_share_of_a_stream():
    stream = StreamData(Bound(sharded, {}, {})).open(DataRequest(label="classes")).stream
    second = stream(1, 8, np.arange(4, 8), None)
    expected = [example(number)[0] for number in (9, 11, 13, 15)]
    np.testing.assert_allclose(next(second)["x"], expected, rtol=1e-6)


@pytest.mark.parametrize("draw", ["np.random.normal()", "self.own.normal()", "random.random()"])
@pytest.mark.sampled(1)
def test_a_sources_random_transforms_are_the_same_in_equal_runs(sh, draw):
    Path("noisy.py").write_text(
        "import random, numpy as np\n"
        "class Noisy:\n"
        "    def __init__(self): self.own = np.random.default_rng()\n"
        "    def __len__(self): return 8\n"
        f"    def __getitem__(self, n): return np.float32([n, {draw}]), n % 2\n"
    )
    data = {"kind": "examples", "path": None, "holdout": 0, "source": {"kind": "noisy.py:Noisy"}}
    sh.recipe(data=data, optimizer={"learning_rate": 0}, log={"every": 1}, run={"steps": 4})
    sh("run", "r.toml", "--dir", "whole")
    sh("run", "r.toml", "--dir", "broken", "--stop-at", 1)
    sh("resume", "broken")
    assert sh.history("broken") == sh.history("whole")
    assert len({record["train/loss"] for record in sh.history("whole")}) == 4  # Each epoch's own.
