"""Train on Shakespeare with a poisoned stretch, with and without rewinding.

    python scripts/check_rewind.py TINYSHAKESPEARE.txt

The text is read once, in order. Three quarters of the way through, 20,000 characters are one
word in capitals, over and over.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import trainer
from trainer.cli import process
from trainer.core.commands.inspect import inspect_run

KEYS = {"data.shuffle": False, "run.steps": 960, "run.batch_size": 16, "data.context": 64}


def main() -> None:
    process.prepare()
    warnings.simplefilter("ignore")
    text = Path(sys.argv[1]).read_text()
    with tempfile.TemporaryDirectory() as folder:
        poisoned = Path(folder, "poisoned.txt")
        poisoned.write_text(text[:750_000] + "QXZ$J" * 4000 + text[770_000:])

        def train(name: str, path: object, keys: dict) -> tuple[float, str, list]:
            ended = trainer.run(
                "shakespeare_fast", Path(folder, name), KEYS | keys | {"data.path": path}
            )
            skipped = [rewind["skip_steps"] for rewind in ended.rewinds]
            print(f"{name}: held-out loss {ended.metrics['eval/loss']:.4f}", *skipped, flush=True)
            return ended.metrics["eval/loss"], inspect_run(ended.dir)["digest"], skipped

        clean, *_ = train("clean", sys.argv[1], {})
        train("warn", poisoned, {})
        train("skip", poisoned, {"run.on_spike": "skip"})
        loss, digest, skipped = train("rewind", poisoned, {"run.on_spike": "rewind"})
        others = [
            train("often saved", poisoned, {"run.on_spike": "rewind", "checkpoint.every": 37}),
            train("skip_steps", poisoned, {"run.skip_steps": skipped}),
        ]
    is_same = all(other == digest for _, other, _ in others)
    print(f"The last three have {'the same' if is_same else 'different'} bits.")
    sys.exit(not (is_same and loss < clean + 0.02))


if __name__ == "__main__":
    main()
