"""Several labels, soft labels and ignored ones, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax
from sklearn.metrics import f1_score, roc_auc_score

import trainer

X = np.random.default_rng(0).normal(size=(60, 4)).astype("f")


def trained(sh, y, **task):
    np.savez("own.npz", x=X, y=y)
    data = {"path": "own.npz", "holdout": 0}
    sh("run", sh.recipe(data=data, task=task))
    return sh.json("eval", "runs/r", "--data", "own.npz"), np.asarray(
        trainer.load("runs/r").model(X), float
    )


def test_flags_get_a_sigmoid_each(sh):
    y = (X[:, :3] > 0).astype(int)
    scores, logits = trained(sh, y, kind=None)
    chances = expit(logits)
    assert scores["loss"] == pytest.approx(-np.log(np.where(y, chances, 1 - chances)).mean(), 1e-5)
    assert scores["f1"] == pytest.approx(f1_score(y, logits > 0, average="micro"))
    assert scores["auc"] == pytest.approx(roc_auc_score(y, logits))
    assert (trainer.load("runs/r").predict(X)["prediction"] == (logits > 0)).all()
    assert sh.json("predict", "runs/r", "own.npz", "--out", "p.csv")["rows"] == 60


def test_soft_labels_get_their_cross_entropy(sh):
    y = np.exp(log_softmax(2 * X[:, :3], axis=1))
    scores, logits = trained(sh, y)
    assert scores["loss"] == pytest.approx(-(y * log_softmax(logits, axis=1)).sum(1).mean(), 1e-5)
    assert scores["accuracy"] == np.mean(logits.argmax(1) == y.argmax(1))


@pytest.mark.parametrize(("mark", "task"), [(-100, {}), (255, {"ignore_label": 255})])
@pytest.mark.sampled(1)
def test_an_ignored_label_counts_nowhere(sh, mark, task):
    known, y = np.arange(60) % 4 > 0, X[:, :3].argmax(1)
    scores, logits = trained(sh, np.where(known, y, mark), **task)
    assert logits.shape == (60, 3)
    assert scores["loss"] == pytest.approx(
        -log_softmax(logits, axis=1)[known, y[known]].mean(), 1e-5
    )
    assert scores["accuracy"] == pytest.approx(np.mean((logits.argmax(1) == y)[known]))


@pytest.mark.slow
def test_ignored_tokens_count_nowhere(sh):
    x = np.random.default_rng(0).integers(0, 5, (20, 6))
    np.savez("own.npz", x=x, y=np.where(np.arange(6) < 2, -100, x))
    data = {"path": "own.npz", "holdout": 0}
    model = {"kind": "gpt", "hidden": None, "layers": 1, "width": 8}
    sh("run", sh.recipe(data=data, model=model, task={"kind": "language"}))
    chances = log_softmax(np.asarray(trainer.load("runs/r").model(x), float), axis=-1)
    expected = -np.take_along_axis(chances, x[..., None], -1)[:, 2:].mean()
    scores = sh.json("eval", "runs/r", "--data", "own.npz")
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(expected, 1e-5), 80)
