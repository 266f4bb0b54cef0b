"""Run folders that the first release wrote. They are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trainer

FOLDERS = Path(__file__).parents[2] / "format-1"
RELEASED = json.loads((FOLDERS / "resumed.json").read_text())


@pytest.fixture(autouse=True)
def old(sh, monkeypatch):
    shutil.copytree(FOLDERS, "old")
    # They began on two threads, which only changes the last bits.
    monkeypatch.setenv("PJRT_NPROC", "2")
    monkeypatch.setenv("TRAINER_TRUST", "1")


def test_a_table_with_sparse_rows_resumes_and_exports(sh):
    expected = json.loads(Path("old/expected.json").read_text())
    assert sh.json("inspect", "old/run", "--verify")["digest"] == expected["digest"]
    sh("predict", "old/run", "old/data.csv", "--out", "p.csv", "--step", "latest")
    predicted = np.loadtxt("p.csv", delimiter=",", skiprows=1, usecols=1)
    assert_allclose(predicted[:5], expected["predictions"], atol=1e-5)
    assert sh.json("resume", "old/run")["step"] == 10
    for name, array in sh.weights("old/run", "--step", "latest").items():
        assert_allclose(array, expected["final"][name], atol=1e-4)


@pytest.mark.parametrize("name", RELEASED["runs"])
@pytest.mark.sampled(1)
def test_it_scores_and_resumes_as_the_release_did(sh, name):
    run, expected = f"old/{name}", RELEASED["runs"][name]
    assert sh.json("inspect", run, "--verify")["digest"] == expected["digest"]
    scores = sh.json("eval", run)
    for key, value in expected["eval"].items():
        assert scores[key] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-4))
    assert sh.json("resume", run)["step"] == 6
    for record, theirs in zip(sh.history(run), expected["history"], strict=True):
        assert {key: record[key] for key in theirs} == pytest.approx(theirs, rel=1e-3)
    for key, array in sh.weights(run, "--step", "latest").items():
        assert_allclose(array, expected["final"][key], atol=1e-4)
    assert sh.json("inspect", run, "--verify")["damaged"] == {}


def test_its_tokenizer_and_label_keep_their_meaning(sh):
    sampled = sh.json("sample", "old/text", "--tokens", 8, "--temperature", 0)
    assert sampled["text"] == RELEASED["runs"]["text"]["sample"]
    predicted = trainer.load("old/schedule-free").predict("old/prices.csv")["prediction"]
    assert_allclose(predicted[:5], RELEASED["runs"]["schedule-free"]["predictions"], rtol=1e-5)


def test_a_sweep_ranks_as_it_did_and_its_grid_can_grow(sh):
    rows = sh.json("compare", "old/sweep")["rows"]
    assert [row["values"] for row in rows] == [row["values"] for row in RELEASED["sweep"]]
    grid = "optimizer.learning_rate=0.01,0.5,0.1"
    ended = sh("sweep", "old/sweep.toml", "--grid", grid, "--dir", "old/sweep", "--json")
    assert (ended.err.count("has already finished"), len(ended.json["rows"])) == (2, 3)


def test_a_folder_that_was_saved_under_a_name_with_brackets_opens_and_resumes(sh):
    run, twin = "old/lr[0.1]", "old/sweep/learning_rate=0.5,seed=0"
    assert not Path(run, "checkpoints/3/arrays/manifest.ocdbt").exists()
    before = sh.contents(run)
    assert sh.json("eval", run)["step"] == 3
    assert sh.contents(run) == before
    sh("resume", run)
    assert_allclose(sh.weights(run)["output/kernel"], sh.weights(twin)["output/kernel"], atol=1e-6)


def test_muon_goes_on_with_the_state_that_it_had_for_embeddings(sh):
    sh("resume", "old/muon", "--stop-at", 4)
    assert sh.json("resume", "old/muon")["step"] == 6
