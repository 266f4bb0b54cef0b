"""A kind of data needs nothing of the runner but its public names."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainer
import trainer.protocols
from trainer.core.engine.assembly.components import BUILT_IN

ROOT = Path(__file__).parents[3]
# Nothing else of the package is there for the copies to import.
COPIED = ("core/kits", "core/engine/data", "core/engine/host", "config")
GPT = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 2, "width": 8, "context": 32}
LANGUAGE = {"model": GPT, "task": {"kind": "language"}}
SOURCE = {"path": None, "source": {"kind": "rows.py:rows"}}
# For each kind, its tables and what can be predicted.
RECIPES = {
    "table": ({"data": {"path": "t.csv", "label": "kind"}}, "t.csv"),
    "arrays": ({"data": {}}, "blobs.npz"),
    "images": ({"data": {"path": "pictures", "size": [2, 2]}}, "pictures"),
    "examples": ({"data": SOURCE}, "blobs.npz"),
    "stream": ({"data": SOURCE | {"holdout": None}}, "blobs.npz"),
    "text": ({"data": {"path": "text.txt"}, **LANGUAGE}, None),
    "chat": ({"data": {"path": "chats.jsonl", "holdout": 0}, **LANGUAGE}, None),
    "tokens": (
        {"data": {"path": "ids.npy", "tokenizer": "bytes", "context": 32}, **LANGUAGE},
        None,
    ),
    "prompts": (
        {
            "data": {"path": "chats.jsonl", "holdout": 0},
            "model": GPT,
            "task": {"kind": "grpo", "reward": "rows.py:length", "generations": 2, "tokens": 2},
        },
        None,
    ),
}


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    """A user's package with copies of the built-in kinds and of their helpers."""
    package = tmp_path_factory.mktemp("user") / "mine"
    for folder in COPIED:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, package / folder, ignore=ignored)
    shutil.copy(ROOT / "core/built_in.py", package / "core")

    def public(found):
        names = re.findall(r"\w+", found[1])
        homes = ["trainer" if name in trainer.__all__ else "trainer.protocols" for name in names]
        return "\n".join(f"from {h} import {n}" for h, n in zip(homes, names, strict=True))

    for file in package.rglob("*.py"):
        code = file.read_text()
        code = re.sub(
            r"from trainer\.core\.engine\.protocols\.\w+ import (\([^)]*\)|.*)", public, code
        )
        code = re.sub(r"trainer\.(core|config)\b", r"mine.\1", code)
        code = code.replace("InputError(TrainerError)", "InputError(TrainerError, Public)")
        code = code.replace(
            "\nimport difflib", "\nfrom trainer import InputError as Public\nimport difflib"
        )
        file.write_text(code)
    sys.path.append(str(package.parent))
    importlib.invalidate_caches()
    yield
    sys.path.remove(str(package.parent))


def test_every_built_in_kind_is_copied():
    # The runner makes a mixture of these, and records need PyTorch.
    assert {*RECIPES, "mixture", "records"} == set(BUILT_IN["data"])


@pytest.mark.parametrize("kind", RECIPES)
@pytest.mark.slow
def test_a_copy_does_all_that_the_built_in_does(sh, mine, kind):
    rows = (f"{n},{'xyz'[n % 3]},{'ab'[n % 2]}\n" for n in range(40))
    Path("t.csv").write_text("size,town,kind\n" + "".join(rows))
    Path("text.txt").write_text("abcdefgh\n" * 99)
    Path("chats.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    Path("rows.py").write_text(
        "def rows(): return [([n / 9] * 4, n % 3) for n in range(100)]\n"
        "def length(prompts, completions): return list(map(len, completions))"
    )
    np.save("ids.npy", np.arange(999, dtype=np.uint16) % 99)
    for n in range(20):
        Path(f"pictures/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((2, 2), 9 * n, np.uint8)).save(f"pictures/{n % 2}/{n}.png")
    tables, inputs = RECIPES[kind]
    sh.recipe(**tables, run={"steps": 2}, optimizer={"kind": "sgd"})

    def results(run, kind):
        sh("run", "r.toml", "--dir", run, f"--set=data.kind={kind}", "--stop-at", 1)
        found = [sh.json("resume", run).get("heldout"), sh.digest(run), sh.history(run)]
        if inputs:
            sh("predict", run, inputs, "--out", "p.csv")
            has_file = "source" not in tables["data"]
            scores = sh.json("eval", run, "--data", inputs) if has_file else None
            return [*found, scores, Path("p.csv").read_text()]
        sh("export", run, "--out", f"{run}-out", "--format", "transformers")
        exported = {path.name: content for path, content in sh.contents(f"{run}-out").items()}
        del exported["README.md"]  # It quotes the recipe.
        del exported["trainer.json"]  # It names the run.
        return [*found, sh("sample", run, "--tokens", 5).out, exported]

    copy = BUILT_IN["data"][kind].replace("trainer.", "mine.")
    assert results("copy", copy) == results("built-in", kind)


def test_the_manuals_stream_of_text_resumes_and_is_sampled_from(sh):
    shutil.copy(ROOT / "tests/sums.py", ".")
    data = {"kind": "sums.py:Sums", "path": None, "holdout": None}
    sh.recipe(data=data, **LANGUAGE, run={"steps": 200})
    sh("run", "r.toml", "--dir", "whole")
    sh("run", "r.toml", "--stop-at", 7)
    sh("resume", "runs/r")
    assert sh.digest("runs/r") == sh.digest("whole")
    text = sh.json("sample", "whole", "--prompt", "12+30", "--temperature", 0)["text"]
    assert re.fullmatch(r"12\+30=\d\d", text)
