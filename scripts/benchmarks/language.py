"""The works that fine-tune, sample from, or train a language model to a given loss."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.harness import TRAINER, Bench, Row, steps_a_second

from trainer.cli.process import ALLOCATOR

MODEL = os.environ.get("BENCHMARK_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
LORA = f"""
run = {{ steps = 8 }}
data = {{ path = "words.txt", tokenizer = "bytes", holdout = 0 }}
model = {{ kind = "llama", pretrained = '{MODEL}' }}
lora = {{ match = "attention/", rank = 8, alpha = 16 }}
log = {{ every = 1 }}
"""
SAMPLE = """
import sys, time
from trainer.core.engine.storage.stored import StoredRun
from trainer.core.tools.commands.sample import Question, sample_text
from trainer.core.engine.protocols.text import SamplingParams
times = []
note = lambda text: times.append(time.perf_counter())
params = SamplingParams(int(sys.argv[1]), 0)
sample_text(StoredRun.open("tuned"), Question("Once upon"), params, None, None, note)
print((len(times) - 5) / (times[-2] - times[3]))
"""


BATCH = """
import json, sys, time, jax, trainer
from trainer.core.kits.language.tasks import generation
from trainer.core.kits.language.tasks import sampling
model = trainer.load("tuned").model
prompts = json.load(open("prompts.json"))
writer = generation.Generator(generation.Sampler(temperature=0), (), model.context)
for _ in range(2):
    began = time.perf_counter()
    sampling.answers(model, writer, prompts, jax.random.key(0), int(sys.argv[1]))
print(len(prompts) * int(sys.argv[1]) / (time.perf_counter() - began))
"""
ROLLOUTS = """
import statistics, tempfile, time, jax, trainer
from trainer.core.engine.learner.rollouts import Rollouts
collect, spans = Rollouts.on_host, []
def timed(self, state, *given):
    jax.block_until_ready(state)
    began = time.perf_counter()
    state = jax.block_until_ready(collect(self, state, *given))
    spans.append((began, time.perf_counter()))
    return state
Rollouts.on_host = timed
trainer.run("sorting", tempfile.mkdtemp(dir="."), {"run.steps": 200}, progress=False)
print(statistics.median(end - began for began, end in spans))
print(statistics.median(b[0] - a[0] for a, b in zip(spans, spans[1:])))
"""


def _write(bench: Bench) -> None:
    (bench.folder / "words.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 999)
    (bench.folder / "lora.toml").write_text(LORA)


def lora(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    _write(bench)
    on_gpu = machine["devices"][0]["platform"] == "gpu"
    dtype, batch, context, steps = ("bfloat16", 8, 1024, 60) if on_gpu else ("float32", 2, 256, 8)
    keys = {"run.precision": dtype, "model.param_dtype": dtype, "run.batch_size": batch}
    keys |= {"data.context": context, "run.steps": steps}

    def ours() -> tuple[float, int]:
        ended, arrivals = bench.run("lora.toml", *(f"{key}={value}" for key, value in keys.items()))
        return batch * context * steps_a_second(arrivals), ended.peak

    def theirs() -> tuple[float, int]:
        ended = bench.peer("language.lora_peft", MODEL, dtype, batch, context)
        return json.loads(ended.output.splitlines()[-1]), ended.peak

    found, peer = bench.medians({"ours": ours, "peft": theirs}), "transformers with PEFT"
    yield f"LoRA, {dtype}", peer, found["ours"][0], found["peft"][0], "tokens/s"
    yield "The host's peak memory", peer, found["ours"][1] / 1e9, found["peft"][1] / 1e9, "GB"


def batches(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Sixteen prompts of 17 to 32 tokens get 64 each. The peer has the better of its two caches."""
    _store_pretrained(bench)
    prompts = [list(range(100 + n, 117 + 2 * n)) for n in range(16)]
    (bench.folder / "prompts.json").write_text(json.dumps(prompts))
    peer = partial(bench.peer_figure, "language.batch_transformers", MODEL, 64)
    ours = [sys.executable, "-c", BATCH, 64]
    found = bench.medians(
        {
            "ours": lambda: float(bench.process(ours, GLIBC_TUNABLES=ALLOCATOR).output),
            "dynamic": partial(peer, "dynamic"),
            "static": partial(peer, "static"),
        }
    )
    theirs = max(found["dynamic"], found["static"])
    yield "Generation, 16 prompts", "transformers", found["ours"], theirs, "tokens/s"


def rollouts(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """The part of a step of `sorting` that generates and scores its answers."""

    def milliseconds() -> list[float]:
        ended = bench.process([sys.executable, "-c", ROLLOUTS], GLIBC_TUNABLES=ALLOCATOR)
        return [1e3 * float(seconds) for seconds in ended.output.split()]

    rollout, step = bench.medians({"sorting": milliseconds})["sorting"]
    yield "A rollout of `sorting`", "its whole step", rollout, step, "ms"


def _store_pretrained(bench: Bench) -> None:
    shutil.rmtree(bench.folder / "tuned", ignore_errors=True)
    _write(bench)
    (bench.folder / "plain.toml").write_text(LORA.replace("lora =", "# lora ="))
    bench.process(
        [
            *TRAINER,
            "run",
            "plain.toml",
            "--dir",
            "tuned",
            "--stop-at",
            0,
            "--set=optimizer.kind=sgd",
            "--set=data.context=8",
            "--set=run.batch_size=1",
        ]
    )


def sampling(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Greedy decoding of the pretrained model in float32, once its programs are ready."""
    _store_pretrained(bench)

    def ours(tokens: int) -> float:
        return float(bench.process([sys.executable, "-c", SAMPLE, tokens]).output)

    found = bench.medians(
        {
            "short": partial(ours, 100),
            "long": partial(ours, 400),
            "peer": partial(bench.peer_figure, "language.generate_transformers", MODEL, 100),
        }
    )
    shutil.rmtree(bench.folder / "tuned")
    yield "Sampling 100 tokens", "transformers' generate", found["short"], found["peer"], "tokens/s"
    yield "Sampling 400 tokens", "100 tokens", found["long"], found["short"], "tokens/s"


def to_loss(bench: Bench, machine: dict[str, Any]) -> Iterator[Row]:
    """Whole processes, with warm caches. BENCHMARK_TEXT names tinyshakespeare.txt."""
    if not (text := os.environ.get("BENCHMARK_TEXT")):
        return
    command = [
        *TRAINER,
        "run",
        "shakespeare_fast",
        "--dir",
        "fast",
        "--json",
        f"--set=data.path={text}",
    ]

    def ours() -> tuple[float, float]:
        shutil.rmtree(bench.folder / "fast", ignore_errors=True)
        ended = bench.process(command)
        return ended.seconds, json.loads(ended.output)["metrics"]["eval/loss"]

    def theirs(mode: str) -> tuple[float, float]:
        ended = bench.peer("language.nanogpt_torch", mode, text)
        return ended.seconds, json.loads(ended.output)

    ours()
    bench.peer("language.gpt_torch", "compiled", "float32", "4,4,128,64,65,12")
    found = bench.medians(
        {"ours": ours} | {mode: partial(theirs, mode) for mode in ("eager", "compiled")}
    )
    best = min(("eager", "compiled"), key=lambda mode: found[mode][0])
    peer = f"nanoGPT's settings in PyTorch, {best}"
    yield "Shakespeare, whole process", peer, 60 / found["ours"][0], 60 / found[best][0], "runs/min"
    yield "The held-out loss that it reaches", peer, found["ours"][1], found[best][1], "nats"
