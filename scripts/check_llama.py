"""Check a pretrained Llama-family model against transformers, PEFT and TRL.

    python scripts/check_llama.py [--model NAME] [--reference PYTHON] [--older PYTHON]

It compares logits, token ids, loss masks, ten LoRA losses, DPO's losses and both exports. The
reference Python needs torch, transformers, peft and trl; the older one, transformers 4 and peft.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import trainer
from trainer.config.recipe import read_recipe
from trainer.core.engine.runs.launch import new_run

FACTS = [("France", "Paris"), ("Japan", "Tokyo, or 東京"), ("Peru", "Lima"), ("Chad", "N'Djamena")]
RECIPE = """
run = {{ steps = 10, batch_size = 2 }}
model = {{ kind = "llama", pretrained = "{model}" }}
lora = {{ match = "attention/", rank = 8, alpha = 16 }}
optimizer = {{ kind = "adamw", learning_rate = 3e-4, weight_decay = 0.0, clip_norm = 1.0 }}
log = {{ every = 1 }}
[data]
kind = "chat"
path = "chats.jsonl"
context = 64
holdout = 0
shuffle = false
pack = false
"""


def command(*words: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "trainer", *map(str, words)], check=True, stdout=sys.stderr
    )


def write_data(folder: Path) -> None:
    def turn(role: str, content: str) -> list[dict[str, str]]:
        return [{"role": role, "content": content}]

    asked = [turn("user", f"What is the capital of {country}?") for country, _ in FACTS]
    right = [turn("assistant", f"Arr, it be {city}!") for _, city in FACTS]
    lines = {
        "chats": [{"prompt": p, "completion": c} for p, c in zip(asked, right, strict=True)],
        "pairs": [
            {"prompt": p, "chosen": c, "rejected": turn("assistant", "I do not know.")}
            for p, c in zip(asked, right, strict=True)
        ],
    }
    for name, records in lines.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))


def train(folder: Path, name: str, *keys: str) -> list[float]:
    """The losses of a run, whose adapter is exported before and after."""
    run = folder / name
    command("run", folder / "r.toml", "--dir", run, "--stop-at", 0, *(f"--set={k}" for k in keys))
    command("export", run, "--format", "peft", "--out", folder / f"{name}-start")
    return [record["train/loss"] for record in trainer.resume(run).history]


def reference(python: str, what: str, model: str, folder: Path) -> dict[str, Any]:
    script = Path(__file__).with_name("references") / "llama.py"
    subprocess.run([python, script, what, model, folder], check=True, stdout=sys.stderr)
    return dict(np.load(folder / "reference.npz"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reference", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--older", metavar="PYTHON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(folder)
        (folder / "r.toml").write_text(RECIPE.format(model=options.model))
        rows = new_run(read_recipe(folder / "r.toml"))[0].data.train[np.arange(len(FACTS))]
        losses = train(folder, "sft")
        preferring = train(
            folder, "dpo", "task.kind=dpo", f"data.path={folder}/pairs.jsonl", "run.steps=4"
        )
        for form in ("peft", "transformers"):
            command("export", folder / "sft", "--format", form, "--out", folder / form)
        theirs = reference(options.reference, "training", options.model, folder)
        tokens = theirs["tokens"][:1, :40]
        before, after = (trainer.load(folder / "sft", step=s).model(tokens) for s in (0, 10))
        length = theirs["tokens"].shape[1] - 1
        gaps = {
            "pretrained logits": (np.abs(before - theirs["logits"]).max(), 1e-3),
            "token ids": ((rows["y"][:, :length] != theirs["tokens"][:, 1:]).sum(), 0),
            "loss masks": ((rows["weight"][:, :length] != theirs["masks"][:, 1:]).sum(), 0),
            "ten LoRA losses": (np.abs(losses - theirs["losses"]).max(), 1e-3),
            "four DPO losses": (np.abs(preferring - theirs["preferring"]).max(), 1e-3),
        }
        for python in filter(None, (options.reference, options.older)):
            loaded = reference(python, "exports", options.model, folder)
            for form in ("peft", "transformers"):
                gaps[f"the {form} export in transformers {loaded['version']}"] = (
                    np.abs(after - loaded[form]).max(),
                    1e-3,
                )
    print(
        f"LoRA's loss went from {losses[0]:.4f} to {losses[-1]:.4f}, and DPO's to "
        f"{preferring[-1]:.4f}."
    )
    for name, (gap, _) in gaps.items():
        print(f"Largest difference in {name}: {gap:.2g}")
    sys.exit(any(gap > limit for gap, limit in gaps.values()))


if __name__ == "__main__":
    main()
