"""Mixtures, token files, balanced classes and further held-out sets."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from trainer.config.recipe import read_recipe
from trainer.core.engine.data.mixing import apportion
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.engine.runs.building import build
from trainer.core.kits.language.data.tokens import TokenData

RECIPE = """
run = { steps = 12, batch_size = 8 }
model = { kind = "gpt", layers = 1, heads = 1, width = 8, context = 4 }
log = { every = 3 }
eval = { metric = "web/loss", also = ["ema"], sets = [{ name = "code", path = "c.txt" }] }
targets.ema = { kind = "ema" }
schedules = [{ key = "data.sources.web.weight", points = [[0, 6], [10, 0]] }]

[data]
kind = "mixture"
tokenizer = "bytes"
sources = [
    { name = "web", path = "web-*.parquet" },
    { name = "ids", kind = "tokens", path = "ids-*.bin", dtype = "uint16" },
    { name = "live", kind = "stream", source = { kind = "own.py:rows" } },
]
"""


def three_sources(shards=2):
    for shard in range(shards):
        pyarrow.parquet.write_table(
            pa.table({"text": [f"{shard:3}" + "abcdefg" * 3]}), f"web-{shard}.parquet"
        )
        np.arange(200, 230, dtype=np.uint16).tofile(f"ids-{shard}.bin")
    Path("c.txt").write_text("x = 1; y = 2")
    Path("own.py").write_text("def rows(): return (([n % 9] * 4, [n % 9] * 4) for n in range(50))")
    Path("r.toml").write_text(RECIPE)


def opened():
    return build(read_recipe(Path("r.toml")), None).data


def test_a_mixture_has_exact_shares_and_the_same_examples_on_any_number_of_processes(sh):
    three_sources()
    data = opened()
    whole = data.stream(0, 8, np.arange(8), None)
    halves = [data.stream(0, 8, rows, None) for rows in np.arange(8).reshape(2, 4)]
    counts = expected = np.zeros(3)
    for step in range(30):
        position = json.loads(json.dumps(whole.position()))
        x = next(whole)["x"]
        assert_array_equal(x, np.concatenate([next(half)["x"] for half in halves]))
        if step == 17:
            for known in (position, None):
                assert_array_equal(x, next(data.stream(step, 8, np.arange(8), known))["x"])
        counts = counts + np.bincount(np.digitize(x.max(axis=1), [10, 200]), minlength=3)
        weights = np.array([1, max(6 - 0.6 * step, 0), 1])
        expected = expected + 8 * weights / weights.sum()
        assert np.abs(counts - expected).max() < 1


@pytest.mark.parametrize("seed", range(5))
def test_no_source_is_ever_owed_two_examples(seed):
    random = np.random.default_rng(seed)
    owed, size = np.zeros(6), int(random.integers(1, 9))
    for _ in range(500):
        shares = random.dirichlet(np.full(6, 0.3))
        owed += size * shares
        counts = apportion(owed, shares, size)
        owed -= counts
        assert counts.sum() == size and counts.min() >= 0 and np.abs(owed).max() < 2


@pytest.mark.slow
def test_a_mixture_resumes_forks_samples_and_scores_each_source(sh):
    three_sources()
    web, ids, live = sh.json("run", "r.toml", "--dry-run")["sources"]
    assert (web["examples"], live["passes"]) == (
        pytest.approx(96 - 2 * ids["examples"], abs=1),
        None,
    )
    assert ids["passes"] == ids["examples"] / ((54 - 1) // 4)
    last = sh.json("run", "r.toml", "--dir", "whole")["metrics"]
    sh("run", "r.toml", "--stop-at", 5)
    sh("resume", "runs/r", "--dir", "fork", "--set", "data.sources.1.weight=3")
    sh("resume", "runs/r")
    assert sh.digest("runs/r") == sh.digest("whole") != sh.digest("fork")
    assert sh.history("runs/r") == sh.history("whole")
    assert last["eval/loss"] == pytest.approx(
        (4 * last["eval/web/loss"] + 5 * last["eval/ids/loss"]) / 9
    )
    assert (
        sh.json("eval", "whole", "--data", "c.txt", "--step", "latest")["loss"]
        == last["eval/code/loss"]
    )
    assert (
        sh.json("eval", "whole", "--weights", "ema", "--step", "latest")["code/loss"]
        == last["eval/ema/code/loss"]
    )
    assert len(sh.json("sample", "whole", "--tokens", 3)["tokens"]) == 3
    sources = {
        e["source"].rpartition("/")[2][:3]
        for e in sh.json("explain", "whole", "--step", 6)["examples"]
    }
    assert sources == {"web", "ids", "liv"}
    manifest = json.loads(Path("fork/checkpoints/12/checkpoint.json").read_text())
    assert sum(s["taken"] for s in manifest["progress"]["position"][0]["sources"].values()) == 96


@pytest.mark.slow
def test_text_and_chats_share_one_tokenizer_and_tables_one_encoder(sh):
    three_sources()
    Path("c.jsonl").write_text(
        "".join(f'{{"prompt": "a", "completion": "{n}"}}\n' for n in range(5))
    )
    chat = "data.sources.2={name='chat', kind='chat', path='c.jsonl', template=false}"
    sh("run", "r.toml", "--set", chat, "--set", "run.steps=2")
    told = sh(
        "run", "r.toml", "--set", "data.sources.0.tokenizer=characters", "--dry-run", status=2
    )
    assert "another data.tokenizer" in told.err
    for name, users in (("a", "pq"), ("b", "qr")):
        rows = "".join(f"{users[n % 2]},{n},{name}{n % 2}\n" for n in range(20))
        Path(f"{name}.csv").write_text("user,x,y\n" + rows)
    sources = [{"name": name, "path": f"{name}.csv"} for name in "ab"]
    sh(
        "run",
        sh.recipe(data={"kind": "mixture", "path": None, "label": "y", "sources": sources}),
        "--dir",
        "t",
    )
    assert sh.json("predict", "t", "b.csv", "--out", "p.csv")["unseen"] == {}
    assert Path("p.csv").read_text().count("probability_") == 4


@pytest.mark.slow
def test_opening_many_shards_takes_no_more_memory_than_their_names(sh):
    peaks = []
    for shards in (2, 20, 200):
        three_sources(shards)
        for path in Path().glob("ids-*.bin"):
            np.full(20_000, 200, np.uint16).tofile(path)
        tracemalloc.start()
        opened()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 180 * 2000  # A shard has 40,000 bytes.


def test_token_files_are_read_end_to_end_in_any_of_their_forms(sh):
    np.save("a.npy", np.arange(6).reshape(2, 3))
    np.arange(6, 9, dtype=np.uint32).tofile("b.bin")
    header = np.pad(np.int32([20240520, 1, 4]), (0, 253))
    Path("c.bin").write_bytes(header.tobytes() + np.arange(9, 13, dtype=np.uint16).tobytes())
    data = TokenData("[abc].*", "uint32", context=5).open(DataRequest(split="order"))
    assert data.schema.spec.outputs == 13
    assert_array_equal(data.train[np.arange(8)]["y"], np.arange(8)[:, None] + np.arange(1, 6))
    for keys, words in (
        ({}, "dtype: is required"),
        ({"dtype": "int64"}, "whole number"),
        ({"dtype": "uint32", "vocabulary": 8}, "the id 8"),
    ):
        with pytest.raises(Exception, match=words):
            TokenData("b.bin", context=1, **keys).open(DataRequest(split="order"))


def test_balance_draws_the_classes_equally_often(sh):
    sh.recipe(run={"steps": None, "epochs": 1}, data={"balance": True, "holdout": 0})
    np.savez("blobs.npz", x=np.arange(100.0)[:, None], y=(np.arange(100) < 10) * 1)
    train = opened().train
    everything = train[np.arange(len(train))]
    assert everything["y"].mean() == 0.5 and len(np.unique(everything["x"])) == 100
    assert sh.json("run", "r.toml", "--dry-run")["steps"] == 13
