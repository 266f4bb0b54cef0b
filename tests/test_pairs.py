"""Features in pairs, each pair through a stop, a fork, a replay, a cooldown and an export.

A new feature joins by a line in FEATURES. Every feature is drawn at least once; PAIRS=all takes
every pair, and PAIRS=N draws with another seed.
"""

import itertools
import os
import random
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from numpy.testing import assert_array_equal
from obstore.store import MemoryStore

from trainer.config.overrides import apply_overrides
from trainer.core.tools.buckets import client

GPT = {"kind": "gpt", "layers": 1, "heads": 1, "width": 4}
LLAMA = {"kind": "llama", "layers": 2, "heads": 1, "width": 4, "mlp_bias": True, "scan": True}
TEXT = {"kind": "text", "path": "t.txt", "context": 4}
IDS = {"kind": "tokens", "path": "ids.npy", "context": 4, "tokenizer": "bytes"}
TEXTS = {"sources": [TEXT | {"name": "a", "tokenizer": "bytes"}, IDS | {"name": "b"}]}
LANGUAGE = {"task": {"kind": "language"}, "model": GPT}
ROWS = {"kind": "stream", "source": {"kind": "own.py:rows"}, "eval_examples": 20}
BLOBS_ALONE = {"kind": "arrays", "path": "blobs.npz", "balance": True}
BLOBS = {"name": "a", "path": "blobs.npz"}
FEATURES = {
    "language": LANGUAGE | {"data": TEXT},
    "tokens": LANGUAGE | {"data": IDS, "run.steps": None, "run.tokens": 6 * 8 * 4},
    "scanned mixture": LANGUAGE | {"data": TEXTS, "model": LLAMA},
    "grpo": {
        "data": {"kind": "prompts", "path": "p.jsonl", "tokenizer": "characters"},
        "model": GPT | {"context": 8},
        "task": {"kind": "grpo", "reward": "own.py:reward", "generations": 2, "tokens": 2},
    },
    "pytorch": {"model": {"kind": "module.py:Net"}},
    "table": {"data": {"kind": "table", "path": "t.csv", "label": "y", "hashed": {"id": 1001}}},
    "stream": {"data": ROWS},
    "ema": {"targets.ema": {"kind": "ema", "decay": 0.5}, "eval.weights": "ema"},
    "snapshots": {"targets.power": {"kind": "power", "snapshot_every": 2}},
    "lora": {"lora": {"match": "output", "rank": 2}},
    "freezing": {"params.freeze": ["bias"]},
    "bfloat16": {"run.precision": "bfloat16"},
    "microbatches": {"run.microbatches": 2},
    "auto microbatches": {"run.microbatches": "auto"},
    "layer decay": {"params.layer_decay": {"rate": 0.5, "layers": r"(\d+)/"}},
    "skipping": {"run.on_nonfinite": "skip"},
    "skip spikes": {"run.on_spike": "skip"},
    "skip steps": {"run.on_spike": "rewind", "run.skip_steps": [[3, 4]], "log.layers": 2},
    "best": {"eval.every": 2, "eval.metric": "loss"},
    "hook": {"eval.hooks": [{"kind": "own.py:look"}]},
    "augment": {"augment": [{"kind": "own.py:swap"}]},
    "schedule-free": {"optimizer.kind": "schedule_free_sgd"},
    "cosine": {
        "optimizer.schedule": {"kind": "cosine", "warmup_steps": 2},
        "optimizer.clip_norm": 0.1,
    },
    "schedules": {"schedules": [{"key": "optimizer.momentum", "points": [[0, 0.5], [4, 0.9]]}]},
    "mixture": {"data": {"sources": [BLOBS, BLOBS | {"name": "b", "weight": 2, "balance": True}]}},
    "sets": {
        "eval.sets": [{"name": "own", "path": "fresh.npz"}],
        "eval.also": "model",
        "data": BLOBS_ALONE,
    },
    "bucket": {},
    "rollouts": {"task": {"kind": "own.py:Pooled"}},
    "JAX kernels": {"devices.kernels": "jax"},
    "dropout": {"model.dropout": 0.3},
}
# Pairs that cannot work, with words of the refusal.
REFUSED = {
    ("schedule-free", "schedules"): "unknown key",
    ("layer decay", "schedule-free"): "cannot be scaled afterwards",
    ("scanned mixture", "dropout"): "unknown key",
}
OWN = """
import jax
def rows(): return (([n / 9, n % 3], n % 3) for n in range(99))
def look(model, key): return {"draw": jax.random.uniform(key), "note": "seen"}
class Pooled:
    updates = 2
    def init(self, key): return jax.numpy.zeros(())
    def collect(self, carry, model, key): return carry / 2 + jax.random.normal(key)
    def loss(self, model, batch, carry):
        return (model(batch["x"], **{n: batch[n] for n in ["ids"] if n in batch}) - carry) ** 2
def reward(prompts, completions): return [each.count("1") for each in completions]
def swap(batch, key): return batch | {"x": jax.random.permutation(key, batch["x"])}
"""
MODULE = """
from torch import nn
class Net(nn.Module):
    def __init__(self, spec, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(dropout))
        self.output = nn.Linear(4, spec.outputs)
    def forward(self, x): return self.output(self.body(x[:, :2]))
"""


def drawn():
    every = [
        (one, other)
        for one, other in itertools.combinations(FEATURES, 2)
        if FEATURES[one].keys().isdisjoint(FEATURES[other])
    ]
    if (seed := os.environ.get("PAIRS", "0")) == "all":
        return every
    random.Random(int(seed)).shuffle(every)
    pairs, left = [], set(FEATURES)
    while left:
        pairs.append(max(every, key=lambda pair: len(left & set(pair))))
        left -= set(pairs[-1])
    return pairs


@pytest.mark.parametrize("pair", drawn(), ids=" + ".join)
@pytest.mark.slow
def test_a_pair_stops_resumes_forks_evaluates_and_exports(sh, pair, monkeypatch):
    if "pytorch" in pair:
        pytest.importorskip("torchax")
    memory = MemoryStore()
    monkeypatch.setattr(client, "connect", lambda url, uploads=False: memory)
    parts = "s3://b/parts" if "bucket" in pair else "parts"
    Path("own.py").write_text(OWN)
    Path("module.py").write_text(MODULE)
    Path("t.txt").write_text("abcdefg\n" * 20)
    np.save("ids.npy", np.arange(160) % 7)
    Path("p.jsonl").write_text("".join(f'{{"prompt": "{n}="}}\n' for n in range(10, 50)))
    Path("t.csv").write_text("a,id,y\n" + "".join(f"{n},u{n % 7},{n % 2}\n" for n in range(50)))
    sh.recipe(run={"steps": 6}, optimizer={"kind": "sgd"}, log={"every": 2})
    keys = FEATURES[pair[0]] | FEATURES[pair[1]]
    raw = apply_overrides(tomllib.loads(Path("r.toml").read_text()), keys)
    Path("r.toml").write_text(tomli_w.dumps(raw))
    if pair in REFUSED:
        assert REFUSED[pair] in sh("run", "r.toml", status=2).err
        return
    last = sh.json("run", "r.toml", "--dir", "whole")["metrics"]
    sh("run", "r.toml", "--dir", parts, "--stop-at", 3)
    sh("resume", parts, "--dir", "fork", "--stop-at", 3)
    sh("resume", "fork")
    assert sh.digest("fork") == sh.digest("whole")
    assert sh.history("fork") == sh.history("whole")
    assert sh.json("inspect", "fork", "--verify")["damaged"] == {}
    scores = sh.json("eval", "fork", "--step", "latest")
    assert scores["loss"] == pytest.approx(last["eval/loss"], 1e-5)
    expected = sh.weights("whole")
    for name, array in sh.weights("fork").items():
        assert_array_equal(array, expected[name])
    assert sh.json("explain", "whole", "--step", 6)["reproduced"]
    sh("resume", parts, "--dir", "cooled", "--cooldown", 2)
    assert sh.history("cooled")[-1]["step"] == 5
