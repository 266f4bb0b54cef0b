"""Text, the GPT, sampling, and GPT-2 folders."""

import json
import string
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import trainer
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.language.data.text import TextData
from trainer.core.kits.language.data.tokenizer import Bytes, Characters, Subwords
from trainer.core.kits.language.models.decoder import Decoder

TEXT = "abcdefgh\n" * 30


def language(sh, data=(), model=(), **tables):
    Path("text.txt").write_text(TEXT)
    shape = dict(model) or {"layers": 1, "heads": 2, "width": 8, "context": 8}
    data = {"kind": "text", "path": "text.txt", **dict(data)}
    return sh.recipe(data=data, model={"kind": "gpt", "hidden": None, **shape}, task=None, **tables)


def tiny_gpt2(folder):
    """A folder as transformers writes it, with random weights."""
    random, shapes = np.random.default_rng(5), {"wte.weight": (9, 8), "wpe.weight": (8, 8)}
    layers = {
        "ln_1": (8,),
        "attn.c_attn": (8, 24),
        "attn.c_proj": (8, 8),
        "ln_2": (8,),
        "mlp.c_fc": (8, 32),
        "mlp.c_proj": (32, 8),
    }
    for name, shape in (
        {f"h.{i}.{k}": v for i in (0, 1) for k, v in layers.items()} | {"ln_f": (8,)}
    ).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {name: random.normal(0, 0.5, shape).astype("f") for name, shape in shapes.items()}
    Path(folder).mkdir()
    save_file(weights, f"{folder}/model.safetensors")
    config = {
        "model_type": "gpt2",
        "n_layer": 2,
        "n_head": 2,
        "n_embd": 8,
        "n_positions": 8,
        "vocab_size": 9,
    }
    Path(folder, "config.json").write_text(json.dumps(config))
    Path(folder, "tokenizer.json").write_text(Characters("\nabcdefgh").definition)
    return weights


def gpt2_in_numpy(w, tokens):
    def norm(x, name):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w[
            f"{name}.weight"
        ] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][tokens].astype(float) + w["wpe.weight"][: len(tokens)]
    for h in ("h.0", "h.1"):
        q, k, v = np.split(dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3, axis=1)
        heads = []
        for part in (slice(0, 4), slice(4, 8)):
            odds = np.tril(np.exp(q[:, part] @ k[:, part].T / 2))
            heads.append(odds / odds.sum(1, keepdims=True) @ v[:, part])
        x = x + dense(np.hstack(heads), f"{h}.attn.c_proj")
        up = dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + dense(
            up / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))), f"{h}.mlp.c_proj"
        )
    return norm(x, "ln_f") @ w["wte.weight"].T


@pytest.mark.slow
def test_a_pretrained_folder_computes_as_gpt2_and_exports_back(sh):
    weights = tiny_gpt2("gpt2")
    sh("run", language(sh, {"holdout": 0.1}, {"pretrained": "gpt2"}), "--stop-at", 0)
    Path("gpt2").rename("gone")
    tokens = np.array([3, 1, 4, 1, 5, 8, 2, 6])
    assert_allclose(
        trainer.load("runs/r").model(tokens[None])[0], gpt2_in_numpy(weights, tokens), atol=1e-4
    )

    held = np.array(["\nabcdefgh".index(c) for c in TEXT[243:]])
    losses = []
    for start in range(0, 26, 8):
        window = held[start : start + 9]
        logits = gpt2_in_numpy(weights, window[:-1])
        losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), window[1:]])
    result = sh.json("eval", "runs/r")
    assert result["tokens"] == len(losses) == 26
    assert result["perplexity"] == pytest.approx(np.exp(np.mean(losses)), 1e-4)

    sh("export", "runs/r", "--out", "out", "--format", "transformers")
    exported = load_file("out/model.safetensors")
    assert len(exported) == len(weights)
    for name, array in weights.items():
        assert_array_equal(exported[f"transformer.{name}"], array)
    config = json.loads(Path("out/config.json").read_text())
    assert json.loads(Path("gone/config.json").read_text()).items() <= config.items()


def test_the_shakespeare_recipe_has_nanogpts_count(sh):
    Path("text.txt").write_text(string.printable[:65] * 20)
    count = ["count-params", "shakespeare", "--set", "data.path=text.txt"]
    assert sh.json(*count)["total"] == 804_096
    assert sh.json(*count, "--exclude", "position")["total"] == 795_904


@pytest.mark.slow
def test_sampling_continues_the_text_and_compiles_nothing_for_each_token(sh, monkeypatch):
    sh("run", language(sh, run={"steps": 150}))
    traces, extend = [], Decoder.extend
    monkeypatch.setattr(Decoder, "extend", lambda *given: (traces.append(1), extend(*given))[1])
    assert (
        sh("sample", "runs/r", "--prompt", "abc", "--tokens", 15, "--temperature", 0).out
        == TEXT[:18] + "\n"
    )
    assert sh("sample", "runs/r", "--prompt", "a", "--tokens", 5, "--top-k", 1).out == "abcdef\n"
    assert (
        len(traces) == 2
    )  # For a block of tokens, and for one. A window that slides has no cache.
    hot = ["sample", "runs/r", "--temperature", 5, "--tokens", 27]
    assert sh(*hot, "--top-k", 1).out == TEXT[:27] + "\n"
    assert sh(*hot).out == sh(*hot).out != sh(*hot, "--seed", 1).out
    assert "'z' is not among" in sh("sample", "runs/r", "--prompt", "z", status=2).err


@pytest.mark.slow
def test_rematerialisation_changes_no_weight(sh):
    language(sh, run={"steps": 3}, optimizer={"kind": "sgd"})
    for remat in ("false", "true"):
        sh(
            "run",
            "r.toml",
            "--dir",
            remat,
            "--set",
            f"model.remat={remat}",
            "--set",
            "model.dropout=0.1",
            "--set",
            "data.holdout=0",
        )
    plain, again = sh.weights("false"), sh.weights("true")
    for name, array in plain.items():
        assert_allclose(again[name], array, atol=1e-6)


def test_json_lines_bytes_and_pieces(sh, monkeypatch):
    monkeypatch.setattr("trainer.core.kits.language.data.text._PIECE", 7)
    Path("a.jsonl").write_text('{"text": "caf\\u00e9"}\n\n{"text": "two"}\n')
    Path("b.txt").write_bytes(b"\xef\xbb\xbfone two three\r\nfour five")
    for path, expected in (("a.jsonl", "café\ntwo"), ("b.txt", "one two three\nfour five")):
        data = TextData(path, "bytes", context=2).open(DataRequest(split="order"))
        assert bytes(data.train.tokens.tolist()).decode() == expected


@pytest.mark.parametrize("tokenizer", [Bytes(), Characters("\n aé")])
def test_an_exported_tokenizer_gives_the_same_ids(tokenizer):
    exported = Subwords(tokenizer.definition)
    assert exported.encode("é a\na").tolist() == tokenizer.encode("é a\na").tolist()
    assert exported.decode(tokenizer.encode("é a\na").tolist()) == "é a\na"


@pytest.mark.slow
def test_a_continuation_keeps_the_space_that_sentencepiece_drops_from_a_texts_start(sh):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    model = {"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1}, "unk_token": "▁a"}
    parts = {"model": model, "pre_tokenizer": metaspace, "decoder": metaspace, "added_tokens": []}
    Path("tokenizer.json").write_text(json.dumps({"version": "1.0", **parts}))
    hook = {"kind": "samples", "prompts": ["a b"], "tokens": 2, "temperature": 0}
    recipe = language(sh, {"tokenizer": "tokenizer.json"}, eval={"hooks": [hook]})
    Path("text.txt").write_text(" ".join("ab" * 200))
    sh("run", recipe)
    assert Path("runs/r/media/20/samples.txt").read_text() == "a b a b"
    assert trainer.load("runs/r").generate(["a b", "a"], 2) == [" a b", " b a"]


def test_a_dry_run_and_a_sweep_check_the_pretrained_weights_too(sh):
    tiny_gpt2("gpt2")
    save_file({"wte.weight": np.zeros((9, 8), "f")}, "gpt2/model.safetensors")
    recipe = language(sh, {"holdout": 0.1}, {"pretrained": "gpt2"})
    for command in (["run", recipe, "--dry-run"], ["sweep", recipe]):
        assert "its weights lack wpe.weight" in sh(*command, status=2).err
    assert not Path("runs").exists()
