"""Train each shipped recipe over three seeds, and list any spike or doubt that it reports.

[SEED=FIRST] python scripts/check_alarms.py TINYSHAKESPEARE.txt [RECIPE]...
"""

import json
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import trainer
from trainer.cli import process
from trainer.config.recipe import SHIPPED


def main() -> None:
    text, *names = sys.argv[1:]
    process.prepare()
    first = int(os.environ.get("SEED", 0))
    alarms = 0
    for name in names or sorted(path.stem for path in SHIPPED.glob("*.toml")):
        for seed in range(first, first + 3):
            keys = {"run.seed": seed} | ({"data.path": text} if "shakespeare" in name else {})
            began = time.monotonic()
            with (
                tempfile.TemporaryDirectory() as folder,
                warnings.catch_warnings(record=True) as said,
            ):
                warnings.simplefilter("always")
                ended = trainer.run(name, Path(folder, "run"), keys)
                last = Path(folder, f"run/checkpoints/{ended.step}/checkpoint.json")
                worst = json.loads(last.read_text())["progress"]["worst"]
            found = [str(each.message) for each in said if "spike" in str(each.message)]
            found += ended.doubts
            alarms += len(found)
            print(
                f"{name}, seed {seed}: {found or 'no alarm'}. The highest loss, at step "
                f"{worst['step']}, came {worst['score']:.0%} of the way to one. "
                f"({time.monotonic() - began:.0f} s)",
                flush=True,
            )
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()
