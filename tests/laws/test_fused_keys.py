"""Swept with `--fuse`, a key gives what it gives without."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from test_scores import schema_keys

from trainer.core.tools.sweeps.grouping import _common_keys, group
from trainer.core.tools.sweeps.trials import Sweep

# All that these decide is in a trial's traced step or first state, which are its own.
OWN = ("model", "lora", "task", "losses", "augment", "optimizer", "schedules", "targets", "params")
CODE = """
import jax, numpy as np, trainer
def look(model, k: float = 0.0):
    return {"seen": k}
def log(record, run, tag: str = ""):
    print(tag, record["step"], file=open(run / "logged.txt", "a"))
def loss(model, batch, scale: float = 1.0):
    return scale * (model(batch["x"]) - batch["y"][:, None]) ** 2
class Playing:
    spec = trainer.DataSpec({"x": jax.ShapeDtypeStruct((4,), "f")}, 1)
    def __init__(self, episodes: int):
        self.episodes = episodes
    def prepare(self, carry, batch, model):
        return carry, {"x": np.ones((8, 4), "f")}
    def loss(self, model, batch):
        return model(batch["x"]) ** 2
    def evaluate(self, model, batch):
        return {"loss": batch["episode"] * 1.0}
"""
EMA = {"targets": {"ema": {"kind": "ema", "decay": 0.5}}}
SETS = {"eval": {"sets": [{"name": "other", "path": "a.npz"}]}}
PLAYING = {"data": None, "task": {"kind": "own.py:Playing", "episodes": 2}}
SNAPSHOTS = {"targets": {"a": {"kind": "power", "snapshot_every": 5}}}
STOPPING = {"eval": {"every": 2, "metric": "loss", "mode": "max", "patience": 1}}
SCHEDULED = "schedules=[{key='optimizer.learning_rate',points=[[0,0.0],[9,%s]]}]"
# A grid, whether its trials are one program, and the tables that it needs.
CASES = [
    ("eval.sets.0.path=a.npz,b.npz", False, SETS),
    ("task.episodes=2,4", False, PLAYING),
    ("targets.a.snapshot_every=5,4", False, SNAPSHOTS),
    ("eval.hooks.0.k=1.0,2.0", False, {"eval": {"hooks": [{"kind": "own.py:look"}]}}),
    ("eval.also=['model'],['ema']", False, EMA),
    ("eval.weights=model,ema", False, EMA),
    ("eval.patience=1,3", False, STOPPING),
    ("eval.every=5,10", False, {}),
    ("log.logger.tag=a,b", False, {"log": {"logger": {"kind": "own.py:log"}}}),
    ("run.skip_steps=[[3,4]],[[7,9]]", False, {}),
    ("run.batch_size=8,4", False, {}),
    ("data.split_seed=0,1", False, {}),
    ("data.path=a.npz,b.npz", False, {}),
    ("data.shuffle=true,false", False, {}),
    ("warm_start.path=zeros.safetensors,ones.safetensors", False, {}),
    ("run.seed=0,1", True, SETS | {"run": {"skip_steps": [[3, 4]]}}),
    ("model.dropout=0.1,0.5", True, {}),
    ("task.label_smoothing=0.1,0.3", True, {}),
    ("task.scale=1.0,0.5", True, {"task": {"kind": "own.py:loss"}}),
    ("augment=[{kind='mixup',alpha=0.2}],[{kind='mixup',alpha=2.0}]", True, {}),
    ("optimizer.learning_rate=0.0001,0.02", True, STOPPING),
    ("optimizer.clip_norm=0.01,0.5", True, {}),
    ("optimizer.schedule.warmup_steps=2,9", True, {}),
    (f"{SCHEDULED % 0.1},{(SCHEDULED % 0.01).partition('=')[2]}", True, {}),
    ("targets.ema.decay=0.5,0.9", True, EMA | {"eval": {"weights": "ema", "also": ["model"]}}),
]


def prepare(sh, tables):
    Path("own.py").write_text(CODE)
    x = np.random.default_rng(1).normal(size=(2, 100, 4))
    for name, values in zip("ab", x, strict=True):
        np.savez(f"{name}.npz", x=values, y=np.arange(100) % 3)
    for make in (np.zeros, np.ones):
        save_file({"output/kernel": make((8, 3), "f")}, f"{make.__name__}.safetensors")
    return sh.recipe(**tables)


def test_trials_that_differ_in_a_key_outside_the_step_are_not_grouped():
    def common(key, value):
        written = SimpleNamespace(as_dict=lambda: {key: value})
        return _common_keys(SimpleNamespace(written=written))

    keys = [*schema_keys(), "run.added_later", "eval.added_later", "data.added_later", "new.table"]
    grouped = {key for key in keys if common(key, 1) == common(key, 2)}
    assert grouped == {key for key in keys if key.split(".")[0] in OWN} | {"run.seed"}


@pytest.mark.parametrize(("grid", "tables"), [(grid, tables) for grid, _, tables in CASES[:3]])
@pytest.mark.sampled(1)
def test_trials_with_other_held_out_data_or_pauses_are_not_grouped(sh, grid, tables):
    key, values = grid.split("=")
    values = [int(v) if v.isdecimal() else v for v in values.split(",")]
    sweep = Sweep(Path(prepare(sh, tables)), Path("s"), {}, 2, is_fused=True)
    groups = group(sweep, sweep.grid({key: values}))
    found = [[lane.trial.settings[key] for lane in lanes] for lanes in groups]
    assert found == [[value, value] for value in values]


@pytest.mark.slow
@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize(("grid", "is_one", "tables"), CASES, ids=[case[0][:30] for case in CASES])
def test_a_key_gives_what_it_gives_alone(sh, gpu_programs, grid, is_one, tables, is_mapped):
    if is_mapped:
        gpu_programs()
    command = "sweep", prepare(sh, tables), grid, "--seeds", 1 if is_one else 2
    assert sh(*command, "--fuse", "--dir", "fused").err.count("trials as one program") == 2 - is_one
    sh(*command, "--dir", "alone")
    outcomes = set()
    for alone in Path("alone").glob("*seed=*"):
        fused = Path("fused", alone.name)
        for ours, theirs in zip(sh.history(fused), sh.history(alone), strict=True):
            assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-4)
        reference = sh.weights(alone)
        for name, array in sh.weights(fused).items():
            assert_allclose(array, reference[name], atol=3e-4)
        assert traces(fused) == traces(alone)
        outcomes.add(json.dumps([sh.history(alone), traces(alone)]))
    assert len(outcomes) == (2 if is_one else 4)  # So the key has had an effect.


def traces(run):
    """What a run has left beside its history and its weights."""
    logged = [path.read_text() for path in run.glob("logged.txt")]
    return logged, sorted(path.name for path in run.glob("snapshots/*/*"))
