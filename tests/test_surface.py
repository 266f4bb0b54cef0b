"""The public surface, a line for each name, argument, flag, recipe key and JSON field.

A line of surface/released.txt never goes. What is new since then is listed in surface/added.txt.
"""

import dataclasses
import inspect
from pathlib import Path

import typer.main

import trainer
import trainer.protocols
from trainer.cli.app import app
from trainer.config import schema
from trainer.config.validation import _tables_in
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly import plugins
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.sparse.rows import ROW_RULES

LISTS = Path(__file__).parent / "surface"
# These fields are keyed by the user's own names.
FREE = ("metrics", "recipe", "settings", "excluded", "columns", "dropped", "unseen", "damaged")
COMMANDS = [
    "init t.csv --label y --out t.toml",
    "run r.toml --dry-run",
    "run r.toml --dry-run --on h100",
    "run r.toml --stop-at 10",
    "resume runs/r",
    "count-params runs/r",
    "inspect runs/r --verify",
    "eval runs/r",
    "explain runs/r",
    "predict runs/r blobs.npz --out p.csv",
    "export runs/r --out w.safetensors",
    "export runs/r --format jax --out portable",
    "sample text --tokens 1",
    "sweep r.toml --dir sweep",
    "compare runs/r sweep",
    "report runs/r --out r.html",
    "diff runs/r w.safetensors",
    "average runs/r w.safetensors --out mean.safetensors",
    "ema runs/r --width 0.05",
    "ls runs",
    "schema",
    "doctor",
]


def signature(name, function):
    for place, p in enumerate(parameters_of(function).values()):
        where = "keyword" if p.kind is p.KEYWORD_ONLY else place
        yield f"python {name}({where}: {p.name}{'' if p.default is p.empty else f'={p.default!r}'})"


def is_class(value):
    return inspect.isclass(value) and value.__module__.startswith("trainer")


def python_names(sh):
    for name in trainer.__all__:
        value = getattr(trainer, name)
        yield f"python {name}"
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            yield from signature(name, value)
    for name in trainer.protocols.__all__:
        value = getattr(trainer.protocols, name)
        own = [*vars(value), *vars(value).get("__annotations__", ())] if is_class(value) else []
        yield f"python protocols.{name}"
        yield from (f"python protocols.{name}.{part}" for part in own if part[0] != "_")
    loaded = trainer.load("runs/r")
    yield from signature("load().predict", loaded.predict)
    yield from (f"python load().{name}" for name in dir(loaded) if name[0] != "_")
    for name, result in (
        ("run", trainer.resume("runs/r")),
        ("count_params", trainer.count_params("runs/r")),
    ):
        yield from (f"python {name}().{field.name}" for field in dataclasses.fields(result))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if not p.opts[0].startswith("-")]
        yield f"command {name} takes {len(arguments)}"
        for p in command.params:
            if p not in arguments:
                yield f"command {name} {p.opts[0]} = {'required' if p.required else p.default}"


def recipe_keys(table=schema.Recipe, prefix=""):
    for name, field in table.model_fields.items():
        if inner := next(_tables_in(field.annotation), None):
            yield from recipe_keys(inner, f"{prefix}{name}.")
        if inner in (None, schema.Logger):  # That table may still be a string.
            yield f"key {prefix}{name} = {'required' if field.is_required() else field.default}"


def component_keys():
    kinds = {k: v for table in components.BUILT_IN.values() for k, v in table.items()}
    for kind, factory in (
        {k: plugins.resolve(k, "kind", kinds) for k in kinds} | ROW_RULES
    ).items():
        yield f"kind {kind}"
        for name, p in parameters_of(factory).items():
            if name not in ("rngs", "spec", "hardware", "batch_size"):
                yield f"kind {kind} {name} = {'required' if p.default is p.empty else p.default}"


def fields(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from fields(item, prefix)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield f"json {prefix}{name}"
            if name not in FREE:
                yield from fields(item, f"{prefix}{name}.")


def test_the_surface_is_as_listed(sh, monkeypatch, cpu_as_any_gpu):
    for group in ("FLOATS", "INTEGERS", "COMPLEX"):
        monkeypatch.setattr(f"trainer.core.engine.devices.probes.{group}", ())
    sh.recipe(eval={"metric": "loss"}, targets={"a": {"kind": "power", "snapshot_every": 5}})
    Path("t.csv").write_text("x,y\n1,a\n2,b\n3,a\n")
    Path("text").symlink_to(Path(__file__).parent / "format-1/text")
    found = {*flags(), *recipe_keys(), *component_keys()}
    for command in COMMANDS:
        name = command.split()[0] + " --dry-run" * ("--dry-run" in command)
        found |= {*fields(sh.json(*command.split()), f"{name} ")}
    found |= {*python_names(sh), *fields(sh.history("runs/r"), "metrics.jsonl ")}
    released, added = (
        {*(LISTS / n).read_text().splitlines()} for n in ("released.txt", "added.txt")
    )
    # What had to be given may have gained a default, since every released call gives it.
    givable = {line.partition(" = ")[0] + " = required" for line in found}
    assert sorted(released - found - givable) == []
    assert sorted(found - released) == sorted(added)
