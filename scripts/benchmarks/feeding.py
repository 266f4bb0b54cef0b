"""The works that measure reading data: JPEG files, and a stream."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from benchmarks.harness import HERE, Bench, Row

JPEGS = f"""
run = {{ steps = 64, batch_size = 64 }}
data = {{ kind = "images", path = "jpegs", size = [128, 128], holdout = 0 }}
model = {{ kind = '{HERE}/plugins.py:Glance' }}
log = {{ every = 1 }}
"""
STREAM = f"""
data = {{ kind = "stream", source = {{ kind = '{HERE}/plugins.py:noise' }} }}
model = {{ kind = "mlp", hidden = [] }}
"""


def jpegs(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Files of 500 x 375, as in ImageNet. Each side counts with its better number of workers."""
    from PIL import Image

    random = np.random.default_rng(0)
    for number in range(1024):
        (place := bench.folder / f"jpegs/{number % 2}").mkdir(parents=True, exist_ok=True)
        blots = Image.fromarray(random.integers(0, 256, (47, 62, 3), np.uint8))
        blots.resize((500, 375), Image.Resampling.BICUBIC).save(place / f"{number}.jpg", quality=90)
    (bench.folder / "jpegs.toml").write_text(JPEGS)

    def ours(workers: int) -> float:
        return 64 * bench.speed("jpegs.toml", f"data.workers={workers}")

    counts = 0, machine["cores"]
    found = bench.medians(
        {f"ours/{n}": partial(ours, n) for n in counts}
        | {f"torch/{n}": partial(bench.peer_figure, "files.jpegs_torch", n) for n in counts}
    )
    best = [max(found[f"{name}/{n}"] for n in counts) for name in ("ours", "torch")]
    yield "Feeding JPEGs at 128 x 128", "PyTorch's DataLoader", *best, "images/s"


def stream(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    (bench.folder / "stream.toml").write_text(STREAM)

    def peak(steps: int) -> float:
        return bench.run("stream.toml", f"run.steps={steps}")[0].peak / 1e6

    peak(1)
    found = bench.medians({"short": partial(peak, 2000), "long": partial(peak, 20_000)})
    yield "Memory over 5 GB of a stream", "a tenth of it", found["long"], found["short"], "MB"
