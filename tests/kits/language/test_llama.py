"""The Llama family against transformers' own logits, and LoRA on it."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import trainer
from trainer.core.kits.language.data.tokenizer import Characters
from trainer.core.kits.language.tasks.generation import Sampler

LLAMAS = Path(__file__).parent / "llamas"
LETTERS = "\nabcdefghijklmnopqrs"
LORA = {"match": "attention/(query|value)", "rank": 2, "alpha": 6}


def pretrained(sh, family, folder=None, **tables):
    if not folder:
        shutil.copytree(LLAMAS / family, folder := "base")
        Path("base/tokenizer.json").write_text(Characters(LETTERS).definition)
    Path("text.txt").write_text(LETTERS * 20)
    data = {"kind": "text", "path": "text.txt", "context": 40, "holdout": 0}
    sh.recipe(
        data=data,
        model={"kind": "llama", "hidden": None, "pretrained": folder},
        task=None,
        **tables,
    )
    return np.load(LLAMAS / family / "expected.npz")


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.slow
def test_each_family_gives_transformers_logits_whole_cached_packed_and_exported(sh, family):
    expected = pretrained(sh, family)
    tokens, logits = expected["tokens"], expected["logits"]
    sh("run", "r.toml", "--stop-at", 0)
    model = trainer.load("runs/r").model
    packed = np.concatenate([tokens[0, :9], tokens[1, :20]])[None], np.repeat([1, 2], [9, 20])[None]
    whole, together = jax.jit(lambda: (model(tokens), model(*packed)))()
    assert_allclose(whole, logits, atol=1e-4)
    assert_allclose(together[0], np.concatenate([logits[0, :9], logits[1, :20]]), atol=1e-4)
    extend, cache = jax.jit(lambda *given: model.extend(*given)), model.empty_cache(40)
    for start, end in ((0, 35), (35, 36), (36, 37)):
        last, cache = extend(cache, tokens[0, start:end], start, end - start - 1)
        assert_allclose(last, logits[0, end - 1], atol=1e-4)

    sh("export", "runs/r", "--out", "out", "--format", "transformers")
    theirs = {
        n: a for file in Path("base").glob("*.safetensors") for n, a in load_file(file).items()
    }
    ours = load_file("out/model.safetensors")
    changed = {"max_window_layers"}
    if family == "qwen2":  # With a tokenizer that is not Qwen's, it is written as a Llama.
        assert not any(ours.pop(name).any() for name in list(ours) if "o_proj.bias" in name)
        changed = {"model_type", "architectures"}
    assert ours.keys() == theirs.keys()
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)
    before, after = (json.loads(Path(f, "config.json").read_text()) for f in ("base", "out"))
    assert {k for k in before.keys() & after.keys() if before[k] != after[k]} <= changed


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        (
            {
                "use_sliding_window": True,
                "sliding_window": 4,
                "layer_types": ["full_attention", "s"],
            },
            "layer_types",
        ),
        ({"model_type": "gemma"}, "gemma"),
        ({"model_type": "llama"}, "k_proj.bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(sh, change, named):
    pretrained(sh, "qwen2")
    config = Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert named in sh("run", "r.toml", status=2).err


@pytest.mark.slow
def test_lora_trains_only_its_matrices_and_exports_merged_or_alone(sh):
    expected = pretrained(sh, "qwen2", lora=LORA, checkpoint={"every": 5})
    count = sh.json("count-params", "r.toml")
    base = load_file("base/model.safetensors")
    assert count["total"] == 2 * 2 * (16 + 16 + 16 + 8)
    assert count["with_frozen"] - count["total"] == sum(array.size for array in base.values())
    sh("run", "r.toml")
    tuned = trainer.load("runs/r").model(expected["tokens"])
    assert np.abs(tuned - expected["logits"]).max() > 0.1

    for form in ("peft", "transformers"):
        sh("export", "runs/r", "--out", form, "--format", form)
    adapter, merged = (
        load_file("peft/adapter_model.safetensors"),
        load_file("transformers/model.safetensors"),
    )
    for name, array in base.items():
        a, b = (adapter.get(f"base_model.model.{name[:-6]}lora_{x}.weight") for x in "AB")
        assert_allclose(merged[name], array if a is None else array + 3 * b @ a, atol=1e-6)
    assert len(json.loads(Path("peft/adapter_config.json").read_text())["target_modules"]) == 4
    pretrained(sh, "qwen2", "base", warm_start={"path": "runs/r"})
    sh("run", "r.toml", "--dir", "next", "--stop-at", 0)
    assert_allclose(trainer.load("next").model(expected["tokens"]), tuned, atol=1e-4)


@pytest.mark.slow
def test_lora_adapts_any_linear_layer_and_warm_start_renames(sh):
    sh("run", sh.recipe(), "--dir", "base")
    sh("export", "base", "--out", "base.safetensors")
    lora = {"match": "^hidden", "rank": 1, "train": "output/bias"}
    sh("run", sh.recipe(lora=lora, warm_start={"path": "base"}))
    before, after = sh.weights("base"), sh.weights("runs/r")
    assert [name for name in before if (before[name] != after[name]).any()] == ["output/bias"]
    assert after["hidden/layers/0/lora_b"].any()
    assert "no linear layer" in sh("count-params", "r.toml", "--set", "lora.match=x", status=2).err

    start = {
        "path": "base.safetensors",
        "rename": {"^hidden/layers/0": "first", "^output": "second"},
    }
    model = {
        "kind": f"{Path(__file__).parents[2]}/engine/parameters/frameworks.py:Nnx",
        "hidden": None,
    }
    sh("run", sh.recipe(model=model, warm_start=start), "--dir", "renamed", "--stop-at", 0)
    assert_array_equal(sh.weights("renamed")["second/kernel"], before["output/kernel"])


def test_top_p_keeps_the_fewest_tokens_that_are_so_likely():
    logits, keys = np.log([0.1, 0.5, 0.15, 0.25]), jax.random.split(jax.random.key(0), 3000)
    drawn = jax.vmap(Sampler(4, top_p=0.7), (None, 0))(logits, keys)
    assert_allclose(np.bincount(drawn, minlength=4) / 3000, [0, 2 / 3, 0, 1 / 3], atol=0.03)


@pytest.mark.slow
def test_the_card_has_the_scores_of_its_own_weights_before_and_after(sh):
    Path("other.txt").write_text(LETTERS[::-1] * 4)
    tables = {"eval": {"sets": [{"name": "o", "path": "other.txt"}]}, "run": {"steps": 2}}
    tables |= {"targets": {"ema": {"kind": "ema", "decay": 0.5}}, "checkpoint": {"every": 2}}
    pretrained(sh, "llama", lora=LORA, **tables)
    before = sh.json("eval", "r.toml")["o/loss"]
    sh("run", "r.toml")
    sh("resume", "runs/r", "--set=eval.weights=ema", "--set=run.steps=3")
    for name in ("model", "ema"):
        chosen = "runs/r", "--step", 2, "--weights", name
        after = sh.json("eval", *chosen)["o/loss"]
        sh("export", *chosen, "--format", "transformers", "--out", name)
        verdict = "better" if after < before else "worse"
        row = f"| o/loss | {after:.4g} | {before:.4g} | {verdict} |"
        assert row in Path(name, "README.md").read_text()
    sh("export", "runs/r", "--blend", 0.5, "--format", "transformers", "--out", "blend")
    assert "## Scores" not in Path("blend/README.md").read_text()


@pytest.mark.slow
def test_predict_and_sample_write_what_the_blended_weights_do(sh):
    pretrained(sh, "llama", optimizer={"learning_rate": 0.05}, run={"steps": 5})
    sh("run", "r.toml")
    start, trained = sh.weights("runs/r", "--step", 0), sh.weights("runs/r")
    save_file({n: a + 0.3 * (trained[n] - a) for n, a in start.items()}, "w.safetensors")
    asked = "sample", "runs/r", "--prompt", "abc", "--tokens", 8, "--temperature", 0
    expected = sh.json(*asked, "--weights", "w.safetensors")["text"]
    assert sh.json(*asked, "--blend", 0.3)["text"] == expected != sh.json(*asked)["text"]
    Path("p.txt").write_text("abc")
    sh("predict", "runs/r", "p.txt", "--out", "p.jsonl", "--tokens", 8, "--blend", 0.3)
    assert "abc" + json.loads(Path("p.jsonl").read_text())["completion"] == expected
