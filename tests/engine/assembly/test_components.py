"""A built-in is an ordinary component: a copy of its file, named by path, does all that it does."""

import inspect
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pydantic
import pytest

import trainer
from trainer.config.recipe import read_recipe
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.resolve import resolve

TABLE = {"kind": None, "path": "t.csv", "label": "kind"}
GPT = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 2, "width": 8, "context": 8}
RECIPES = {
    "mlp regression": {"data": TABLE | {"label": "price"}},
    "tabular regression": {"data": TABLE | {"label": "price", "scaling": "robust"}},
    "deepfm classification": {"data": TABLE, "model": {"hidden": []}},
    "cnn classification": {"data": {"path": "images.npz"}, "model": {"channels": [2]}},
    "gpt language": {"data": {"kind": None, "path": "text.txt", "holdout": None}, "model": GPT},
    "resnet classification": {
        "data": {"path": "images.npz"},
        "model": {"hidden": None, "channels": [2]},
    },
    "llama dpo": {
        "data": {"kind": None, "path": "pairs.jsonl", "context": 32, "holdout": 0},
        "model": GPT | {"context": 32},
        "lora": {"match": "up/"},
    },
    "mlp dqn": {"data": None, "targets": {"old": {"kind": "periodic", "every": 2}}},
}


def test_every_built_in_is_copied():
    names = {name for pair in RECIPES for name in pair.split()}
    names |= {"transformers", "model_loss", "grpo"}  # Their kits' tests have these.
    assert names == {*components.BUILT_IN["model"], *components.BUILT_IN["task"]}


@pytest.mark.parametrize(
    "pair",
    RECIPES,
)
@pytest.mark.sampled(1)
def test_a_copy_trains_predicts_samples_and_exports_as_the_built_in(sh, pair):
    rows = (f"{n},{'xyz'[n % 3]},{900 + 7 * n},{'ab'[n % 2]}\n" for n in range(40))
    Path("t.csv").write_text("size,town,price,kind\n" + "".join(rows))
    Path("text.txt").write_text("abcdefgh\n" * 10)
    Path("pairs.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    np.savez("images.npz", x=np.arange(160.0).reshape(40, 2, 2) / 99, y=np.arange(40) % 2)
    kinds, tables = dict(zip(("model", "task"), pair.split(), strict=True)), RECIPES[pair]
    task = (
        {"env": sh.plugin("Corridor"), "buffer_size": 16, "eval_episodes": 8}
        if "dqn" in pair
        else {}
    )
    sh.recipe(**tables | {"task": task, "run": {"steps": 3}, "optimizer": {"kind": "sgd"}})
    copies = {}
    for table, kind in kinds.items():
        found = components.find(table, kind)
        shutil.copy(inspect.getfile(found), f"my_{table}.py")
        copies[table] = f"my_{table}.py:{found.__name__}"

    def results(run, kinds):
        sh("run", "r.toml", "--dir", run, *(f"--set={t}.kind={kind}" for t, kind in kinds.items()))
        found = [sh.digest(run), sh.history(run), str(sh.weights(run))]
        if not re.search("gpt|llama", pair):
            rows = tables["data"]["path"] if tables["data"] else "blobs.npz"
            sh("predict", run, rows, "--out", "p.csv")
            return [*found, Path("p.csv").read_text()]
        sh("export", run, "--out", f"{run}-out", "--format", "transformers")
        exported = {path.name: content for path, content in sh.contents(f"{run}-out").items()}
        del exported["README.md"]  # It quotes the recipe.
        del exported["trainer.json"]  # It names the run.
        return [*found, sh("sample", run, "--tokens", 5).out, exported]

    assert results("copy", copies) == results("built-in", kinds)


def test_no_code_compares_a_kind_to_a_built_ins_name():
    names = "|".join(kind for table in components.BUILT_IN.values() for kind in table)
    comparison = (
        rf'(kind|task)\S* (==|!=|in|not in) \(?"({names}|ema|periodic|power|frozen|cosine)"'
    )
    sources = [Path(trainer.__file__).parent / room for room in ("cli", "config", "core")]
    found = [
        path
        for room in sources
        for path in room.rglob("*.py")
        if path.name != "migrate.py" and re.search(comparison, path.read_text())
    ]
    assert found == []


def test_resolving_leaves_the_written_recipe_alone_and_its_result_is_frozen_and_final(sh):
    written = read_recipe(Path(sh.recipe(targets={"ema": {"kind": "ema"}})))
    before = written.as_dict()
    resolved = resolve(written).recipe
    assert written.as_dict() == before != resolved.as_dict()
    assert resolve(resolved).recipe.as_dict() == resolved.as_dict()
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        resolved.run.steps = 1
    with pytest.raises(TypeError):
        resolved.model.arguments["dropout"] = 0.5


def test_a_model_is_served_without_the_packages_that_trained_it(sh, monkeypatch):
    Path("lab.py").write_text("def loss(model, batch): return model(batch['x']) ** 2")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(".")
        sh("run", sh.recipe(task={"kind": "lab:loss"}), "--stop-at", 0)
    monkeypatch.delitem(sys.modules, "lab")
    Path("lab.py").unlink()
    assert trainer.load("runs/r").model(np.ones((2, 4))).shape[0] == 2
    ended = sh("predict", "runs/r", "blobs.npz", "--out", "p.csv", status=2)
    assert "task.kind: no module 'lab'" in ended.err


@pytest.mark.parametrize("key", ["pretrained", "revision", "rope_scaling", "ignore_config"])
def test_a_value_of_the_wrong_type_is_refused_before_the_model_reads_it(sh, key):
    model = {"kind": "llama", "hidden": None, "pretrained": "absent", key: 3}
    assert f"model.{key}: " in sh("run", sh.recipe(model=model), status=2).err
