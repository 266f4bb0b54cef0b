"""Fine-tuning transformers' encoders whole, with AdamW and their own dropout."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from benchmarks.harness import Bench, Row

RECIPE = """
run = {{ steps = 16, batch_size = {batch} }}
data = {{ holdout = 0, {data} }}
model = {{ kind = "transformers", pretrained = "{model}" }}
task = {{ kind = "classification" }}
optimizer = {{ kind = "adamw", learning_rate = 2e-5 }}
log = {{ every = 1 }}
"""


def minilm(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    rows = [f"{'some words to read ' * 20}{n},{n % 2}\n" for n in range(256)]
    (bench.folder / "texts.csv").write_text("text,y\n" + "".join(rows))
    data = 'path = "texts.csv", label = "y", text = ["text"], context = 64'
    yield from _compare(bench, "MiniLM", "sentence-transformers/all-MiniLM-L6-v2", data, 32)


def dinov2(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    images = np.random.default_rng(0).integers(256, size=(32, 224, 224, 3), dtype=np.uint8)
    np.savez(bench.folder / "images.npz", x=images, y=np.arange(32) % 2)
    yield from _compare(bench, "DINOv2-small", "facebook/dinov2-small", 'path = "images.npz"', 4)


def _compare(bench: Bench, name: str, model: str, data: str, batch: int) -> Iterator[Row]:
    (bench.folder / "encoder.toml").write_text(RECIPE.format(batch=batch, data=data, model=model))
    found = bench.medians(
        {
            "ours": lambda: bench.speed("encoder.toml"),
            "PyTorch, eager": lambda: bench.peer_figure("encoders.encoder_torch", model, batch),
            "transformers' Trainer": lambda: bench.peer_figure(
                "encoders.encoder_trainer", model, batch
            ),
        }
    )
    ours = found.pop("ours")
    for peer, theirs in found.items():
        yield f"{name}, batch {batch}", peer, ours, theirs, "steps/s"
