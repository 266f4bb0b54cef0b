"""A score belongs to what made it: the settings at its step, its weights and its data."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from trainer.config import schema
from trainer.config.overrides import flatten
from trainer.config.recipe import read_recipe
from trainer.config.validation import _tables_in
from trainer.core.engine.assembly import components
from trainer.core.engine.assembly.arguments import parameters_of
from trainer.core.engine.assembly.resolve import open_data, resolve
from trainer.core.engine.protocols.data import DataSchema
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.storage.folder import RunFolder
from trainer.core.tools.commands import watching
from trainer.core.tools.sweeps import comparability
from trainer.core.tools.sweeps.comparability import differences, meaning_of

# What may differ between runs whose held-out losses are ranked. All that is in these tables only
# decides which weights come to be scored.
TRAINING = ("model", "lora", "optimizer", "params", "warm_start", "augment", "schedules")
TRAINING += ("checkpoint", "log", "devices")
NEUTRAL = {
    "run": "steps epochs tokens batch_size microbatches seed precision on_nonfinite on_spike "
    "skip_steps max_time per_microbatch",
    "eval": "every weights metric mode patience batch_size also",
    "targets.a": "kind decay every warmup final_decay width snapshot_every include exclude",
    "data": "shuffle workers assume_unseen path",  # The content stands for the path.
}
NEUTRAL_IN_KIND = {
    "table": "categorical hashed drop scaling text tokenizer context",
    "images": "size channels crop stretch resample processor",
    "classification": "label_smoothing class_weights",
    "language": "z_loss",
    "grpo": "generations temperature updates clip beta reference",
    "dqn": "envs steps_per_update buffer_size warmup epsilon_start epsilon_end epsilon_steps",
}
RATE = "optimizer.learning_rate"
YS = {"y": np.arange(100) % 3}
TEXT = ("text", "tokens", "chat", "prompts", "records")
OWN = """
import jax.numpy as jnp, numpy as np
from flax import nnx
def net(rngs):
    return nnx.Linear(4, 3, rngs=rngs)
def factor():
    return 1
def loss(model, batch, scale: float = 1.0):
    return factor() * scale * model(batch["x"]) ** 2
def look(model, k: int = 1):
    return {"seen": np.int8(k), "is_fine": np.True_, "half": jnp.bfloat16(0.5)}
class Counting:
    loss = staticmethod(loss)
    def evaluate(self, model, batch):
        return loss(model, batch), {"x": batch["x"]}
    def summarize(self, means, kept):
        numbers = {"single": np.float32(0.25), "whole": len(kept["x"]), "long": np.int64(3)}
        return means | numbers | {"flag": True, "array": jnp.ones(()), "pair": np.ones(2, "f")}
class Scripted(nnx.Module):
    def __init__(self, early: float):
        self.w, self.early = nnx.Param(jnp.zeros(())), nnx.Variable(jnp.float32(early))
def fading(model, batch, step, offset: float = 0.0):
    early = model.early[...] + 0 * model.w[...]
    return offset + jnp.where((early < 1) & (step > 2), 9.0, early)
"""


def schema_keys(table=schema.Recipe, prefix=""):
    for name, field in table.model_fields.items():
        inner = next(_tables_in(field.annotation), None)
        item = "a." if name == "targets" else "0." if "list[" in str(field.annotation) else ""
        yield from schema_keys(inner, f"{prefix}{name}.{item}") if inner else [prefix + name]


def recipe_of(**tables):
    own = {"model": {"kind": "mlp"}, "data": {"kind": "arrays"}, "task": {"kind": "regression"}}
    return schema.Recipe.model_validate(own | tables)


def data_of(label_shape=(), **fingerprint):
    spec = DataSpec({"y": np.zeros(label_shape)})
    return DataSchema(spec, {f"data.{k}": v for k, v in ({"path": "a"} | fingerprint).items()})


@pytest.fixture
def counts(monkeypatch):
    """Whether two runs that differ only in this key are incomparable. No value has to be valid."""

    def counts(key, recipe, data):
        meanings = []
        for value in ("one", "two"):
            keys = flatten(recipe.as_dict()) | {key: value}
            monkeypatch.setattr(comparability, "keys_of", lambda recipe, keys=keys: dict(keys))
            encoded = replace(data, encoder={"definition": keys.get("data.tokenizer")})
            meanings.append(meaning_of("eval/loss", recipe, encoded, {}))
        return key in differences(meanings)

    return counts


def is_neutral(key):
    table, _, name = key.rpartition(".")
    return key.split(".")[0] in TRAINING or name in NEUTRAL.get(table, "").split()


def test_each_key_of_the_schema_counts_unless_it_is_known_not_to(counts):
    keys = [*schema_keys(), *(f"{table}.added_later" for table in (*NEUTRAL, "task")), "new.table"]
    keys = [key for key in keys if not key.startswith("schedules.")]  # As the key that each moves.
    found = {key for key in keys if not counts(key, recipe_of(), data_of())}
    assert found == set(filter(is_neutral, keys))


@pytest.mark.parametrize(
    ("table", "kind"), [(t, kind) for t in ("data", "task") for kind in components.BUILT_IN[t]]
)
def test_each_key_of_a_built_in_counts_unless_it_is_known_not_to(counts, table, kind):
    recipe = recipe_of(**{table: {"kind": kind}})
    data = data_of((8,) if kind in TEXT else ())
    keys = [f"{table}.{name}" for name in parameters_of(components.find(table, kind))]
    known = {f"{table}.{name}" for name in NEUTRAL_IN_KIND.get(kind, "").split()}
    found = {key for key in keys if not counts(key, recipe, data)}
    assert found == known | set(filter(is_neutral, keys))


def test_the_neutral_keys_of_a_table_leave_the_same_rows_held_out(sh):
    rows = [f"{n % 7},{'abc'[n % 3]},some words {n % 5},{n}.5\n" for n in range(60)]
    Path("t.csv").write_text("n,c,t,y\n" + "".join(rows))
    sh.recipe(data={"kind": "table", "path": "t.csv", "label": "y"}, task={"kind": "regression"})

    def held_out(**keys):
        recipe = read_recipe(Path("r.toml"), {f"data.{k}": v for k, v in keys.items()})
        source = open_data(resolve(recipe), None)[1].heldout
        return source[np.arange(len(source))]["y"].tolist()

    neutral = {"categorical": ["n"], "hashed": {"c": 5}, "drop": ["n"], "scaling": "robust"}
    for key, value in (neutral | {"text": ["t"], "shuffle": False}).items():
        assert held_out(**{key: value}) == held_out(), key
    assert held_out(skip_last=1) != held_out() != held_out(split_seed=1)


def arc(**keys):
    return {"eval": {"sets": [{"name": "arc", "path": "arc.npz", **keys}]}}


def hook(k):
    tables = {"data": {"kind": "arrays", "holdout": 0.2}}
    return tables | {"eval": {"hooks": [{"kind": "own:look", "k": k}]}}


def own_loss(**tables):
    return {"task": {"kind": "own:loss"}} | tables


def scheduled(key, end):
    return own_loss(schedules=[{"key": key, "points": [[0, 0], [9, end]]}])


def mixture(**keys):
    return {"data": {"kind": "mixture", "sources": [{"name": "web", **keys}]}}


def apart(**keys):
    return {"data": {"kind": "table", "eval_path": "e.csv", **keys}}


def teacher(path):
    return own_loss(targets={"t": {"kind": "frozen", "path": path}})


def losses(first, second):
    scales = {"a": first, "b": second}
    tables = [{"name": n, "kind": "own:loss", "train": n, "scale": s} for n, s in scales.items()]
    return {"task": {}, "losses": tables}


@pytest.mark.parametrize(
    ("metric", "one", "other", "unlike"),
    [
        ("eval/arc/loss", arc(), arc(context=4), ["eval.sets.0.context"]),
        ("eval/loss", arc(), arc(context=4), []),
        ("eval/seen", hook(1), hook(2), ["eval.hooks.0.k"]),
        ("eval/rmse", hook(1), hook(2), []),
        ("eval/loss", scheduled("task.a", 1), scheduled("task.a", 2), ["task.a.points"]),
        ("eval/loss", scheduled("optimizer.b1", 1), scheduled("optimizer.b1", 0), []),
        ("eval/loss", own_loss(), own_loss(run={"batch_size": 8}), ["eval.batch_size"]),
        ("eval/accuracy", own_loss(), {"task": {"kind": "classification"}}, []),
        ("eval/loss", {}, {"task": {"kind": "regression", "new": 1}}, ["task.new"]),
        ("eval/loss", teacher("a"), teacher("b"), ["targets.t.path"]),
        ("eval/a/loss", losses(1, 1), losses(2, 2), ["losses.0.scale"]),
        ("eval/loss", mixture(weight=1), mixture(weight=2), []),
        ("eval/loss", mixture(weight="a"), mixture(weight="b"), ["data.sources.0.weight"]),
        ("eval/loss", mixture(), mixture(holdout=0.5), ["data.sources.0.holdout"]),
        ("eval/loss", apart(), apart(skip_last=1), []),
        ("eval/loss", apart(), apart(eval_path="f.csv"), ["data.eval_path"]),
        ("eval/loss", apart(validation=0.1), apart(validation=0.2), ["data.validation"]),
        ("eval/loss", {}, {"augment": [{"kind": "mixup"}]}, []),
        ("train/loss", {}, {"augment": [{"kind": "mixup"}]}, ["augment.0.kind"]),
    ],
)
def test_a_key_counts_for_the_metrics_that_it_bears_on(metric, one, other, unlike):
    meanings = [meaning_of(metric, recipe_of(**each), data_of(), {}) for each in (one, other)]
    assert differences(meanings) == unlike


def test_files_count_by_their_content():
    def meaning(metric, tables, sets=None, **fingerprint):
        return meaning_of(metric, recipe_of(**tables), data_of(**fingerprint), sets or {})

    assert meaning("eval/loss", {}) != meaning("eval/loss", {}, path="b")
    first = meaning("eval/loss", apart(), eval_path="e")
    assert first == meaning("eval/loss", apart(eval_path="moved.csv"), path="b", eval_path="e")
    assert first != meaning("eval/loss", apart(), eval_path="f")
    first = meaning("eval/arc/loss", arc(), {"arc": "1"})
    assert first == meaning("eval/arc/loss", arc(path="moved.npz"), {"arc": "1"}, path="b")
    assert first != meaning("eval/arc/loss", arc(), {"arc": "2"})


def test_a_loss_counts_by_its_own_code_and_not_by_the_rest_of_its_file(sh):
    def meaning(code):
        Path("own.py").write_text(code)
        return meaning_of("eval/loss", recipe_of(task={"kind": "own.py:loss"}), data_of(), {})

    assert meaning(OWN) == meaning(OWN.replace("Linear(4, 3", "Linear(4, 9") + "# A comment.")
    assert meaning(OWN) != meaning(OWN.replace("return 1", "return 2"))


def test_a_score_is_shown_with_the_settings_in_force_at_its_step(sh):
    sh.recipe(eval={"every": 10, "metric": "loss"})
    sh("run", "r.toml", "--dir", "runs/a")
    sh("run", "r.toml", "--dir", "runs/slow", "--set", f"{RATE}=1e-4")
    sh("resume", "runs/a", "--dir", "runs/longer", "--set=run.steps=30", f"--set={RATE}=0.01")
    sh("resume", "runs/a", "--set", "run.steps=21", "--set", f"{RATE}=50.0")
    longer, spoilt, _ = sh.json("compare", "runs")["rows"]
    assert (spoilt["settings"], spoilt["steps"]) == ({"run.steps": 20, RATE: 0.02}, [20])
    assert (spoilt["earlier"], spoilt["weights"]) == (None, "model")
    assert (longer["settings"][RATE], longer["steps"]) == (0.01, [30])
    assert longer["earlier"] == f"{RATE} = 0.02 through step 20"

    # As an older run has it, which did not record the recipe that it changed.
    RunFolder(Path("runs/a")).update_metadata(earlier=[], recorded_after=20)
    row = sh.json("compare", "runs")["rows"][1]
    assert (row["settings"][RATE], row["earlier"]) == (None, "unknown settings")
    assert row["values"] == spoilt["values"]


@pytest.mark.slow
def test_the_report_shows_the_recipe_that_was_scored(sh):
    sh("run", sh.recipe(eval={"metric": "loss"}))
    sh("resume", "runs/r", "--set", "run.steps=21", "--set", f"{RATE}=50.0")
    sh("report", "runs/r", "--out", "r.html")
    page = Path("r.html").read_text()
    assert "learning_rate = 0.02" in page and "learning_rate = 50" not in page


def test_a_fork_to_other_data_has_no_score_of_its_parents(sh):
    sh("run", sh.recipe())
    np.savez("other.npz", **{name: -array for name, array in np.load("blobs.npz").items()} | YS)
    changes = "--set=data.path=other.npz", "--set=run.steps=30"
    sh("resume", "runs/r", "--dir", "fork", *changes, "--stop-at", 21)
    assert sh.json("compare", "runs/r", "fork")["rows"][1]["values"] == []


def test_only_different_seeds_are_repeats(sh):
    sh("sweep", sh.recipe(run={"steps": 4}), f"{RATE}=0.02,0.01", "--seeds", 2, "--dir", "s")
    best, other = sh.json("compare", "s")["rows"]
    expected = scipy.stats.ttest_ind(best["values"], other["values"], equal_var=False).pvalue
    assert other["p_value"] == pytest.approx(expected)
    shutil.copytree("s", "copy")
    rows = sh.json("compare", "s", "copy")["rows"]
    assert [row["values"] for row in rows] == [best["values"], other["values"]]
    assert (rows[1]["p_value"], rows[1]["seeds"]) == (other["p_value"], [0, 0, 1, 1])

    for seed in (5, 6):
        changes = f"--set=run.seed={seed}", "--set=run.steps=5"
        sh("resume", best["runs"][0], "--dir", f"forks/{seed}", *changes)
    (row,) = sh.json("compare", "forks")["rows"]
    assert (row["seeds"], len(row["values"]), row["interval"]) == ([0, 0], 1, None)


@pytest.mark.slow
def test_runs_on_other_content_at_one_path_are_not_repeats(sh):
    sh.recipe(run={"steps": 1}, data={"holdout": None, "eval_path": "test.npz"})
    x = np.random.default_rng(1).normal(size=(3, 100, 4))
    np.savez("test.npz", x=x[2, :20], y=YS["y"][:20])
    for seed in (0, 1):
        np.savez("blobs.npz", x=x[seed], **YS)
        sh("run", "r.toml", "--dir", f"runs/{seed}", "--set", f"run.seed={seed}")
    result = sh.json("compare", "runs")
    assert (result["comparable"], result["keys"], len(result["rows"])) == (True, ["data"], 2)


def test_a_damaged_history_gives_no_score(sh):
    sh("run", sh.recipe())
    history = Path("runs/r/metrics.jsonl")
    history.write_text(history.read_text().replace('"eval/loss": 0.', '"eval/loss": 0.0'))
    assert "Best" not in sh("compare", "runs/r").out


@pytest.mark.parametrize(
    ("grid", "trial", "expected"),
    [
        (["model.early=1.0,2.0,3.0,0.5"], "early=0.5", [0.5, 9]),
        (["task.offset=0.0,1.0,2.0,3.0"], "offset=3.0", [4, 4, 4, 4]),
    ],
)
@pytest.mark.sampled(1)
def test_a_trial_is_pruned_by_its_latest_value_and_only_against_its_like(sh, grid, trial, expected):
    Path("own.py").write_text(OWN)
    model = {"kind": "own.py:Scripted", "hidden": None, "early": 1.0}
    sh.recipe(run={"steps": 8}, model=model, task={"kind": "own.py:fading"}, eval={"every": 2})
    result = sh.json("sweep", "r.toml", *grid, "--prune", "--dir", "s")
    assert result["comparable"] == trial.startswith("early")
    history = sh.history(f"s/{trial},seed=0")
    assert [record["eval/loss"] for record in history if "eval/loss" in record] == expected


def test_any_kind_of_number_is_a_metric(sh):
    Path("own.py").write_text(OWN)
    evaluation = {"hooks": [{"kind": "own.py:look"}], "metric": "seen", "mode": "max"}
    ended = sh.json("run", sh.recipe(task={"kind": "own.py:Counting"}, eval=evaluation))
    expected = {"single": 0.25, "whole": 20, "long": 3, "flag": 1, "array": 1}
    expected |= {"seen": 1, "is_fine": 1, "half": 0.5}
    evaluated = sh.json("eval", "runs/r")
    assert (ended["best"]["value"], evaluated["pair"]) == (1, [1, 1])
    assert {name: evaluated[name] for name in expected} == expected
    expected["loss"] = evaluated["loss"]
    last = sh.history("runs/r")[-1]
    assert {k[5:]: v for k, v in last.items() if k.startswith("eval/")} == expected
    sh("eval", "runs/r", "--watch")
    assert json.loads(Path("runs/r/scores/watched/20.json").read_text())["metrics"] == expected


@pytest.mark.slow
def test_watching_ends_when_the_run_has_failed(sh, monkeypatch):
    Path("log.py").write_text("def log(record): assert record['step'] < 10, 'the logger broke'")
    with pytest.raises(AssertionError, match="the logger broke"):
        sh("run", sh.recipe(log={"logger": "log.py:log"}, eval={"every": 5}))
    monkeypatch.setattr(watching, "_SECONDS", None)  # To wait would raise.
    assert sh.json("eval", "runs/r", "--watch")["scores"][-1]["step"] == 10


@pytest.mark.slow
def test_watched_scores_keep_their_weights_and_their_data_apart(sh):
    sh("run", sh.recipe(targets={"ema": {"kind": "ema", "decay": 0.5}}))
    x = np.random.default_rng(1).normal(size=(3, 20, 4))
    found = []
    for number, path in enumerate(["a/test.npz", "b/test.npz", "b/test.npz"]):
        Path(path).parent.mkdir(exist_ok=True)
        np.savez(path, x=x[number], y=YS["y"][:20])
        found += sh.json("eval", "runs/r", "--watch", "--data", path)["scores"]
    assert sh.json("eval", "runs/r", "--watch", "--data", "a/test.npz")["scores"] == []
    found += sh.json("eval", "runs/r", "--watch")["scores"]
    sh("resume", "runs/r", "--set", "eval.weights=ema")
    found += sh.json("eval", "runs/r", "--watch")["scores"]
    stored = [json.loads(p.read_text())["metrics"] for p in Path("runs/r/scores").glob("*/20.json")]
    assert sorted(each["loss"] for each in stored) == sorted({each["loss"] for each in found})
    assert len(stored) == 5
    sh.weights("runs/r")
    refused = sh("eval", "runs/r", "--watch", "--weights", "export.safetensors", status=2)
    assert "own weights" in refused.err


@pytest.mark.slow
def test_compare_and_report_execute_nothing_from_a_run(sh):
    Path("own.py").write_text(f"{OWN}open('ran', 'w').close()")
    Path("t.csv").write_text(
        "a,b,c,d,y\n"
        + "".join(f"{n},{n % 7},{n % 5}.5,{n % 9},{'xyz'[n % 3]}\n" for n in range(60))
    )
    data = {"kind": "table", "path": "t.csv", "label": "y"}
    sh("run", sh.recipe(data=data, model={"kind": "own.py:net", "hidden": None}))
    shutil.copytree("runs/r", "strangers")  # This process has not loaded its code from there.
    Path("ran").unlink()
    sh("compare", "strangers")
    sh("report", "strangers", "--out", "r.html")
    assert not Path("ran").exists()


def test_a_metric_from_a_variable_leaves_the_ranking_to_the_loss(sh, monkeypatch):
    monkeypatch.setenv("METRIC", "accuracy")
    sh("run", sh.recipe(eval={"metric": "${env:METRIC}"}))
    (row,) = sh.json("compare", "runs")["rows"]
    assert row["values"] == [sh.history("runs/r")[-1]["eval/loss"]]
