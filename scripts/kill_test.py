"""Kill a real run with SIGKILL at random moments, and check that resuming loses nothing.

    python scripts/kill_test.py --kills 1000

A third of the kills wait for a save to be under way. Whenever the run manages to finish, it must
have the digest, history and best step of an unbroken run; then another begins. Each process
is forked from this one, which spares it the imports.
"""

import argparse
import atexit
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from trainer.cli import process
from trainer.cli.main import main as trainer_main

RECIPE = """
run = {{ steps = {steps}, batch_size = 32 }}
data = {{ kind = "arrays", path = '{digits}' }}
model = {{ kind = "mlp", hidden = [32], dropout = 0.1, batch_norm = true }}
task = {{ kind = "classification" }}
optimizer = {{ kind = "adamw", schedule = {{ kind = "cosine", warmup_steps = 20 }} }}
targets = {{ ema = {{ kind = "ema", decay = 0.9 }}, old = {{ kind = "periodic", every = 13 }} }}
eval = {{ every = 170, weights = "ema", metric = "accuracy", batch_size = 512 }}
checkpoint = {{ every = 110, keep = 2 }}
log = {{ every = 7 }}
"""


# Its labels are wrong for some stretches of steps, each of which makes the run rewind.
POISON = """
import jax.numpy as jnp
import optax

def loss(model, batch, step, training):
    is_bad = training & (step % 900 > 500) & (step % 900 < 516)
    labels = jnp.where(is_bad, 9 - batch["y"], batch["y"])
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), labels)
"""


class Command:
    """`trainer` with these words, in a process of its own whose output goes to the file `log`."""

    def __init__(self, log: Path, *words: object) -> None:
        self.log, self.status = log, None
        with log.open("w") as file:
            self.pid = os.fork()
            if not self.pid:
                for stream in (1, 2):
                    os.dup2(file.fileno(), stream)
                atexit._clear()  # Those are for this script to run.
                sys.argv = ["forked", *map(str, words)]
                trainer_main()

    def wait(self, seconds: float, until: Callable[[], bool] = bool) -> None:
        deadline = time.monotonic() + seconds
        while self.status is None and time.monotonic() < deadline and not until():
            time.sleep(0.002)
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None


def result_of(run: Path) -> dict[str, Any]:
    command = Command(run.parent / "log", "inspect", run, "--verify", "--json")
    command.wait(120)
    report = json.loads(command.log.read_text())
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    history = [{k: v for k, v in record.items() if "per_second" not in k} for record in records]
    skipped = [
        (r["first"], r["last"]) for r in json.loads((run / "run.json").read_text())["rewinds"]
    ]
    found = {key: report[key] for key in ("digest", "best_step", "checkpoints", "damaged")}
    return found | {"log": history, "skipped": skipped}


def is_saving(run: Path) -> bool:
    return (run / ".staging").is_dir() and bool(os.listdir(run / ".staging"))


def size_of_history(run: Path) -> int:
    history = run / "metrics.jsonl"
    return history.stat().st_size if history.exists() else 0


def attempt(recipe: Path, run: Path, moment: str | None, chance: random.Random) -> bool:
    """Start or resume the run, and kill it at a `moment` of this kind. True if it was killed."""
    command = Command(run.parent / "log", "run", recipe, "--dir", run, "--resume")
    if moment == "starting":
        command.wait(chance.uniform(0, 1.5))
    elif moment:
        command.wait(60, lambda: "Training" in command.log.read_text())
        before = size_of_history(run)
        command.wait(60, lambda: size_of_history(run) > before)
        command.wait(chance.uniform(0, 0.5))
        if moment == "saving":
            command.wait(30, lambda: is_saving(run))
            command.wait(chance.uniform(0, 0.1))
    if moment and command.status is None:
        os.kill(command.pid, signal.SIGKILL)
    command.wait(600)
    said = command.log.read_text()
    if command.status not in (0, -9) or "damaged" in said or "warning" in said:
        sys.exit(f"The run failed with status {command.status}:\n{said}")
    return command.status == -9


def prepare() -> None:
    process.prepare()
    for module in ("cli.app", "core.commands.run"):
        import_module(f"trainer.{module}")
    for module in ("orbax.checkpoint", "scipy.special"):
        import_module(module)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rewind", action="store_true", help="poison the run, and have it rewind")
    options = parser.parse_args()
    prepare()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        recipe = Path(scratch, "recipe.toml")
        digits = Path(__file__).resolve().parents[1] / "recipes/data/digits.npz"
        text = RECIPE.format(steps=options.steps, digits=digits)
        if options.rewind:
            Path(scratch, "poison.py").write_text(POISON)
            text = text.replace('"classification"', '"poison.py:loss"').replace("accuracy", "loss")
            text = text.replace("run = {", 'run = { on_spike = "rewind",')
        recipe.write_text(text)
        attempt(recipe, Path(scratch, "unbroken"), None, chance)
        expected = result_of(Path(scratch, "unbroken"))
        kills = in_saves = runs = 0
        while kills < options.kills:
            run, runs = Path(scratch, f"run{runs}"), runs + 1
            while attempt(
                recipe,
                run,
                ("saving", "training", "starting")[kills % 3] if kills < options.kills else None,
                chance,
            ):
                kills, in_saves = kills + 1, in_saves + is_saving(run)
            found = result_of(run)
            print(f"{kills} kills so far", end="\r", file=sys.stderr)
            if unlike := [key for key in expected if found[key] != expected[key]]:
                sys.exit(f"After {kills} kills, run {runs} differs in: {', '.join(unlike)}")
    print(f"Rewinds skipped the steps {expected['skipped']}.\n" * options.rewind, end="")
    print(f"{kills} kills over {runs} runs, {in_saves} with a save unfinished: all runs identical.")


if __name__ == "__main__":
    main()
