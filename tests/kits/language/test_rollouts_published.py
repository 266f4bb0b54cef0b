"""Generation and GRPO against transformers and TRL, and on SmolLM2."""

import inspect
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import trainer
from trainer.core.engine.inference.trained import text_codec
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.kits.language.tasks.grpo import GRPO
from trainer.core.tools.commands.export import export_run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Hi",
    "What is the capital of France?",
    "Write one sentence about the sea, and then say which of its words is the longest, and why.",
    "Say what this means: " + "the more it changes, the more it stays the same. " * 8,
]


def exact(prompts: list[str], completions: list[str], answer: list[str]) -> list[float]:
    """0 without the right sum. With it, the fewer characters come before it the better."""
    places = (given.find(right) for right, given in zip(answer, completions, strict=True))
    return [10 / (10 + place) if place >= 0 else 0 for place in places]


def recipe_in(folder: Path, **tables: dict) -> dict:
    pairs = [(a, b) for a in range(1, 13) for b in range(1, 13)]
    records = [{"prompt": f"What is {a} plus {b}?", "answer": str(a + b)} for a, b in pairs]
    Path("reward.py").write_text(inspect.getsource(exact))
    system = {"system": "Be brief."}
    (folder / "sums.jsonl").write_text("\n".join(json.dumps(r | system) for r in records))
    return {
        "run": {"steps": 24, "batch_size": 2},
        "data": {"path": str(folder / "sums.jsonl"), "holdout": 1 / 3},
        "model": {"kind": "llama", "pretrained": MODEL},
        "task": {"kind": "grpo", "reward": "reward.py:exact", "tokens": 12},
        "optimizer": {"kind": "adamw", "learning_rate": 1e-3, "clip_norm": 1.0},
        "eval": {"batch_size": 16, "at_start": False},
        "log": {"every": 2},
    } | tables


@pytest.mark.parity
def test_greedy_answers_are_transformers_alone_and_in_company(sh, online):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    folder = Path.cwd()
    trainer.run(recipe_in(folder, lora={"match": "attention/"}), folder / "run", stop_at=0)
    ours = trainer.load(folder / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=24, do_sample=False)[0]
        expected.append(tokenizer.decode(tokens[given["input_ids"].shape[1] :], True))
    assert ours.generate(QUESTIONS, 24) == expected
    assert [ours.generate(question, 24)[0] for question in QUESTIONS[:2]] == expected[:2]


@pytest.mark.parity
def test_the_loss_and_gradient_of_grpo_are_trls(sh, online):
    datasets, torch, trl = map(pytest.importorskip, ("datasets", "torch", "trl"))
    folder = Path.cwd()
    tiny = {"kind": "llama", "layers": 2, "width": 16, "heads": 2, "context": 64}
    recipe = recipe_in(folder, model=tiny)
    recipe["data"] |= {"tokenizer": MODEL}
    for seed in (0, 1):
        trainer.run(recipe, folder / f"run{seed}", {"run.seed": seed}, stop_at=0)
    export_run(folder / "run0", folder / "model", form="transformers")
    model, reference = (trainer.load(folder / f"run{seed}").model for seed in (0, 1))
    run = StoredRun.open(folder / "run0")
    given = {"spec": run.data_schema.spec, "batch_size": 1, "tokenizer": text_codec(run)}
    task = GRPO(exact, 4, 6, temperature=0.7, updates=2, beta=0.3, **given)
    random = np.random.default_rng(0)
    is_answer = (np.arange(11) >= 5) & (np.arange(11) < np.array([[11], [7], [9], [6]]))
    batch = {"tokens": random.integers(3, 999, (4, 11)), "is_answer": is_answer}
    batch |= dict.fromkeys(("advantage", "reward", "no_signal"), random.normal(size=4))
    then = task._log_probabilities(model, batch) + random.normal(0, 0.3, (4, 10))
    batch["log_probabilities"] = np.pad(then, [(0, 0), (1, 0)])

    def mean(model: nnx.Module) -> jax.Array:
        found = task.loss(model, batch, {"reference": reference})
        return (found.values * found.weights).sum() / found.weights.sum()

    value, gradient = nnx.value_and_grad(mean)(model)
    settings = trl.GRPOConfig(
        str(folder / "trl"),
        beta=0.3,
        temperature=0.7,
        num_generations=4,
        per_device_train_batch_size=4,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["a"] * 4})
    peer = trl.GRPOTrainer(str(folder / "model"), exact, settings, prompts)
    peer.current_gradient_accumulation_steps = 1
    arrays = {
        "prompt_ids": batch["tokens"][:, :5],
        "prompt_mask": np.ones((4, 5), int),
        "completion_ids": batch["tokens"][:, 5:],
        "completion_mask": is_answer[:, 5:].astype(int),
        "advantages": batch["advantage"].astype("f"),
        "old_per_token_logps": then[:, 4:],
        "ref_per_token_logps": task._log_probabilities(reference, batch)[:, 4:],
        "num_items_in_batch": is_answer.sum(),
    }
    theirs = peer._compute_loss(
        peer.model, {n: torch.tensor(np.array(a)) for n, a in arrays.items()}
    )
    theirs.backward()
    pairs = [
        (gradient.token_embedding.embedding[...], peer.model.model.embed_tokens.weight),
        (gradient.blocks[0].mlp.up.kernel[...].T, peer.model.model.layers[0].mlp.up_proj.weight),
    ]
    assert_allclose(value, theirs.item(), atol=1e-5, equal_nan=False)
    for ours, weight in pairs:
        assert_allclose(ours, weight.grad.numpy(), atol=1e-5, equal_nan=False)


@pytest.mark.quality
def test_grpo_teaches_smollm2_to_give_a_sum_early(sh, online):
    trainer.run(recipe_in(Path.cwd(), lora={"match": "attention/"}), "run", stop_at=0)
    before = sh.json("eval", "run")["reward"]
    assert trainer.resume("run").metrics["eval/reward"] > before + 0.1
