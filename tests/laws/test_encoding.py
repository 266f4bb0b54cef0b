"""The encoding belongs to the weights: every heir of a run reads data as it did, or is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import trainer
from trainer.config.recipe import read_recipe
from trainer.core.engine.assembly.components import BUILT_IN
from trainer.core.engine.data.inheriting import encoding_digest
from trainer.core.engine.restoring.state import read_initialization
from trainer.core.engine.runs.building import build
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.language.data.tokenizer import Characters
from trainer.core.kits.supervised.mlp import joint_ids

GPT = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 4, "context": 8}
LANGUAGE = {"model": GPT, "task": {"kind": "language"}}
GRPO = {"kind": "grpo", "reward": "own.py:reward", "generations": 2, "tokens": 2}
OWN = """
import numpy as np
class Rows(list): pass
def rows(path):
    arrays = np.load(path)
    made = Rows(zip(arrays["x"], arrays["y"]))
    made.classes = list(arrays.get("classes", "abc"))
    return made
def reward(prompts, completions): return [0.0] * len(prompts)
"""


def table(name, header, rows, times=10):
    Path(name).write_text("\n".join([header, *rows * times]) + "\n")
    return {"kind": "table", "path": name, "label": header.rpartition(",")[2]}


def tables():
    """Other scales and orders, with categories and classes that sort before the old ones."""
    return (
        table("a.csv", "n,colour,shape,y", ["1,green,o,dog", "2,red,x,emu"]),
        table("b.csv", "shape,colour,n,y", ["x,blue,5,cat", "i,red,9,emu"]),
        table("c.csv", "k,colour,shape,y", ["1,green,o,dog", "2,red,x,emu"]),
    )


def images():
    for folder, classes, side, top in (
        ("a", "de", 4, 4000),
        ("b", "ce", 6, 4200),
        ("c", "de", 4, 60000),
    ):
        for n in range(6):
            Path(folder, classes[n % 2]).mkdir(parents=True, exist_ok=True)
            pixels = np.linspace(n, top, side * side).reshape(side, side).astype("u2")
            Image.fromarray(pixels).save(f"{folder}/{classes[n % 2]}/{n}.png")
    return [{"kind": "images", "path": name, "channels": 1} for name in "abc"]


def arrays():
    """The second lacks the last class and ids, and has more of another column's."""
    n = np.arange(30)
    x = np.uint8(np.c_[n, 2 * n])
    np.savez("a.npz", x=x, ids=np.c_[n % 2, n % 4], y=n % 3)
    np.savez("probe.npz", x=x, ids=np.c_[n % 2, n % 4], y=n % 2)
    np.savez("b.npz", x=x + 1, ids=np.c_[n % 4, n % 2], y=n % 2)
    np.savez("c.npz", x=np.float32(x), ids=np.c_[n % 2, n % 4], y=n % 3)
    return [{"kind": "arrays", "path": f"{name}.npz"} for name in "abc"]


def sources(kind):
    source = {"kind": "own.py:rows", "path": ""}
    own = {"kind": kind, "path": None, "holdout": None}
    return [own | {"source": source | {"path": each["path"]}} for each in arrays()]


def examples():
    data = sources("examples")
    np.savez("c.npz", **{**np.load("a.npz"), "classes": list("bac")})
    return data


def texts(kind, write, ending, **keys):
    for name, alphabet in (("one.json", "\nabcd"), ("other.json", "\ndcba")):
        Path(name).write_text(Characters(alphabet).definition)
    data = []
    for name, text, tokenizer in zip(
        "abc", ("bcd", "abc", "bcd"), ("one", "one", "other"), strict=True
    ):
        write(Path(name + ending), text)
        own = {"kind": kind, "path": name + ending, "tokenizer": f"{tokenizer}.json"}
        data.append(own | (keys if tokenizer == "one" else {**keys, "tokenizer": "other.json"}))
    return data


def records(path, text):
    path.write_text((json.dumps({"prompt": text, "completion": text[::-1]}) + "\n") * 9)


def mixture():
    return [
        {"kind": "mixture", "path": None, "sources": [{"name": "own", **each}]} for each in tables()
    ]


# For each kind: the run's data, other data that must work, and data that must be refused.
KINDS = {
    "table": tables,
    "images": images,
    "arrays": arrays,
    "examples": examples,
    "stream": lambda: sources("stream"),
    "mixture": mixture,
    "text": lambda: texts(
        "text", lambda p, t: p.write_text(t * 30), ".txt", tokenizer="characters"
    ),
    "tokens": lambda: texts(
        "tokens", lambda p, t: np.save(p, [ord(c) - 96 for c in t * 30]), ".npy", context=8
    ),
    "chat": lambda: texts("chat", records, ".jsonl", template=False),
    "prompts": lambda: texts("prompts", records, ".jsonl"),
}
TABLES = {
    "text": LANGUAGE,
    "tokens": LANGUAGE,
    "chat": LANGUAGE,
    "prompts": LANGUAGE | {"task": GRPO},
}


def as_weights_see_it(data):
    """The run's own file as this data reads it, with its ids as rows of the model's table."""
    source = data.sets["probe"]
    batch = source[np.arange(len(source))]
    if "ids" in batch:
        batch["ids"] = joint_ids(batch["ids"], np.array(data.schema.spec.generations))
    return batch


# Records need transformers, so tests/kits/pytorch has their case.
@pytest.mark.parametrize("kind", [kind for kind in BUILT_IN["data"] if kind != "records"])
@pytest.mark.slow
def test_every_heir_encodes_as_the_run_did_or_is_refused(sh, kind, monkeypatch):
    monkeypatch.setattr(
        "trainer.core.engine.assembly.data.without_trained", lambda probe, *_: probe
    )
    Path("own.py").write_text(OWN)
    first, kin, alien = KINDS[kind]()
    inner = first.get("source") or first.get("sources", [first])[0]
    probe = {"sets": [{"name": "probe", "path": inner["path"].replace("a.npz", "probe.npz")}]}
    shared = {"eval": probe, "optimizer": {"kind": "sgd"}, **TABLES.get(kind, {})}

    def recipe(data, **more):
        return sh.recipe(data={"holdout": 0} | data, **shared, **more)

    def opened(data, **more):
        return build(read_recipe(Path(recipe(data, **more))), None).data

    def mixed(data):
        parts = data.get("sources") and [*first["sources"], *data["sources"]]
        parts = [
            {k: v for k, v in each.items() if v is not None} for each in parts or [first, data]
        ]
        named = [each | {"name": name} for name, each in zip("pq", parts, strict=True)]
        return opened({"kind": "mixture", "path": None, "holdout": None, "sources": named})

    def forked(data):
        keys = {f"data.{k}": v for k, v in data.items() if v != first[k]}
        trainer.resume("first", keys, dir="fork", stop_at=0)
        run = StoredRun.open("fork")
        return build(run.recipe, run).data

    def taught(data):
        teacher = {"teacher": {"kind": "frozen", "path": "first"}}
        experiment = build(read_recipe(Path(recipe(data, targets=teacher))), None)
        read_initialization(experiment)
        return experiment.data

    sh("run", recipe(first), "--dir", "first", "--stop-at", 0)
    before = opened(first)
    heirs = [forked, lambda data: opened(data, warm_start={"path": "first"}), mixed, taught]
    for heir in heirs:
        with pytest.raises(trainer.InputError, match=r"mean something else|encoded as the one"):
            heir(alien)
        if heir is taught and kind == "text":  # It has no row for a new character.
            with pytest.raises(trainer.InputError, match="teacher's weights"):
                heir(kin)
            continue
        data = heir(kin)
        assert heir is taught or data.schema.spec.outputs >= before.schema.spec.outputs
        now = as_weights_see_it(data)
        for name, array in as_weights_see_it(before).items():
            assert_array_equal(now[name], array, strict=True)


def odds(run, file):
    predicted = trainer.load(run).predict(file)
    return predicted["probability_dog"] / predicted["probability_emu"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "OnlyX"])
def test_a_warm_start_learns_new_categories_and_keeps_the_old(sh, model):
    keys = {"model": sh.model(model) if model == "OnlyX" else {}, "run": {"steps": 60}}
    first, _, _ = tables()
    sh("run", sh.recipe(data=first, **keys), "--dir", "first", "--stop-at", 0)
    second = table("b.csv", "n,colour,shape,y", ["1,blue,o,dog", "1,amber,o,emu"])
    sh("run", sh.recipe(data=second, warm_start={"path": "first"}, **keys), "--stop-at", 0)
    assert_allclose(odds("runs/r", "a.csv"), odds("first", "a.csv"), rtol=1e-5)
    assert sh.json("resume", "runs/r")["metrics"]["eval/accuracy"] == 1
    sh("report", "runs/r", "--out", "r.html")
    sh("export", "runs/r", "--format", "onnx", "--out", "m.onnx")  # It is compared with the run.


@pytest.mark.slow
def test_one_hot_categories_keep_their_places_in_a_mixture_and_its_fork(sh):
    first, second, _ = tables()
    parts = [first | {"name": "a"}, second | {"name": "b"}]
    data = {"kind": "mixture", "path": None, "sources": parts}
    sh("run", sh.recipe(data=data, model=sh.model("OnlyX")), "--stop-at", 0)
    table("c.csv", "n,colour,shape,y", ["1,amber,o,dog", "2,red,a,emu"])
    sh("resume", "runs/r", "--dir", "fork", "--set", "data.sources.1.path=c.csv", "--stop-at", 0)
    for file in ("a.csv", "b.csv"):
        assert_allclose(odds("fork", file), odds("runs/r", file), rtol=1e-5)
    assert trainer.load("fork").model.dense.kernel.shape == (1 + 5 + 5, 3)


@pytest.mark.slow
def test_a_teacher_keeps_its_rows_and_gets_zeros_for_new_categories(sh):
    first, second, _ = tables()
    sh("run", sh.recipe(data=first), "--dir", "first", "--stop-at", 0)
    sh.recipe(data=second, targets={"teacher": {"kind": "frozen", "path": "first"}})
    rows = read_initialization(build(read_recipe(Path("r.toml")), None)).weights["teacher"]
    old = sh.weights("first")["categories/small/embedding"]
    assert_array_equal(rows["categories/small/embedding"], np.pad(old, [(0, 2), (0, 0)]))


@pytest.mark.slow
def test_weights_that_new_ids_or_classes_would_move_are_refused(sh):
    Path("own.py").write_text(
        "from flax import nnx\nclass Net(nnx.Module):\n"
        "    def __init__(self, spec, rngs):\n"
        "        self.dense = nnx.Linear(2 * spec.example['x'].size, spec.outputs, rngs=rngs)\n"
        "    def __call__(self, x):\n"
        "        return self.dense(x[:, None].repeat(2, 1).reshape(len(x), -1))\n"
    )
    first, second, _ = tables()
    for model in ("own.py:Net", "deepfm"):  # That has one score for two classes.
        keys = {"model": {"kind": model, "hidden": None}}
        sh("run", sh.recipe(data=first, **keys), "--dir", model[:3], "--stop-at", 0)
        sh.recipe(data=second, warm_start={"path": model[:3]}, **keys)
        assert "other rows" in sh("run", "r.toml", status=2).err


def test_a_mixture_has_one_scale_for_its_labels(sh):
    def labels(*parts):
        data = {"kind": "mixture", "path": None, "holdout": 0}
        data["sources"] = [each | {"name": each["path"][0]} for each in parts]
        sh.recipe(data=data, task={"kind": "regression"})
        train = build(read_recipe(Path("r.toml")), None).data.train
        return np.unique(train[np.arange(len(train))]["y"]).tolist()

    first = table("a.csv", "n,price", ["1,10", "2,30"])
    assert labels(first, table("b.csv", "n,Price", ["3,500", "4,900"])) == [-1, 1, 48, 88]
    assert labels(first, table("b.csv", "n,cost", ["3,40", "4,60"])) == [-1, 1, 2, 4]
    with pytest.raises(trainer.InputError, match="'price' was on another scale"):
        labels(first, table("b.csv", "n,year", ["3,2020", "4,2021"]))


def test_a_partial_warm_start_must_leave_out_just_the_weights_that_meet_other_columns(sh):
    first, _, renamed = tables()
    sh("run", sh.recipe(data=first, model={"hidden": [4, 4]}), "--dir", "first", "--stop-at", 0)

    def start(data, exclude, status=0):
        sh.recipe(
            data=data, model={"hidden": [4, 4]}, warm_start={"path": "first", "exclude": exclude}
        )
        return sh("run", "r.toml", "--dry-run", status=status).err

    assert "Leave out hidden/layers/0/kernel with" in start(renamed, ["output"], status=2)
    start(renamed, ["layers/0/"])
    other = table("d.csv", "n,size,shape,y", ["1,big,o,dog", "2,small,x,emu"])
    assert "Leave out categories/small/embedding with" in start(other, ["layers/0/"], status=2)
    start(other, ["layers/0/", "categories"])
    job = table("e.csv", "n,colour,shape,y", ["1,green,o,no", "2,red,x,yes"])
    assert "Leave out output/bias, output/kernel with" in start(job, ["layers/0/"], status=2)
    start(job, ["output"])


@pytest.mark.parametrize(
    ("model", "status"), [("mlp", 2), pytest.param("resnet", 0, marks=pytest.mark.slow)]
)
def test_another_image_size_is_refused_only_where_weights_depend_on_it(sh, model, status):
    first, _, _ = images()
    keys = {"data": first, "model": {"kind": model, "hidden": None}}
    keys["model"] |= {"channels": [2]} if model == "resnet" else {}
    sh("run", sh.recipe(**keys), "--dir", "first", "--stop-at", 0)
    sh.recipe(**keys, warm_start={"path": "first"})
    for key, expected in (("size=[6,6]", status), ("channels=3", 2), ("stretch=true", 2)):
        err = sh("run", "r.toml", "--dry-run", "--set", f"data.{key}", status=expected).err
        assert not expected or f"data.{key.partition('=')[0]}" in err


@pytest.mark.slow
def test_a_tables_tokenizers_are_compared_by_their_tokens(sh, monkeypatch):
    def read_tokenizer(source, context):
        definition = json.loads(Characters(Path(source).name).definition)
        cut = {"max_length": context, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        files = {"tokenizer.json": json.dumps(definition | {"truncation": cut})}
        return {"files": files, "context": context, "size": 3}

    monkeypatch.setattr("trainer.core.kits.pytorch.subwords.read_tokenizer", read_tokenizer)
    data = table("a.csv", "t,y", ["ab,p", "bc,q"]) | {"text": ["t"], "tokenizer": "abc"}
    sh("run", sh.recipe(data=data), "--stop-at", 0)
    fork = "resume", "runs/r", "--dir", "fork", "--stop-at", 0, "--set"
    assert (
        "another data.tokenizer"
        in sh(*fork, "data.tokenizer=cba", "--set=data.context=9", status=2).err
    )
    sh(*fork, "data.context=9")


def test_a_kind_of_ones_own_that_fits_its_encoder_anew_is_refused(sh):
    Path("own.py").write_text(
        "from dataclasses import replace\n"
        "from trainer.core.engine.data.arrays import ArrayData\n"
        "class Centred:\n"
        "    def __init__(self, mean: float): self.mean = mean\n"
        "    def open(self, request):\n"
        "        data = ArrayData('blobs.npz').open(request)\n"
        "        return replace(data, schema=replace(data.schema, encoder={'mean': self.mean}))\n"
    )
    sh("run", sh.recipe(data={"kind": "own.py:Centred", "path": None, "mean": 1}), "--stop-at", 0)
    err = sh("resume", "runs/r", "--dir", "fork", "--set", "data.mean=2", status=2).err
    assert "fitted its 'mean' anew" in err


@pytest.mark.parametrize("key", ["encoder", "job", "alphabet", "definition"])
def test_an_encoder_of_ones_own_may_use_a_kits_keys(key):
    assert encoding_digest({key: {"mean": 1}}) != encoding_digest({key: {"mean": 2}})


def test_weights_with_other_classes_are_not_averaged(sh):
    for name, classes in (("a", ["no", "yes"]), ("b", ["yes", "zno"])):
        Path("t.csv").write_text("n,y\n" + "".join(f"{n},{classes[n % 2]}\n" for n in range(20)))
        data = {"kind": "table", "path": "t.csv", "label": "y"}
        sh("run", sh.recipe(data=data), "--dir", name, "--stop-at", 0)
    sh("average", "a", "a", "--out", "same.safetensors")
    assert "be averaged" in sh("average", "a", "b", "--out", "mean.safetensors", status=2).err


@pytest.mark.parametrize("kind", ["table", pytest.param("text", marks=pytest.mark.slow)])
def test_a_file_of_weights_serves_only_runs_that_encode_as_its_own_did(sh, kind):
    own, more, other = KINDS[kind]()
    if kind == "table":
        more = table("b.csv", "n,colour,shape,y", ["1,green,o,dog", "7,red,x,emu"], 12)
        other = table("c.csv", "n,colour,shape,y", ["1,red,o,dog", "2,white,x,emu"])
    else:
        Path("b.txt").write_text("dcb" * 40)
        Path("c.txt").write_text("xyz" * 30)
        other = own | {"path": "c.txt"}
    for name, data in ("own", own), ("other", other):
        sh("run", sh.recipe(data=data, **TABLES.get(kind, {})), "--dir", name, "--stop-at", 0)
        sh("export", name, "--out", f"{name}.safetensors")
    sh("resume", "own", "--dir", "fork", "--set", f"data.path={more['path']}", "--stop-at", 0)
    sh("average", "fork", "own.safetensors", "--out", "mean.safetensors")
    sh("export", "fork", "--weights", "mean.safetensors", "--out", "again.safetensors")
    said = sh("eval", "other", "--weights", "again.safetensors", status=2).err
    assert "would mean something else" in said
    said = sh("average", "own", "other.safetensors", "--out", "no.safetensors", status=2).err
    assert "cannot be averaged" in said
