"""Published models beside transformers, PEFT and TRL: logits, ids, masks, losses and exports."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import trainer
from trainer.config.recipe import read_recipe
from trainer.core.engine.runs.launch import new_run

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("online")]

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The quality of mercy is not strained; it droppeth as the gentle rain from heaven."
FACTS = [("France", "Paris"), ("Japan", "Tokyo, or 東京"), ("Peru", "Lima"), ("Chad", "N'Djamena")]
TEXT = f"""
run = {{ steps = 20, batch_size = 2 }}
data = {{ kind = "text", context = 64, holdout = 0.005 }}
model = {{ kind = "gpt", pretrained = "{GPT2}" }}
optimizer = {{ kind = "adamw", learning_rate = 5e-5, clip_norm = 1.0 }}
"""
CHAT = f"""
run = {{ steps = 10, batch_size = 2 }}
model = {{ kind = "llama", pretrained = "{SMOL}" }}
lora = {{ match = "attention/", rank = 8, alpha = 16 }}
optimizer = {{ kind = "adamw", learning_rate = 3e-4, weight_decay = 0.0, clip_norm = 1.0 }}
log = {{ every = 1 }}
[data]
kind = "chat"
path = "d.jsonl"
context = 64
holdout = 0
shuffle = false
pack = false
"""
SAME_IN_TRL = {
    "per_device_train_batch_size": 2,
    "learning_rate": 3e-4,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "train_sampling_strategy": "sequential",
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "save_strategy": "no",
    "report_to": "none",
}


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    assert np.abs(np.subtract(ours, theirs)).max() < 1e-3  # False for NaN.


def assert_same_logits(model, place, kind=None):
    """The folder or the name is used as its documentation says, and computes in float64."""
    transformers = pytest.importorskip("transformers")
    inputs = transformers.AutoTokenizer.from_pretrained(place)(PROMPT, return_tensors="pt")
    theirs = (kind or transformers.AutoModelForCausalLM).from_pretrained(place, dtype="float32")
    theirs.generate(**inputs, max_new_tokens=1)
    assert_close(model(inputs.input_ids.numpy()), theirs.double()(**inputs).logits.detach().numpy())


def test_gpt2_learns_and_has_the_logits_of_transformers_before_and_after(user, real_data):
    Path("r.toml").write_text(TEXT)
    user("run", "r.toml", f"--set=data.path={real_data('tinyshakespeare.txt')}", "--stop-at", 0)
    assert trainer.count_params("runs/r").total == 81_912_576
    assert_same_logits(trainer.load("runs/r").model, GPT2)
    before = user.json("eval", "runs/r")["loss"]
    assert user.json("resume", "runs/r")["metrics"]["eval/loss"] < before - 0.3
    user("export", "runs/r", "--out", "out", "--format", "transformers")
    assert_same_logits(trainer.load("runs/r", step="latest").model, "out")


def trained_beside_trl(user, method, steps, records, *keys):
    """Both start from the same adapter, and must have the same losses. Returns TRL's trainer."""
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    Path("r.toml").write_text(CHAT)
    Path("d.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    user("run", "r.toml", "--stop-at", 0, f"--set=run.steps={steps}", *keys)
    user("export", "runs/r", "--format", "peft", "--out", "start")
    user("resume", "runs/r")
    load = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained
    theirs = getattr(trl, f"{method}Trainer")(
        peft.PeftModel.from_pretrained(
            load(SMOL, dtype="float32"), "start", is_trainable=True, torch_device="cpu"
        ),
        args=getattr(trl, f"{method}Config")("trl", max_steps=steps, **SAME_IN_TRL),
        train_dataset=datasets.Dataset.from_list(records),
    )
    theirs.train()
    losses = [entry["loss"] for entry in theirs.state.log_history if "loss" in entry]
    assert_close([r["train/loss"] for r in user.history("runs/r") if "train/loss" in r], losses)
    assert losses[-2] < losses[0] - 0.01  # The same batch, so equal losses show equal updates.
    return theirs


def questions(answer, **more):
    return [
        {
            "prompt": [{"role": "user", "content": f"What is the capital of {country}?"}],
            answer: [{"role": "assistant", "content": f"Arr, it be {city}!"}],
            **more,
        }
        for country, city in FACTS
    ]


def test_lora_has_the_ids_masks_and_losses_of_trl_and_its_exports_load(user):
    theirs = trained_beside_trl(user, "SFT", 10, questions("completion"))
    batch = theirs.data_collator(list(theirs.train_dataset))
    tokens = (batch["input_ids"] * batch["attention_mask"])[:, 1:]
    rows = new_run(read_recipe(Path("r.toml")))[0].data.train[np.arange(len(FACTS))]
    padding = [(0, 0), (0, 64 - tokens.shape[1])]
    assert_array_equal(rows["y"], np.pad(tokens, padding))
    assert_array_equal(rows["weight"], np.pad(batch["labels"][:, 1:] != -100, padding))

    assert_same_logits(trainer.load("runs/r", step=0).model, SMOL)
    trained = trainer.load("runs/r", step=10).model
    adapted = pytest.importorskip("peft").AutoPeftModelForCausalLM
    for form, kind in ("peft", adapted), ("transformers", None):
        user("export", "runs/r", "--format", form, "--out", form)
        assert_same_logits(trained, form, kind)
        tokenizer = type(theirs.processing_class).from_pretrained(form)
        assert tokenizer.eos_token == theirs.processing_class.eos_token


def test_dpo_has_the_losses_of_trl(user):
    pairs = questions("chosen", rejected=[{"role": "assistant", "content": "I do not know."}])
    trained_beside_trl(user, "DPO", 4, pairs, "--set=task.kind=dpo")
