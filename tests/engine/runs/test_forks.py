"""A fork takes any change, and carries all of the state that still has a meaning."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trainer
from trainer.config.recipe import read_recipe
from trainer.core.engine.runs.building import build
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.stored import StoredRun


def state(run):
    return StoredRun.open(run).folder.read("latest", lambda c: arrays.read(c, c.arrays))


def fork(sh, *keys, steps=0, status=0, dir="fork"):
    words = ["resume", "runs/r", "--dir", dir, *(f"--set={key}" for key in keys)]
    return sh.json(*words, *(["--stop-at", steps] if steps else []), status=status)


def day(name, users, items):
    rows = (f"u{users[n % len(users)]},i{items[n % len(items)]},{n % 2}\n" for n in range(60))
    Path(name).write_text("user,item,y\n" + "".join(rows))
    return name


@pytest.mark.slow
def test_unfreezing_and_an_added_average_keep_the_optimizers_state(sh):
    sh("run", sh.recipe(params={"freeze": ["hidden"]}), "--stop-at", 10)
    keys = "params.freeze=[]", "targets.ema.kind=ema", "optimizer.kind=adamw"
    parent = fork(sh, *keys, "optimizer.groups=[{match='output/bias'}]", steps=10)["parent"]
    before, after = state("runs/r"), state("fork")
    assert parent["step"] == 10 and {*parent["kept"], *parent["made"]} == set(after)
    for name in set(before) & set(after):
        assert_array_equal(before[name], after[name])
    assert after["optimizer/group0/state/count"] == 10
    assert_array_equal(
        *(
            s[f"optimizer/{g}/state/mu/output/bias"]
            for s, g in ((before, "main"), (after, "group0"))
        )
    )
    assert not after["optimizer/main@10/state/nu/hidden/layers/0/kernel"].any()
    assert after["optimizer/main@10/state/count"] == 0
    assert_array_equal(after["targets/ema/output/kernel"], before["model/output/kernel"])
    assert sh.json("resume", "fork")["status"] == "finished"
    assert "forked from" in sh("ls", "fork").out
    sh("report", "fork", "--out", "r.html")
    assert "at step 10" in Path("r.html").read_text()
    assert "--dir NEW" in sh("resume", "runs/r", "--set", "params.freeze=[]", status=2).err


def test_another_optimizer_begins_afresh_and_another_batch_goes_on_in_the_data(sh):
    sh("run", sh.recipe(run={"steps": None, "epochs": 2}), "--stop-at", 5)
    ended = fork(sh, "run.batch_size=12", "optimizer.kind=lion")
    assert ended["steps"] == 5 + (160 - 40) // 12
    assert "optimizer/main/state/mu/output/bias" in ended["parent"]["made"]
    old, new = (build(run.recipe, run).feed for run in map(StoredRun.open, ("runs/r", "fork")))
    assert_array_equal(
        new.take(5, 2)["x"][:2].reshape(24, 4), old.take(5, 3)["x"][:3].reshape(24, 4)
    )


@pytest.mark.parametrize("model", [{"kind": "deepfm", "hidden": []}, {"kind": "tabular"}])
@pytest.mark.slow
def test_new_categories_get_new_rows_and_old_ids_keep_theirs(sh, model):
    data = {"kind": "table", "path": day("1.csv", range(5), range(3)), "label": "y", "holdout": 0}
    tables = {"run": {"steps": None, "epochs": 2}, "targets": {"ema": {"kind": "ema"}}}
    sh("run", sh.recipe(data=data, model=model, **tables))
    keys = [f"data.path={day('2.csv', [0, 7, 8], [2, 9])}"]
    fork(sh, *keys, steps=15)
    old, new = (trainer.load(run).predict("1.csv")["probability_1"] for run in ("runs/r", "fork"))
    assert_allclose(old, new, atol=1e-6)
    assert sh.json("resume", "fork")["step"] == 30
    assert sh.json("predict", "fork", "2.csv", "--out", "p.csv")["unseen"] == {}
    if model["kind"] == "deepfm":
        before, after = state("runs/r"), state("fork")
        untouched = [0, 2, 3, 4, 5, 6, 7, 8]
        assert after["model/embedding/table"].shape == (13, 17)
        for name in ("model/embedding/table", "optimizer/main_tables/rows/embedding/table"):
            assert_array_equal(before[name][untouched], after[name][untouched])
        assert after["optimizer/main_tables/rows/embedding/table"][10:13, 0].all()


def test_a_model_whose_old_rows_would_move_is_refused(sh):
    Path("own.py").write_text(
        "import numpy as np\nfrom flax import nnx\nclass Net(nnx.Module):\n"
        "    def __init__(self, spec, rngs):\n"
        "        self.sizes = tuple(spec.vocabularies.values())\n"
        "        self.rows = nnx.Embed(sum(self.sizes), 2, rngs=rngs)\n"
        "    def __call__(self, x, ids):\n"
        "        return self.rows(ids + np.array([0, self.sizes[0]])).sum(axis=1)\n"
    )
    data = {"kind": "table", "path": day("1.csv", range(5), range(3)), "label": "y"}
    sh("run", sh.recipe(data=data, model={"kind": "own.py:Net", "hidden": None}), "--stop-at", 2)
    assert "other rows" in fork(sh, f"data.path={day('2.csv', [7], [1])}", status=2)["error"]
    assert "columns 'item'" in fork(sh, "data.drop=['item']", status=2)["error"]
    assert not Path("fork").exists()


@pytest.mark.slow
def test_adapters_of_another_rank_are_merged_and_a_wider_layer_grows(sh):
    sh("run", sh.recipe(lora={"match": "output", "rank": 2}))
    fork(sh, "lora.rank=3")
    old, new = (
        trainer.load(run).predict("blobs.npz")["probability_1"] for run in ("runs/r", "fork")
    )
    assert_allclose(old, new, atol=1e-6)
    assert (
        "model/hidden/layers/0/kernel"
        in fork(sh, "model.hidden=[9]", dir="wide")["parent"]["grown"]
    )


def test_a_cooldown_takes_every_rate_linearly_to_0(sh):
    group = {"match": "bias", "schedule": {"kind": "linear"}}
    sh("run", sh.recipe(optimizer={"groups": [group]}, log={"every": 1}), "--stop-at", 10)
    assert sh.json("resume", "runs/r", "--dir", "fork", "--cooldown", 4)["step"] == 14
    rates = [record["train/learning_rate"] for record in sh.history("fork")]
    assert rates[9:] == pytest.approx([0.02, 0.02, 0.015, 0.01, 0.005])
    own = build(read_recipe(Path("fork/recipe.toml")), None).learner.optimizer.groups["group0"]
    assert own.rate(12) == pytest.approx(0.02 * 0.5 * 0.5)
    assert "--dir NEW" in sh("resume", "runs/r", "--cooldown", 4, status=2).err


def test_a_fork_that_dies_before_its_first_save_can_be_made_again(sh, monkeypatch):
    sh("run", sh.recipe(), "--stop-at", 5)
    with monkeypatch.context() as patch:
        patch.setattr("trainer.core.engine.storage.arrays.start_writing", lambda *_: 1 / 0)
        fork(sh, "run.batch_size=4", status=1)
    assert "Give the command" in sh("resume", "fork", status=2).err
    assert fork(sh, "run.batch_size=4")["status"] == "finished"
    assert not Path("fork/.parent").exists()


@pytest.mark.slow
def test_a_weight_is_not_taken_for_one_whose_name_ends_in_its_own(sh):
    sh("run", sh.recipe(model=sh.model("Tempered"), params={"freeze": ["^bias"]}), "--stop-at", 10)
    sh("resume", "runs/r", "--dir", "thawed", "--set", "params.freeze=[]", "--stop-at", 11)
    assert_allclose(abs(sh.weights("thawed")["bias"]), 0.02, rtol=1e-3)  # Adam's first.

    fork = sh.json("resume", "thawed", "--dir", "less", "--set", "model.size=1", "--stop-at", 11)
    assert "model/bias" in fork["parent"]["made"]
    assert [name for name in fork["parent"]["made"] if "layer" in name] == []
