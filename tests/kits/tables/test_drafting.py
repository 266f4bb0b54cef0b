"""The drafted recipe: what it makes of columns, how it is scored, and what the report says."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tomli
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import trainer
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.supervised.classification import Classification
from trainer.core.kits.tables.data.data import TableData

RANDOM = np.random.default_rng(1)
A, B = RANDOM.normal(size=(2, 300)).round(3)
QUICK = ("--set", "run.steps=200", "--set", "model.hidden=[32]", "--set", "model.members=2")


def write(name="t.csv", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def drafted(sh, *options):
    sh("init", "t.csv", "--label", "y", "--out", "r.toml", *options)
    return tomli.loads(Path("r.toml").read_text())


def test_robust_scaling_follows_its_formula_and_standard_scaling_stays_the_default(sh):
    a = np.r_[A[1:], 1e9]
    write(a=a, y=B)

    def encoded(**keys):
        data = TableData("t.csv", "y", **keys).open(DataRequest(split="order", holdout=0))
        return data.train[np.arange(300)]["x"][:, 0]

    low, middle, high = np.percentile(a, [25, 50, 75])
    z = (a - middle) / ((high - low) / 1.35)
    assert_allclose(encoded(scaling="robust"), z / np.sqrt(1 + (z / 3) ** 2), atol=1e-3)
    assert_allclose(encoded(), (a - a.mean()) / a.std(), atol=1e-5)


@pytest.mark.slow
def test_an_outlier_does_not_spoil_the_draft_and_the_summary_is_of_untouched_rows(sh):
    y = 3 * A + B
    write(a=[1e9, *A[1:200]], b=B[:200], y=y[:200])
    write("test.csv", a=A[200:], b=B[200:], y=y[200:])
    drafted(sh, "--set", "data.eval_path=test.csv")
    ended = sh("run", "r.toml", *QUICK, "--json").json
    guess = trainer.load("runs/r").predict("test.csv")["prediction"]
    scores = ended["heldout"]
    assert scores["r2"] == pytest.approx(metrics.r2_score(y[200:], guess), abs=1e-4)
    assert scores["r2"] > 0.9
    assert scores["baseline"]["rmse"] == pytest.approx(y[200:].std(), rel=1e-4)
    assert scores["rmse_interval"][0] < scores["rmse"] < scores["rmse_interval"][1]
    assert (scores["step"], scores["is_clean"]) == (ended["best"]["step"], True)

    write("test.csv", a=A[200:], b=B[200:], y=-y[200:])
    shown = sh("run", "r.toml", *QUICK, "--dir", "other").out
    assert sh.digest("other") == sh.digest("runs/r")
    assert sh.json("resume", "other")["best"] == ended["best"]
    assert re.search(r"rmse .*95% interval .* a constant guess", shown)


@pytest.mark.parametrize("split", ["random", "order", "reverse", "group"])
def test_validation_rows_are_apart_from_the_training_and_the_held_out_ones(sh, split):
    write(a=A, shop=np.arange(300) // 10, y=np.arange(300.0))
    options = TableData("t.csv", "y", validation=0.25, group="shop" if split == "group" else None)
    data = options.open(DataRequest(split=split, holdout=0.2, label="values", scale_label=False))
    parts = [s[np.arange(len(s))]["y"] for s in (data.train, data.heldout, data.test)]
    assert sorted(np.concatenate(parts)) == list(range(300))
    assert_allclose([len(part) for part in parts], [180, 60, 60], atol=10 * (split == "group"))
    if split == "order":
        assert np.concatenate(parts).tolist() == list(range(300))
    if split == "reverse":
        assert np.concatenate(parts[::-1]).tolist() == list(range(300))
    if split == "group":
        assert sum(len(set(part // 10)) for part in parts) == 30


@pytest.mark.slow
def test_free_text_is_learnt_from_and_the_report_names_a_column_that_leaks(sh):
    filler = RANDOM.choice(["the", "a", "parcel", "came", "on", "monday", "it", "was"], (300, 6))
    y = np.where(A > 0, "<b>good", "bad")
    text = [" ".join([*f, "lovely" if a > 0 else "BROKEN"]) for f, a in zip(filler, A, strict=True)]
    write(review=text, b=B, y=y)
    assert drafted(sh)["data"]["text"] == ["review"]
    assert sh.json("run", "r.toml", *QUICK)["heldout"]["accuracy"] > 0.95
    new = {"review": ["Broken, it was!", "it was Lovely"], "b": [0, 0]}
    assert trainer.load("runs/r").predict(new)["prediction"].tolist() == ["bad", "<b>good"]
    assert "'review' alone gives the label away" in sh("report", "runs/r", "--out", "r.html").err
    page = Path("r.html").read_text()
    assert all(word in page for word in ("confusion", "calibration", "importance", "&lt;b&gt;"))
    assert "<b>good" not in page


def test_codes_are_categories_and_counters_are_left_out(sh):
    write(
        n=1000 + 5 * np.arange(300),
        area=RANDOM.choice([10115, 20457, 80331, 50667, 60311], 300),
        year=RANDOM.integers(2001, 2020, 300),
        dose=RANDOM.choice([100, 250, 500, 750], 300),
        y=A,
    )
    data = drafted(sh)["data"]
    assert (data["categorical"], data["drop"]) == (["area"], ["n"])


def test_balanced_class_weights_are_those_of_scikit_learn():
    y, logits = np.array([0] * 7 + [1] * 2 + [2]), RANDOM.normal(size=(10, 3)).astype(np.float32)
    example = {"x": np.zeros(3, np.float32), "y": np.zeros((), np.int32)}
    spec = trainer.DataSpec(example, 3, class_counts=[7, 2, 1])
    task = Classification(class_weights="balanced", spec=spec)
    loss = task.loss(lambda x: jnp.asarray(x), {"x": logits, "y": y}, True)
    weights = compute_class_weight("balanced", classes=np.arange(3), y=y)[y]
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    expected = metrics.log_loss(y, chances, sample_weight=weights)
    assert np.average(loss.values, weights=loss.weights) == pytest.approx(expected, rel=1e-5)
