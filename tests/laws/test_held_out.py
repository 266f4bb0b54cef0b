"""Held out means unseen.

Each example has a number that can be read back from the arrays of a batch, so these tests do not
rely on the hashes that they check.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from trainer.config.overrides import parse_overrides
from trainer.config.recipe import read_recipe
from trainer.core.engine.assembly import components
from trainer.core.engine.runs.building import build
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.language.data import passages

CODE = """
import numpy as np

def examples(path):
    arrays = dict(np.load(path))
    return [{"x": x, "y": y} for x, y in zip(arrays["x"], arrays["y"])]

def reward(prompts, completions):
    return [0.0] * len(prompts)
"""
GPT = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 4}
OLD = list(range(200))
GROWN = np.random.default_rng(0).permutation(230).tolist()


def words(number, count=8):
    """The number, and then text that no other example has."""
    return f"<{number}>" + "".join(np.random.default_rng(number).choice(list("abcdef"), count))


def arrays(name, numbers):
    np.savez(f"{name}.npz", x=np.float32(numbers)[:, None], y=np.int32(numbers) % 2)
    return {"data": {"path": f"{name}.npz"}}


def table(name, numbers):
    rows = (f"{number},{'ab'[number % 2]},{number}\n" for number in numbers)
    Path(f"{name}.csv").write_text("x,y,w\n" + "".join(rows))
    keys = {"label": "y", "weight": "w", "validation": 0.2}
    return {"data": {"kind": "table", "path": f"{name}.csv", **keys}}


def images(name, numbers):
    for place, number in enumerate(numbers):
        file = Path(name, "ab"[number % 2], f"{place}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((2, 2), number, "u1")).save(file)
    return {"data": {"kind": "images", "path": name}}


def examples(name, numbers, **keys):
    arrays(name, numbers)
    source = {"kind": "code.py:examples", "path": f"{name}.npz"}
    return {"data": {"kind": "examples", "path": None, "source": source, **keys}}


def stream(name, numbers):
    return examples(name, numbers, kind="stream", holdout=None, eval_examples=40)


def records(name, kind, found, **keys):
    Path(f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in found))
    data = {"kind": kind, "path": f"{name}.jsonl", "tokenizer": "bytes", **keys}
    return {"data": data, "model": GPT, "task": None}


def text(name, numbers):
    return records(name, "text", [{"text": words(n)} for n in numbers], context=16)


def tokens(name, numbers):
    """Their examples are not marked, so each is long enough to have passages of its own."""
    content = "".join(words(n + 500, 2500)[5:] + words(n, 2500) for n in numbers)
    np.save(f"{name}.npy", np.frombuffer(content.encode(), "u1"))
    data = {"kind": "tokens", "path": f"{name}.npy", "tokenizer": "bytes", "context": 64}
    return {"data": data, "model": GPT, "task": None}


def chat(name, numbers):
    found = [{"prompt": words(n), "completion": words(n)} for n in numbers]
    return records(name, "chat", found, context=64)


def prompts(name, numbers):
    task = {"kind": "grpo", "reward": "code.py:reward", "tokens": 2, "generations": 2}
    found = records(name, "prompts", [{"prompt": words(n)} for n in numbers])
    return found | {"task": task, "model": GPT | {"context": 32}}


def mixture(name, numbers):
    halves = {"a": numbers[: len(numbers) // 2], "b": numbers[len(numbers) // 2 :]}
    sources = [{"name": k} | arrays(name + k, some)["data"] for k, some in halves.items()]
    return {"data": {"kind": "mixture", "path": None, "sources": sources}}


KINDS = [arrays, table, images, examples, stream, text, tokens, chat, prompts, mixture]


def numbers_in(source):
    """Those of the examples that a source trains on or scores."""
    rows = np.arange(len(source))
    if getattr(source, "stride", None) == 1:
        return set(map(int, re.findall(r"<(\d+)>", bytes(all_tokens(source)).decode())))
    batch = source[rows]
    if batch["x"].dtype != np.int32:
        own = batch["weight"] if "weight" in batch else batch["x"].reshape(len(rows), -1)[:, 0]
        return set(own.astype(int).tolist())
    ids = np.where(batch.get("weight", 1) > 0, batch.get("y", batch["x"]), 0)
    return set(map(int, re.findall(r"<(\d+)>", bytes(ids.clip(0).astype("u1")).decode())))


def all_tokens(windows):
    return windows.tokens.take(np.arange(len(windows.tokens)), mode="clip").astype("u1")


def parts(run):
    """The numbers that a stored run trains on, and those of each part that it scores."""
    stored = StoredRun.open(run)
    data = build(stored.recipe, stored).data
    scored = [part for part in (data.heldout, data.test) if part]
    return numbers_in(data.train), [numbers_in(part) for part in scored]


def start(sh, run, tables, *more, status=0):
    Path("code.py").write_text(CODE)
    return sh("run", sh.recipe(**tables), "--dir", run, "--stop-at", 0, *more, status=status)


def fork(sh, run, tables, *more, status=0):
    data = tables["data"]
    keys = [f"data.path={data['path']}"] if data.get("path") else []
    keys += [f"data.source.path={data['source']['path']}"] if "source" in data else []
    keys += [f"data.sources.{n}.path={s['path']}" for n, s in enumerate(data.get("sources", ()))]
    sets = [f"--set={key}" for key in (*keys, *more)]
    return sh("resume", "old", "--dir", run, "--stop-at", 0, *sets, status=status)


def test_every_kind_of_data_is_walked():
    """Records need transformers, so tests/kits/pytorch has their case."""
    assert {"records", *(kind.__name__ for kind in KINDS)} == set(components.BUILT_IN["data"])


def quickly(kinds, *quick):
    return [pytest.param(k, marks=[] if k in quick else [pytest.mark.slow]) for k in kinds]


@pytest.mark.parametrize("kind", quickly(KINDS, table, text))
@pytest.mark.sampled(1)
def test_no_descendant_scores_what_an_ancestor_trained_on(sh, kind):
    start(sh, "old", kind("monday", OLD))
    trained, scored = parts("old")
    assert all(part and not part & trained for part in scored)

    grown = kind("tuesday", GROWN)
    fork(sh, "fork", grown)
    start(sh, "warm", grown | {"warm_start": {"path": "old"}})
    fork(sh, "seed", {"data": {}}, "data.split_seed=1")
    shutil.rmtree("old")
    turned = GROWN[10:] + GROWN[:10]
    start(sh, "grandchild", kind("wednesday", turned) | {"warm_start": {"path": "fork"}})
    lines = {"fork": [], "warm": [], "seed": [], "grandchild": ["fork"]}
    for run, others in lines.items():
        own, now = parts(run)
        for part in now:
            assert part and not part & own.union(trained, *(parts(each)[0] for each in others))
        if kind not in (stream, tokens):  # These can hold out only their start or their end.
            assert len(now[-1]) >= 0.85 * len(scored[-1])
        if kind is table:  # The rows that chose a checkpoint never give the final score.
            assert not now[1] & scored[0]


@pytest.mark.parametrize("kind", quickly([images, text, chat, prompts], chat))
def test_equal_documents_conversations_and_images_stay_on_one_side(sh, kind):
    start(sh, "r", kind("thrice", [number % 70 for number in GROWN]))
    trained, (held,) = parts("r")
    assert len(held) >= 10 and not held & trained


@pytest.mark.parametrize("kind", quickly([k for k in KINDS if k is not mixture], arrays))
def test_evaluation_data_that_is_the_training_data_is_refused(sh, kind):
    tables = kind("monday", OLD)
    tables["data"] |= {"holdout": None, "eval_examples": None}

    def path_of(name, numbers):
        data = kind(name, numbers)["data"]
        return data.get("source", data)["path"]

    copy = path_of("copy", OLD[::-1])
    ended = start(sh, "r", tables, f"--set=data.eval_path={copy}", status=2)
    assert re.search(r"data.eval_path: \d+% of this is training data", ended.err)
    sets = {"eval": {"sets": [{"name": "copy", "path": copy}]}}
    assert "eval.sets.0.path" in start(sh, "r", tables | sets, status=2).err

    partly = path_of("partly", range(190, 230))
    start(sh, "r", tables, f"--set=data.eval_path={partly}")
    assert parts("r")[1][-1] == set(range(200, 230))
    if kind in (arrays, table, chat):
        share = sh.json("eval", "r", "--data", partly)["trained_on"]
        assert share == 0.25 or (kind is table and 0.15 <= share < 0.25)


def categories(name, seed, count=400):
    """Rows of 12 kinds, whose labels are coin flips."""
    random = np.random.default_rng(seed)
    rows = [f"{'uvwxyz'[c]},{'ab'[y]}\n" for c, y in random.integers([6, 2], size=(count, 2))]
    Path(name).write_text("c,y\n" + "".join(rows))
    return rows


def test_equal_rows_of_a_few_categories_are_independent_draws(sh):
    monday = categories("monday.csv", 0)
    categories("other.csv", 1, 200)
    tables = {"data": {"kind": "table", "path": "monday.csv", "label": "y"}}
    start(sh, "old", tables)
    scores = sh.json("eval", "old")
    assert (scores["examples"], scores["twins"]) == (80, 1) and "trained_on" not in scores
    assert sh.json("eval", "old", "--data", "other.csv")["trained_on"] == 0
    assert sh.json("eval", "old", "--data", "monday.csv")["trained_on"] == 0.8
    sh("export", "old", "--out", "w.safetensors")  # A file could come from any run.
    of_file = sh.json("eval", "old", "--data", "other.csv", "--weights", "w.safetensors")
    assert "trained_on" not in of_file

    def held(run):
        stored = StoredRun.open(run)
        source = build(stored.recipe, stored).data.heldout
        batch = source[np.arange(len(source))]
        return sorted(zip(batch["ids"][:, 0].tolist(), batch["y"].tolist(), strict=True))

    Path("sorted.csv").write_text("c,y\n" + "".join(sorted(monday)))
    fork(sh, "sorted", {"data": {"path": "sorted.csv"}})
    assert held("sorted") == held("old")
    fork(sh, "other", {"data": {"path": "other.csv"}})
    assert len(held("other")) == 40


def test_a_table_that_grows_at_its_top_is_split_as_its_mirror_image(sh):
    rows = categories("unused.csv", 0, 500)
    found = {}
    for split, step in ("order", 1), ("reverse", -1):
        for count in 400, 500:
            Path(f"{split}{count}.csv").write_text("c,y\n" + "".join(rows[:count][::step]))
        data = {"kind": "table", "path": f"{split}400.csv", "label": "y", "split": split}
        start(sh, split, {"data": data})
        sh("resume", split, "--dir", f"{split}2", f"--set=data.path={split}500.csv", "--stop-at", 2)
        stored = StoredRun.open(f"{split}2")
        source = build(stored.recipe, stored).data.heldout
        found[split] = source[np.arange(len(source))]["y"][::step].tolist()
    assert found["reverse"] == found["order"] == ["ab".index(row[2]) for row in rows[400:]]


def test_a_fork_that_has_nothing_unseen_or_cannot_tell_is_refused(sh):
    tables = arrays("monday", OLD)
    start(sh, "old", tables, "--set=data.holdout=0")
    assert "data.eval_path" in fork(sh, "no", tables, "data.holdout=0.2", status=2).err
    shutil.rmtree("old")
    start(sh, "old", stream("monday", OLD))
    later = stream("tuesday", OLD[100:199])
    assert "data.assume_unseen" in fork(sh, "no", later, status=2).err
    assert "been trained on" in fork(sh, "no", later, "data.assume_unseen=true", status=2).err
    fork(sh, "yes", stream("new", range(2000, 2100)), "data.assume_unseen=true")


def test_a_run_of_format_3_is_an_ancestor_by_its_data(sh):
    folders = Path(__file__).parents[1] / "format-3"
    shutil.copytree(folders / "guarded", "old")
    points = dict(np.load(folders / "points.npz"))
    np.savez("monday.npz", **points)
    np.savez("tuesday.npz", **{name: array[::-1] for name, array in points.items()})
    again = "resume", "old", "--dir", "fork", "--set=data.path=tuesday.npz", "--stop-at", 3
    assert "data.assume_unseen" in sh(*again, status=2).err
    sh("resume", "old", "--set=data.path=monday.npz", "--stop-at", 3)
    sh(*again)
    assert sh.json("eval", "fork")["loss"] == pytest.approx(sh.json("eval", "old")["loss"])


def test_passages_do_not_depend_on_where_they_stand_or_how_they_are_read(monkeypatch):
    def found(ids, breaks=()):
        pieces = list(passages.find_passages(ids, np.array(breaks, int), None))
        return [np.concatenate([each[name] for each in pieces]) for name in ("ends", "hashes")]

    ids = np.random.default_rng(0).integers(50, size=20_000)
    ends, hashes = found(ids)
    assert ends[-1] == len(ids) + 1 and 200 < np.diff(ends).mean() < 320
    assert set(found(ids[777:])[1][1:]) <= set(hashes)
    assert found(np.concatenate([ids[:9], [0], ids]), [9])[1][1:].tolist() == hashes.tolist()
    monkeypatch.setattr(passages, "_PIECE", 100)
    assert found(ids)[1].tolist() == hashes.tolist()


@pytest.mark.parametrize("kinds", [400, 12])
def test_a_stream_passes_over_its_held_out_examples_unless_they_are_draws(sh, kinds):
    numbers = (
        [0, *range(100)] * 3 if kinds == 400 else np.random.default_rng(0).integers(12, size=300)
    )
    start(sh, "r", stream("loop", list(numbers)))
    stored = StoredRun.open("r")
    data = build(stored.recipe, stored).data
    trained = set(next(data.stream(0, 250, np.arange(250), None))["x"].ravel().tolist())
    assert trained == (set(range(39, 100)) if kinds == 400 else set(range(12)))


def test_long_lines_are_known_in_any_order(sh):
    random = np.random.default_rng(0)
    lines = ["".join(random.choice(list("abc "), 60)) + "\n" for _ in range(50)]
    Path("a.txt").write_text("".join(lines))
    Path("b.txt").write_text("".join(lines[30::-1]))
    data = {"kind": "text", "path": "a.txt", "eval_path": "b.txt", "holdout": None, "context": 8}
    recipe = sh.recipe(data=data, model={"kind": "gpt", "hidden": None}, task=None)
    assert "100% of this is training data" in sh("run", recipe, status=2).err


@pytest.mark.parametrize("change", ['data.missing=["u", "3"]', 'data.label_map={no="N"}', None])
def test_a_row_is_the_same_under_other_keys_and_beside_other_arrays(sh, change):
    rows = [f"{n},{'uvw'[n % 3]},{['no', 'yes'][n % 2]}\n" for n in range(100)]
    Path("t.csv").write_text("n,c,y\n" + "".join(rows))
    recipe = Path(
        sh.recipe(data={"kind": "table", "path": "t.csv", "label": "y"} if change else {})
    )
    np.savez("more.npz", **np.load("blobs.npz"), number=np.arange(100))
    changed = parse_overrides([change or "data.path=more.npz"])
    before, after = (build(read_recipe(recipe, keys), None).data.lineage for keys in ({}, changed))
    known = [np.sort(np.append(each.trained, each.held_out)) for each in (before, after)]
    assert known[0].tolist() == known[1].tolist()


def test_the_moved_data_of_an_earlier_run_is_known_by_its_fingerprint(sh):
    shutil.copytree(Path(__file__).parents[1] / "format-3", "old")
    assert sh.json("eval", "old/grown", "--data", "old/day2.csv")["trained_on"] >= 0.8


def test_new_rows_of_trained_groups_are_not_held_out(sh):
    for name, start in (("a", 0), ("b", 100)):
        rows = [f"{n},g{n % 20},{n % 3}\n" for n in range(start, start + 100)]
        Path(f"{name}.csv").write_text("n,g,y\n" + "".join(rows))
    data = {"kind": "table", "path": "a.csv", "label": "y", "group": "g"}
    sh("run", sh.recipe(data=data), "--stop-at", 0)
    fork = "resume", "runs/r", "--dir", "f", "--stop-at", 0, "--set", "data.path=b.csv"
    assert "Keep 0" in sh(*fork, "--set", "data.split_seed=1", status=2).err
    sh(*fork, "--set", "data.holdout=0.5")
    assert sh.json("eval", "f")["examples"] == sh.json("eval", "runs/r")["examples"]
