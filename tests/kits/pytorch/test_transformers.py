"""`kind = "transformers"`, on tiny random models. These tests need the torch extra."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import trainer
from trainer.core.engine.inference.predictor import Predictor
from trainer.core.engine.inference.trained import TrainedModel
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.pytorch.transformers import Transformers
from trainer.core.kits.vision.processor import Processor

torch = pytest.importorskip("torch")
pytest.importorskip("torchax")
transformers = pytest.importorskip("transformers")
from finetuning import TEXTS, compare  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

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


@pytest.mark.parity
@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet", "bert", "distilbert"])
def test_it_fine_tunes_as_pytorch_does(sh, kind):
    differences = compare(published(kind), Path.cwd())
    assert differences.pop("resumed") == 0
    assert max(differences.values()) < 1e-4, differences


@pytest.mark.parity
@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("google/vit-base-patch16-224", 1e-3),
        ("distilbert/distilbert-base-uncased", 1e-3),
        ("sentence-transformers/all-MiniLM-L6-v2", 1e-3),
        # At the others' rate, these two magnify rounding, and PyTorch differs from itself.
        ("facebook/dinov2-small", 1e-5),
        ("microsoft/resnet-50", 1e-5),
    ],
)
def test_a_published_model_fine_tunes_as_in_pytorch(sh, online, users_environment, name, rate):
    """In a process of its own, as a large model is very slow with the tests' compiler flags."""
    command = [sys.executable, Path(__file__).with_name("finetuning.py"), name, str(rate)]
    printed = subprocess.check_output(command, env=users_environment, text=True)
    differences = json.loads(printed.splitlines()[-1])
    assert differences.pop("resumed") == 0
    assert max(differences.values()) < 1e-3, differences


@pytest.mark.parity
@pytest.mark.parametrize("name", ["MobileViT", "EfficientNet"])
def test_a_processor_and_the_order_of_a_heads_classes_are_followed(sh, name):
    """One swaps the channels, and the other divides twice."""
    sizes = {"size": {"shortest_edge": 20}, "crop_size": 16}
    sizes = sizes if name == "MobileViT" else {"size": 16, "include_top": True}
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**sizes)
    processor.save_pretrained("base")
    config = transformers.ViTConfig(
        **CONFIGS["vit"], id2label={0: "b", 1: "a"}, initializer_range=0.2
    )
    module = transformers.ViTForImageClassification(config).eval()
    module.save_pretrained("base")
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 24, 30, 3))):
        Path("pets", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype("u1")).save(f"pets/{'ab'[number % 2]}/{number}.png")
    model = {"kind": "transformers", "pretrained": "base", "hidden": None}
    sh("run", sh.recipe(model=model, data={"kind": "images", "path": "pets"}), "--stop-at", 0)
    theirs = module(**processor(Image.open("pets/a/0.png"), return_tensors="pt")).logits.softmax(-1)
    ours = trainer.load("runs/r").predict("pets/a/0.png")
    assert_allclose(ours["probability_b"], theirs[:, 0].detach(), atol=1e-4)
    assert (
        sh.json("export", "runs/r", "--format", "transformers", "--out", "o")["difference"] < 1e-4
    )


@pytest.mark.parity
@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet"])
def test_a_resizing_key_leaves_the_others_to_the_processor(sh, kind):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 40, 50, 3))):
        Path("pets", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype("u1")).save(f"pets/{'ab'[number % 2]}/{number}.png")
    model = {"kind": "transformers", "pretrained": published(kind), "hidden": None}
    image = Image.open("pets/a/0.png")
    theirs = transformers.AutoImageProcessor.from_pretrained(kind, backend="pil")
    theirs = theirs(image, resample=1, do_rescale=False, do_normalize=False)["pixel_values"][0]
    recipe = sh.recipe(model=model, data={"kind": "images", "path": "pets", "resample": "lanczos"})
    sh("run", recipe, "--stop-at", 0)
    ((_, ours),) = (
        Predictor(TrainedModel(StoredRun.open("runs/r"), 0), {}).read("pets/a/0.png").parts
    )
    assert_allclose(ours["x"][0], np.moveaxis(theirs, 0, -1))


def test_a_processor_that_crops_nothing_off_stretches():
    settings = {"image_processor_type": "BeitImageProcessor", "do_center_crop": True}
    processor = Processor(json.dumps(settings | {"size": 32, "crop_size": 32}))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype="u1"))
    assert_allclose(processor(image, 32, 32), image.resize((32, 32), Image.BICUBIC), atol=1)
    assert processor.resizing == {"size": [32, 32], "resample": "bicubic", "stretch": True}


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


TEXT_HEAD = "AutoModelForSequenceClassification"
CODE = """
from transformers import BertConfig, BertForSequenceClassification
open("ran", "a").write("{}")
class Config(BertConfig):
    model_type = "own"
class Net(BertForSequenceClassification):
    config_class = Config
"""


def reviews(sh, pretrained, label="class", **model):
    rows = [f'"{TEXTS[n % 4]}",{2017 + n % 4 * 2},{"xy"[n % 2]}\n' for n in range(40)]
    Path("t.csv").write_text("review,year,class\n" + "".join(rows))
    data = {"kind": "table", "path": "t.csv", "label": label, "text": ["review"], "context": 8}
    data["drop"] = ["class" if label == "year" else "year"]
    task = {"kind": "regression" if label == "year" else "classification"}
    model |= {"kind": "transformers", "pretrained": pretrained, "hidden": None}
    sh.recipe(data=data, task=task, model=model)


def amend(file, **fields):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | fields))


@pytest.fixture
def hub(sh, monkeypatch):
    """A function that puts a folder into the Hub's cache, as the newest commit of a repository."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    modules = str(Path("modules").absolute())
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)

    def publish(folder, repository, commit):
        home = Path("hub", f"models--{repository.replace('/', '--')}")
        shutil.copytree(folder, home / "snapshots" / (commit * 40))
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs/main").write_text(commit * 40)

    return publish


def test_a_head_that_a_known_model_brings_runs_only_if_asked(sh, hub):
    folder = published("bert")
    Path(folder, "own.py").write_text(CODE.format(1))
    amend(f"{folder}/config.json", auto_map={"AutoModelForImageClassification": "own.Net"})
    amend(f"{folder}/config.json", _name_or_path=folder)
    reviews(sh, folder)
    assert "trust_remote_code = true" in sh("run", "r.toml", "--dry-run", status=2).err
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("home", ["a/b", "c/d"])
def test_remote_code_keeps_to_its_commit_and_goes_with_the_export(sh, hub, home):
    folder = published("bert")
    module = "own" if home == "a/b" else f"{home}--own"
    classes = {"AutoConfig": f"{module}.Config", TEXT_HEAD: f"{module}.Net"}
    amend(f"{folder}/config.json", model_type="own", auto_map=classes)
    for commit in "12":
        Path(folder, "own.py").write_text(CODE.format(commit))
        for repository in {"a/b", home}:
            hub(folder, repository, commit)
        reviews(sh, "a/b", trust_remote_code=True)
        sh("run", "r.toml", "--resume", "--stop-at", commit)
    sh("export", "runs/r", "--format", "transformers", "--out", "out")
    assert set(Path("ran").read_text()) == {"1"}
    assert Path("out/own.py").read_text() == CODE.format(1)


def test_an_image_processor_is_neither_guessed_nor_asked_about(sh, hub, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("It asked."))
    folder = published("vit")
    processor = Path(folder, "preprocessor_config.json")
    amend(processor, image_processor_type="Own", auto_map={"AutoImageProcessor": "own.Own"})
    with pytest.raises(trainer.InputError, match="trust_remote_code = true"):
        Transformers.recipe_defaults({"pretrained": folder})
    processor.unlink()
    with pytest.raises(trainer.InputError, match=r"model\.mean"):
        Transformers.recipe_defaults({"pretrained": folder})
    hub(folder, "a/b", "1")
    with pytest.raises(trainer.InputError, match=r"preprocessor_config\.json.*offline"):
        Transformers.recipe_defaults({"pretrained": "a/b"})


@pytest.mark.slow
def test_only_a_models_files_are_asked_for(sh):
    """For one that has only .bin files, the library would start a conversion service."""
    folder = Path(published("bert"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            self.send_response(200 if file.is_file() else 404)
            self.content = file.read_bytes() if file.is_file() else b""
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
            if not self.content:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)

    code = """
import transformers.modeling_utils
from trainer.core.kits.pytorch.transformers import Transformers
transformers.modeling_utils.auto_conversion = lambda *given, **named: print("converting")
given = {"pretrained": "a/b", "revision": "1" * 40}
given["architecture"] = Transformers.recipe_defaults(given)["model.architecture"]
print(len(Transformers.pretrained_weights(given)) > 10)
"""
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(Path("home").absolute()),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "DISABLE_SAFETENSORS_CONVERSION": "0",
            "no_proxy": "127.0.0.1",
        }
        said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings)
        server.shutdown()
    assert said.split() == [b"True"]


@pytest.mark.slow
def test_a_bfloat16_regressor_keeps_its_labels_apart(sh, monkeypatch):
    reviews(sh, published("bert"), "year", param_dtype="bfloat16")
    sh("run", "r.toml", "--set", "run.steps=60")
    sh("export", "runs/r", "--format", "transformers", "--out", "out")
    theirs = [each["score"] for each in transformers.pipeline("text-classification", "out")(TEXTS)]
    ours = trainer.load("runs/r").predict({"review": TEXTS})["prediction"]
    assert np.ptp(ours) > 3
    assert_allclose(theirs, ours, rtol=0, atol=0.1)
    monkeypatch.setattr(torch.nn.Module, "float", lambda module: module)
    ended = sh("export", "runs/r", "--format", "transformers", "--out", "rounded", status=1)
    assert "differs from the model" in ended.err
    assert not Path("rounded").exists()


@pytest.mark.slow
def test_pictures_that_a_pipeline_would_read_otherwise_are_refused(sh):
    for number in range(8):
        Path("pets", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (250, 9 * number, 0)).save(
            f"pets/{'ab'[number % 2]}/{number}.png"
        )
    np.savez("p.npz", x=np.arange(8 * 256, dtype="u1").reshape(8, 16, 16), y=np.arange(8) % 2)
    model = {"kind": "transformers", "pretrained": published("vit"), "hidden": None}
    sh("run", sh.recipe(model=model, data={"path": "p.npz"}), "--dir", "arrays", "--stop-at", 0)
    assert (
        sh.json("export", "arrays", "--format", "transformers", "--out", "a")["difference"] < 1e-5
    )
    data = {"kind": "images", "path": "pets", "channels": 1}
    sh("run", sh.recipe(model=model, data=data), "--stop-at", 0)
    ended = sh("export", "runs/r", "--format", "transformers", "--out", "b", status=2)
    assert "in another way than the run" in ended.err
