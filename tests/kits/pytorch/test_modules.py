"""A user's PyTorch module. These tests need the torch extra."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trainer

torch = pytest.importorskip("torch")
pytest.importorskip("torchax")
import modules  # noqa: E402

SPEC = trainer.DataSpec({}, 3)


def model(name="Net", **arguments):
    return {"kind": f"{modules.__file__}:{name}", "hidden": None, **arguments}


def holding(weights):
    module = modules.Net(SPEC)
    arrays = {name.replace("/", "."): torch.tensor(array) for name, array in weights.items()}
    assert module.load_state_dict(arrays, strict=False).missing_keys == ["body.0.weight"]
    return module


def test_it_trains_as_in_pytorch(sh):
    whole = {"run": {"batch_size": 100, "steps": 6}, "data": {"holdout": 0}}
    sh("run", sh.recipe(model=model(), optimizer={"kind": "sgd"}, **whole), "--set", "run.steps=1")
    module = holding(sh.weights("runs/r"))
    sh("resume", "runs/r", "--set", "run.steps=6")
    data = np.load("blobs.npz")
    optimizer = torch.optim.SGD(module.parameters(), 0.02)
    for _ in range(5):
        optimizer.zero_grad()
        logits = module(torch.tensor(data["x"]).float())
        torch.nn.functional.cross_entropy(logits, torch.tensor(data["y"])).backward()
        optimizer.step()
    for name, array in holding(sh.weights("runs/r")).state_dict().items():
        assert_allclose(array, module.state_dict()[name], atol=1e-5, err_msg=name)
    assert module.body[1].num_batches_tracked == 6


def test_the_seed_decides_the_first_weights_and_the_dropout(sh):
    sh.recipe(
        model=model(dropout=0.5), run={"precision": "bfloat16"}, targets={"ema": {"kind": "ema"}}
    )
    sh("run", "r.toml", "--dir", "whole")
    sh("run", "r.toml", "--dir", "parts", "--set", "run.steps=7")
    sh("resume", "parts", "--set", "run.steps=20")
    assert sh.digest("whole") == sh.digest("parts")
    sh("run", "r.toml", "--dir", "other", "--set", "run.seed=1", "--set", "params.freeze=[head]")
    sh("run", "r.toml", "--dir", "first", "--set", "params.freeze=[head]")
    heads = [sh.weights(run)["head/weight"] for run in ("first", "other")]
    assert (heads[0] != heads[1]).all()
    assert np.abs(heads).max() <= 0.5  # PyTorch's bound for 4 inputs.


def test_a_tied_weight_counts_once_and_a_frozen_norm_keeps_its_statistics(sh):
    sh.recipe(model=model(), params={"freeze": ["body/1"]})
    assert sh.json("count-params", "r.toml")["total"] == 16 + 4 + 4 + 15
    assert trainer.count_params(modules.Net(SPEC)).total == 16 + 4 + 8 + 4 + 15
    sh("run", "r.toml")
    assert_array_equal(sh.weights("runs/r")["body/1/running_var"], np.ones(4))


def test_lora_merges_into_the_same_function(sh):
    sh("run", sh.recipe(model=model(), lora={"match": "head", "rank": 2}))
    weights = sh.weights("runs/r")
    change = 2 * weights.pop("head/lora_a") @ weights.pop("head/lora_b")
    assert change.any()
    module = holding(weights | {"head/weight": weights["head/weight"] + change.T}).eval()
    x = np.ones((2, 4), np.float32)
    assert_allclose(trainer.load("runs/r").model(x), module(torch.tensor(x)).detach(), atol=1e-5)
    assert sh.json("export", "runs/r", "--format", "onnx", "--out", "m.onnx")["difference"] < 1e-5


def test_a_loss_may_call_a_layer(sh):
    sh("run", sh.recipe(model=model(), task={"kind": f"{modules.__file__}:features"}))
    assert sh.weights("runs/r")["body/1/num_batches_tracked"] == 20


def test_random_tensors_are_drawn_anew(sh):
    sh("run", sh.recipe(model=model("Noisy"), run={"steps": 1}))
    loaded = trainer.load("runs/r").model
    x = np.zeros((2, 4), np.float32)
    assert (loaded(x) != loaded(x)).all()


def test_what_cannot_be_traced_is_named(sh):
    said = sh("run", sh.recipe(model=model("Branching")), status=2).err
    assert "decide a Python `if`" in said
    assert "modules.py:" in said


def test_no_grad_and_data_stop_the_gradient(sh):
    sh("run", sh.recipe(model=model("Stopping")), "--stop-at", 0)
    before = sh.weights("runs/r")
    sh("resume", "runs/r")
    after = sh.weights("runs/r")
    moved = {name for name in after if (after[name] != before[name]).any()}
    assert moved == {"calls", "head/bias", "head/weight"}
    assert trainer.load("runs/r").model.adapter(np.ones((1, 4), "f")).shape == (1, 4)


def test_fsdp_gives_the_same_losses(sh, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    sh("run", sh.recipe(model=model()), "--dir", "one")
    flags = ["--set", "devices.count=2", "--set", "devices.sharding=fsdp", "--dir", "two"]
    subprocess.run([sys.executable, "-m", "trainer", "run", "r.toml", *flags], check=True)
    assert_allclose(*([r["train/loss"] for r in sh.history(n)[:3]] for n in ("one", "two")), 1e-3)


def test_other_runs_do_not_import_it(sh):
    code = f"import trainer, sys; trainer.run({sh.recipe()!r}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert json.loads(Path("runs/r/run.json").read_text())
