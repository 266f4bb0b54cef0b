"""Every check and benchmark that needs a GPU, offline and within ten minutes.

    python scripts/check_gpu.py --out figures.json [PART]...

This Python needs trainer with its extras, and torch, transformers and peft. Each part runs in its
own process with a limit, and the file is written after each, so that a failure costs one part. It
also runs on a CPU, where it shows only that the script works. There most parts exceed their limits,
which a single PART without --out does not have.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
TEXT = "data.path=text.txt"
GPT = [TEXT, "model.width=256", "model.context=256", "run.precision=bfloat16", "data.holdout=0"]


def trainer(*words: object, keys: Any = ()) -> dict[str, Any]:
    command = [sys.executable, "-m", "trainer", *map(str, words), "--json"]
    sharing = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    ended = subprocess.run(
        [*command, *(f"--set={k}" for k in keys)], capture_output=True, text=True, env=sharing
    )
    return json.loads(ended.stdout) if ended.stdout else {"error": ended.stderr[-1000:]}


def side_by_side(work: Any, cases: Any) -> dict[str, Any]:
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        return dict(zip(cases, pool.map(work, cases), strict=True))


def doctor() -> dict[str, Any]:
    report = trainer("doctor")
    return report | {"checks": [check for check in report["checks"] if not check["ok"]]}


def recipes() -> dict[str, Any]:
    """Each shipped recipe in both precisions, briefly."""

    def train(case: str) -> Any:
        name, precision = case.split()
        keys = [
            "run.steps=100",
            f"run.precision={precision}",
            *[TEXT] * name.startswith("shakespeare"),
        ]
        ended = trainer("run", name, "--dir", case, keys=keys)
        return ended.get("metrics", ended)

    names = sorted(path.stem for path in (ROOT / "recipes").glob("*.toml"))
    return side_by_side(train, [f"{n} {p}" for n in names for p in ("float32", "bfloat16")])


def exactness() -> dict[str, Any]:
    """Whether a resumed run has the digest of an unbroken one, with deterministic kernels."""
    cases = {"digits": [], "clicks": [], "images": [], "shakespeare": GPT}

    def is_exact(name: str) -> bool:
        keys = ["run.steps=60", "devices.deterministic=true", *cases[name]]
        for words in ([f"{name}-whole"], [f"{name}-parts", "--stop-at", 23], [f"{name}-parts"]):
            trainer("run", name, "--resume", "--dir", *words, keys=keys)
        whole, parts = (trainer("inspect", f"{name}-{way}") for way in ("whole", "parts"))
        return whole["step"] == 60 and whole["digest"] == parts["digest"]

    return side_by_side(is_exact, cases)


def determinism() -> dict[str, Any]:
    """What it costs: examples a second, with MFU and peak memory."""
    found = {}
    for name, keys in (("digits", ["run.steps=3000"]), ("shakespeare", ["run.steps=300", *GPT])):
        for setting in ("devices.deterministic=false", "devices.deterministic=true"):
            ended = trainer("run", name, "--dir", f"{name} {setting}", keys=[*keys, setting])
            found[f"{name} {setting}"] = ended.get("metrics", ended)
    return found


def estimate() -> dict[str, Any]:
    """What `--dry-run --on` says of GPT-2 124M on this kind of GPU, beside what a run measures."""
    from trainer.core.engine.compile.gpus import KINDS

    recipe = ROOT / "scripts/benchmarks/gpt2.toml"
    ended = trainer("run", recipe, keys=[TEXT, "run.steps=60", "log.every=20"])
    name = trainer("inspect", "runs/gpt2").get("device_kind")
    kind = next((kind for kind, gpu in KINDS.items() if gpu.name == name), "h100")
    compiled = trainer("run", recipe, "--dry-run", "--on", kind, keys=[TEXT])
    figures = {key: compiled.get(key) for key in ("estimate", "needed", "error")}
    return {"device": name, "measured": ended.get("metrics", ended), "on": kind, **figures}


def logits() -> dict[str, float]:
    """The largest difference from transformers' logits, at two precisions."""
    import jax

    import trainer as api

    found = {}
    for folder in sorted((ROOT / "tests/kits/language/llamas").iterdir()):
        expected = np.load(folder / "expected.npz")
        data = {"x": expected["tokens"], "y": expected["tokens"], "holdout": 0}
        recipe = {"run": {"steps": 1}, "data": data, "task": {"kind": "language"}}
        recipe["model"] = {"kind": "llama", "pretrained": str(folder)}
        model = api.run(recipe, stop_at=0, progress=False).model
        for precision in ("default", "highest"):
            with jax.default_matmul_precision(precision):
                ours = jax.jit(lambda x, model=model: model(x))(expected["tokens"])
            found[f"{folder.name} {precision}"] = float(np.abs(ours - expected["logits"]).max())
    return found


def memory() -> dict[str, Any]:
    """The message for a step that cannot fit."""
    keys = [TEXT, "model.vocabulary=500000", "run.batch_size=4096", "run.steps=1"]
    return trainer("run", "shakespeare", "--dir", "vast", keys=keys)


def random_llama() -> str:
    """SmolLM2-135M's shape, with no download."""
    import transformers

    sizes = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "vocab_size": 49152,
    }
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).save_pretrained(
        "llama"
    )
    return str(Path("llama").absolute())


def benchmark(work: str) -> list[str]:
    environment = os.environ | ({"BENCHMARK_MODEL": random_llama()} if work == "lora" else {})
    command = [
        sys.executable,
        ROOT / "scripts/benchmark.py",
        work,
        "--repeats",
        "1",
        "--peers",
        sys.executable,
    ]
    return subprocess.check_output(command, text=True, env=environment).splitlines()


CHECKS = {
    check.__name__: check
    for check in (doctor, logits, memory, recipes, exactness, determinism, estimate)
}
# The most seconds for each, the most telling first.
LIMITS = {"doctor": 40, "gpt_124m": 170, "recipes": 100, "exactness": 80, "mlp_default": 40}
LIMITS |= {"estimate": 120}
LIMITS |= {"rows": 70, "determinism": 60, "logits": 70, "memory": 30, "lora": 120, "fused": 120}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(LIMITS)}")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--seconds", type=float, default=570, help="for all parts together")
    options = parser.parse_args()
    if set(options.parts) - set(LIMITS) or not (options.out or len(options.parts) == 1):
        parser.error(f"give --out FILE, or one part. The parts are: {', '.join(LIMITS)}")
    figures, end = {}, time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        if not options.out:
            os.chdir(folder)
            Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 2000)
            (part,) = options.parts
            print(json.dumps(CHECKS[part]() if part in CHECKS else benchmark(part)))
            return
        for part in options.parts or LIMITS:
            began, result = time.monotonic(), "No time was left. Name this part in another call."
            if (limit := min(LIMITS[part], end - began)) > 10:
                command = [
                    "timeout",
                    "-s",
                    "KILL",
                    str(limit),
                    sys.executable,
                    ROOT / "scripts/check_gpu.py",
                    part,
                ]
                ended = subprocess.run(
                    command,
                    capture_output=True,
                    text=True,
                    env=os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": folder},
                )
                failure = {"status": ended.returncode, "error": ended.stderr[-2000:]}
                result = failure if ended.returncode else json.loads(ended.stdout.splitlines()[-1])
            figures[part] = {"seconds": round(time.monotonic() - began), "result": result}
            options.out.write_text(json.dumps(figures, indent=1) + "\n")
            print(part, json.dumps(figures[part])[:300], flush=True)


if __name__ == "__main__":
    main()
