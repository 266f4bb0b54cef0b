"""A key takes effect, or is refused.

A run that has saved at step 0 is given each key anew. It must then stand exactly where a new run
with that key would: with the same state, recipe and encoding.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import pytest
import tomli_w
from numpy.testing import assert_allclose
from PIL import Image

from trainer.config import schema
from trainer.config.overrides import flatten
from trainer.config.recipe import read_recipe
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.sparse.rows import ROW_RULES
from trainer.core.kits.language.data.tokenizer import Characters

CODE = """
import numpy as np

def loss(model, batch):
    return (model(batch["x"]) ** 2).mean()

def other(model, batch):
    return abs(model(batch["x"])).mean()

def show(model):
    return {"one": 1.0}

def tell(model):
    return {"two": 2.0}

def reward(prompts, completions):
    return [float(len(set(each))) for each in completions]

def length(prompts, completions):
    return [float(len(each)) for each in completions]

def log(record):
    pass

def examples(shift: int = 0):
    return [{"x": np.float32([n + shift, n % 3]), "y": n % 2} for n in range(40)]
"""
GPT = {"kind": "gpt", "layers": 1, "heads": 2, "width": 8}
TEXT = {"data": {"kind": "text", "path": "a.txt", "context": 8}, "model": GPT}
CHAT = {"data": {"kind": "chat", "path": "chats.jsonl", "context": 64}, "model": GPT}
QUIZ = {"name": "a", "path": "quiz.jsonl"}
TABLE = {"data": {"path": "a.csv", "label": "y"}}
IMAGES = {"data": {"kind": "images", "path": "images"}}
SOURCE = {"kind": "code.py:examples"}
GRPO = {
    "data": {"kind": "prompts", "path": "chats.jsonl"},
    "model": GPT | {"context": 32},
    "task": {"kind": "grpo", "reward": "code.py:reward", "tokens": 4, "generations": 4},
}
BASE = {
    "run": {"steps": 20, "batch_size": 6},
    "data": {"path": "a.npz"},
    "model": {"kind": "mlp", "hidden": [4, 4]},
}
# For each table of the schema, and each built-in: where it stands, and a recipe that has it.
TABLES = {
    schema.Run: ("run", TEXT),
    schema.Data: ("data", {}),
    schema.Model: ("model", TABLE),
    schema.Task: ("task", {}),
    schema.Loss: ("losses.0", {"losses": [{"name": "a", "kind": "code.py:loss", "train": "."}]}),
    schema.Hook: ("eval.hooks.0", {"eval": {"hooks": [{"kind": "code.py:show"}]}}),
    schema.Augment: ("augment.0", IMAGES | {"augment": [{"kind": "flip"}]}),
    schema.Logger: ("log.logger", {}),
    schema.Optimizer: ("optimizer", {}),
    schema.Group: ("optimizer.groups.0", {"optimizer": {"groups": [{"match": "bias"}]}}),
    schema.Schedule: ("optimizer.schedule", {"optimizer": {"schedule": "warmup_stable_decay"}}),
    schema.Curve: (
        "schedules.0",
        {"schedules": [{"key": "optimizer.b1", "points": [[0, 0.9], [9, 0.8]]}]},
    ),
    schema.Target: ("targets.t", {"targets": {"t": {"kind": "ema"}}}),
    schema.Params: ("params", {}),
    schema.LayerDecay: (
        "params.layer_decay",
        {"params": {"layer_decay": {"rate": 0.5, "layers": r"(\d)"}}},
    ),
    schema.Lora: ("lora", {"lora": {"match": "kernel"}}),
    schema.WarmStart: ("warm_start", {"warm_start": {"path": "first"}}),
    schema.Eval: (
        "eval",
        {"eval": {"every": 5, "metric": "loss"}, "targets": {"t": {"kind": "ema"}}},
    ),
    schema.EvalSet: ("eval.sets.0", {"eval": {"sets": [{"name": "a", "path": "b.npz"}]}}),
    schema.Checkpoint: ("checkpoint", {}),
    schema.Log: ("log", {}),
    schema.Devices: ("devices", {}),
    schema.ShardingRule: ("devices.rules.0", None),
    "table": ("data", TABLE),
    "arrays": ("data", {}),
    "text": ("data", TEXT),
    "chat": ("data", CHAT),
    "images": ("data", IMAGES),
    "examples": ("data", {"data": {"source": SOURCE}}),
    "stream": ("data", {"data": {"kind": "stream", "source": SOURCE}}),
    "tokens": ("data", {"data": {"path": "ids.npy", "context": 8}, "model": GPT}),
    "prompts": ("data", GRPO),
    "mixture": ("data", {"data": {"sources": [{"name": "a", "path": "a.npz"}]}}),
    "mlp": ("model", TABLE),
    "cnn": ("model", IMAGES | {"model": {"kind": "cnn", "channels": [2], "hidden": [2]}}),
    "resnet": ("model", IMAGES | {"model": {"kind": "resnet", "channels": [2]}}),
    "tabular": ("model", TABLE | {"model": {"kind": "tabular", "hidden": [2]}}),
    "deepfm": ("model", TABLE | {"model": {"kind": "deepfm", "hidden": [2]}}),
    "gpt": ("model", TEXT),
    "llama": ("model", TEXT | {"model": GPT | {"kind": "llama"}}),
    "transformers": ("model", None),
    "records": ("data", None),
    "model_loss": ("task", None),
    "classification": ("task", {"task": {"kind": "classification"}}),
    "regression": ("task", {"task": {"kind": "regression"}}),
    "language": ("task", TEXT),
    "dpo": ("task", CHAT | {"task": {"kind": "dpo"}, "lora": {"match": "up/"}}),
    "grpo": ("task", GRPO),
    "dqn": (
        "task",
        {
            "data": None,
            "task": {"kind": "dqn", "env": "CartPole-v1", "buffer_size": 12, "steps_per_update": 1},
            "targets": {"old": {"kind": "periodic", "every": 2}},
        },
    ),
    **{
        kind: ("eval.sets.0", CHAT | {"eval": {"sets": [QUIZ | {"score": kind}]}})
        for kind in components.BUILT_IN["score"]
    },
    "samples": ("eval.hooks.0", TEXT | {"eval": {"hooks": [{"kind": "samples"}]}}),
    **{
        kind: ("augment.0", IMAGES | {"augment": [{"kind": kind}]})
        for kind in components.BUILT_IN["augment"]
    },
    **{
        kind: (
            "optimizer.groups.0",
            TABLE
            | {
                "model": {"kind": "deepfm", "hidden": []},
                "optimizer": {"groups": [{"match": "table", "kind": kind}]},
            },
        )
        for kind in ROW_RULES
    },
}
# A key is tried with the first of these with which a new run can start.
ANY = [
    True,
    False,
    2,
    3,
    4,
    12,
    72,
    0.3,
    1.5,
    [2],
    [2, 2],
    [0.3, 0.7],
    [[3, 4]],
    "7min",
    ["bias"],
    "bias",
]
VALUES = {
    "data.kind": "trainer.core.engine.data.arrays:ArrayData",
    "data.eval_path": "b.npz",
    "data.source": SOURCE | {"shift": 1},
    "data.eval_source": SOURCE | {"shift": 100},
    "data.sources": [{"name": "a", "path": "b.npz"}],
    "data.rename": {"x": "x"},
    "data.tokenizer": "ids.json",
    "data.encoding": "ascii",
    "data.label": "c",
    "data.label_map": {"no": "nay"},
    "data.weight": "n",
    "data.columns": ["n", "m", "c", "y"],
    "data.hashed": {"c": 5},
    "data.separator": ",",
    "data.field": "other",
    "data.fields": {"completion": "chosen"},
    "data.may_drop": ["tools"],
    "data.units": {"n": "kg"},
    **dict.fromkeys(["data.categorical", "data.text", "data.drop"], ("c",)),
    "model.kind": "tabular",
    "model.rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "task.kind": "regression",
    "task.env": "Acrobot-v1",
    "task.target": "old",
    "task.reward": "code.py:length",
    "losses.0.kind": "code.py:other",
    "losses.0.train": "kernel|bias",
    "eval.hooks.0.kind": "code.py:tell",
    "eval.hooks.0.prompts": ["a"],
    "augment.0.kind": "crop",
    "log.logger.kind": "code.py:log",
    "optimizer.kind": "prodigy",
    "optimizer.groups.0.match": "output",
    "optimizer.groups.0.kind": "sgd",
    "optimizer.schedule.kind": "cosine",
    "schedules.0.key": "optimizer.b2",
    "schedules.0.kind": "step",
    "schedules.0.points": [[0, 0.8], [9, 0.7]],
    "targets.t.kind": "frozen",
    "params.layer_decay.layers": r"layers/(\d)|output",
    "lora.match": "output",
    "warm_start.path": "second",
    "warm_start.weights": "model",
    "warm_start.rename": {"bias": "bias"},
    "eval.weights": "t",
    "eval.metric": "accuracy",
    "eval.also": "t",
    "eval.sets.0.kind": "arrays",
    "eval.sets.0.score": "loss",
    "eval.sets.0.metric": "code.py:length",
    "eval.sets.0.encoding": "ascii",
    "eval.sets.0.fields": {"gold": "answer"},
    "devices.count": 1,
    "devices.mesh": {"data": 1},
}
NEEDS = {
    "targets.t.width": {"targets.t.kind": "power"},
    "targets.t.snapshot_every": {"targets.t.kind": "power"},
    "targets.t.path": {"targets.t.kind": "frozen"},
    "targets.t.weights": {"targets.t.kind": "frozen", "targets.t.path": "first"},
    "targets.t.outputs": {"targets.t.kind": "frozen", "targets.t.path": "first"},
    "model.quantize": {"model.width": 64, "model.mlp_width": 64, "lora.match": "query"},
    "data.group": {"data.split": "group", "data.group": "n"},
    "task.reference": {"targets.bias": {"kind": "frozen"}, "targets.reference": {"kind": "frozen"}},
    "task.beta": {"targets.reference": {"kind": "frozen"}},
    "model.window": {"model.family": "mistral"},
}
VALUES |= {"targets.t.path": "first", "targets.t.weights": "model", "targets.t.width": 0.1}
VALUES |= {"data.group": "m", "task.reward_weights": [2.0]}
# These can be given only in a way that this test cannot set up, and have tests of their own.
ELSEWHERE = {
    *("model.pretrained", "model.revision", "model.ignore_config", "data.end_token"),
    *("devices.platform", "devices.threads", "devices.deterministic", "targets.t.outputs"),
    *("model.outputs", "model.inputs", "task.multilabel", "log.wandb", "log.mlflow"),
}
# A fork keeps the weights, where a new run would draw others.
CARRIED = {"run.seed", "task.ignore_label", "lora.rank", "lora.alpha", "lora.match"}
# These act on the state with the next step, which this test does not take.
WITH_THE_NEXT_STEP = {"run.on_spike", "optimizer.bounds", "optimizer.groups.0.bounds"}
# Each row of a table keeps the product of the decays that it has had so far.
WITH_THE_NEXT_STEP |= {"optimizer.groups.0.b1", "optimizer.groups.0.b2"}
SUPPLIED = {"rngs", "spec", "hardware", "batch_size", "learning_rate", "batch", "key", "model"}


def has_table(annotation):
    is_table = isinstance(annotation, type) and issubclass(annotation, schema.Table)
    return is_table or any(map(has_table, get_args(annotation)))


def keys_of(table):
    """Each key with its annotation."""
    if isinstance(table, type):
        fields = table.model_fields.items()
        return {name: field.annotation for name, field in fields if not has_table(field.annotation)}
    kinds = {kind: group for group, each in components.BUILT_IN.items() for kind in each}
    factory = ROW_RULES.get(table) or components.find(kinds[table], table)
    hints = get_type_hints(factory.__init__ if isinstance(factory, type) else factory)
    supplied = SUPPLIED | ({"tokenizer", "data"} if kinds.get(table) != "data" else set())
    return {name: hints.get(name) for name in parameters_of(factory) if name not in supplied}


def literals(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for inner in get_args(annotation) for value in literals(inner)]


QUICK = {"Run run.steps", "deepfm model.init_range", "WarmStart warm_start.path"}
QUICK |= {"Optimizer optimizer.kind", "Eval eval.metric"}
CASES = [
    pytest.param(
        tables, key, annotation, id=name, marks=[] if name in QUICK else [pytest.mark.slow]
    )
    for table, (place, tables) in TABLES.items()
    for own, annotation in keys_of(table).items()
    for key in [f"{place}.{own}"]
    for name in [f"{getattr(table, '__name__', table)} {key}"]
    if tables is not None and key not in ELSEWHERE
]


def test_every_table_and_built_in_is_walked():
    def below(table):
        return [table, *(each for sub in table.__subclasses__() for each in below(sub))]

    abstract = {schema.Table, schema.Component, schema.Rule, schema.Recipe}
    kinds = {kind for table in components.BUILT_IN.values() for kind in table}
    assert set(TABLES) == (set(below(schema.Table)) - abstract) | kinds | set(ROW_RULES)


@pytest.fixture
def files(sh):
    random = np.random.default_rng(0)
    for name in "abc":
        np.savez(f"{name}.npz", x=random.normal(size=(40, 3)), y=np.arange(40) % 2)
        Path(f"{name}.txt").write_text("".join(random.choice(list("abc \n"), 200)))
    Path("code.py").write_text(CODE)
    Path("ids.json").write_text(Characters("".join(map(chr, range(128)))).definition)
    rows = [f"{n},{n * n % 7},{'uvw'[n % 3]},{['no', 'yes'][n % 2]}\n" for n in range(40)]
    Path("a.csv").write_text("n,m,c,y\n" + "".join(rows))
    Path("b.csv").write_text("n,m,c,y\n" + "".join(rows[1:]))
    chats = [
        {"prompt": f"q{n}", "completion": "a", "chosen": "b", "rejected": "c"} for n in range(20)
    ]
    quiz = [{"prompt": f"r{n}", "choices": ["a", "b"], "answer": 0} for n in range(2)]
    for name, some in (("chats", chats), ("more", chats[1:]), ("quiz", quiz), ("exam", quiz[1:])):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in some))
    for name in ("ids", "more"):
        np.save(f"{name}.npy", random.integers(9, size=200, dtype="u2"))
    for number in range(20):
        file = Path(["images", "more"][number // 10], "ab"[number % 2], f"{number}.png")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(255, size=(4, 4, 3), dtype="u1")).save(file)


def standing(sh, run):
    recipe = flatten(read_recipe(Path(run, "recipe.toml")).as_dict())
    recipe = {key: re.sub(r".*/plugins/(\d+/)?", "", str(value)) for key, value in recipe.items()}
    return recipe, json.loads(Path(run, "data.json").read_text()), sh.digest(run)


def written(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(written, value))}]"
    return json.dumps(value)


@pytest.mark.parametrize(("tables", "key", "annotation"), CASES)
@pytest.mark.sampled(1)
def test_a_changed_key_does_what_it_does_in_a_new_run(sh, files, tables, key, annotation):
    Path("base.toml").write_text(tomli_w.dumps(BASE))
    if key.startswith(("warm_start.", "targets.")):
        for seed, name in enumerate(["first", "second"]):
            sh("run", "base.toml", "--dir", name, "--stop-at", 0, f"--set=run.seed={seed + 1}")
    Path("r.toml").write_text(tomli_w.dumps({k: v for k, v in (BASE | tables).items() if v}))
    if key == "data.processor" or (key == "data.tokenizer" and tables is TABLE):
        pytest.skip("Only a transformers model has this key.")
    if key == "data.workers" and tables.get("data", {}).get("kind") == "stream":
        pytest.skip("Only a Grain data set can be shared among workers.")
    needs = [f"--set={k}={written(v)}" for k, v in NEEDS.get(key, {}).items()]
    sh("run", "r.toml", "--dir", "old", "--stop-at", 0, *needs)
    before = standing(sh, "old")

    others = ["b.npz", "b.csv", "b.txt", "more.jsonl", "more.npy", "more"] * (key == "data.path")
    others += ["c.npz", "exam.jsonl"] * (key == "eval.sets.0.path")
    values = [VALUES[key]] if key in VALUES else [*others, *literals(annotation), *ANY]
    for value in values:
        change = ["--stop-at", 0, f"--set={key}={written(value)}"]
        shutil.rmtree("new", ignore_errors=True)
        started = sh("run", "r.toml", "--dir", "new", *needs, *change, status=None)
        if started.status == 0 and ((new := standing(sh, "new")) != before or key in VALUES):
            break
    else:
        pytest.fail(f"No value was found for {key}. Give one in VALUES.\n{started.err}")

    for run, how in (("fork", ["--dir", "fork"]), ("old", [])):
        ended = sh("resume", "old", *how, *change, status=None)
        if ended.status:
            assert ended.status == 2
            assert any(word in ended.err for word in (key.split(".")[0], "--dir NEW", "model.kind"))
            continue
        recipe, encoding, digest = standing(sh, run)
        assert recipe == new[0]
        fates = json.loads(Path(run, "run.json").read_text())["parent"] or {}
        has_new_form = any(fates.get(fate) for fate in ("grown", "made", "dropped"))
        if key in WITH_THE_NEXT_STEP or key == "model.dropout":  # Its layers draw random keys too.
            continue
        if not (how and (key in CARRIED or key.startswith("data.") or has_new_form)):
            assert (encoding, digest) == new[1:]


def rates(sh, run):
    return [record["train/learning_rate"] for record in sh.history(run)]


def test_an_extended_run_has_the_schedule_of_a_new_one(sh):
    sh("run", sh.recipe(optimizer={"schedule": "cosine"}))
    sh("resume", "runs/r", "--set", "run.steps=40")
    steps = np.arange(25, 41, 5)
    assert_allclose(rates(sh, "runs/r")[4:], 0.01 * (1 + np.cos(np.pi * (steps - 1) / 40)), 1e-4)


def test_steps_at_a_rate_of_0_are_refused(sh):
    sh("run", sh.recipe(optimizer={"schedule": {"kind": "cosine", "steps": 20}}))
    assert "schedule.steps=40" in sh("resume", "runs/r", "--set", "run.steps=40", status=2).err
    assert "no step is left" in sh("resume", "runs/r", "--set", "optimizer.b1=0.5", status=2).err


def test_a_scheduled_rate_takes_no_other_value_and_cools_down_linearly(sh):
    recipe = Path(sh.recipe(run={"steps": 2}, log={"every": 1}))
    curve = '[[schedules]]\nkey = "optimizer.learning_rate"\npoints = [[0, 0.0], [10, 0.1]]\n'
    recipe.write_text(recipe.read_text() + curve)
    sh("run", recipe)
    change = "--set", "optimizer.learning_rate=0.5"
    assert "schedules.0.points" in sh("resume", "runs/r", "--dir", "f", *change, status=2).err
    assert "schedules.0.points" in sh("run", recipe, "--dir", "f", *change, status=2).err
    sh("resume", "runs/r", "--dir", "f", "--cooldown", 4)
    assert rates(sh, "f")[2:] == pytest.approx([0.02, 0.015, 0.01, 0.005])


@pytest.mark.slow
def test_another_pretrained_model_is_refused_unless_it_has_only_moved(sh):
    llamas = Path(__file__).parents[1] / "kits/language/llamas"
    for folder in ("a/base", "b/base"):
        shutil.copytree(llamas / "llama", folder)
    np.save("ids.npy", np.arange(99) % 9)
    Path("ids.json").write_text(Characters("abcdefghi").definition)
    data = {"kind": "tokens", "path": "ids.npy", "context": 4, "tokenizer": "ids.json"}
    model = {"kind": "llama", "hidden": None, "pretrained": "a/base"}
    sh("run", sh.recipe(data=data, model=model, task=None), "--stop-at", 0)
    change = "--set", "model.pretrained=b/base", "--stop-at", 0
    for how in ([], ["--dir", "f"]):
        assert "initial weights" in sh("resume", "runs/r", *change, *how, status=2).err
    shutil.rmtree("a")
    sh("resume", "runs/r", *change)


def test_an_unfrozen_weight_takes_adams_first_step(sh):
    """That is the learning rate, whatever the gradient. With the old count it is 0.4 times that."""
    sh("run", sh.recipe(params={"freeze": ["output"]}))
    sh("resume", "runs/r", "--dir", "f", "--set", "params.freeze=[]", "--set", "run.steps=21")
    moved = sh.weights("f")["output/bias"] - sh.weights("runs/r")["output/bias"]
    assert_allclose(abs(moved), 0.02, rtol=1e-4)
    sh("resume", "runs/r", "--dir", "g", "--set", "params.freeze=[]", "--set", "run.steps=25")
    sh("resume", "f", "--dir", "h", "--set", "run.steps=25")
    assert sh.digest("h") == sh.digest("g")


def test_a_shadowed_group_and_skipping_the_past_are_refused(sh):
    groups = [{"match": "output"}, {"match": "output/bias", "learning_rate": 0.1}]
    assert "groups.1.match" in sh("run", sh.recipe(optimizer={"groups": groups}), status=2).err
    sh("run", sh.recipe(), "--stop-at", 5)
    assert "step 4" in sh("resume", "runs/r", "--set", "run.skip_steps=[[4, 6]]", status=2).err
