"""`extends`, and the JSON Schema."""

import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from trainer.config.recipe import SHIPPED, read_recipe


def write(**recipes):
    for name, text in recipes.items():
        Path("base").mkdir(exist_ok=True)
        Path(f"{name.replace('_', '/')}.toml").write_text(text)


def test_tables_merge_arrays_are_replaced_and_a_new_kind_starts_afresh(sh):
    write(
        base_a="run.steps = 5\nrun.seed = 1\ndata.path = 'd.npz'\n"
        "model = {kind = 'mlp', hidden = [1, 2], dropout = 0.5}\n"
        "optimizer = {kind = 'adamw', b1 = 0.5, schedule = 'cosine'}",
        base_b="run.seed = 2\noptimizer.schedule.warmup_steps = 3",
        c="extends = ['base/a.toml', 'base/b.toml']\nrun.epochs = 2\nmodel.hidden = [3]",
        d="extends = 'c.toml'\noptimizer.kind = 'sgd'",
        e="extends = 'digits'\nrun.steps = 3",
    )
    c, d, e = (read_recipe(Path(f"{name}.toml")) for name in "cde")
    assert (c.run.steps, c.run.epochs, c.run.seed) == (None, 2, 2)
    assert c.model.arguments == {"hidden": [3], "dropout": 0.5}
    assert c.data.arguments["path"] == str(Path("base/d.npz").absolute())
    assert (c.optimizer.schedule.kind, c.optimizer.schedule.warmup_steps) == ("cosine", 3)
    assert (d.optimizer.schedule, d.optimizer.arguments) == (None, {})
    assert e.data.arguments["path"] == str(SHIPPED / "data/digits.npz")


def test_an_error_names_the_file_that_its_key_came_from_and_a_run_needs_no_base(sh):
    sh.recipe()
    write(
        base_a="extends = '../r.toml'\nmodel.hiden = [3]",
        b="extends = 'base/a.toml'\nlog.every = 2",
    )
    assert "base/a.toml: model.hiden" in sh("run", "b.toml", status=2).err
    write(base_a="extends = '../b.toml'")
    assert "back to itself" in sh("run", "b.toml", status=2).err
    write(base_a="extends = 'nothing'")
    assert "base/a.toml: extends: there is no file" in sh("run", "b.toml", status=2).err
    write(base_a="extends = '../r.toml'")
    sh("run", "b.toml", "--stop-at", 2)
    Path("base/a.toml").unlink()
    assert sh.json("resume", "runs/b")["step"] == 20


def test_the_schema_accepts_every_shipped_recipe_and_finds_mistakes(sh):
    sh("schema")
    schema = json.loads(Path("recipe.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    validate = jsonschema.Draft202012Validator(schema).validate
    for path in SHIPPED.glob("*.toml"):
        validate(tomllib.loads(path.read_text()))
    validate(
        {"extends": "digits", "optimizer": {"schedule": "cosine"}, "log": {"logger": "a.py:b"}}
    )
    for wrong in (
        {"run": {"step": 1}},
        {"model": {"kind": "mlp", "hidden": 3}},
        {"model": {"kind": "gpt", "hidden": [3]}},
    ):
        with pytest.raises(jsonschema.ValidationError):
            validate(wrong)
