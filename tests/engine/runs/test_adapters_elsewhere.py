"""Weights keep their meaning when they pass from one run, file or framework to another."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import trainer
from trainer.core.engine.parameters import lora
from trainer.core.kits.language.data.tokenizer import Characters
from trainer.core.kits.language.models import llama_format

X = np.random.default_rng(0).normal(size=(5, 4)).astype("f")
LINEAR = {"hidden": []}


def test_adapters_survive_a_file_and_an_average(sh):
    sh.recipe(model=LINEAR, lora={"match": "output", "rank": 2, "alpha": 7})
    for seed in (1, 2):
        sh("run", "r.toml", "--dir", f"r{seed}", f"--set=run.seed={seed}")
    first, second = (trainer.load(run).model(X) for run in ("r1", "r2"))
    sh("export", "r2", "--out", "two.safetensors")
    sh("average", "r1", "two.safetensors", "--out", "mean.safetensors")
    assert_allclose(
        trainer.load("r1", "mean.safetensors").model(X), (first + second) / 2, atol=1e-5
    )
    sh("run", sh.recipe(model=LINEAR, warm_start={"path": "two.safetensors"}), "--stop-at", 0)
    assert_allclose(trainer.load("runs/r").model(X), second, atol=1e-5)


def test_a_merge_that_bfloat16_would_round_away_is_float32():
    weights = {"kernel": np.ones((2, 2), ml_dtypes.bfloat16), lora.A: np.ones((2, 1), "f")}
    with pytest.warns(UserWarning, match="100%"):
        small = lora.merged(weights | {lora.B: np.full((1, 2), 1e-3, "f")}, 1)
    assert_allclose(small["kernel"], 1.001)
    assert lora.merged(weights | {lora.B: np.ones((1, 2), "f")}, 1)["kernel"].dtype == "bfloat16"


def test_a_square_kernel_from_pytorch_is_transposed(sh):
    weight = np.arange(16, dtype="f").reshape(4, 4)
    save_file({"fc.weight": weight}, "w.safetensors")
    start = {"path": "w.safetensors", "rename": {"fc.weight": "hidden/layers/0/kernel"}}
    sh("run", sh.recipe(model={"hidden": [4]}, warm_start=start), "--stop-at", 0)
    assert_array_equal(sh.weights("runs/r")["hidden/layers/0/kernel"], weight.T)


@pytest.fixture
def base(sh):
    shutil.copytree(Path(__file__).parents[2] / "kits/language/llamas/qwen2", "base")
    Path("base/tokenizer.json").write_text(Characters("abcdAnistUer:\n").definition)
    return {"kind": "llama", "hidden": None, "pretrained": "base"}


@pytest.mark.slow
def test_dpo_after_lora_starts_at_ln_2_and_an_export_names_only_a_true_base(sh, base):
    Path("c.jsonl").write_text('{"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"}')
    data = {"kind": "chat", "path": "c.jsonl", "holdout": 0, "context": 8, "template": False}
    common = {"data": data, "model": base, "log": {"every": 1}, "run": {"steps": 2}}
    sh("run", sh.recipe(**common, task=None, lora={"match": "up", "train": "norm"}), "--dir", "s")
    sh.recipe(**common, task={"kind": "dpo"}, lora={"match": "up"}, warm_start={"path": "s"})
    sh("run", "r.toml", "--stop-at", 1)
    sh("run", "r.toml", "--resume")
    assert sh.history("runs/r")[0]["train/loss"] == pytest.approx(np.log(2))
    assert "names no base" in sh("export", "runs/r", "--format", "peft", "--out", "a").err
    assert json.loads(Path("a/adapter_config.json").read_text())["base_model_name_or_path"] is None
    sh("export", "runs/r", "--format", "transformers", "--out", "b")
    assert json.loads(Path("b/config.json").read_text())["model_type"] == "llama"
    assert not load_file("b/model.safetensors")["model.layers.0.self_attn.o_proj.bias"].any()


def test_a_head_of_its_own_is_kept_and_harmless_fields_are_accepted(base):
    config = json.loads(Path("base/config.json").read_text())
    harmless = {"tie_word_embeddings": True, "unsloth_fixed": True, "top_k": 50}
    Path("base/config.json").write_text(json.dumps(config | harmless))
    weights = load_file("base/model.safetensors")
    for change, tied in ((0, True), (1, False)):
        head = {"lm_head.weight": weights["model.embed_tokens.weight"] + change}
        save_file(weights | head, "base/model.safetensors")
        assert (
            llama_format.pretrained_form({"pretrained": str(Path("base").absolute())})["tied"]
            == tied
        )
