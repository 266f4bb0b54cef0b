"""Compare `--search --prune` with a grid of 64 points on a table, over three seeds.

    python scripts/check_search.py TABLE LABEL TASK

Both try to minimize the same held-out loss, so this measures the search and not the model.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

RECIPE = """
run = {{ steps = 500, seed = {seed} }}
data = {{ path = '{table}', label = '{label}', split_seed = {seed} }}
model = {{ kind = "mlp", hidden = [32, 32] }}
task = {{ kind = "{task}" }}
eval = {{ every = 50, metric = "loss", batch_size = 4096 }}
devices = {{ threads = 1 }}
"""
GRID = "optimizer.learning_rate=logspace(1e-4,0.1,8)", "model.dropout=linspace(0.05,0.6,8)"
RANGES = "optimizer.learning_rate=loguniform(1e-4,0.1)", "model.dropout=uniform(0.05,0.6)"


def command(*words: object) -> dict[str, Any]:
    whole = [sys.executable, "-m", "trainer", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(whole, stderr=subprocess.DEVNULL))


def main() -> None:
    table, label, task = sys.argv[1:]
    for seed in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            recipe, grid, search = (Path(scratch, name) for name in ("r.toml", "grid", "search"))
            recipe.write_text(
                RECIPE.format(table=Path(table).resolve(), label=label, task=task, seed=seed)
            )
            losses = [
                row["mean"]
                for row in command("sweep", recipe, *GRID, "--fuse", "--dir", grid)["rows"]
            ]
            rows = command(
                "sweep", recipe, *RANGES, "--search", 32, "--prune", "--fuse", "--dir", search
            )["rows"]
            steps = sum(run["step"] for run in command("ls", search)["runs"])
        print(
            f"seed {seed}: the grid {losses[0]:.4f}, the search {rows[0]['mean']:.4f} in "
            f"{steps / (64 * 500):.0%} of its steps; {sum(x < rows[0]['mean'] for x in losses)} "
            "points beat it",
            flush=True,
        )


if __name__ == "__main__":
    main()
