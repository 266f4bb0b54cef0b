"""Generation, `collect`, GRPO and pretrained teachers."""

import inspect
import json
import shutil
from functools import partial
from operator import attrgetter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import trainer
from trainer.config.recipe import SHIPPED, read_recipe
from trainer.core.engine.parameters.adapters.linen import LinenModel
from trainer.core.engine.parameters.network import Network
from trainer.core.engine.restoring.teachers import with_teachers
from trainer.core.engine.runs.building import build
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.engine.storage.weights import read_copy
from trainer.core.kits.language.data.tokenizer import Bytes, Characters
from trainer.core.kits.language.models import attention
from trainer.core.kits.language.models.gpt import GPT
from trainer.core.kits.language.models.llama import Llama
from trainer.core.kits.language.tasks import generation, rewards, sampling
from trainer.core.kits.language.tasks.grpo import GRPO
from trainer.core.kits.language.tasks.language import without_dropout
from trainer.protocols import TextCodec

TINY = {"kind": "gpt", "hidden": None, "layers": 1, "heads": 1, "width": 8, "context": 8}
OWN = """
import jax, jax.numpy as jnp, numpy as np, trainer

class Counting:
    updates = 3
    def __init__(self, host=False): self.host = host
    def init(self, key): return {"rollouts": jnp.int32(0), "x": jnp.zeros((2, 4))}
    def collect(self, carry, model, key):
        x = jax.random.normal(key, (2, 4)) + model(carry["x"]).mean()
        return {"rollouts": carry["rollouts"] + 1, "x": np.asarray(x) if self.host else x}
    def prepare(self, carry, batch, model): return carry, {"x": carry["x"]}
    def loss(self, model, batch, carry):
        return trainer.Loss(model(batch["x"]) ** 2, metrics={"rollouts": carry["rollouts"]})

def right(prompts, completions, answer):
    return [float(a[:1] == c[:1]) for a, c in zip(answer, completions)]
def short(prompts, completions, **fields): return [-len(set(c)) for c in completions]
calls = []
def failing(prompts, completions):
    calls.append(1)
    return [1 / (p != "a" or len(calls) < 3) for p in prompts]
def wordy(prompts, completions): return ["good"] * len(prompts)
def look(model, tokenizer, key):
    return {"said": trainer.complete(model, tokenizer, ["a"], key, 2)[0]}
def loss(model, batch, targets):
    return (model(batch["x"]) - targets["teacher"](batch["x"])) ** 2
"""


def grpo(sh, reward, **tables):
    Path("own.py").write_text(OWN)
    records = [{"prompt": p, "answer": p[-1]} for p in ("a", "b", "ab", "ba", "abc", "c") * 2]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = {"kind": None, "path": "p.jsonl", "tokenizer": "characters", "holdout": 0.25}
    task = {"kind": "grpo", "reward": reward, "generations": 4, "tokens": 2}
    task |= tables.pop("task", {})
    tables = {"model": TINY, "run": {"steps": 6, "batch_size": 9}} | tables
    return sh.recipe(data=data, task=task, **tables)


@pytest.mark.parametrize(("context", "window"), [(64, None), (64, 9), (36, None)])
@pytest.mark.slow
def test_a_batch_gives_each_prompt_what_the_plain_model_would(monkeypatch, context, window):
    """Prompts and caches are read in parts that overlap. The shorter context slides."""
    monkeypatch.setattr(generation, "_PREFILL", 50)
    monkeypatch.setattr(attention, "_CPU_SPAN", 7)
    sizes = {"layers": 1, "heads": 2, "kv_heads": 1, "width": 8, "vocabulary": 11}
    model = Llama("mistral", **sizes, context=context, window=window, rngs=nnx.Rngs(0))
    model = jax.tree.map(lambda weight: 9 * weight, model)
    random = np.random.default_rng(0)
    prompts = [random.integers(11, size=length).tolist() for length in (1, 7, 33, 35)]
    rows = np.array([prompt + [-1] * (35 - len(prompt)) for prompt in prompts])
    found = jax.device_get(trainer.generate(model, rows, jax.random.key(0), 5, [3], temperature=0))
    forward = jax.jit(lambda tokens: model(tokens[None])[0])
    for number, tokens in enumerate(prompts):
        chances = []
        while len(chances) < 5 and not (chances and tokens[-1] == 3):
            window = tokens[-context:]
            logits = forward(np.pad(window, (0, context - len(window))))[len(window) - 1]
            tokens.append(int(logits.argmax()))
            chances.append(log_softmax(logits).max())
        assert_array_equal(found.tokens[number], tokens + [-1] * (40 - len(tokens)))
        assert_allclose(
            found.log_probabilities[number][found.is_answer[number]], chances, atol=1e-4
        )


def tiny_gpt():
    return GPT(layers=1, heads=1, width=8, context=99, vocabulary=11, rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_copies_of_a_prompt_read_it_once_and_a_loss_may_generate(monkeypatch):
    model = tiny_gpt()
    prompts = np.array([[1, 2, 3], [4, -1, -1]])
    read = []
    extend = generation._extend
    monkeypatch.setattr(generation, "_extend", lambda *a: read.append(a[2].shape) or extend(*a))

    def loss(model):
        drawn = trainer.generate(model, prompts, jax.random.key(0), 4, copies=3).tokens
        return model(jnp.maximum(drawn, 0)).sum(), drawn

    gradient, shared = jax.jit(jax.grad(loss, has_aux=True))(model)
    assert set(read) == {(2, 3), (6, 1)}
    assert gradient.norm.scale[...].any()
    apart = jax.jit(lambda x: trainer.generate(model, x, jax.random.key(0), 4).tokens)
    assert_array_equal(shared, apart(prompts.repeat(3, axis=0)))
    assert len(np.unique(shared, axis=0)) == 6


def test_batches_are_sized_by_the_memory_and_change_no_answer(monkeypatch):
    model = tiny_gpt()
    generator = generation.Generator(generation.Sampler(11), (), 99)
    prompts = [[1 + number] * (1 + number) for number in range(4)]

    def answered(memory):
        monkeypatch.setattr(sampling, "memory_of", lambda device: memory)
        done = []
        return sampling.answers(model, generator, prompts, jax.random.key(0), 3, done.append), done

    (together, one_batch), (apart, batches) = answered(2**30), answered(50_000)
    assert (one_batch, batches) == ([4], [2, 4])
    assert together == apart
    assert list(map(len, together)) == [3] * 4


@pytest.mark.parametrize("top_p", [0.0, 0.3, 0.9, 1.0])
def test_top_p_draws_what_a_sort_would(top_p):
    logits = np.random.default_rng(0).normal(0, 2, (200, 50)).astype("f")
    keys = jax.random.split(jax.random.key(0), 200)
    order = np.argsort(-logits)
    chances = np.take_along_axis(np.exp(log_softmax(logits, 1)), order, 1)
    kept = np.maximum((chances.cumsum(1) - chances < top_p).sum(1, keepdims=True), 1)
    nucleus = np.where(order.argsort() < kept, logits, -np.inf)
    drawn = jax.jit(jax.vmap(generation.Sampler(top_p=top_p)))(logits, keys)
    assert_array_equal(drawn, jax.vmap(jax.random.categorical)(keys, nucleus))


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.sampled(1)
def test_collect_runs_once_for_so_many_updates_and_resumes_within_them(sh, host):
    Path("own.py").write_text(OWN)
    task = {"kind": "own.py:Counting", "host": host}
    sh.recipe(task=task, data={"holdout": 0}, run={"steps": 8}, log={"every": 1})
    sh("run", "r.toml", "--dir", "whole")
    assert [r["train/rollouts"] for r in sh.history("whole")] == [1, 1, 1, 2, 2, 2, 3, 3]
    sh("run", "r.toml", "--stop-at", 4)
    sh("resume", "runs/r")
    assert sh.digest("runs/r") == sh.digest("whole")
    assert sh.json("explain", "whole", "--step", 7)["reproduced"]


@pytest.mark.slow
def test_grpo_resumes_shows_its_answers_and_answers_a_file(sh):
    tables = {"task": {"updates": 2, "beta": 0.1}, "eval": {"hooks": [{"kind": "own.py:look"}]}}
    tables["targets"] = {"reference": {"kind": "ema"}}
    sh("run", grpo(sh, ["own.py:right", "own.py:short"], **tables), "--dir", "whole")
    shutil.copy(inspect.getfile(GRPO), "copied.py")
    sh(
        "run",
        "r.toml",
        "--stop-at",
        3,
        "--set",
        "task.kind=copied.py:GRPO",
        "--set",
        "data.kind=prompts",
    )
    Path("own.py").unlink()
    sh("resume", "runs/r")
    assert sh.digest("runs/r") == sh.digest("whole")
    last = sh.history("runs/r")[-1]
    assert {"train/reward", "train/kl", "train/no_signal", "eval/reward/right"} <= set(last)
    assert last["eval/loss"] == -last["eval/reward"]
    assert last["train/length"] == 2
    assert "(reward" in Path("runs/r/media/6/worst answers.txt").read_text()
    sh("predict", "runs/r", "p.jsonl", "--out", "a.jsonl", "--tokens", 3, "--temperature", 1)
    lines = [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]
    assert lines[4] == {"prompt": "abc", "answer": "c", "completion": lines[4]["completion"]}
    assert trainer.load("runs/r").generate(["abc"], 3, temperature=1) == [lines[4]["completion"]]


@pytest.mark.slow
def test_a_reward_that_fails_is_named_with_its_prompt_after_a_save(sh):
    said = sh("run", grpo(sh, "own.py:failing"), "--set", "data.holdout=0", status=1).err
    assert "ZeroDivisionError" in said
    assert "The prompt was 'a'" in said
    assert sh.json("inspect", "runs/r")["step"] >= 2
    said = sh("resume", "runs/r", "--set", "task.reward=own.py:wordy", status=1).err
    assert "gave 'good', which is not a finite number" in said


def test_a_reward_may_be_a_partial_or_an_object():
    named = partial(len), attrgetter("size"), len
    assert list(map(rewards.name_of, named)) == ["len", "attrgetter", "len"]


def test_the_loss_of_grpo():
    class Two:
        size = 2
        end_token = None

    example = dict.fromkeys(("x", "record"), jax.ShapeDtypeStruct((1,), np.int32))
    given = {"spec": trainer.DataSpec(example), "batch_size": 1, "tokenizer": TextCodec(Two(), 3)}
    task = GRPO(len, 2, 2, updates=2, beta=0.5, **given)

    def model_of(chance):
        return lambda x: jnp.log(jnp.broadcast_to(jnp.array([1 - chance, chance]), (*x.shape, 2)))

    batch = {
        "tokens": np.array([[0, 1, 0], [0, 1, -1]]),
        "is_answer": np.array([[0, 1, 1], [0, 1, 0]], bool),
        "log_probabilities": np.log(np.full((2, 3), 0.5)),
        **dict.fromkeys(("advantage", "reward", "no_signal"), np.array([1.0, -1.0])),
    }
    loss = task.loss(model_of(0.8), batch, {"reference": model_of(0.6)})
    ratios = np.array([1.6, 0.4, 1.6])
    gaps = np.array([0.6 / 0.8, 0.4 / 0.2, 0.6 / 0.8])
    expected = np.array([-1.2, -0.4, 1.6]) + 0.5 * (gaps - np.log(gaps) - 1) * ratios
    assert_allclose(loss.values[loss.weights], expected, rtol=1e-5)


@pytest.mark.slow
def test_grpo_follows_its_schedules_and_has_no_dropout(sh):
    """The rate is 0, so the model stays its reference. Only at the first step is it greedy."""
    points = {"temperature": [[0, 1e-6], [1, 9.0]], "clip": [[0, 0.2], [1, 0.1]]}
    points["beta"] = [[0, 0.0], [1, 0.5]]
    grpo(
        sh,
        "own.py:short",
        model=TINY | {"dropout": 0.5},
        run={"steps": 2, "batch_size": 9},
        targets={"reference": {"kind": "frozen"}},
        optimizer={"learning_rate": 0.0},
        log={"every": 1},
    )
    schedules = (f'{{key = "task.{key}", points = {each}}}' for key, each in points.items())
    sh("run", "r.toml", "--set", "data.holdout=0", "--set", f"schedules=[{','.join(schedules)}]")
    first, second = sh.history("runs/r")
    assert first["train/no_signal"] == 1 > second["train/no_signal"]
    assert first["train/grad_norm"] == 0 < second["train/grad_norm"]
    assert first["train/kl"] == second["train/kl"] == 0


def test_a_scheduled_beta_keeps_trained_adapters_as_its_reference(sh):
    grpo(sh, "own.py:short", lora={"match": "mlp/"}, warm_start={"path": "w.safetensors"})
    schedules = [{"key": "task.beta", "points": [[0, 0.0], [5, 0.1]]}]
    recipe = with_teachers(read_recipe(Path("r.toml"), {"schedules": schedules}))
    assert recipe.targets["reference"].kind == "frozen"


def test_a_traced_temperature_gives_the_log_probabilities_of_its_value():
    logits = jnp.array([0.0, 1.0, 3.0])

    @jax.jit
    def drawn(temperature):
        model = lambda x: jnp.broadcast_to(logits, (*x.shape, 3))  # noqa: E731
        return trainer.generate(
            model, np.zeros((20, 1), int), jax.random.key(0), 1, (), temperature
        )

    hot = drawn(4.0)
    assert set(hot.tokens[:, 1].tolist()) == {0, 1, 2}
    assert_allclose(hot.log_probabilities[:, 1], log_softmax(logits / 4)[hot.tokens[:, 1]], 1e-6)
    assert set(drawn(0.0).tokens[:, 1].tolist()) == {2}


def plain_model(key):
    return {"w": jnp.ones(())}, lambda params, x, training: x * (not training)


def equinox_model(key):
    return pytest.importorskip("equinox").nn.Dropout(0.5)


def linen_model(key):
    return LinenModel(linen.Dropout(0.5), ((jnp.ones((1, 9)),)), nnx.Rngs(key))


@pytest.mark.parametrize("make", [plain_model, equinox_model, linen_model])
def test_dropout_is_turned_off_in_any_kind_of_model(make):
    network = Network(make)
    key = jax.random.key(0)
    model = network.bind(network.initialize(key), key, training=True, batched=True)
    x = jnp.ones((2, 9))
    assert_array_equal(without_dropout(model, training=True)(x), x)
    assert (model(x) != x).all()


@pytest.mark.slow
def test_dpo_has_no_dropout_in_a_pytorch_model(sh):
    pytest.importorskip("torch")
    Path("net.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Embedding(256, 4), nn.Dropout(), nn.Linear(4, 256))"
    )
    Path("p.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    sh.recipe(
        data={"kind": "chat", "path": "p.jsonl", "context": 32, "holdout": 0},
        model={"kind": "net.py:net", "hidden": None},
        task={"kind": "dpo"},
        targets={"reference": {"kind": "frozen"}},
        run={"steps": 1},
    )
    sh("run", "r.toml")
    assert sh.history("runs/r")[0]["train/loss"] == pytest.approx(np.log(2))


@pytest.mark.slow
def test_a_long_prompt_changes_no_answer_or_gradient_and_widens_no_other_row(monkeypatch):
    model = GPT(
        layers=1, heads=1, width=8, context=12, vocabulary=256, remat=True, rngs=nnx.Rngs(0)
    )
    prompts = np.array([[5] * 9, [6, 7] + [-1] * 7])
    example = dict.fromkeys(("x", "record"), jax.ShapeDtypeStruct((9,), np.int32))
    shapes, score = [], GPT.map_logits
    monkeypatch.setattr(GPT, "map_logits", lambda *a: (shapes.append(a[2].shape), score(*a))[1])

    def results(usual):
        spec = trainer.DataSpec(example, usual_length=usual)
        task = GRPO(len, 2, 3, spec=spec, batch_size=1, tokenizer=TextCodec(Bytes(), 12))

        @jax.jit
        def gradient(model, x):
            batch = task.evaluate(model, {"x": x, "record": x}, jax.random.key(0))[1]
            batch |= dict.fromkeys(("advantage", "reward", "no_signal"), jnp.array([1.0, -2.0]))

            def total(model):
                return (task.loss(model, batch, {}).values * batch["is_answer"][:, 1:]).sum()

            return batch["tokens"], jax.grad(total)(model)

        return jax.tree.leaves([gradient(model, prompts[rows]) for rows in ([0, 1], [1, 1])])

    narrow = results(2)
    assert set(shapes) == {(2, 4), (1, 11)}
    for ours, plain in zip(narrow, results(None), strict=True):
        assert_allclose(ours, plain, atol=1e-4)


@pytest.mark.slow
def test_a_pretrained_teacher_needs_no_run_and_no_files_afterwards(sh):
    Path("t.txt").write_text("abcdefgh\n" * 9)
    data = {"kind": "text", "path": "t.txt", "holdout": 0, "context": 8}
    sh(
        "run",
        sh.recipe(data=data, model=TINY | {"width": 4}, task={"kind": "language"}),
        "--dir",
        "t",
    )
    sh("export", "t", "--format", "transformers", "--out", "published")
    teacher = {"kind": "frozen", "model": {"kind": "gpt", "pretrained": "published"}}
    task = {"kind": f"{SHIPPED}/distill.py:loss"}
    sh.recipe(data=data, model=TINY, task=task, targets={"teacher": teacher})
    Path("other.json").write_text(Characters("hgfedcba\n").definition)
    refusal = sh("run", "r.toml", "--set", "data.tokenizer=other.json", status=2).err
    assert "other ids than data.tokenizer" in refusal
    sh("run", "r.toml", "--stop-at", 2, "--set", "data.tokenizer=characters")
    Path("published/model.safetensors").unlink()
    sh("run", "r.toml", "--resume", "--set", "data.tokenizer=characters")
    run = StoredRun.open("runs/r")
    kept = read_copy(run.folder.open(20), "teacher")
    for name, array in sh.weights("t").items():
        assert_array_equal(kept[name], array)


def test_patience_on_a_task_that_scores_no_loss_is_refused_before_training(sh):
    refusal = sh("run", "ppo", "--set", "eval={every=400,patience=2}", status=2).err
    assert "this task has no 'loss'" in refusal
    assert "return" in refusal
    assert not Path("runs/ppo").exists()


@pytest.mark.parametrize("recipe", ["ppo", "pendulum"])
@pytest.mark.sampled(1)
def test_ppo_takes_bfloat16(sh, recipe):
    plan = build(read_recipe(SHIPPED / f"{recipe}.toml", {"run.precision": "bfloat16"}), None)
    assert plan.programs.shapes.carry["rollout"]["advantage"].dtype == np.float32
    assert plan.programs.steps


@pytest.mark.parametrize(("longest", "count"), [(1, 0), (33, 7), (300, 200), (512, 0), (600, 9)])
def test_a_batchs_shape_leaves_room_for_whole_answers_after_its_padding(longest, count):
    generator = generation.Generator(generation.Sampler(), (), 512)
    width, capacity = sampling._shape(generator, longest, count)
    assert longest <= width <= capacity - count
    assert (capacity <= 512) == (longest + count <= 512)


@pytest.mark.parametrize("wrong", [{"temperature": -1}, {"top_k": -1}, {"top_p": 5.0}])
def test_a_way_of_sampling_that_means_nothing_is_refused(wrong):
    with pytest.raises(trainer.InputError, match=next(iter(wrong))):
        generation.Sampler(**wrong)
