"""ONNX exports against `predict`, in a Python that has only onnxruntime.

python scripts/check_exports.py PYTHON ADULT.csv
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import trainer
from trainer.config.recipe import SHIPPED
from trainer.core.kits.tables.draft import draft_table
from trainer.core.tools.commands.export import export_run
from trainer.recipes.clicks import Clicks

RUN = """
import sys, numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
given = np.load(sys.argv[2], allow_pickle=True)
for rows in (1, 1000):
    inputs = {each.name: given[each.name][:rows] for each in session.get_inputs()}
    names, chances = session.run(["prediction", "probabilities"], inputs)
    gap = np.abs(chances - given["probabilities"][:rows]).max()
    print(f"{rows} row(s): {gap:.1e}", end="  ")
    assert gap < 1e-5 and list(names) == list(given["prediction"][:rows].astype(str))
print()
"""


def columns(path: Path, names: list[str] | None = None) -> dict[str, np.ndarray]:
    rows = list(csv.DictReader(path.read_text().splitlines(), names, skipinitialspace=True))[:1000]
    found = {name: np.array([row[name] for row in rows], object) for name in rows[0]}
    return {n: a.astype(np.float32) if a[0][0].isdigit() else a for n, a in found.items()}


python, adult = sys.argv[1], Path(sys.argv[2]).absolute()
digits = {"x": np.load(SHIPPED / "data/digits.npz")["x"][:1000]}
with tempfile.TemporaryDirectory() as scratch:
    drafted = Path(scratch, "adult.toml")
    draft_table(str(adult), "column_15", drafted, {})
    cases = {
        "digits": digits,
        "images": digits,
        "clicks": {n: a for n, a in Clicks()[np.arange(1000)].items() if n != "y"},
        drafted: columns(adult, [f"column_{n}" for n in range(1, 16)]),
    }
    for recipe, inputs in cases.items():
        run = Path(scratch, Path(recipe).stem)
        trainer.run(recipe, run, stop_at=200)
        export_run(run, run / "../m.onnx", form="onnx")
        found = trainer.load(run).predict(inputs)
        chances = np.stack([a for n, a in found.items() if n != "prediction"], axis=1)
        np.savez(
            run / "../rows.npz", **inputs, probabilities=chances, prediction=found["prediction"]
        )
        print(run.name, end=": ", flush=True)
        subprocess.run([python, "-c", RUN, run / "../m.onnx", run / "../rows.npz"], check=True)
