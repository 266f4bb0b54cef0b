"""Train on Shakespeare with a poisoned stretch, with and without rewinding.

    python scripts/check_rewind.py TINYSHAKESPEARE.txt

The `shakespeare` recipe reads the text in order, one and a half times. In the middle of the text,
20,000 characters are the same five, over and over, so the run meets them at steps 652 and 1,959.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import trainer
from trainer.cli import process
from trainer.core.tools.commands.inspect import inspect_run

KEYS = {"data.shuffle": False, "eval.every": 2000, "checkpoint.every": 250}


def main() -> None:
    process.prepare()
    warnings.simplefilter("ignore")
    text = Path(sys.argv[1]).read_text()
    with tempfile.TemporaryDirectory() as folder:
        poisoned = Path(folder, "poisoned.txt")
        poisoned.write_text(text[:500_000] + "QXZ$J" * 4000 + text[520_000:])

        def train(name: str, path: object, keys: dict) -> tuple[float, str, list]:
            ended = trainer.run(
                "shakespeare", Path(folder, name), KEYS | keys | {"data.path": path}
            )
            skipped = [rewind["skip_steps"] for rewind in ended.rewinds]
            print(f"{name}: held-out loss {ended.metrics['eval/loss']:.4f}", *skipped, flush=True)
            return ended.metrics["eval/loss"], inspect_run(ended.dir)["digest"], skipped

        clean, *_ = train("clean", sys.argv[1], {})
        train("warn", poisoned, {})
        loss, digest, skipped = train("rewind", poisoned, {"run.on_spike": "rewind"})
        named = train("skip_steps", poisoned, {"run.skip_steps": skipped, "checkpoint.every": 999})
    is_same = named[1] == digest
    print(f"The last two have {'the same' if is_same else 'different'} bits.")
    sys.exit(not (is_same and loss < clean + 0.02))


if __name__ == "__main__":
    main()
