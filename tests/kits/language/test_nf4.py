"""A base of 4 bits: against bitsandbytes and PEFT, and against the same values in float32."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import trainer
from trainer.core.engine.loop.saving import DeferringSaver
from trainer.core.engine.parameters import nf4
from trainer.core.kits.language.data.tokenizer import Characters
from trainer.core.kits.language.models import llama_format

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LETTERS = "\nabcdefghijklmnopqrs"
LORA = {"match": "attention/(query|value)|down", "rank": 2, "alpha": 6}
CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIG |= {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 20, "attention_bias": True}
CONFIG |= {"max_position_embeddings": 32, "tie_word_embeddings": True}
SHAPES = {"embed": (20, 64), "gate": (128, 64), "up_": (128, 64), "down": (64, 128)}


def write_base(folder, change=lambda matrix: matrix):
    random = np.random.default_rng(0)
    weights = {}
    for name in llama_format._names(llama_format._form_of(CONFIG)).values():
        is_vector = "norm" in name or "bias" in name
        shape = next((s for part, s in SHAPES.items() if part in name), (64,) * (2 - is_vector))
        array = random.normal(float("norm" in name), 0.1, shape).astype("f")
        weights[name] = change(array) if name.endswith("proj.weight") else array
    Path(folder).mkdir()
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    Path(folder, "tokenizer.json").write_text(Characters(LETTERS).definition)


def nearest_quantiles(matrix):
    """The paper's definition, with its levels from the normal distribution."""
    from scipy.stats import norm

    edge = 1 - (1 / 30 + 1 / 32) / 2
    levels = np.append(-norm.ppf(np.linspace(edge, 0.5, 8)), norm.ppf(np.linspace(edge, 0.5, 9)))
    levels /= levels.max()
    blocks = matrix.reshape(-1, 64)
    largest = np.abs(blocks).max(1, keepdims=True)
    nearest = np.abs(blocks[..., None] - largest[..., None] * levels).argmin(-1)
    return (levels[nearest] * largest).reshape(matrix.shape).astype("f")


def recipe(sh, model=(), **tables):
    write_base("base")
    Path("text.txt").write_text(LETTERS * 20)
    model = {
        "kind": "llama",
        "hidden": None,
        "pretrained": "base",
        "quantize": "nf4",
        **dict(model),
    }
    usual = {"data": {"kind": "text", "path": "text.txt", "context": 8, "holdout": 0}, "task": None}
    usual |= {"run": {"steps": 4, "batch_size": 4}, "log": {"every": 1}, "lora": LORA}
    return sh.recipe(model=model, **usual | tables)


def losses(sh, run):
    return [record["train/loss"] for record in sh.history(run) if "train/loss" in record]


def in_float32(sh):
    """Trains the recipe on a base that has the 4-bit values in float32."""
    write_base("whole", nearest_quantiles)
    text = Path("r.toml").read_text().replace('quantize = "nf4"', "").replace('"base"', '"whole"')
    Path("whole.toml").write_text(text)
    sh("run", "whole.toml")
    return losses(sh, "runs/whole")


@pytest.mark.parametrize("axis", [0, 1])
def test_each_weight_goes_to_the_nearest_quantile(axis):
    matrix = np.random.default_rng(0).normal(size=(3, 128)).astype("f")
    matrix[1, :64] = 0
    found = nf4.rounded(np.moveaxis(matrix, 1, axis), axis)
    assert_allclose(np.moveaxis(found, axis, 1), nearest_quantiles(matrix), atol=1e-6)
    assert nf4.pack(matrix, 1).nbytes == matrix.size * 4.5 / 8


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, {"remat": True, "scan": True}])
def test_it_trains_resumes_generates_and_exports_as_its_values_in_float32_do(sh, model):
    sh("run", recipe(sh, model), "--stop-at", 2)
    sh("resume", "runs/r")
    assert_allclose(in_float32(sh), losses(sh, "runs/r"), rtol=1e-4)
    assert sh.json("count-params", "runs/r") == sh.json("count-params", "runs/whole")
    stored = json.loads(Path("runs/r/checkpoints/4/checkpoint.json").read_text())["arrays"]
    assert stored["model/blocks/1/mlp/down/kernel"] == {"shape": [72, 64], "dtype": "uint8"}
    said = [trainer.load(f"runs/{name}").generate(["ab", "q"], 9) for name in ("r", "whole")]
    assert said[0] == said[1]
    for name in ("r", "whole"):
        sh("export", f"runs/{name}", "--out", f"{name}-merged", "--format", "transformers")
    ours, theirs = (load_file(f"{name}-merged/model.safetensors") for name in ("r", "whole"))
    for name, array in theirs.items():
        assert_allclose(ours[name], array, atol=1e-3)
    sh("export", "runs/r", "--out", "adapter", "--format", "peft", "--blend", 0.5)
    assert not Path("adapter/base").exists()
    sh("export", "runs/r", "--out", "w.safetensors")
    scoring = "eval", "runs/r", "--data", "text.txt"
    again = sh.json(*scoring, "--weights", "w.safetensors")["loss"]
    assert sh.json(*scoring)["loss"] == pytest.approx(again, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_the_reference_is_the_quantized_base(sh, kind):
    records = [{"prompt": c, "chosen": "ab", "rejected": "c"} for c in "defg"]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("r.py").write_text("def f(prompts, completions): return [ord(c[0]) for c in completions]")
    task = {"kind": kind, "beta": 0.1}
    data = {"kind": "chat", "path": "p.jsonl", "template": False, "holdout": 0, "context": 8}
    if kind == "grpo":
        task |= {"reward": "r.py:f", "tokens": 3, "generations": 4}
        data |= {"kind": "prompts", "context": None}
    sh("run", recipe(sh, data=data, task=task))
    assert_allclose(in_float32(sh), losses(sh, "runs/r"), atol=1e-4)
    assert losses(sh, "runs/r")[-1] != losses(sh, "runs/r")[0]


@pytest.mark.slow
def test_a_transformers_model_trains_as_its_values_in_float32_do(sh):
    pytest.importorskip("transformers")
    model = {"kind": "transformers", "remat": True}
    sh("run", recipe(sh, model, lora=LORA | {"match": "q_proj|down_proj"}))
    assert_allclose(in_float32(sh), losses(sh, "runs/r"), rtol=1e-4)
    stored = json.loads(Path("runs/r/checkpoints/4/checkpoint.json").read_text())["arrays"]
    assert stored["model/model/layers/1/mlp/down_proj/weight"] == {
        "shape": [64, 72],
        "dtype": "uint8",
    }


@pytest.mark.slow
def test_a_mesh_splits_the_packed_weights_and_gives_the_same_losses(sh):
    sh("run", recipe(sh))
    keys = ["--set=devices.mesh={data=2,model=2}", "--set=devices.sharding=fsdp", "--json"]
    command = [sys.executable, "-m", "trainer", "run", "r.toml", "--dir", "mesh", *keys]
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run(command, env=settings, check=True)
    assert_allclose(losses(sh, "mesh"), losses(sh, "runs/r"), rtol=1e-4)
    split = json.loads(subprocess.check_output([*command, "--dry-run"], env=settings))
    whole = sh.json("run", "r.toml", "--dry-run")
    assert split["memory"]["weights"] < 0.3 * whole["memory"]["weights"]


@pytest.mark.slow
def test_what_would_train_or_round_the_packed_weights_again_is_refused(sh):
    sh("run", recipe(sh), "--stop-at", 0)
    fork = "resume", "runs/r", "--dir", "f"
    assert "round away" in sh(*fork, "--set=lora.rank=3", status=2).err
    assert "cannot change how" in sh(*fork, "--set=lora.train=up", status=2).err
    start = "run", "r.toml", "--dir", "f", "--set=warm_start.path=runs/r"
    assert "round away" in sh(*start, "--set=lora.rank=3", status=2).err
    sh(*start, "--stop-at", 0)
    assert sh.json("diff", "f", "runs/r")["max"] == 0
    Path("r.toml").write_text(Path("r.toml").read_text().partition("[lora]")[0])
    assert "Add [lora]" in sh("run", "r.toml", "--dir", "g", status=2).err


@pytest.mark.parity
def test_the_weights_equal_bitsandbytes_and_the_first_losses_pefts(sh, online):
    needed = "bitsandbytes", "peft", "torch", "transformers"
    bitsandbytes, peft, torch, transformers = map(pytest.importorskip, needed)

    Path("text.txt").write_text(transformers.PreTrainedModel.from_pretrained.__doc__)
    ids = transformers.AutoTokenizer.from_pretrained(SMOL).encode(Path("text.txt").read_text())
    np.save("ids.npy", np.array(ids[:161], np.uint16))
    data = {"kind": "tokens", "path": "ids.npy", "context": 32, "holdout": 0, "shuffle": False}
    sh.recipe(
        run={"steps": 5, "batch_size": 1},
        data=data,
        model={"kind": "llama", "hidden": None, "pretrained": SMOL, "quantize": "nf4"},
        lora={"match": "attention/|mlp/"},
        task=None,
        optimizer={"kind": "adam", "learning_rate": 1e-3},
        log={"every": 1},
    )
    sh("run", "r.toml")
    sh("export", "runs/r", "--step", 0, "--format", "peft", "--out", "first")
    ours = sh.weights("runs/r")

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )
    arguments = trainer.load("runs/r").recipe["model"]
    names, _ = llama_format.transformers_layers(arguments)
    for name, theirs in names.items():
        weight = base.get_submodule(theirs).weight
        values = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        assert_array_equal(ours[f"{name}/kernel"].T, values)

    model = peft.PeftModel.from_pretrained(
        base, "first", is_trainable=True, torch_device="cpu"
    ).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)
    expected = []
    for start in range(0, 160, 32):
        row = torch.tensor([ids[start : start + 33]])
        loss = model(row, labels=row).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    print(len(names), "matrices are equal.", expected, losses(sh, "runs/r"))
    assert_allclose(losses(sh, "runs/r"), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("under_vmap", [False, True])
def test_eight_fused_trials_are_eight_runs_on_one_base(sh, monkeypatch, gpu_programs, under_vmap):
    if under_vmap:
        gpu_programs()
    places = set()
    saves = itertools.count()
    write = DeferringSaver.write

    def noting(saver, state):
        places.add(state.buffers["blocks/0/mlp/up/kernel"].unsafe_buffer_pointer())
        write(saver, state)
        if state.step == 2 and next(saves) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(DeferringSaver, "write", noting)
    grid = "sweep", recipe(sh), "optimizer.learning_rate=0.01,0.03", "lora.alpha=2,4", "--seeds", 2
    for status in (130, 0):  # It is stopped halfway, and goes on.
        places.clear()
        ended = sh(*grid, "--set=checkpoint.every=2", "--fuse", "--dir", "fused", status=status)
        assert "8 trials as one program" in ended.err
        assert len(places) == 1
    files = [path for path in Path("fused").glob("*/frozen/**/*") if path.is_file()]
    assert {path.stat().st_nlink for path in files} == {8}
    trials = sorted(path.parent for path in Path("fused").glob("*/recipe.toml"))
    assert len({str(losses(sh, trial)) for trial in trials}) == 8
    for trial in trials[-1:] if under_vmap else trials:
        sh("run", trial / "recipe.toml", "--dir", trial.name)
        assert_allclose(losses(sh, trial), losses(sh, trial.name), rtol=1e-4)


@pytest.mark.slow
def test_an_export_is_not_rounded_back_to_its_base(sh):
    sh("run", recipe(sh))
    sh("export", "runs/r", "--out", "w.safetensors")
    sh("export", "runs/r", "--out", "merged", "--format", "transformers")
    start = "run", "r.toml", "--dir", "f", "--stop-at", 0
    from_file = "--set=warm_start.path=w.safetensors"
    assert "round away" in sh(*start, "--set=model.pretrained=merged", status=2).err
    assert "round away" in sh(*start, from_file, "--set=lora.rank=3", status=2).err
    sh(*start, from_file)
    assert sh.json("diff", "f", "runs/r")["max"] == 0
    blend = sh.weights("runs/r", "--weights", "w.safetensors", "--blend", 0.5)
    for name, array in sh.weights("runs/r", "--blend", 0.5).items():
        assert_array_equal(blend[name], array)


@pytest.mark.slow
def test_an_average_is_not_rounded_back_to_its_base(sh):
    sh("run", recipe(sh))
    sh("run", "r.toml", "--dir", "other", "--set=run.seed=1")
    sh("average", "runs/r", "other", "--out", "mean.safetensors")
    sh("export", "runs/r", "--weights", "mean.safetensors", "--out", "again.safetensors")
    for name in ("mean", "again"):
        start = f"--set=warm_start.path={name}.safetensors"
        assert "round away" in sh("run", "r.toml", "--dir", "f", start, status=2).err


@pytest.mark.slow
def test_bfloat16_keeps_a_blend_and_an_average_of_small_changes(sh):
    name = "blocks/1/mlp/down/kernel"

    def kernel(*source):
        weights = {n: a.astype("f") for n, a in sh.weights(*source).items()}
        adapter = [weights.get(name.replace("kernel", part)) for part in ("lora_a", "lora_b")]
        return weights[name] + (0 if adapter[0] is None else 3 * adapter[0] @ adapter[1])

    def share(found, change):
        return np.sum((found - start) * change) / np.sum(change**2)

    model = {"quantize": None, "param_dtype": "bfloat16"}
    sh("run", recipe(sh, model, optimizer={"learning_rate": 1e-4}, lora=None))
    start = load_file("base/model.safetensors")["model.layers.1.mlp.down_proj.weight"].T
    start = start.astype("bfloat16").astype("f")
    assert_array_equal(kernel("runs/r", "--blend", 0), start)
    blend = kernel("runs/r", "--blend", 0.25)
    assert share(blend, kernel("runs/r") - start) == pytest.approx(0.25, abs=0.03)

    for seed in "01":
        keys = f"--set=run.seed={seed}", "--set=lora={match='down', rank=2, alpha=6}"
        sh("run", "r.toml", "--dir", seed, *keys)
    sh("average", "0", "1", "--out", "mean.safetensors")
    change = (kernel("0") + kernel("1")) / 2 - start
    assert share(kernel("0", "--weights", "mean.safetensors"), change) == pytest.approx(1, abs=0.1)
