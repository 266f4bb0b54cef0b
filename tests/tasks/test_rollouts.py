"""Generation, `collect`, GRPO and pretrained teachers."""

import inspect
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax

import trainer
from trainer.config.recipe import SHIPPED, read_recipe
from trainer.core.models.llama import Llama
from trainer.core.runs.plan import Plan, build
from trainer.core.storage.stored import StoredRun
from trainer.core.storage.weights import read_copy
from trainer.core.tasks.grpo import GRPO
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
    return sh.recipe(data=data, model=TINY, task=task, run={"steps": 6, "batch_size": 9}, **tables)


@pytest.mark.parametrize("context", [64, 36])
def test_a_batch_gives_each_prompt_what_the_plain_model_would(context):
    """With the shorter context, the window slides."""
    model = Llama(layers=1, heads=2, width=8, context=context, vocabulary=11, rngs=nnx.Rngs(0))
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


@pytest.mark.parametrize("host", [False, True])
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


def test_a_reward_that_fails_is_named_with_its_prompt_after_a_save(sh):
    said = sh("run", grpo(sh, "own.py:failing"), "--set", "data.holdout=0", status=1).err
    assert "ZeroDivisionError" in said
    assert "The prompt was 'a'" in said
    assert sh.json("inspect", "runs/r")["step"] >= 2
    said = sh("resume", "runs/r", "--set", "task.reward=own.py:wordy", status=1).err
    assert "gave 'good', which is not a finite number" in said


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
    sh("run", "r.toml", "--stop-at", 2)
    Path("published/model.safetensors").unlink()
    sh("run", "r.toml", "--resume")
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
def test_ppo_takes_bfloat16(sh, recipe):
    plan = Plan(build(read_recipe(SHIPPED / f"{recipe}.toml", {"run.precision": "bfloat16"}), None))
    assert plan.shapes.carry["rollout"]["advantage"].dtype == np.float32
    assert plan.steps
