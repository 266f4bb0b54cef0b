"""ONNX exports of trained recipes, run by onnxruntime alone, beside `predict`."""

import csv

import numpy as np
import onnxruntime
import pytest

import trainer
from trainer.config.recipe import SHIPPED
from trainer.recipes.clicks import Clicks

pytestmark = pytest.mark.parity


def assert_same_predictions(user, recipe, inputs):
    user("run", recipe, "--dir", "run", "--stop-at", 200)
    user("export", "run", "--format", "onnx", "--out", "m.onnx")
    found = trainer.load("run").predict(inputs)
    expected = np.stack([a for name, a in found.items() if name != "prediction"], axis=1)
    session = onnxruntime.InferenceSession("m.onnx")
    for rows in (1, 1000):
        given = {each.name: inputs[each.name][:rows] for each in session.get_inputs()}
        classes, chances = session.run(["prediction", "probabilities"], given)
        assert np.abs(chances - expected[:rows]).max() < 1e-5
        assert list(classes) == list(found["prediction"][:rows].astype(str))


@pytest.mark.parametrize("recipe", ["digits", "images"])
def test_images(user, recipe):
    assert_same_predictions(user, recipe, {"x": np.load(SHIPPED / "data/digits.npz")["x"][:1000]})


def test_sparse_embeddings(user):
    rows = Clicks()[np.arange(1000)]
    assert_same_predictions(user, "clicks", {name: a for name, a in rows.items() if name != "y"})


def test_a_drafted_table_with_words_and_gaps(user, real_data):
    adult = real_data("adult-train.csv")
    user("init", adult, "--label", "column_15", "--out", "r.toml")
    rows = list(csv.reader(adult.read_text().splitlines()[:1000], skipinitialspace=True))
    columns = {f"column_{n}": cells for n, cells in enumerate(np.array(rows, object).T, 1)}
    inputs = {n: a.astype(np.float32) if a[0].isdigit() else a for n, a in columns.items()}
    assert_same_predictions(user, "r.toml", inputs)
