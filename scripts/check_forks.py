"""What forks are for: cooldowns beside cosine runs, and a recommender that is trained day by day.

    python scripts/check_forks.py cooldown TINYSHAKESPEARE.txt
    python scripts/check_forks.py daily OPEN_BANDIT.csv

The click log is the sample `bts/men/men.csv` of the ZOZO Open Bandit data set.
"""

import csv
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import trainer
from trainer.cli import process
from trainer.core.engine.storage import arrays
from trainer.core.engine.storage.stored import StoredRun

SEEDS = range(3)
LENGTHS = (1000, 2000, 3000)
SMALL = {"model.layers": 2, "model.width": 64, "model.heads": 2, "optimizer.learning_rate": 3e-3}
COLUMNS = ["item_id", "position", *(f"user_feature_{number}" for number in range(4))]


def cooldown(text: str, folder: Path) -> None:
    for seed in SEEDS:
        keys = SMALL | {"data.path": text, "run.seed": seed, "eval.every": 10**6}
        constant = {"optimizer.schedule": {"warmup_steps": 100}, "checkpoint.keep_every": 800}
        trunk = trainer.run(
            "shakespeare", folder / f"{seed}", keys | constant | {"run.steps": 2400}
        )
        for length in LENGTHS:
            schedule = {"optimizer.schedule": {"kind": "cosine", "warmup_steps": 100}}
            own = keys | schedule | {"run.steps": length}
            cosine = trainer.run("shakespeare", folder / f"{seed}-cosine-{length}", own)
            start = trunk.dir / f"checkpoints/{length * 4 // 5}"
            fork = trainer.resume(start, dir=folder / f"{seed}-{length}", cooldown=length // 5)
            ours, theirs = (run.metrics["eval/loss"] for run in (fork, cosine))
            print(
                f"seed {seed}, {length} steps: cooldown {ours:.4f}, cosine {theirs:.4f}", flush=True
            )
    print(f"That took {(2400 + sum(LENGTHS) // 5) / sum(LENGTHS):.0%} of the cosine runs' steps.")


def write_days(log: str, folder: Path) -> list[Path]:
    """Each has the items and the user's features, and a column for the pair of the two."""
    with open(log, newline="") as file:
        rows = list(csv.DictReader(file))
    for day, own in itertools.groupby(rows, lambda row: row["timestamp"][:10]):
        with (folder / f"{day}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*COLUMNS, "user", "click"])
            for row in own:
                values = [row[name] for name in COLUMNS]
                writer.writerow(
                    [*values, "-".join(value[:6] for value in values[2:]), row["click"]]
                )
    return sorted(folder.glob("*.csv"))


def tables(run: Path) -> list[np.ndarray]:
    names = ["model/embedding/table", "optimizer/main_tables/rows/embedding/table"]
    stored = StoredRun.open(run).folder.read("latest", lambda c: arrays.read(c, names))
    return [stored[name] for name in names]


def daily(log: str, folder: Path) -> None:
    days = write_days(log, folder)
    for seed in SEEDS:

        def recipe(path: object, seed: int = seed, **more: object) -> dict:
            data = {"path": path, "label": "click", "categorical": COLUMNS[:2], "holdout": 0}
            return {
                "run": {"epochs": 1, "batch_size": 32, "seed": seed},
                "data": data,
                "model": {"kind": "deepfm", "embedding_dim": 4, "hidden": []},
                "task": {"kind": "classification"},
                "optimizer": {"kind": "adam", "learning_rate": 0.01},
                **more,
            }

        def train(name: str, path: object, seed: int = seed, **more: object) -> Path:
            return trainer.run(recipe(path, **more), folder / f"{seed}-{name}", progress=False).dir

        fork = warm = train("first", days[0])
        chances: dict[str, list] = {
            "fork": [],
            "warm start": [],
            "afresh on that day": [],
            "afresh on all days": [],
        }
        clicks, added, untouched = [], 0, 0
        for number, (today, tomorrow) in enumerate(itertools.pairwise(days[1:]), 1):
            before = tables(fork)
            fork = trainer.resume(
                fork, {"data.path": today}, dir=folder / f"{seed}-fork{number}"
            ).dir
            after = tables(fork)
            rows = len(before[0])
            is_idle = (
                before[1][:rows, -1] == after[1][:rows, -1]
            ).nonzero()  # Its count stood still.
            assert all(
                np.array_equal(a[is_idle], b[is_idle]) for a, b in zip(before, after, strict=True)
            )
            assert (after[1][rows : len(after[0]), -1] < np.float32(0.999)).mean() > 0.95
            added += len(after[0]) - rows
            untouched += len(is_idle[0])
            warm = train(f"warm{number}", today, warm_start={"path": warm})
            so_far = f"{folder}/*-2[{''.join(day.stem[-1] for day in days[: number + 1])}].csv"
            runs = fork, warm, train(f"day{number}", today), train(f"all{number}", so_far)
            for name, run in zip(chances, runs, strict=True):
                chances[name] += trainer.load(run).predict(tomorrow)["probability_1"].tolist()
            clicks += [
                int(row["click"]) for row in csv.DictReader(tomorrow.read_text().splitlines())
            ]
        scores = ", ".join(
            f"{name} {roc_auc_score(clicks, each):.3f}" for name, each in chances.items()
        )
        print(f"seed {seed}: next-day AUC on {sum(clicks)} clicks: {scores}")
        print(f"  {added} new ids got rows; {untouched} idle rows kept their bits", flush=True)


if __name__ == "__main__":
    process.prepare()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        {"cooldown": cooldown, "daily": daily}[sys.argv[1]](sys.argv[2], Path(scratch))
