"""Measure what the shipped recipes learn, over several seeds. It needs scikit-learn and matplotlib.

    python scripts/check_recipes.py MNIST.npz FOLDER [RECIPE]...

MNIST.npz has the arrays x, of bytes, and y. The runs go in FOLDER, and are not trained twice.
"""

import argparse
import json
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

import trainer
from trainer.recipes.diffusion import sample, sliced_wasserstein

SEEDS = range(3)


def command(*words: object) -> dict[str, Any]:
    whole = [sys.executable, "-m", "trainer", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(whole, stderr=subprocess.DEVNULL))


def trained(folder: Path, recipe: str, seed: int, *keys: str, name: str = "") -> Path:
    run = folder / f"{name or recipe}{seed}"
    command(
        "run",
        recipe,
        "--dir",
        run,
        "--resume",
        *(f"--set={k}" for k in (f"run.seed={seed}", *keys)),
    )
    return run


@cache
def judge(mnist: Path) -> Any:
    """A classifier that shares nothing with the generators but their data."""
    from sklearn.neural_network import MLPClassifier

    data, warned = np.load(mnist), warnings.catch_warnings(action="ignore")
    x, y = data["x"].reshape(-1, 784).astype(np.float32) / 255, data["y"]
    with warned:
        classifier = MLPClassifier((256,), max_iter=30, random_state=0).fit(x[:8000], y[:8000])
    print(f"The classifier's own held-out accuracy: {classifier.score(x[8000:], y[8000:]):.3f}")
    return classifier


def recognized(mnist: Path, images: Any) -> str:
    chances = judge(mnist).predict_proba(np.asarray(images).reshape(len(images), -1))
    counts = np.bincount(chances.argmax(axis=1)[chances.max(axis=1) > 0.9], minlength=10)
    return f"of {len(images)} samples, {counts.sum()} are surely digits: {counts.tolist()}"


def diffusion(mnist: Path, folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "width of the average", "ylabel": "distance"})
    for seed in SEEDS:
        run = trained(folder, "diffusion", seed, f"data.path={mnist}")
        best = folder / f"diffusion{seed}.safetensors"
        search = command("ema", run, "--out", best)
        raw = command("eval", run, "--weights", "model", "--step", "latest")["distance"]
        points = {row["width"]: row["distance"] for row in search["rows"]}
        axes.plot(list(points), list(points.values()), ".-", color=f"C{seed}", label=f"seed {seed}")
        axes.plot(0, raw, "x", color=f"C{seed}", label="raw weights" if seed == SEEDS[-1] else None)
        # Other noise than that which chose the width.
        made = [
            sample(trainer.load(run, w, "latest").model, jax.random.key(99), 1000)
            for w in (str(best), "model")
        ]
        real = np.load(mnist)["x"] / 255
        distances = " against ".join(f"{sliced_wasserstein(np.asarray(x), real):.4f}" for x in made)
        print(
            f"diffusion {seed}: width {search['best']}, {distances} raw;",
            recognized(mnist, made[0]),
        )
    axes.legend(frameon=False)
    figure.savefig(folder / "ema.png", dpi=110)


def gan(mnist: Path, folder: Path) -> None:
    for seed in SEEDS:
        model = trainer.load(trained(folder, "gan", seed, f"data.path={mnist}")).model
        print(f"gan {seed}: {recognized(mnist, model.generate(jax.random.key(99), 1000))}")


def byol(mnist: Path, folder: Path) -> None:
    for seed in SEEDS:
        print(
            f"byol {seed}: {command('eval', trained(folder, 'byol', seed, f'data.path={mnist}'))}"
        )


def sac(mnist: Path, folder: Path) -> None:
    for seed in range(5):
        run = trained(folder, "sac", seed)
        returns = {s: command("eval", run, "--step", s)["return"] for s in ("best", "latest")}
        print(f"sac {seed}: {returns}")


def mean_teacher(mnist: Path, folder: Path) -> None:
    for seed in SEEDS:
        runs = [
            trained(folder, "mean_teacher", seed),
            trained(folder, "mean_teacher", seed, "task.consistency=0", name="alone"),
        ]
        print(
            f"mean_teacher {seed}, with and without:",
            [command("eval", r)["accuracy"] for r in runs],
        )


def main() -> None:
    checks = {check.__name__: check for check in (diffusion, gan, byol, sac, mean_teacher)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"of: {', '.join(checks)}")
    options = parser.parse_args()
    for name in options.recipes or checks:
        checks[name](options.mnist.resolve(), options.folder)


if __name__ == "__main__":
    main()
