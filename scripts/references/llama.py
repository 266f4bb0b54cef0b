"""The other side of check_llama.py, which needs PyTorch: `llama.py WHAT MODEL FOLDER`."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

TRAINING = {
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


def load(model: str | Path, adapter: Path | None = None) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else base


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def training(model: str, folder: Path) -> dict[str, Any]:
    import datasets
    import trl

    def trained(kind: Any, config: Any, name: str, data: str) -> tuple[Any, list[float]]:
        examples = datasets.Dataset.from_list(lines(folder / data))
        runner = kind(load(model, folder / f"{name}-start"), args=config, train_dataset=examples)
        runner.train()
        return runner, [entry["loss"] for entry in runner.state.log_history if "loss" in entry]

    out = str(folder / "trl")
    sft, losses = trained(
        trl.SFTTrainer, trl.SFTConfig(out, max_steps=10, **TRAINING), "sft", "chats.jsonl"
    )
    _, preferring = trained(
        trl.DPOTrainer, trl.DPOConfig(out, max_steps=4, **TRAINING), "dpo", "pairs.jsonl"
    )
    batch = sft.data_collator(list(sft.train_dataset))
    tokens = batch["input_ids"] * batch["attention_mask"]
    logits = load(model).double()(tokens[:1, :40]).logits.detach()
    masks = batch["labels"] != -100
    return {
        "tokens": tokens,
        "masks": masks,
        "logits": logits,
        "losses": losses,
        "preferring": preferring,
    }


def exports(model: str, folder: Path) -> dict[str, Any]:
    """Each is used as its own documentation says, with all that its tokenizer returns."""
    first, found = lines(folder / "chats.jsonl")[0], {"version": transformers.__version__}
    for form, kind in (
        ("peft", peft.AutoPeftModelForCausalLM),
        ("transformers", transformers.AutoModelForCausalLM),
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / form)
        loaded = kind.from_pretrained(folder / form, dtype=torch.float32)
        talk = first["prompt"] + first["completion"]
        inputs = tokenizer.apply_chat_template(talk, return_dict=True, return_tensors="pt")
        assert tokenizer.eos_token == transformers.AutoTokenizer.from_pretrained(model).eos_token
        loaded.generate(**inputs, max_new_tokens=1)
        found[form] = loaded(**inputs).logits[:, :40].detach()
    return found


if __name__ == "__main__":
    what, name, place = sys.argv[1:]
    np.savez(Path(place, "reference.npz"), **globals()[what](name, Path(place)))
