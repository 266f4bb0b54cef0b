"""`kind = "transformers"`, on tiny random models. These tests need the torch extra."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import trainer

torch = pytest.importorskip("torch")
pytest.importorskip("torchax")
transformers = pytest.importorskip("transformers")
from references.finetuning import TEXTS, compare  # noqa: E402

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(TEXTS).lower().split()})]
TEXT = {**SMALL, "intermediate_size": 16, "vocab_size": len(WORDS), "pad_token_id": 0}
CONFIGS = {
    "vit": {**SMALL, "intermediate_size": 16, "image_size": 16, "patch_size": 8},
    "dinov2": {**SMALL, "image_size": 40, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "bert": TEXT,
    "distilbert": {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "vocab_size": 99},
    "gemma3_text": {**TEXT, "num_key_value_heads": 1, "head_dim": 8, "sliding_window": 3},
}


def published(kind):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    torch.manual_seed(0)
    auto = transformers.AutoModelForCausalLM if "gemma" in kind else transformers.AutoModel
    auto.from_config(config).save_pretrained(kind)
    if "vocab_size" in CONFIGS[kind]:
        make = transformers.BertTokenizer if kind == "bert" else transformers.DistilBertTokenizer
        make(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(kind)
        return str(Path(kind).absolute())
    settings = {
        "vit": {"image_processor_type": "ViTImageProcessor", "size": 16},
        "dinov2": {"image_processor_type": "BitImageProcessor", "size": 19, "crop_size": 16},
        "resnet": {"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 0.875},
    }
    Path(kind, "preprocessor_config.json").write_text(json.dumps(settings[kind]))
    return str(Path(kind).absolute())


@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet", "bert", "distilbert"])
def test_it_fine_tunes_as_pytorch_does(sh, kind):
    differences = compare(published(kind), Path.cwd())
    assert differences.pop("resumed") == 0
    assert max(differences.values()) < 1e-4, differences


def test_from_pictures_to_a_pipeline(sh):
    random = np.random.default_rng(0)
    for number in range(24):
        folder = Path("pets", "train" if number < 20 else "valid", ["cat", "dog"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(20, 30), dtype="u1")).save(
            folder / f"{number}.png"
        )
    sh("init", "pets", "--set", f"model.pretrained={published('vit')}", "--set", "run.steps=4")
    assert 'eval_path = "pets/valid"' in Path("pets.toml").read_text()
    sh("run", "pets.toml", "--set", "run.steps=2")
    shutil.rmtree("vit")
    sh("resume", "runs/pets", "--set", "run.steps=4")
    sh("export", "runs/pets", "--format", "transformers", "--out", "out")
    theirs = transformers.pipeline("image-classification", "out")("pets/valid/cat/20.png")
    ours = trainer.load("runs/pets").predict("pets/valid/cat/20.png")
    for each in theirs:
        assert_allclose(each["score"], ours[f"probability_{each['label']}"], atol=1e-3)
    card = Path("out/README.md").read_text()
    assert "| accuracy |" in card
    assert str(Path.cwd()) not in card
    assert (
        sh.json("export", "runs/pets", "--format", "onnx", "--out", "m.onnx")["difference"] < 1e-5
    )


@pytest.mark.parametrize(("kind", "labels"), [("bert", "value"), ("distilbert", "class")])
def test_from_text_to_a_pipeline(sh, kind, labels):
    rows = [f'{n},"{TEXTS[n % 4]} {n}",{n * 10.5},{"xy"[n % 2]}\n' for n in range(40)]
    Path("t.csv").write_text("id,review,value,class\n" + "".join(rows))
    settings = [f"model.pretrained={published(kind)}", "run.steps=4", "lora.match=query|q_lin"]
    sh("init", "t.csv", "--label", labels, *(word for s in settings for word in ("--set", s)))
    assert "reads only text, and not 'id'" in sh("run", "t.toml").err
    shutil.rmtree(kind)
    sh("export", "runs/t", "--format", "transformers", "--out", "out")
    (theirs,) = transformers.pipeline("text-classification", "out")("good fun")
    ours = trainer.load("runs/t").predict({"review": "good fun"})
    column = "prediction" if labels == "value" else f"probability_{theirs['label']}"
    assert_allclose(theirs["score"], ours[column], rtol=1e-5)


def test_a_language_model_that_llama_does_not_cover(sh):
    Path("t.txt").write_text(" ".join(TEXTS * 20))
    model = {"kind": "transformers", "pretrained": published("gemma3_text"), "hidden": None}
    data = {"kind": None, "path": "t.txt", "context": 8}
    sh("run", sh.recipe(model=model, data=data, task={"kind": "language"}, run={"steps": 4}))
    assert len(sh.json("sample", "runs/r", "--prompt", "good", "--tokens", 3)["tokens"]) in (
        1,
        2,
        3,
    )
    sh("export", "runs/r", "--format", "transformers", "--out", "out")
    tokens = np.arange(8)[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")(torch.tensor(tokens)).logits
    assert_allclose(trainer.load("runs/r").model(tokens), theirs.detach(), atol=1e-5)


def test_remote_code_runs_only_if_asked(sh):
    Path("own").mkdir()
    Path("own/code.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}
    Path("own/config.json").write_text(json.dumps(config))
    sh.recipe(model={"kind": "transformers", "pretrained": "own", "hidden": None})
    assert "trust_remote_code = true" in sh("run", "r.toml", status=2).err
    assert not Path("ran").exists()
