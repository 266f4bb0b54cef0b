"""The wheel, the public surface, and the docs that must follow the code."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import reference

import trainer
import trainer.protocols
from trainer.cli import process
from trainer.config import schema
from trainer.core.built_in import BUILT_IN
from trainer.core.engine.assembly import plugins
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.sparse.rows import ROW_RULES

ROOT = Path(__file__).parents[1]
FOLDERS = ("cli", "config", "core", "recipes")


def test_the_wheel_holds_every_file_and_needs_no_compiler(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", "*.egg-info", "*.so")
    for name in (*FOLDERS, "src"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    wanted = {
        f"trainer/{p.relative_to(tmp_path)}" for f in FOLDERS for p in (tmp_path / f).rglob("*.*")
    }
    build = [sys.executable, "-m", "build", "-wnx", tmp_path]
    missing = dict.fromkeys(["CC", "CXX"], "no-such-compiler")
    subprocess.run(build, check=True, capture_output=True, env=os.environ | missing)
    (wheel,) = tmp_path.glob("dist/*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == wanted | {
        f"trainer/{n}" for n in ("__init__.py", "__main__.py", "protocols.py", "py.typed")
    }


def test_the_public_names(sh):
    assert all(getattr(trainer, name).__name__ == name for name in trainer.__all__)
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    exported = [*trainer.__all__, *trainer.protocols.__all__]
    assert [name for name in exported if not re.search(rf"\b{name}\b", manual)] == []
    assert sh("--version").out == f"trainer {trainer.__version__}\n"


def test_a_runs_files_are_touched_only_through_the_store():
    folders = ("storage", "loop", "runs", "restoring", "inference", "../tools/sweeps")
    rooms = [ROOT / "core/engine" / folder for folder in folders]
    direct = (
        r"^import (os|shutil|fcntl)\b|files\.(write|read|replacing|sync)(?!ing)"
        r"|\.(write_text|write_bytes|mkdir|unlink|rename|touch|r?glob|iterdir|stat)\("
    )
    found = [
        p.name for r in rooms for p in r.glob("*.py") if re.search(direct, p.read_text(), re.M)
    ]
    assert sorted(found) == ["arrays.py", "outputs.py", "shards.py", "store.py"]


def test_the_launch_and_the_loop_read_no_key_of_the_recipe():
    engine = ROOT / "core/engine"
    sources = [engine / "runs/launch.py", engine / "runs/training.py", *engine.glob("loop/*.py")]
    tables = "|".join(schema.Recipe.model_fields)
    assert [p.name for p in sources if re.search(rf"recipe\.({tables})\b", p.read_text())] == []


def test_no_annotation_names_a_member_of_its_class():
    """From Python 3.14 on they are evaluated late, and would find the member, not the import."""
    found = []
    for path in (
        p for top in ("cli", "config", "core", "recipes") for p in ROOT.glob(f"{top}/**/*.py")
    ):
        classes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ClassDef)]
        for body in (each.body for each in classes):
            methods = [n for n in body if isinstance(n, ast.FunctionDef)]
            fields = [n for n in body if isinstance(n, ast.AnnAssign)]
            members = {n.name for n in methods} | {n.target.id for n in fields if n.value}
            arguments = [a for n in methods for a in ast.walk(n.args) if isinstance(a, ast.arg)]
            annotations = [n.annotation for n in fields + arguments] + [n.returns for n in methods]
            used = (n for each in filter(None, annotations) for n in ast.walk(each))
            found += [f"{path}:{n.lineno}" for n in used if getattr(n, "id", None) in members]
    assert found == []


def test_only_the_migration_compares_the_number_of_a_format():
    compared = r"(version|format|began)\W{0,2} ([<>]=?|[=!]=|in|not in) \(?[1-4]\b"
    found = [p.name for p in ROOT.glob("core/**/*.py") if re.search(compared, p.read_text())]
    assert found == ["migrate.py"]


def test_the_engine_and_one_kit_train_without_the_other_kits(tmp_path):
    package = tmp_path / "trainer"
    others = [kit.name for kit in ROOT.glob("core/kits/*/") if kit.name != "supervised"]
    shutil.copytree(ROOT / "src/trainer", package)
    for kit in set(others) - {"__pycache__"}:
        shutil.rmtree(package / "core/kits" / kit)
    table = package / "core/built_in.py"
    table.write_text(
        re.sub(rf'"\w+": "trainer.core.kits.({"|".join(others)}).*?",?', "", table.read_text())
    )
    script = """
import sys, trainer
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in str(each).lower()]
assert trainer.__file__.startswith(sys.argv[1])
trainer.run("digits", set=["run.steps=4"], stop_at=2)
print(trainer.resume("runs/digits").step, trainer.count_params("runs/digits").total)
"""
    ended = subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert ended.stdout.split() == ["4", str(trainer.count_params("digits").total)], ended.stderr


def documented():
    """The keys in the first column of each section's table in the recipe reference."""
    sections = re.split(r"^#+ ", (ROOT / "docs/reference/recipe.md").read_text(), flags=re.M)
    return {
        section.split("\n")[0].strip("`[]"): {
            key
            for cell in re.findall(r"^\| (`.+?) \|", section, re.M)
            for key in re.findall(r"`(\w+)`", cell)
        }
        for section in sections
    }


def test_the_recipe_reference_has_exactly_the_keys_of_the_code():
    tables = {
        "run": schema.Run,
        "data": schema.Data,
        "optimizer": schema.Optimizer,
        "optimizer.schedule": schema.Schedule,
        "optimizer.groups": schema.Group,
        "targets.NAME": schema.Target,
        "losses": schema.Loss,
        "eval.hooks": schema.Hook,
        "eval.sets": schema.EvalSet,
        "schedules": schema.Curve,
        "params": schema.Params,
        "warm_start": schema.WarmStart,
        "eval": schema.Eval,
        "checkpoint": schema.Checkpoint,
        "log": schema.Log,
        "devices": schema.Devices,
        "devices.rules": schema.ShardingRule,
        "augment": schema.Augment,
        "lora": schema.Lora,
    }
    assert set(schema.Recipe.model_fields) == {n.split(".")[0] for n in tables} | {"model", "task"}
    expected = {name: set(table.model_fields) for name, table in tables.items()}
    kinds = {k: v for table in BUILT_IN.values() for k, v in table.items()}
    for name, factory in (
        {k: plugins.resolve(k, "kind", kinds) for k in kinds} | ROW_RULES
    ).items():
        expected[name] = set(parameters_of(factory)) - {
            "rngs",
            "spec",
            "hardware",
            "batch_size",
            "learning_rate",
            *("batch", "key", "model", "data"),
        }
    for name in ("grpo", *BUILT_IN["score"]):
        expected[name].remove("tokenizer")  # The run gives it.
    found = documented()
    assert {name: found.get(name) for name in expected} == expected


def test_the_command_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "Run scripts/reference.py."


def test_every_link_of_the_manual_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (path or page.name)
            text = target.read_text().lower() if anchor and target.exists() else ""
            headings = re.findall(r"^#+ (.*)", text, re.M)
            anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_a_torn_entry_of_the_compilation_cache_is_removed(sh):
    entry = Path("cache/compiled/jit_steps-0123-cache")
    entry.parent.mkdir(parents=True)
    entry.touch()
    assert not process.mend_compilation_cache("Something else")
    assert process.mend_compilation_cache(
        "Error reading persistent compilation cache entry for 'jit_steps': torn"
    )
    assert not entry.exists()
