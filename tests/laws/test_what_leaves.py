"""What leaves is what was trained, and no more."""

import inspect
import json
import runpy
import shutil
import typing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tomli_w
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import trainer
from trainer.cli.app import app
from trainer.cli.commands.export import Format
from trainer.config import schema
from trainer.config.recipe import read_recipe
from trainer.config.validation import _tables_in
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.storage.outputs import check_unread
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.language.data.tokenizer import Characters
from trainer.core.kits.language.models.llama_format import keeping_its_tokenizer
from trainer.core.tools.export import onnx_rules
from trainer.core.tools.export.comparison import Expected

OWN = """
def look(model, files: list):
    return {"note": "Seen."}
def log(record, api_key: str = "", uri: str = ""):
    pass
"""
GPT = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 8}
LLAMA = Path(__file__).parents[1] / "kits/language/llamas/llama"
TEXT = {"kind": "text", "path": "t.txt", "context": 8, "holdout": 0}
TABLE = {"kind": "table", "path": "t.csv"}

# No command overwrites a file that it or the recipe reads.

# For each option that names an output, a command that would write over one of the files `read.*`.
OUTPUTS = {
    "average --out": "average runs/r:a runs/r:a --out read.safetensors",
    "compare --out": "compare runs --out read.html",
    "ema --out": "ema runs/r --out read.safetensors",
    "eval --media": "eval runs/r --media .",
    "export --out": "export runs/r --format onnx --out read.onnx",
    "init --out": "init read.csv --label y --out r.toml",
    "predict --out": "predict runs/r blobs.npz --out read.csv",
    "report --out": "report runs --out read.html",
    "sample --out": "sample runs/r --hook 0 --out .",
    "schema --out": "schema --out read.json",
}
RUN_FOLDERS = {"run --dir", "resume --dir", "sweep --dir"}


def test_no_command_overwrites_what_a_run_reads(sh):
    options = {
        f"{command.name} --{name}"
        for command in app.registered_commands
        for name, parameter in inspect.signature(command.callback).parameters.items()
        if "OptionInfo" in str(parameter.annotation)
        and ("Path" in str(parameter.annotation) or "out" in name)
    }
    assert options == {*OUTPUTS, *RUN_FOLDERS}
    files = ["note.txt", "read.safetensors", "read.onnx", "read.csv", "read.html", "read.json"]
    for file in files:
        Path(file).write_text("x,y\n1,a\n2,b\n")
    Path("own.py").write_text(OWN)
    hooks = [{"kind": "own.py:look", "files": files}]
    targets = {"a": {"kind": "power", "snapshot_every": 1}}
    sh("run", sh.recipe(run={"steps": 1}, eval={"hooks": hooks}, targets=targets))
    sh("export", "runs/r", "--out", "w.safetensors")
    own_inputs = [
        "export runs/r --weights w.safetensors --out w.safetensors",
        "average runs/r runs/r --weights w.safetensors --out w.safetensors",
        "average runs/r w.safetensors --out w.safetensors",
    ]
    before = sh.contents(".")
    for command in [*OUTPUTS.values(), *own_inputs]:
        assert command.split()[-1] in sh(*command.split(), status=2).err
    assert sh.contents(".") == before


# The keys that take any text and never name a file of their own.
NOT_PATHS = {
    *("kind", "name", "key", "metric", "weights", "revision", "architecture", "end_token"),
    *("label", "weight", "group", "field", "target", "reference", "prompts"),
    *("every", "timeout", "match", "layers", "head", "processor"),
}


def takes_text(annotation):
    return annotation is str or str in typing.get_args(annotation)


def text_keys(table=schema.Recipe, at=()):
    """The place of each key of the schema and of the built-ins that takes any text."""
    for name, field in table.model_fields.items():
        if inner := next(_tables_in(field.annotation), None):
            slot = [0] if "list[" in str(field.annotation) else []
            slot = ["a"] if "dict[" in str(field.annotation) else slot
            yield from text_keys(inner, (*at, name, *slot))
        elif takes_text(field.annotation) and typing.get_origin(field.annotation) not in (
            list,
            dict,
        ):
            yield (*at, name)
    built_in = {schema.EvalSet: "data"}.get(table, table.__name__.lower())
    for kind in components.BUILT_IN.get(built_in, ()):
        for name, parameter in parameters_of(components.find(built_in, kind)).items():
            is_list = typing.get_origin(parameter.annotation) in (list, dict, typing.Annotated)
            if takes_text(parameter.annotation) and not is_list:
                yield (*at, name)
                if table is schema.Data:
                    yield (*at, "sources", 0, name)


def recipe_with(place, value):
    raw = {
        "data": {"sources": [{"name": "a"}]},
        "model": {"kind": "mlp"},
        "warm_start": {"path": "elsewhere"},
        "targets": {"a": {"kind": "frozen", "path": "elsewhere", "model": {"kind": "mlp"}}},
        "eval": {"sets": [{"name": "b", "path": "elsewhere"}], "hooks": [{"kind": "samples"}]},
        "task": {},
    }
    table = raw
    for part in place[:-1]:
        table = table[part]
    table[place[-1]] = value
    return raw


def stored_as_recipe(raw):
    """As if the run had trained with this recipe, which lies in another folder."""
    Path("lab/r.toml").write_text(tomli_w.dumps(raw))
    text = tomli_w.dumps(read_recipe(Path("lab/r.toml")).as_dict())
    StoredRun.open("runs/r").folder.update_metadata(recipe=text)


def is_refused(out):
    try:
        check_unread(Path(out), "runs/r")
    except trainer.InputError:
        return True
    return False


def test_every_key_that_names_a_file_protects_it(sh):
    sh("run", sh.recipe(), "--stop-at", 0)
    Path("lab/days").mkdir(parents=True)
    for file in ("lab/days/1.csv", "lab/other.csv", "far.csv"):
        Path(file).touch()
    Path("lab/days/far.csv").symlink_to(Path("far.csv").absolute())
    Path("link").symlink_to("lab")
    unprotected = []
    for place in {place for place in text_keys() if place[-1] not in NOT_PATHS}:
        stored_as_recipe(recipe_with(place, "days/1.csv"))
        if not is_refused("lab/days/1.csv"):
            unprotected.append(place)
    assert unprotected == []

    outs = [
        "link/days/1.csv",
        "far.csv",
        "lab/days/new.csv",
        "lab/days/deep/1.csv",
        "lab/other.csv",
    ]
    for path, refused in {"days": 2, "days/*.csv": 3, "days/**/*.csv": 4}.items():
        stored_as_recipe(recipe_with(("data", "path"), path))
        assert list(filter(is_refused, outs)) == outs[:refused]


def test_answers_keep_their_prompts_file_the_training_file_and_every_field(sh):
    Path("chats.jsonl").write_text('{"prompt": "a", "completion": "b", "reference": "c"}\n')
    shutil.copy("chats.jsonl", "asked.jsonl")
    data = {"kind": "chat", "path": "chats.jsonl", "context": 32, "holdout": 0}
    sh("run", sh.recipe(data=data, model=GPT, task=None), "--stop-at", 0)
    for out in ("chats.jsonl", "asked.jsonl"):
        assert "overwrite" in sh("predict", "runs/r", "asked.jsonl", "--out", out, status=2).err
    sh("predict", "runs/r", "asked.jsonl", "--out", "a.jsonl", "--tokens", 0)
    record = json.loads(Path("a.jsonl").read_text())
    assert record == {"prompt": "a", "completion": "", "reference": "c", "reference_2": "b"}


# An export is compared with the run on real inputs, in the label's units.

PICTURES = {"data": {"path": "p.npz"}}
MODELS = {
    "mlp": {"data": TABLE | {"label": "due"}, "task": {"kind": "regression"}},
    "tabular": {"data": TABLE | {"label": "class", "scaling": "robust"}},
    "deepfm": {"data": TABLE | {"label": "class"}},
    "cnn": PICTURES | {"model": {"channels": [2]}},
    "resnet": PICTURES | {"model": {"channels": [2], "hidden": None}},
    "gpt": {"data": TEXT, "model": GPT, "task": None},
    "llama": {"data": TEXT, "model": GPT, "task": None},
}


def write_data():
    """Returns the inputs, as a user has them. The table's times are seconds since 1970."""
    random = np.random.default_rng(0)
    seconds = 1_700_000_000 + random.integers(1000, size=40)
    table = {
        "at": seconds.astype(float),
        "year": random.integers(2000, 2020, size=40).astype(np.float32),
        "size": random.choice(np.array(["3.00", "big", "tRUE"], object), 40),
        "due": seconds + 50.5,
        "class": np.where(seconds % 1000 > 500, "late", "early").astype(object),
    }
    rows = [table, *zip(*table.values(), strict=True)]
    Path("t.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    pictures = random.integers(256, size=(20, 4, 4, 3), dtype=np.uint8)
    np.savez("p.npz", x=pictures, y=np.arange(20) % 2)
    Path("t.txt").write_text("abcdefgh\n" * 9)
    tokens = random.integers(9, size=(3, 8), dtype=np.int32)
    return {"t.csv": table, "p.npz": {"x": pictures}, "t.txt": {"x": tokens}}


def by_onnx(inputs):
    session = onnxruntime.InferenceSession("m.onnx")
    given = {each.name: inputs[each.name] for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, given), strict=True))


def test_every_built_in_model_is_exported():
    assert {*MODELS, "transformers"} == set(components.BUILT_IN["model"])  # See tests/pytorch.


@pytest.mark.parametrize(
    "kind", ["mlp", *(pytest.param(kind, marks=pytest.mark.slow) for kind in list(MODELS)[1:])]
)
def test_an_export_gives_what_the_run_does(sh, kind):
    tables = MODELS[kind] | {"model": MODELS[kind].get("model", {}) | {"kind": kind}}
    inputs = write_data()[tables["data"]["path"]]
    sh("run", sh.recipe(**tables, run={"steps": 5}))
    trained = trainer.load("runs/r")
    is_text = tables["data"] is TEXT
    expected = {"prediction": trained.model(inputs["x"])} if is_text else trained.predict(inputs)
    sh("export", "runs/r", "--format", "onnx", "--out", "m.onnx")
    sh("export", "runs/r", "--format", "jax", "--out", "m")
    for found in (by_onnx(inputs), runpy.run_path("m/model.py")["predict"](inputs)):
        if "probabilities" in found:
            assert_array_equal(found["prediction"], expected["prediction"].astype(str))
            assert_allclose(found["probabilities"].T, list(expected.values())[1:], atol=1e-5)
        else:
            assert_allclose(found["prediction"], expected["prediction"], rtol=0, atol=1e-3)
    Path(tables["data"]["path"]).unlink()
    assert "drawn rows" in sh("export", "runs/r", "--format", "onnx", "--out", "m.onnx").err


def test_the_check_finds_what_only_real_rows_or_the_classes_show(sh, monkeypatch):
    np.savez("far.npz", x=np.linspace(-3, 3, 20)[:, None], y=np.arange(20) % 2)
    sh("run", sh.recipe(data={"path": "far.npz"}, model={"hidden": []}))
    export = "export", "runs/r", "--format", "onnx", "--out", "m.onnx"
    dot = onnx_rules.RULES["dot_general"]

    def capped(graph, form, x, *rest, **given):
        x = replace(x, name=graph.node("Min", x, np.float32(1)))
        return dot(graph, form, x, *rest, **given)

    with monkeypatch.context() as patch:
        patch.setitem(onnx_rules.RULES, "dot_general", capped)
        assert "differs from the model" in sh(*export, status=1).err
    monkeypatch.setitem(onnx_rules.RULES, "argmax", onnx_rules.RULES["argmin"])
    assert "other classes" in sh(*export, status=1).err
    assert not Path("m.onnx").exists()


def test_a_difference_is_measured_in_the_labels_own_spread():
    years = Expected({"prediction": np.array([2018.0, 2022.0])}, center=2020, scale=2)
    with pytest.raises(trainer.RunError, match=r"by 0\.05"):
        years.difference({"prediction": np.array([2018.1, 2022.0])}, slice(None))


@pytest.mark.slow
def test_a_policy_keeps_to_its_bounds(sh):
    sh("run", "pendulum", "--dir", "p", "--stop-at", 0)
    sh("export", "p", "--out", "w.safetensors")
    weights = {name: 300 * array for name, array in load_file("w.safetensors").items()}
    save_file(weights, "w.safetensors")
    sh("export", "p", "--weights", "w.safetensors", "--format", "onnx", "--out", "m.onnx")
    x = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32)
    actions = by_onnx({"x": x})["prediction"]
    assert (actions.min(), actions.max()) == (-2, 2)  # Pendulum-v1's torque.


def test_a_scaled_label_is_never_written_as_it_is(sh):
    write_data()
    code = "class Task:\n label = 'values'\n def loss(self, model, batch): return model(batch['x'])"
    Path("own.py").write_text(code)
    sh.recipe(
        data=TABLE | {"label": "due", "drop": ["size", "class"]}, task={"kind": "own.py:Task"}
    )
    sh("run", "r.toml", "--stop-at", 0)
    assert "`predict` method" in sh("predict", "runs/r", "t.csv", "--out", "p.csv", status=2).err


def test_a_tokenizer_that_transformers_would_replace_is_refused():
    config = {"model_type": "qwen2", "use_sliding_window": True}
    with pytest.raises(trainer.InputError, match=r"model\.window"):
        keeping_its_tokenizer(config, {}, Characters("ab").definition)


@pytest.mark.slow
def test_an_adapter_whose_base_cannot_be_read_comes_with_it(sh):
    shutil.copytree(LLAMA, "base")
    write_data()
    model = {"kind": "llama", "hidden": None, "pretrained": "base"}
    data = TEXT | {"tokenizer": "characters"}
    sh("run", sh.recipe(data=data, model=model, task=None, lora={"match": "up"}))
    shutil.rmtree("base")
    sh("export", "runs/r", "--format", "peft", "--out", "out")
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] is None
    written = load_file("out/base/model.safetensors")
    for name, array in load_file(LLAMA / "model.safetensors").items():
        assert_array_equal(written[name], array)


# No secret or local path is in anything exported.


@pytest.mark.parametrize(
    "form",
    [
        form
        if form in ("safetensors", "transformers")
        else pytest.param(form, marks=pytest.mark.slow)
        for form in Format
    ],
)
@pytest.mark.sampled(1)
def test_an_export_holds_no_secret_and_no_path(sh, form):
    home = Path("My Data (1)").absolute()
    shutil.copytree(LLAMA, home / "base")
    (home / "base/tokenizer.json").write_text(Characters("abcdefgh\n").definition)
    (home / "t.txt").write_text("abcdefgh\n" * 9)
    (home / "own.py").write_text(OWN)
    sh.recipe(
        data=TEXT | {"path": f"{home}/t.txt"},
        model={"kind": "llama", "hidden": None, "pretrained": f"{home}/base"},
        task=None,
        lora={"match": "/up/"},
        log={"logger": {"kind": f"{home}/own.py:log"}},
    )
    sh("run", "r.toml", "--stop-at", 0)
    run = StoredRun.open("runs/r")
    secrets = {  # As in a run of an earlier release.
        "log.logger": {"kind": "own.py:log", "api_key": "sekrit1", "uri": "http://a:sekrit2@b"},
        "eval.hooks": [{"kind": "own.py:look", "pin": 918273645}],
        "optimizer.schedule": {"kind": f"{home}/own.py:look", "pin": 918273645},
        "warm_start": {"path": "s3://sekrit3/runs/a"},
    }
    run.folder.update_metadata(recipe=tomli_w.dumps(run.recipe.with_values(secrets).as_dict()))
    sh("export", "runs/r", "--out", home / "w.safetensors")
    out = f"out/m.{form}"
    sh(
        "export",
        "runs/r",
        "--format",
        form,
        "--weights",
        home / "w.safetensors",
        "--out",
        out,
        "--trust",
    )
    exported = b"".join(sh.contents("out").values())
    places = [Path.cwd(), Path(trainer.__file__).parent, Path(np.__file__).parents[1]]
    private = ["sekrit", "918273645", home.name, *map(str, places)]
    assert [text for text in private if text.encode() in exported] == []
    if form == "transformers":
        assert '"/up/"' in Path(out, "README.md").read_text()
