"""Faults, each planted in a small recipe, with the words that must name it."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

OWN = """
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

def distance(model, batch):
    error = model(batch["x"]) - model(batch["x"][:1])
    return jnp.sqrt((error**2).sum(axis=1))

class Net(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Linear(4, 8, rngs=rngs)
        self.body = nnx.Linear(8, 8, bias_init=nnx.initializers.constant(-50), rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.body(nnx.relu(self.stem(x)))))

class Noisy:
    def __len__(self):
        return 100

    def __getitem__(self, rows):
        x = np.random.default_rng().normal(size=(len(rows), 4)) + 2 * np.eye(4)[rows % 3]
        return {"x": x, "y": rows % 3}
"""
GPT = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 16}
LANGUAGE = {"task": {"kind": "language"}, "model": GPT, "eval": None}


def blobs(sh, value, **tables):
    sh.recipe(**{"run": {"steps": 60}, **tables})
    arrays = dict(np.load("blobs.npz"))
    arrays["x"][37, 2] = value
    np.savez("blobs.npz", **arrays)


def table(sh, row=302):
    rows = [f"{n % 7},{n % 5},{1e9 if n == row else n % 7 - n % 5}\n" for n in range(400)]
    Path("t.csv").write_text("Sales\n\na,b,y\n1,2,\n" + "".join(rows))
    data = {"kind": "table", "path": "t.csv", "label": "y"}
    sh.recipe(run={"steps": 60}, data=data, task={"kind": "regression"})
    return "data", f"Bad data: {Path('t.csv').absolute()}, line {row + 5}", row + 1


def held_out_row(sh):
    table(sh, 300)
    return "data", "Bad held-out data", 301


def arrays(sh):
    blobs(sh, -1e6, optimizer={"kind": "sgd"})
    return "data", "blobs.npz, example 37", 37


def pictures(sh):
    for n in range(120):
        Path(folder := f"p/{['dark', 'light'][n % 2]}").mkdir(parents=True, exist_ok=True)
        is_light = n % 2 or n == 116
        Image.new("L", (2, 2), 200 * is_light + n // 4).save(f"{folder}/{n:03}.png")
    data = {"kind": "images", "path": "p", "channels": 1}
    sh.recipe(run={"steps": 200}, data=data, optimizer={"learning_rate": 0.05})
    return "data", "p/dark/116.png", 58


def chats(sh):
    answers = ["Qz#9 vX!%kW" if n == 150 else "yes" for n in range(400)]
    lines = [json.dumps({"prompt": "ok?", "completion": answer}) for answer in answers]
    Path("c.jsonl").write_text("\n" + "\n".join(lines))
    data = {"kind": "chat", "path": "c.jsonl", "context": 24, "template": False, "holdout": 0}
    sh.recipe(run={"steps": 300, "batch_size": 2}, data=data, **LANGUAGE)
    return "data", "c.jsonl, line 152", 150


def nan_cell(sh):
    blobs(sh, np.nan)
    return "data", "example 37 (from 0) holds NaN in 'x' at position 2", 37


def sqrt_at_0(sh):
    sh.recipe(task={"kind": "own.py:distance"}, optimizer={"learning_rate": 1e-9})
    return "gradient", "own.py, line 9: return jnp.sqrt", None


def dead_layer(sh):
    sh.recipe(run={"steps": 60}, model={"kind": "own.py:Net", "hidden": None})
    return "layer", "layer body is dead", None


def high_rate(sh):
    sh.recipe(optimizer={"learning_rate": 1000.0})
    return "rate", "Too high a learning rate", None


def poisoned_text(sh):
    lines = ["to be or not to\n"] * 1500
    random = np.random.default_rng(0)
    lines[1200:1260] = ["".join(random.choice(list("tobern "), 15)) + "\n" for _ in range(60)]
    Path("t.txt").write_text("".join(lines))
    data = {"kind": "text", "path": "t.txt", "context": 16, "shuffle": False, "holdout": 0.05}
    sh.recipe(run={"steps": 170}, data=data, **LANGUAGE)
    return "data", "t.txt, line 120", None


def unsteady_source(sh):
    sh.recipe(data={"kind": "own.py:Noisy", "path": None})
    return "randomness", "not deterministic", None


FAULTS = [
    *(table, held_out_row, arrays, pictures, chats, nan_cell),
    *(sqrt_at_0, dead_layer, high_rate, poisoned_text, unsteady_source),
]
