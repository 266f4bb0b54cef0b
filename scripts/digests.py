"""Train each shipped recipe for a few steps, and compare its digest with the recorded one.

    python scripts/digests.py [--record]

A change that should alter no result must leave these as they are. The bits depend on the
processor and on the libraries' versions, so on another set-up, record at the commit before yours.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

RECORD = Path(__file__).with_suffix(".json")
COMMON = ["run.steps=60", "eval.every=30", "devices.threads=1", "devices.kernels=jax"]
TEXT = ["data.path=text.txt"]
# What a recipe needs to train here, beyond that. Every shipped recipe is trained.
OVERRIDES = {
    "distill": [*TEXT, "run.steps=4", "eval.every=4"],
    "shakespeare": TEXT,
    "shakespeare_fast": TEXT,
}
SHIPPED = sorted(path.stem for path in Path(__file__).parents[1].glob("recipes/*.toml"))


def trainer(folder: str, *words: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "trainer", *words, "--json"]
    return json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))


def main() -> None:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 1000)
        for name in SHIPPED:
            overrides = OVERRIDES.get(name, [])
            trainer(folder, "run", name, *(f"--set={key}" for key in COMMON + overrides))
            report = trainer(folder, "inspect", f"runs/{name}")
            found[name] = report["digest"]
    if "--record" in sys.argv:
        RECORD.write_text(json.dumps({"versions": report["versions"], **found}, indent=1) + "\n")
    recorded = json.loads(RECORD.read_text())
    for name, digest in found.items():
        print(f"{name:<18}{'unchanged' if digest == recorded[name] else 'CHANGED'}")
    sys.exit(any(digest != recorded[name] for name, digest in found.items()))


if __name__ == "__main__":
    main()
