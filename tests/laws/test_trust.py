"""A run's code is executed only with the user's trust, and no secret is stored."""

import shutil
from pathlib import Path

import pytest
import typer.main

import trainer
from trainer.cli.app import app

MODEL = """
from flax import nnx
open("ran", "w").close()

def net(rngs):
    return nnx.Linear(4, 3, rngs=rngs)
"""
LOGGER = """
def log(record, recipe, api_key: str = "", uri: str = "", pad_token: str = "<pad>"):
    with open("sent", "a") as file:
        print(api_key, uri, pad_token, file=file)
    with open("config", "w") as file:
        print(recipe, file=file)
    if record["step"] == 20:
        raise OSError(f"cannot reach {uri}")
"""
# For each command: what it is given beside a stranger's run, and whether it then needs trust.
USES = {
    "run": (["r.toml", "--resume", "--dir", "theirs"], True),
    "resume": (["theirs"], True),
    "eval": (["theirs"], True),
    "predict": (["theirs", "blobs.npz", "--out", "p.csv"], True),
    "sample": (["theirs"], True),
    "export": (["theirs", "--format", "jax", "--out", "out"], True),
    "explain": (["theirs", "--step", 3], True),
    "ema": (["theirs"], True),
    "sweep": (["taught.toml", "--grid", "run.seed=0,1"], True),
    "count-params": (["theirs"], False),
    "inspect": (["theirs", "--verify"], False),
    "ls": (["theirs"], False),
    "prune": (["theirs"], False),
    "compare": (["theirs"], False),
    "report": (["theirs", "--out", "report.html"], False),
    "diff": (["theirs", "theirs/checkpoints/5"], False),
    "average": (["theirs", "theirs/checkpoints/5", "--out", "mean.safetensors"], False),
}
OPEN_NO_RUN = {"init", "schema", "doctor"}


def as_another_user(monkeypatch, name="other"):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path(name).absolute()))


def test_no_command_executes_a_strangers_code_unasked(sh, monkeypatch):
    assert set(typer.main.get_command(app).commands) == set(USES) | OPEN_NO_RUN
    Path("m.py").write_text(MODEL)
    sh("run", sh.recipe(model={"kind": "m.py:net", "hidden": None}), "--dir=mine", "--stop-at=5")
    shutil.copytree("mine", "theirs")
    Path("ran").unlink()
    as_another_user(monkeypatch)
    sh.recipe("taught.toml", targets={"teacher": {"kind": "frozen", "path": "theirs"}})
    sh.recipe()
    for command, (arguments, needs_trust) in USES.items():
        ended = sh(command, *arguments, status=2 if needs_trust else 0)
        assert ("plugins/m.py:net" in ended.err and "--trust" in ended.err) == needs_trust, command
        assert not Path("ran").exists(), command
    with pytest.raises(trainer.InputError, match="trust=True"):
        trainer.load("theirs")
    assert sh.json("count-params", "theirs", "--exclude", "bias")["total"] == 12

    assert trainer.load("theirs", trust=True).step == 5
    assert Path("ran").exists()
    sh("eval", "mine")  # The same code.
    with Path("mine/plugins/m.py").open("a") as file:
        file.write("# edited")
    assert "--trust" in sh("eval", "mine", status=2).err


def test_the_users_own_recipe_resumes_on_a_new_machine(sh, monkeypatch):
    sh("run", sh.recipe(model=sh.model("Annotated")), "--stop-at", 0)
    as_another_user(monkeypatch)
    sh("run", "r.toml", "--resume", "--stop-at", 0)


def test_an_edited_recipe_or_an_installed_function_needs_trust(sh, monkeypatch):
    sh("run", sh.recipe(), "--stop-at", 0)
    as_another_user(monkeypatch)
    sh("resume", "runs/r", "--stop-at", 0)
    file = Path("runs/r/recipe.toml")
    logger = 'logger = {kind = "shutil:copyfile", dst = "copied"}'
    file.write_text(file.read_text().replace("[log]", f"[log]\n{logger}"))
    assert "shutil:copyfile" in sh("resume", "runs/r", status=2).err


def stored_text(sh, folder):
    return b"".join(sh.contents(folder).values()).decode(errors="ignore")


def test_a_literal_secret_is_used_but_never_stored(sh, monkeypatch):
    Path("lg.py").write_text(LOGGER)
    logger = {"kind": "lg.py:log", "uri": "http://bob:hunter22@localhost"}
    key, uri = "--set=log.logger.api_key=sekrit", f"--set=log.logger.uri={logger['uri']}"
    monkeypatch.setattr("sys.argv", ["trainer", "run", key])
    sh("run", sh.recipe(log={"logger": logger}), key, "--stop-at", 5)
    assert "--set log.logger.uri=" in sh("resume", "runs/r", key, status=2).err
    ended = sh("resume", "runs/r", key, uri, "--set", "optimizer.b1=0.8", "--stop-at", 10)
    with pytest.raises(OSError, match="hunter22"):
        sh("run", "r.toml", "--resume", key)
    assert Path("sent").read_text() == "sekrit http://bob:hunter22@localhost <pad>\n" * 4
    sh("eval", "runs/r")
    sh("report", "runs/r", "--out", "runs/report.html")
    shown = sh("run", "r.toml", key, "--dry-run").out + ended.err
    everything = stored_text(sh, "runs") + Path("config").read_text() + shown
    assert "cannot reach" in everything
    assert "sekrit" not in everything and "hunter22" not in everything


def test_a_variable_is_read_at_each_use_and_stored_as_written(sh, monkeypatch):
    Path("lg.py").write_text(LOGGER)
    values = {"KEY": "first", "DATA": str(Path.cwd()), "ACT": "gelu", "PRECISION": "float32"}
    sh.recipe(
        run={"precision": "${env:PRECISION}"},
        data={"path": "${env:DATA}/blobs.npz"},
        model={"activation": "${env:ACT}"},
        log={"logger": {"kind": "lg.py:log", "api_key": "${env:KEY}"}},
    )
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    sh("run", "r.toml", "--stop-at", 5)
    monkeypatch.setenv("KEY", "second")
    sh("resume", "runs/r", "--stop-at", 10)
    assert Path("sent").read_text().split() == ["first", "<pad>", "second", "<pad>"]
    assert "${env:DATA}/blobs.npz" in Path("runs/r/recipe.toml").read_text()
    assert "second" not in stored_text(sh, "runs").replace("per_second", "")

    monkeypatch.delenv("KEY")
    assert (
        "log.logger.api_key: the environment variable KEY" in sh("resume", "runs/r", status=2).err
    )
    monkeypatch.delenv("DATA")
    sh("predict", "runs/r", "blobs.npz", "--out", "p.csv")
    monkeypatch.setenv("ACT", "tanh")
    assert "model.activation" in sh("eval", "runs/r", "--data", "blobs.npz", status=2).err
    as_another_user(monkeypatch)
    assert "the environment's KEY" in sh("eval", "runs/r", status=2).err
    sh("ls")


def test_the_secret_of_an_old_run_is_not_stored_again(sh):
    shutil.copytree(Path(__file__).parents[1] / "format-3/stream", "old")
    sh("resume", "old", "--trust", "--set", "optimizer.b1=0.8", "--stop-at", 3)
    assert "not-a-real-key" not in stored_text(sh, "old")
