"""Weights stay with the meaning that they were trained with."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trainer
from trainer.core.kits.language.data.tokenizer import Characters

GPT = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 4, "context": 4}


def table(name, header, rows):
    Path(name).write_text("\n".join([header, *rows * 10]) + "\n")
    return {"kind": "table", "path": name, "label": "y"}


@pytest.mark.slow
def test_a_warm_start_encodes_as_its_source_did(sh):
    first = table("a.csv", "n,m,colour,y", ["1,5,blue,cat", "2,4,green,dog", "3,9,red,emu"])
    sh("run", sh.recipe(data=first, run={"steps": 3}), "--dir", "first")
    # Other scales, another order, and as many categories and classes but not the same ones.
    second = table("b.csv", "colour,m,n,y", ["green,0,20,dog", "red,1,30,emu", "white,2,90,fox"])
    sh.recipe(data=second, warm_start={"path": "first"})
    err = sh("run", "r.toml", "--stop-at", 0).err
    assert "'colour' has 1 new value(s)" in err and "classes 'fox'" in err
    with pytest.warns(UserWarning, match="same unit"):
        was, now = (trainer.load(run).predict("b.csv") for run in ("first", "runs/r"))
    odds = [(each["probability_dog"] / each["probability_emu"])[:2] for each in (was, now)]
    assert_allclose(*odds, rtol=1e-4)

    sh.recipe(
        data=table("c.csv", "k,m,colour,y", ["1,5,blue,cat", "2,4,red,dog"]),
        warm_start={"path": "first"},
    )
    assert "columns 'k', 'n'" in sh("run", "r.toml", "--dry-run", status=2).err
    afresh = ["--set", "data.path=b.csv", "--set", "warm_start.encoder=false"]
    assert "new ids" not in sh("run", "r.toml", "--dry-run", *afresh).err


def test_a_warm_start_keeps_the_labels_units(sh):
    tables = {"task": {"kind": "regression"}, "model": {"hidden": []}}
    sh("run", sh.recipe(data=table("a.csv", "n,y", ["1,10", "2,30"]), **tables), "--dir", "first")
    sh.recipe(
        data=table("b.csv", "n,y", ["5,900", "7,700"]), warm_start={"path": "first"}, **tables
    )
    sh("run", "r.toml", "--stop-at", 0)
    with pytest.warns(UserWarning, match="same unit"):
        was, now = (trainer.load(run).predict("b.csv") for run in ("first", "runs/r"))
    assert_allclose(now["prediction"], was["prediction"])


@pytest.mark.slow
def test_tokens_keep_their_meaning_through_a_warm_start_and_a_resume(sh):
    for name, text in (("a.txt", "bcd\n"), ("b.txt", "abc\n")):
        Path(name).write_text(text * 20)
    for name, alphabet in (("a.json", "\nbcd"), ("moved.json", "\nbcd"), ("b.json", "\ndcb")):
        Path(name).write_text(Characters(alphabet).definition)
    sh.recipe(
        data={"kind": "text", "path": "a.txt"}, model=GPT, task=None, optimizer={"kind": "sgd"}
    )

    def start(run, *keys, status=0):
        return sh(
            "run",
            "r.toml",
            "--dir",
            run,
            "--stop-at",
            0,
            *(f"--set={k}" for k in keys),
            status=status,
        )

    start("first")
    assert "characters 'a'" in start("second", "data.path=b.txt", "warm_start.path=first").err
    was, now = (trainer.load(run).model(np.array([[1, 2, 2, 0]])) for run in ("first", "second"))
    assert_allclose(now[..., :4], was, atol=1e-6)
    assert json.loads(Path("second/data.json").read_text())["encoder"]["alphabet"] == "\nbcda"
    start("words", "data.tokenizer=a.json")
    assert (
        "another data.tokenizer"
        in start("no", "data.tokenizer=b.json", "warm_start.path=words", status=2).err
    )
    assert "not the one" in sh("resume", "words", "--set", "data.tokenizer=b.json", status=2).err
    sh("resume", "words", "--set", "data.tokenizer=moved.json", "--stop-at", 0)


def test_another_model_needs_steps_and_earlier_checkpoints_keep_their_own(sh):
    sh("run", sh.recipe(model=sh.model("Annotated")))
    before, swap = sh.json("eval", "runs/r"), ["--set", f"model.kind={sh.plugin('Negated')}"]
    assert "no step is left" in sh("resume", "runs/r", *swap, status=2).err
    sh("resume", "runs/r", *swap, "--set", "run.steps=21")
    assert sh.json("eval", "runs/r", "--step", 20) == before
    assert sh.json("eval", "runs/r")["accuracy"] < 0.2 < 0.6 < before["accuracy"]


@pytest.mark.parametrize(
    ("tables", "change", "best"),
    [
        ({}, ["model.dropout=0.5", "task.label_smoothing=0.1"], 5),
        ({"task": "scaled"}, ["task.scale=0.001"], 15),
    ],
)
@pytest.mark.slow
def test_the_best_is_chosen_anew_only_if_its_score_no_longer_compares(sh, tables, change, best):
    task = {"kind": sh.plugin(tables["task"])} if tables else {}
    sh.recipe(task=task, eval={"every": 5, "metric": "loss", "mode": "max", "batch_size": None})
    trainer.run("r.toml", stop_at=10)
    assert trainer.resume("runs/r", change).best["step"] == best


def test_runs_that_were_scored_on_other_data_are_not_ranked(sh):
    sh("run", sh.recipe(), "--dir", "a")
    ended = sh("sweep", "r.toml", "--grid", "data.split_seed=0,1", "--dir", "splits")
    assert "data.split_seed" in ended.err and "Best" not in ended.out
    np.savez("blobs.npz", **dict(np.load("blobs.npz")) | {"y": np.arange(100) // 34})
    sh("run", "r.toml", "--dir", "b")
    ended = sh("compare", "a", "b", "--json")
    assert not ended.json["comparable"] and "the data's path" in ended.err
    assert sh.json("compare", "a", "splits/split_seed=0,seed=0")["comparable"]


def test_a_loss_of_ones_own_gets_no_made_up_probabilities(sh):
    data = table("t.csv", "n,y", ["1,cat", "2,dog"])
    sh("run", sh.recipe(data=data, task={"kind": sh.plugin("scaled")}), "--stop-at", 0)
    loaded = trainer.load("runs/r")
    predicted = loaded.predict({"n": [1.5]})
    assert list(predicted) == ["prediction"]
    assert_allclose(predicted["prediction"], loaded.model(np.zeros((1, 1))), atol=1e-6)


def test_what_a_warm_start_does_not_load_is_trained(sh):
    sh("run", sh.recipe(), "--dir", "first", "--stop-at", 0)
    start = {"path": "first", "exclude": ["output"]}
    sh("run", sh.recipe(warm_start=start, lora={"match": "hidden"}), "--stop-at", 5)
    sh("run", "r.toml", "--resume")
    was, now = sh.weights("first"), sh.weights("runs/r")
    assert_allclose(now["hidden/layers/0/kernel"], was["hidden/layers/0/kernel"])
    assert now["output/bias"].all()  # It begins at 0.
    frozen = sh.recipe(warm_start=start, params={"freeze": ["bias"]})
    assert "params.freeze: output/bias" in sh("run", frozen, "--dir", "no", status=2).err


def test_a_short_runs_default_average_is_not_its_initial_weights(sh):
    sh("run", sh.recipe(targets={"ema": {"kind": "ema"}}, eval={"weights": "ema"}))
    assert sh.history("runs/r")[-1]["eval/accuracy"] > 0.8
