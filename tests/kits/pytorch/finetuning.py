"""A transformers model fine-tuned by a plain PyTorch loop, and by trainer, on the same batches."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

import trainer
from trainer.core.tools.commands.export import export_run

STEPS = 10
ROWS = 4
TEXTS = ["a fine, moving film", "dull", "I would not see it again for money", "good fun"]


def compare(pretrained: str, folder: Path, rate: float = 1e-3) -> dict[str, float]:
    """The largest differences. Each batch is the whole data, and dropout is off."""
    config = transformers.AutoConfig.from_pretrained(pretrained)
    is_text = hasattr(config, "vocab_size")
    auto = "AutoModelForSequenceClassification" if is_text else "AutoModelForImageClassification"
    calm = {k: 0.0 for k, v in config.to_dict().items() if "drop" in k and isinstance(v, float)}
    torch.manual_seed(0)
    module = getattr(transformers, auto).from_pretrained(
        pretrained, num_labels=2, ignore_mismatched_sizes=True, **calm
    )
    start = folder / "start"  # So that both begin with the same head.
    module.save_pretrained(start)
    data, inputs = (_texts if is_text else _images)(pretrained, folder, start)
    recipe = {
        "run": {"steps": STEPS, "batch_size": ROWS},
        "data": data | {"holdout": 0},
        "model": {"kind": "transformers", "pretrained": str(start)},
        "task": {"kind": "classification"},
        "optimizer": {"kind": "sgd", "learning_rate": rate},
        "log": {"every": 1},
    }
    trainer.run(recipe, dir=folder / "whole")
    trainer.run(recipe, dir=folder / "parts", set={"run.steps": 4})
    trainer.resume(folder / "parts", set={"run.steps": STEPS})
    ours, resumed = (_weights(folder / name) for name in ("whole", "parts"))

    losses = []
    optimizer = torch.optim.SGD(module.train().parameters(), rate)
    for _ in range(STEPS):
        loss = module(**inputs, labels=torch.tensor([0, 0, 1, 1])).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    lines = (folder / "whole/metrics.jsonl").read_text().splitlines()
    logged = [r["train/loss"] for r in map(json.loads, lines) if "train/loss" in r]
    statistics = [
        np.abs(ours[name.replace(".", "/")] - array.numpy()).max() / max(array.abs().max(), 1)
        for name, array in module.named_buffers()
    ]

    export_run(folder / "whole", folder / "export", form="transformers")
    exported = getattr(transformers, auto).from_pretrained(folder / "export")
    trained = trainer.load(folder / "whole")
    given = _arrays(inputs) if is_text else {"x": _bytes(trained, data["path"])}
    logits = trained.model(**given)
    return {
        "logits": float(np.abs(exported(**inputs).logits.detach().numpy() - logits).max()),
        "losses": float(np.abs(np.subtract(logged, losses)).max()),
        "statistics": float(max(statistics, default=0)),
        "resumed": float(max(np.abs(ours[name] - resumed[name]).max() for name in ours)),
    }


def _weights(run: Path) -> dict[str, np.ndarray]:
    export_run(run, run.with_suffix(".safetensors"))
    return load_file(run.with_suffix(".safetensors"))


def _texts(pretrained: str, folder: Path, start: Path) -> tuple[dict, dict]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    tokenizer.save_pretrained(start)
    rows = [f'"{text}","{TEXTS[n - 1]}",{"ab"[n // 2]}\n' for n, text in enumerate(TEXTS)]
    (folder / "t.csv").write_text("first,second,y\n" + "".join(rows))
    data = {"path": str(folder / "t.csv"), "label": "y", "text": ["first", "second"], "context": 24}
    pairs = TEXTS, [TEXTS[n - 1] for n in range(ROWS)]
    settings = {"padding": "max_length", "truncation": True, "max_length": 24}
    return data, dict(tokenizer(*pairs, **settings, return_tensors="pt"))


def _arrays(inputs: dict) -> dict:
    ids = inputs["input_ids"].numpy()
    types = inputs.get("token_type_ids", torch.zeros(ids.shape, dtype=torch.int64)).numpy()
    words = np.where(inputs["attention_mask"].numpy()[:, None], np.stack([ids, types], 1), -1)
    return {"x": np.zeros((ROWS, 0)), "words": words.astype(np.int32)}


def _images(pretrained: str, folder: Path, start: Path) -> tuple[dict, dict]:
    from PIL import Image
    from sklearn.datasets import load_sample_images

    processor = transformers.AutoImageProcessor.from_pretrained(pretrained, backend="pil")
    processor.save_pretrained(start)
    photos = load_sample_images().images
    images = [Image.fromarray(photos[n // 2][:, n % 2 * 300 :]) for n in range(ROWS)]
    for number, image in enumerate(images):
        (folder / f"images/{number // 2}").mkdir(parents=True, exist_ok=True)
        image.save(folder / f"images/{number // 2}/{number}.png")
    return {"path": str(folder / "images")}, dict(processor(images, return_tensors="pt"))


def _bytes(trained: object, path: str) -> np.ndarray:
    return next(iter(trained._predictor.read(path).parts))[1]["x"]


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1], Path.cwd(), float(sys.argv[2]))))
