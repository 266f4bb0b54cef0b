"""Reading and checking recipes."""

import subprocess
import sys
from pathlib import Path

import pytest

from trainer.config.overrides import parse_value
from trainer.config.recipe import read_recipe

WRONG = [
    ("run.stepz=3", "run.stepz: unknown key. Did you mean 'steps'?"),
    ("optimiser.kind=adam", "optimiser: unknown table. Did you mean 'optimizer'?"),
    ("run.learning_rate=0.1", "belongs in [optimizer]"),
    ("model.batch_size=3", "belongs in [run]"),
    ("optimizer.warmup_steps=3", "belongs in [optimizer.schedule]"),
    ("optimizer.lr=0.1", "Did you mean 'learning_rate'?"),
    ("run.steps=many", 'run.steps: must be an integer, not "many"'),
    ("run.steps=1.5", "must be an integer, not 1.5"),
    ("run.steps=true", "must be an integer, not true"),
    ("run.steps=0", "greater than or equal to 1"),
    ("run.precision=bfloat", "Did you mean 'bfloat16'?"),
    ("run.microbatches=3", "must divide batch_size = 8"),
    ("run.max_time=soon", '"10min"'),
    ("data.holdout=1", "less than 1"),
    ("data.path=blob.npz", "Did you mean 'blobs.npz'?"),
    ("model.kind=mpl", "Did you mean 'mlp'?"),
    ("model.kind=none.py:Net", "there is no file"),
    ("model.kind=no_such_package:Net", "no module 'no_such_package' is installed"),
    ("model.hiden=[3]", "Did you mean 'hidden'?"),
    ("model.hidden=8", "Write [8]"),
    ("model.dropout=1.5", "less than 1"),
    ("model.outputs=2", "3 classes need"),
    ("optimizer.learning_rate=nan", "finite"),
    ("optimizer.b1=1.5", "less than 1"),
    ("optimizer.nesterov=yes", "boolean"),
    ("optimizer.kind=adamm", "Did you mean 'adam'?"),
    ("optimizer.kind=lbfgs", "line search"),
    ("optimizer.kind=sparse_sgd", "SparseEmbed"),
    ("optimizer.bounds=[1,0]", "low below high"),
    ('optimizer.groups=[{match="bias", clip_norm=1.0}]', "one norm over all gradients"),
    ('optimizer.groups=[{match="kernal"}]', "Near names: hidden/layers/0/kernel"),
    ('params.freeze=["("]', "regular expression"),
    ('params.freeze=[".*"]', "no parameter is left"),
    ('params.exclude=["nothing"]', "matches no parameter"),
    ("targets.model.kind=ema", "reserved"),
    ("targets.old.kind=periodic", "targets.old.every: is required"),
    ("eval.weights=ema", "there is no [targets.ema]"),
    ("eval.metric=rmse", "It has: loss, accuracy, auc"),
    ("devices.count=99", "JAX has"),
]


@pytest.mark.parametrize(("override", "message"), WRONG)
def test_a_wrong_recipe_is_explained_and_makes_no_folder(sh, override, message):
    ended = sh("run", sh.recipe(), "--set", override, status=2)
    assert message in ended.err
    assert "r.toml" in ended.err or override.startswith("data.path")
    assert not Path("runs").exists()


def test_the_errors_of_each_pass_come_together(sh):
    schema = sh.recipe(run={"steps": -1, "epochs": 2, "sed": 1}, log={"every": "x"})
    assert len(sh("run", schema, status=2).err.splitlines()) == 4
    arguments = sh.recipe(model={"width": 1}, optimizer={"b3": 1}, data={"label": "y"})
    assert len(sh("run", arguments, status=2).err.splitlines()) == 3


def test_schema_errors_and_help_do_not_import_jax(sh):
    Path("r.toml").write_text("[modle]")
    code = (
        "import sys\nfrom trainer.cli.app import app\n"
        "for words in (['--help'], ['--version'], ['run', 'r.toml']):\n"
        "    print(app(words, standalone_mode=False))\n"
        "assert 'jax' not in sys.modules"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Did you mean 'model'?" in ended.stderr
    assert "--install-completion" in ended.stdout


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("false", False),
        ("3e-4", 3e-4),
        (".5", 0.5),
        ("[64,64]", [64, 64]),
        ("adamw", "adamw"),
        ("[bias,scale]", ["bias", "scale"]),
        ('"3"', "3"),
        ("a=b.csv", "a=b.csv"),
    ],
)
def test_set_takes_toml_values_and_bare_strings(text, value):
    assert parse_value(text) == value
    assert type(parse_value(text)) is type(value)


def test_a_bom_crlf_and_exponents_are_fine(tmp_path):
    path = tmp_path / "r.toml"
    path.write_bytes(b'\xef\xbb\xbf[run]\r\nsteps = 1e4\r\n[model]\r\nkind = "mlp"\r\n')
    steps = read_recipe(path).run.steps
    assert (steps, type(steps)) == (10000, int)


def test_bad_toml_names_its_line_and_a_huge_recipe_is_refused(sh):
    Path("r.toml").write_text("[model]\nkind = mlp\n")
    assert "r.toml, line 2" in sh("run", "r.toml", status=2).err
    Path("r.toml").write_text("#" * 2**23)
    assert "4 MiB" in sh("run", "r.toml", status=2).err


def test_overrides_replace_their_alternative_and_paths_follow_their_origin(sh, tmp_path):
    Path("sub").mkdir()
    path = Path(sh.recipe("sub/r.toml"))
    recipe = read_recipe(path, {"run.epochs": 2, "data.eval_path": "test.npz"})
    assert (recipe.run.steps, recipe.data.holdout) == (None, None)
    assert recipe.data.arguments["path"] == str(tmp_path / "sub/blobs.npz")
    assert recipe.data.eval_path == str(tmp_path / "test.npz")


def test_a_dry_run_describes_the_run_and_writes_nothing(sh):
    groups = [{"match": "bias", "kind": "sgd"}]
    recipe = sh.recipe(optimizer={"groups": groups}, params={"freeze": ["0/kernel"]})
    plan = sh.json("run", recipe, "--dry-run")
    assert {p["name"]: p["group"] for p in plan["parameters"]} == {
        "hidden/layers/0/bias": "group0 (sgd)",
        "hidden/layers/0/kernel": "frozen",
        "output/bias": "group0 (sgd)",
        "output/kernel": "main (adam)",
    }
    assert plan["total"] == 8 + 3 + 24
    assert plan["memory"]["weights"] == 4 * (35 + 32)
    assert plan["memory"]["optimizer"] == 4 * (2 * 24 + 1)
    assert plan["recipe"]["optimizer"]["b2"] == 0.999
    assert "Estimated memory" in sh("run", recipe, "--dry-run").out
    assert not Path("runs").exists()


def test_run_never_overwrites(sh):
    assert "Next: trainer eval runs/r" in sh("run", sh.recipe()).out
    before = sh.contents("runs")
    assert "trainer resume runs/r" in sh("run", "r.toml", status=2).err
    assert "not empty" in sh("run", "r.toml", "--dir", "runs", status=2).err
    assert sh.contents("runs") == before


def test_a_users_exception_keeps_its_traceback(sh):
    with pytest.raises(ZeroDivisionError, match="the user's own"):
        sh("run", sh.recipe(task={"kind": sh.plugin("broken")}))
    assert not Path("runs").exists()


def test_a_missing_file_with_a_shipped_recipes_name_is_pointed_out(sh):
    assert "shipped recipe 'digits'" in sh("run", "digits.toml", "--set", "x.y=1", status=2).err
    assert "shipped recipe" not in sh("run", "digits", "--set", "x.y=1", status=2).err
