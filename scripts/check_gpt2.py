"""Check a pretrained GPT-2 against `transformers`: count, logits, a short fine-tune, the export.

    python scripts/check_gpt2.py TEXT_FILE [--reference PYTHON]

The reference computes in float64. Its Python needs torch and transformers.
By default it is this one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import trainer

PROMPT = "The quality of mercy is not strained; it droppeth as the gentle rain from heaven."
RECIPE = """
run = {{ steps = 20, batch_size = 2 }}
data = {{ kind = "text", path = '{text}', context = 64, holdout = 0.005 }}
model = {{ kind = "gpt", pretrained = "{model}" }}
optimizer = {{ kind = "adamw", learning_rate = 5e-5, clip_norm = 1.0 }}
"""
REFERENCE = """
import sys, numpy, transformers
model, prompt, out = sys.argv[1:]
ids = transformers.AutoTokenizer.from_pretrained(model)(prompt, return_tensors="pt").input_ids
logits = transformers.AutoModelForCausalLM.from_pretrained(model).double()(ids).logits
numpy.savez(out, ids=ids.numpy(), logits=logits.detach().numpy())
"""


def command(*words: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "trainer", *map(str, words)], text=True)


def largest_difference(run: Path, model: object, python: str) -> float:
    out = run.parent / "reference.npz"
    subprocess.run([python, "-c", REFERENCE, str(model), PROMPT, out], check=True)
    theirs = np.load(out)
    return float(np.abs(trainer.load(run).model(theirs["ids"]) - theirs["logits"]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--reference", default=sys.executable, metavar="PYTHON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        recipe, run, export = (Path(scratch, name) for name in ("recipe.toml", "run", "export"))
        recipe.write_text(RECIPE.format(text=options.text.resolve(), model=options.model))
        print(f"Parameters: {trainer.count_params(recipe).total:,}")
        command("run", recipe, "--dir", run, "--stop-at", 0)
        before = json.loads(command("eval", run, "--json"))["loss"]
        pretrained = largest_difference(run, options.model, options.reference)
        after = json.loads(command("resume", run, "--json"))["metrics"]["eval/loss"]
        command("export", run, "--out", export, "--format", "transformers")
        exported = largest_difference(run, export, options.reference)
        print(command("sample", run, "--prompt", "ROMEO:", "--tokens", 30, "--top-k", 40))
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
    print(f"Largest difference in logits: {pretrained:.1e} pretrained, {exported:.1e} exported")
    sys.exit(0 if after < before and max(pretrained, exported) < 1e-3 else "Failed.")


if __name__ == "__main__":
    main()
