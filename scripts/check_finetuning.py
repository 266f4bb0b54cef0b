"""From `init` to a `pipeline`, beside a linear model on frozen features. It needs the torch extra.

python scripts/check_finetuning.py TRAIN TEST [LABEL]

TRAIN and TEST are folders of images, or CSV files with one column of text and the column LABEL.
"""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from trainer.core.kits.pytorch.draft import PICTURES_MODEL, TEXT_MODEL

train, test, *label = sys.argv[1:]


def examples(place: str) -> tuple[list, list[str]]:
    if not label:
        paths = sorted(Path(place).glob("*/*"))
        return [Image.open(path).convert("RGB") for path in paths], [p.parent.name for p in paths]
    rows = list(csv.DictReader(Path(place).read_text().splitlines()))
    labels = [row.pop(label[0]) for row in rows]
    return [next(iter(row.values())) for row in rows], labels


@torch.no_grad()
def features(inputs: list, export: str) -> np.ndarray:
    """The mean over the tokens, and the first token, of inputs prepared as in training."""
    body = transformers.AutoModel.from_pretrained(TEXT_MODEL if label else PICTURES_MODEL)
    prepare = transformers.AutoTokenizer if label else transformers.AutoImageProcessor
    prepare = prepare.from_pretrained(export)
    settings = {"padding": True, "truncation": True} if label else {}
    found = []
    for start in range(0, len(inputs), 64):
        batch = prepare(inputs[start : start + 64], return_tensors="pt", **settings)
        hidden = body(**batch).last_hidden_state
        mask = batch.get("attention_mask", torch.ones(hidden.shape[:2]))[..., None]
        found.append(torch.cat([(hidden * mask).sum(1) / mask.sum(1), hidden[:, 0]], 1))
    return torch.cat(found).numpy()


with tempfile.TemporaryDirectory() as folder:
    asked = ["--label", *label, "--set", f"model.pretrained={TEXT_MODEL}"] if label else []
    began = time.monotonic()
    for words in (
        ["init", train, "--out", f"{folder}/r.toml", *asked],
        ["run", f"{folder}/r.toml", "--dir", f"{folder}/run"],
        ["export", f"{folder}/run", "--format", "transformers", "--out", f"{folder}/model"],
    ):
        subprocess.run([sys.executable, "-m", "trainer", *words], check=True)
    print(f"The three commands took {time.monotonic() - began:.0f} s.")
    inputs, truth = examples(test)
    kind = "text-classification" if label else "image-classification"
    answers = transformers.pipeline(kind, f"{folder}/model")(inputs, batch_size=64, top_k=1)
    print(f"pipeline: {np.mean(np.equal([each[0]['label'] for each in answers], truth)):.4f}")
    known, labels = examples(train)
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=500))
    linear.fit(features(known, f"{folder}/model"), labels)
    print(f"linear: {linear.score(features(inputs, f'{folder}/model'), truth):.4f}")
