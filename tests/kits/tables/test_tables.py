"""From a user's file to predictions: init, eval, predict and trainer.load."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import scipy.stats
import tomli
from numpy.testing import assert_allclose
from sklearn import metrics

import trainer
from trainer.config.overrides import flatten

RANDOM = np.random.default_rng(4)
A, B, NOISE = RANDOM.normal(size=(3, 203))
COLOUR = RANDOM.choice(["red", "green", "blue"], 203)
SCORE = A - B + (COLOUR == "red") + 0.7 * NOISE
TABLE = {
    "a": A,
    "b": B * 100,
    "colour": COLOUR,
    "w": RANDOM.integers(0, 4, 203),
    "two": np.where(SCORE > 0, ">50K", "<=50K"),
    "three": np.digitize(SCORE, [-0.5, 1]) * 10,
    "price": 5000 + 300 * SCORE,
}


def write(path, columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def read(path):
    with open(path, newline="") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def trained(sh, label, status=0, model=None, **data):
    write("t.csv", TABLE)
    drop = [
        name for name in ("w", "two", "three", "price") if name not in (label, data.get("weight"))
    ]
    data = {"kind": None, "path": "t.csv", "label": label, "drop": drop, **data}
    recipe = sh.recipe(
        run={"steps": 100},
        data=data,
        task={"kind": "classification"} if label == "three" else None,
        model=model or {},
        eval={"batch_size": 64},
    )
    return sh("run", recipe, status=status)


@pytest.mark.parametrize(("label", "weight"), [("two", None), ("three", None), ("two", "w")])
@pytest.mark.sampled(1)
def test_classification_metrics_match_scikit_learn(sh, label, weight):
    trained(sh, label, weight=weight)
    result = sh.json("eval", "runs/r", "--data", "t.csv")
    predicted = trainer.load("runs/r").predict("t.csv")
    truth, weights = TABLE[label], {"sample_weight": TABLE.get(weight)}
    chances = np.column_stack([predicted[f"probability_{name}"] for name in np.unique(truth)])
    scores = chances[:, 1] if label == "two" else chances
    assert result["examples"] == 203
    assert result["accuracy"] == pytest.approx(
        metrics.accuracy_score(truth, predicted["prediction"], **weights)
    )
    assert result["accuracy"] > 0.65
    assert result["loss"] == pytest.approx(metrics.log_loss(truth, chances, **weights), 1e-5)
    assert result["auc"] == pytest.approx(
        metrics.roc_auc_score(truth, scores, multi_class="ovr", **weights), 1e-4
    )
    if weight is None:
        exact = scipy.stats.binomtest(round(result["accuracy"] * 203), 203).proportion_ci()
        assert result["accuracy_interval"] == pytest.approx(list(exact))


def test_regression_is_reported_in_the_labels_units(sh):
    trained(sh, "price", weight="w")
    result = sh.json("eval", "runs/r", "--data", "t.csv")
    sh("predict", "runs/r", "t.csv", "--out", "p.csv")
    pair = TABLE["price"], np.array(read("p.csv")["prediction"], float)
    for name, score in {
        "loss": metrics.mean_squared_error,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }.items():
        assert result[name] == pytest.approx(score(*pair, sample_weight=TABLE["w"]), 1e-4)
    assert result["r2"] > 0.6


def test_an_unseen_label_shows_both_and_can_be_mapped(sh):
    labels = [f"{label}." for label in TABLE["two"][:-3]] + ["", "?", "NA"]
    write("test.csv", TABLE | {"two": labels, "a": np.add(TABLE["a"], 0.5).tolist()})
    err = trained(sh, "two", status=2, holdout=None, eval_path="test.csv").err
    assert f"test.csv, line 2: the label {labels[0]!r}" in err
    assert "'<=50K', '>50K'" in err
    mapping = {">50K.": ">50K", "<=50K.": "<=50K"}
    assert (
        "3 row(s) with no label"
        in trained(sh, "two", holdout=None, eval_path="test.csv", label_map=mapping).err
    )
    assert sh.json("eval", "runs/r")["examples"] == 200


def test_predict_takes_files_as_they_come(sh):
    trained(sh, "two")
    expected = trainer.load("runs/r").predict("t.csv")["probability_>50K"]
    notes = ["=1+1", "-5.5", "@x", "+cmd|x", "plain"]
    colours, a = [*COLOUR[:3], "mauve", ""], [*A[:4], ""]
    write("new.csv", {"=note": notes, "colour": colours, "b": TABLE["b"][:5], "a": a})
    result = sh.json("predict", "runs/r", "new.csv", "--out", "p.csv", "--keep", "=note")
    assert (result["rows"], result["unseen"]) == (5, {"colour": 1})
    written = read("p.csv")
    assert list(written) == ["'=note", "prediction", "probability_<=50K", "probability_>50K"]
    assert written["'=note"] == ["'=1+1", "-5.5", "'@x", "'+cmd|x", "plain"]
    assert set(written["prediction"]) <= {">50K", "<=50K"}
    assert_allclose(np.array(written["probability_>50K"][:3], float), expected[:3], atol=1e-6)
    sh("predict", "runs/r", "new.csv", "--out", "p.parquet", "--keep", "=note")
    assert pyarrow.parquet.read_table("p.parquet")["=note"].to_pylist() == notes

    before = sh.contents(".")
    Path("link.csv").symlink_to("new.csv")
    for out in ("new.csv", "link.csv", "t.csv"):
        assert "overwrite" in sh("predict", "runs/r", "new.csv", "--out", out, status=2).err
    write("lacks.csv", {"a": A, "colour": COLOUR})
    assert "no column 'b'" in sh("predict", "runs/r", "lacks.csv", "--out", "p.csv", status=2).err
    assert before.items() <= sh.contents(".").items()


def test_load_needs_no_training_data_and_a_plain_model_gets_categories_one_hot(sh):
    trained(sh, "three", model=sh.model("OnlyX"))
    for gone in ("t.csv", "r.toml"):
        Path(gone).unlink()
    shutil.rmtree("cache")
    shutil.move("runs/r", "served")
    loaded = trainer.load("served")
    assert (loaded.step, loaded.recipe["data"]["label"]) == (100, "three")
    assert loaded.model.dense.kernel.shape == (2 + 4, 3)
    rows = [{"a": 3.0, "b": -300, "colour": "red"}, {"a": -3, "b": "300", "colour": None}]
    assert loaded.predict(rows)["prediction"].tolist() == [20, 0]
    assert loaded.predict(rows[0])["prediction"].tolist() == [20]
    assert len(loaded.predict(TABLE)["prediction"]) == 203


@pytest.mark.slow
def test_init_drafts_a_recipe_that_runs_as_it_is(sh):
    extra = {
        "id": range(203),
        "ticket": [f"T-{i * 7919 % 1000}" for i in range(203)],
        "remark": [f"seen on day {i} by the river" for i in range(203)],
        "rooms": [("1", "2", "3+")[i % 3] for i in range(203)],
        "when": [f"2024-01-{i % 28 + 1:02}" for i in range(203)],
    }
    write("t.csv", {name: TABLE[name] for name in ("a", "b", "colour", "two")} | extra)
    ended = sh("init", "t.csv", "--label", "two", "--out", "sub/r.toml", "--json")
    assert ended.json["columns"] == {
        "number": ["a", "b"],
        "category": ["colour", "rooms"],
        "date": ["when"],
        "text": ["remark"],
    }
    assert "Left out 'id'" in ended.err
    recipe = tomli.loads(Path("sub/r.toml").read_text())
    assert recipe["data"]["drop"] == ["id", "ticket"]
    assert recipe["task"]["kind"] == "classification"
    outcome = sh.json("run", "sub/r.toml")
    assert outcome["status"] == "early_stopped"
    assert sh.json("eval", "runs/r")["auc"] > 0.8
    assert (
        "already exists" in sh("init", "t.csv", "--label", "a", "--out", "sub/r.toml", status=2).err
    )
    assert sh.json("init", "t.csv", "--label", "a", "--out", "a.toml")["task"] == "regression"


def test_init_reports_a_stray_word_and_does_not_make_categories_of_it(sh):
    write("t.csv", {"a": [*A[:50], "oops", *A[51:]], "two": TABLE["two"]})
    assert (
        "line 52: 'oops'" in sh("init", "t.csv", "--label", "two", "--out", "r.toml", status=2).err
    )
    assert not Path("r.toml").exists()


@pytest.mark.slow
def test_init_chooses_sparse_rules_for_columns_of_very_many_values(sh):
    users = RANDOM.integers(0, 1500, 6000)
    write("t.csv", {"user_id": users, "x": RANDOM.random(6000), "click": users % 2})
    sh("init", "t.csv", "--label", "click", "--out", "r.toml")
    groups = {p["name"]: p["group"] for p in sh.json("run", "r.toml", "--dry-run")["parameters"]}
    assert "sparse_" in groups["categories/large/table"]
    assert sh.json("run", "r.toml", "--set", "run.steps=500")["metrics"]["eval/auc"] > 0.9


def test_a_draft_runs_when_a_column_is_only_just_large_and_a_word_is_also_a_class(sh):
    rare = [f"u{i if i < 1050 else i % 5}" for i in range(2000)]
    mixed = ["no" if i % 10 == 0 else i % 97 for i in range(2000)]
    write("t.csv", {"user": rare, "mixed": mixed, "y": ["yes", "no"] * 1000})
    sh("init", "t.csv", "--label", "y", "--out", "r.toml")
    assert sh.json("run", "r.toml", "--dry-run")["recipe"]["task"]["kind"] == "classification"


@pytest.mark.parametrize(
    "override",
    ["eval.patience=20", "targets.ema.decay=0.9", "model.kind=deepfm", "optimizer.kind=sgd"],
)
def test_a_draft_takes_overrides_and_still_runs(sh, override):
    write("t.csv", {name: TABLE[name] for name in ("a", "colour", "two")})
    sh("init", "t.csv", "--label", "two", "--out", "d.toml", "--set", override)
    key, value = override.split("=")
    assert str(flatten(tomli.loads(Path("d.toml").read_text()))[key]) == value
    assert sh.json("count-params", "d.toml")["total"]
    sh("init", "t.csv", "--label", "two", "--out", "e.toml", "--set", "model.hiden=[3]", status=2)


def test_a_model_that_does_not_suit_the_table_is_not_drafted(sh):
    write("t.csv", {name: TABLE[name] for name in ("a", "two")})
    command = "init", "t.csv", "--label", "two", "--out", "d.toml", "--set", "model.kind=deepfm"
    assert "needs categorical" in sh(*command, status=2).err
    assert not Path("d.toml").exists()


def test_how_a_table_was_read_is_said_again_from_the_cache(sh):
    write("t.csv", {"a": A, "b": [""] * 203, "two": TABLE["two"]})
    recipe = sh.recipe(data={"kind": "table", "path": "t.csv", "label": "two"})
    first, second = (sh("count-params", recipe).err for _ in range(2))
    assert "left out 'b'" in first and second == first


@pytest.mark.parametrize(
    ("names", "content"),
    [
        (["a"], "a\n\n1\n\n2\n"),
        (["a", "b"], "a,b\n,\n1,0\n,\n\n \n2,0\n"),
        (["a", "b"], ",a,b\n0,,\n1,1,0\n2,,\n3,2,0\n"),
        (["a", "b"], ",\n1,0\n,\n2,0\n"),
        (["a", "b"], '{}\n{"a": 1, "b": 0}\n{"a": null}\n{"a": 2, "b": 0}\n'),
    ],
)
@pytest.mark.sampled(1)
def test_a_row_with_no_values_gets_a_prediction(sh, names, content):
    write("t.csv", {name: TABLE[name] for name in (*names, "two")})
    data = {"kind": "table", "path": "t.csv", "label": "two"}
    data["columns"] = None if "a" in content else [*names, "two"]
    sh("run", sh.recipe(data=data), "--stop-at", 0)
    Path("new.csv").write_text(content)
    sh("predict", "runs/r", "new.csv", "--out", "p.csv", "--keep", "a")
    written = read("p.csv")
    assert written["a"] == ["", "1", "", "2"]
    chances = written["probability_>50K"]
    assert chances[0] == chances[2] and len(set(chances)) == 3
