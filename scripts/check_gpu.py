"""The checks and measurements for a GPU, the most telling first. The status is 1 if any fails.

    python scripts/check_gpu.py [PART]... [--out figures.json]

Each part ends within ten minutes, offline, on the first visible card. This Python needs trainer
with the extras `dev`, `torch` and `cuda`, and peft. The measurements are sized for 80 GB.
With --rehearse the parts run on a CPU at tiny sizes, which shows only that they work.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.jobs import Failure, Jobs

from trainer.config.recipe import SHIPPED
from trainer.core.engine.compile.gpus import GPU, KINDS

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = ROOT / "scripts/benchmarks"
TRAINER = [sys.executable, "-m", "trainer"]
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=line", ROOT / "tests"]
SECONDS = 570
EXACT = {"devices.deterministic": True}
TOKENS = {"data.kind": "tokens", "data.path": "tokens.npy"}
_LLAMA = ("layers", "heads", "kv_heads", "width", "mlp_width", "vocabulary", "tied")
LLAMA_1B = dict(zip(_LLAMA, (16, 32, 8, 2048, 8192, 128256, True), strict=True))
LLAMA_8B = dict(zip(_LLAMA, (32, 32, 8, 4096, 14336, 128256, False), strict=True))
TINY_LLAMA = dict(zip(_LLAMA, (1, 2, 1, 16, 32, 512, True), strict=True))


@dataclass
class Part(Jobs):
    """`kind` is the card's name for `--on`, if it has one. `only` chooses among the recipes."""

    is_rehearsal: bool = False
    kind: str | None = None
    only: str | None = None

    def size(self, real: Any, tiny: Any) -> Any:
        return tiny if self.is_rehearsal else real

    def trainer(self, *words: object, keys: dict[str, Any] | None = None) -> dict[str, Any]:
        return json.loads(self.output(*TRAINER, *words, *settings(keys or {}), "--json"))

    def for_recipes(self, work: Callable[..., Any], cases: list[tuple[str, ...]]) -> None:
        (self.folder / "input.txt").write_text("the quick brown fox jumps over the dog\n" * 9999)
        chosen = [case for case in cases if self.only in (None, case[0])]
        self.side_by_side({" ".join(case): partial(work, *case) for case in chosen})

    def write_tokens(self) -> None:
        """By Zipf's law, so that rows of the embedding repeat as they do in text."""
        tokens = np.random.default_rng(0).zipf(1.15, 2**22) % self.size(50257, 512)
        np.save(self.folder / "tokens.npy", tokens.astype(np.uint16))

    def write_images(self, count: int, side: int) -> None:
        images = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
        np.savez(self.folder / "images.npz", x=images, y=np.arange(count) % 2)

    def timed(self, recipe: Path | None, keys: dict[str, Any]) -> list[Any]:
        (self.folder / "empty.toml").touch()
        own = {"run.steps": 10**8, "log.logger": f"{BENCHMARKS}/timed.py:Stopwatch"}
        where = tempfile.mkdtemp(dir=self.folder)
        return [*TRAINER, "run", recipe or "empty.toml", "--dir", where, *settings(keys | own)]

    def peer(self, name: str, *arguments: object) -> list[Any]:
        return [sys.executable, BENCHMARKS / "peers", f"gpu.{name}", self.folder, *arguments]

    def race(self, recipe: Path | None, keys: dict[str, Any], peer: list[Any] | None) -> None:
        """Examples a second: ours, ours with exact resumes, and the peer's."""
        ours = {"ours": self.timed(recipe, keys), "exact": self.timed(recipe, keys | EXACT)}
        self.in_turn(ours | ({"peer": peer} if peer else {}))

    def judge(self, must: float, goal: float | None = None, tokens: int = 0) -> None:
        figures = self.figures
        if tokens and "ours" in figures:
            figures["tokens a second"] = tokens * figures["ours"]
        if {"ours", "exact"} <= figures.keys():
            figures["the cost of exact resumes"] = 1 - figures["exact"] / figures["ours"]
        if {"ours", "peer"} <= figures.keys():
            ratio = figures["ours"] / figures["peer"]
            figures |= {"ratio": ratio, "must": must, "goal": goal}
            if not ratio >= self.size(must, 0):
                self.failures["ratio"] = f"{ratio:.2f} of the peer's speed, and it must be {must}"


def settings(keys: dict[str, Any]) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]


def model_keys(shape: dict[str, Any]) -> dict[str, Any]:
    return {f"model.{key}": value for key, value in shape.items()}


def kernels(part: Part) -> None:
    """`doctor`, and cuDNN's attention against the form in blocks."""
    tests = partial(part.output, *PYTEST, *part.size(["-m", "gpu"], ["-k", "top_p_draws"]))

    def compare() -> str:
        summary = tests().splitlines()[-1]
        if "passed" not in summary:
            raise Failure(f"nothing was compared: {summary}")
        return summary

    part.side_by_side({"doctor": lambda: part.trainer("doctor")["gflops"], "tests": compare})


def recipes(part: Part) -> None:
    """Every shipped recipe trains in both precisions. A tiny model stands in for a download."""
    steps = part.size(150, 4)

    def train(name: str, precision: str) -> dict[str, Any]:
        keys: dict[str, Any] = {"run.steps": steps, "run.precision": precision}
        if name.startswith(("shakespeare", "distill")):
            keys["data.path"] = "input.txt"
        if name == "distill":
            made, teacher = f"untrained-{precision}", f"teacher-{precision}"
            part.trainer("run", "shakespeare", "--dir", made, "--stop-at", 0, keys=keys)
            part.trainer("export", made, "--format", "transformers", "--out", teacher)
            keys["targets.teacher.model.pretrained"] = teacher
        ended = part.trainer("run", name, "--dir", f"{name}-{precision}", keys=keys)
        metrics = ended["metrics"]
        are_finite = [isinstance(v, float | int) and math.isfinite(v) for v in metrics.values()]
        if ended["step"] != steps or not (metrics and all(are_finite)):
            raise Failure(f"it ended at step {ended['step']} with {metrics}")
        return {name: value for name, value in metrics.items() if "loss" in name}

    names = sorted(path.stem for path in SHIPPED.glob("*.toml"))
    part.for_recipes(train, [(name, each) for each in ("float32", "bfloat16") for name in names])


def resumes(part: Part) -> None:
    """A run that is stopped, and resumed with an empty cache, has the bits of an unbroken one."""
    steps, stop = part.size((60, 23), (4, 1))
    wide = {"data.path": "input.txt", "model.width": 256, "model.context": 512}

    def compare(name: str, precision: str) -> str:
        keys = {"run.steps": steps, "run.precision": precision} | EXACT
        keys |= wide if name == "shakespeare" else {}
        part.trainer("run", name, "--dir", f"{name}-whole", keys=keys)
        part.trainer("run", name, "--dir", f"{name}-parts", "--stop-at", stop, keys=keys)
        part.trainer("resume", f"{name}-parts")
        whole, parts = (part.trainer("inspect", f"{name}-{way}") for way in ("whole", "parts"))
        if (parts["step"], parts["digest"]) != (steps, whole["digest"]):
            raise Failure(f"at step {parts['step']}, it differs from the unbroken run")
        return "exact"

    cases = [(name, "float32") for name in ("digits", "clicks", "sac", "sorting")]
    part.for_recipes(compare, [*cases, ("images", "bfloat16"), ("shakespeare", "bfloat16")])


def _gpt2_keys(part: Part, context: int, batch: int) -> dict[str, Any]:
    part.write_tokens()
    tiny = model_keys({"layers": 1, "heads": 2, "width": 16, "vocabulary": 512})
    sizes = {"data.context": context, "run.batch_size": batch, "log.every": 10}
    return TOKENS | sizes | part.size({}, tiny)


def gpt2(part: Part) -> None:
    """GPT-2 124M against compiled PyTorch, and against the estimate of `--on`."""
    shape = part.size((12, 12, 768, 1024, 50304, 16), (1, 2, 16, 8, 512, 2))
    recipe, keys = BENCHMARKS / "gpt2.toml", _gpt2_keys(part, shape[3], shape[5])
    part.race(recipe, keys, part.peer("gpt2", ",".join(map(str, shape))))
    part.judge(1.0, 1.15, tokens=shape[3])
    if part.kind:
        dry_run = partial(part.trainer, "run", recipe, "--dry-run", "--on", part.kind, keys=keys)
        part.side_by_side({"estimate": lambda: dry_run()["estimate"]})


def lora(part: Part) -> None:
    """LoRA on Llama 8B against PEFT. The card cannot hold three of them."""
    shape, context = part.size((LLAMA_8B, 2048), (TINY_LLAMA, 8))
    part.write_tokens()
    keys = TOKENS | model_keys(shape | {"remat": False, "param_dtype": "bfloat16"})
    keys |= {"lora.match": "attention/|mlp/", "lora.rank": 16, "log.every": 3}
    keys |= {"data.context": context, "run.batch_size": 2}
    ours = partial(part.timed, BENCHMARKS / "8b.toml")
    part.in_turn({"ours": ours(keys), "peer": part.peer("lora", json.dumps(shape), 2, context)})
    part.in_turn({"exact": ours(keys | EXACT)})
    part.judge(1.0, 1.4, tokens=context)


def decode(part: Part) -> None:
    """Llama 1B answers 256 prompts of 128 tokens with as many, against transformers."""
    shape, batch, length = part.size((LLAMA_1B, 256, 128), (TINY_LLAMA, 4, 4))
    given = json.dumps(shape), batch, length
    ours = [sys.executable, "-m", "benchmarks.timed", *given]
    part.in_turn({"ours": ours, "peer": part.peer("decode", *given)})
    part.judge(3)
    if part.kind and "ours" in part.figures:
        share = _share_of_bandwidth(KINDS[part.kind], part.figures["ours"], batch, length)
        part.figures["share of the memory's bandwidth, for which the goal is 0.5"] = share


def _share_of_bandwidth(gpu: GPU, tokens_a_second: float, batch: int, length: int) -> float:
    """Each turn must read the weights, and the filled part of the cache, once."""
    layers, heads, kv_heads, width, inner, vocabulary, _ = LLAMA_1B.values()
    keys_and_values = 2 * kv_heads * width // heads
    weights = width * (vocabulary + layers * (2 * width + keys_and_values + 3 * inner))
    cache = layers * keys_and_values * batch * 1.5 * length
    return 2 * (weights + cache) * tokens_a_second / batch / (gpu.memory_gbs * 1e9)


def rows(part: Part) -> None:
    """Row Adam on a table of 10M x 16 against `SparseAdam`, with 26 ids in each example."""
    count = part.size(10**7, 1000)
    random = np.random.default_rng(0)
    ranks = random.zipf(1.1, (32 * 1024, 26)).astype(np.uint64)
    (data := part.folder / f"rows{count}").mkdir()
    np.save(data / "x.npy", (ranks * np.uint64(2654435761) % count).astype(np.int32))
    np.save(data / "y.npy", random.standard_normal(len(ranks), np.float32))
    keys = {"data.kind": "arrays", "data.path": data.name, "data.holdout": 0}
    keys |= {"model.kind": f"{BENCHMARKS}/plugins.py:Bags", "model.rows": count}
    keys |= {"task.kind": "regression", "optimizer.kind": "adam", "run.batch_size": 1024}
    part.race(None, keys, part.peer("rows", count))
    part.judge(3, 10)


def _image_keys(batch: int) -> dict[str, Any]:
    keys = {"data.path": "images.npz", "data.holdout": 0, "optimizer.kind": "adamw"}
    return keys | {"run.batch_size": batch, "run.precision": "bfloat16", "log.every": 10}


def resnet(part: Part) -> None:
    """ResNet-18 on images of 32 x 32 against compiled PyTorch."""
    channels, batch = part.size(([64, 128, 256, 512], 512), ([4, 8], 2))
    part.write_images(32 * batch, 32)
    model = model_keys({"kind": "resnet", "channels": channels, "blocks": 2})
    part.race(None, _image_keys(batch) | model, part.peer("resnet", channels, batch))
    part.judge(0.9, 1.1)


def vit(part: Part) -> None:
    """ViT-B through transformers against compiled PyTorch."""
    tiny = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 56}
    changes, batch = part.size(({}, 128), (tiny, 2))
    part.write_images(4 * batch, 224)
    part.output(*part.peer("write_vit", json.dumps(changes)))
    model = model_keys({"kind": "transformers", "pretrained": "vit"})
    keys = _image_keys(batch) | model | {"optimizer.learning_rate": 1e-4}
    part.race(None, keys, part.peer("vit", batch))
    part.judge(0.9, 1.1)


def fused(part: Part) -> None:
    """64 fused trials of `digits` against one by one, as whole commands. Sweeps a minute."""
    grid = [f"optimizer.learning_rate=logspace(3e-4,1e-2,{part.size(16, 2)})"]
    grid += part.size(["model.dropout=0.1,0.2,0.3,0.4"], ["--set=run.steps=4"])

    def sweep(name: str, *options: str) -> float:
        began = time.monotonic()
        trials = part.trainer("sweep", "digits", *grid, "--dir", name, *options)["rows"]
        if unscored := [trial["name"] for trial in trials if trial["mean"] is None]:
            raise Failure(f"these trials ended with no score: {', '.join(unscored)}")
        return 60 / (time.monotonic() - began)

    works = {"ours": partial(sweep, "fused", "--fuse"), "peer": partial(sweep, "single")}
    part.side_by_side(works, width=1)
    part.judge(10, 40)


def long_context(part: Part) -> None:
    """What exact resumes cost GPT-2 124M on a row of 16,384 tokens."""
    context = part.size(16384, 16)
    part.race(BENCHMARKS / "gpt2.toml", _gpt2_keys(part, context, 1), None)
    part.judge(0, tokens=context)


def suite(part: Part) -> None:
    """The default tests, with the GPU as their device."""
    tests = partial(part.output, *PYTEST, "-n", min(os.cpu_count() or 1, 16), "--dist=worksteal")
    part.side_by_side({"tests": lambda: tests().splitlines()[-1]})


PARTS = {
    part.__name__: part
    for part in (
        *(kernels, recipes, resumes, gpt2, lora, decode),
        *(rows, resnet, vit, fused, long_context, suite),
    )
}


def environment_for(is_rehearsal: bool) -> dict[str, str]:
    given = {name: v for name, v in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    paths = [ROOT / "scripts", *filter(None, given.get("PYTHONPATH", "").split(os.pathsep))]
    return given | {
        "JAX_PLATFORMS": "cpu" if is_rehearsal else "cuda,cpu",
        "CUDA_VISIBLE_DEVICES": given.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
    }


def run_part(name: str, is_rehearsal: bool, only: str | None) -> dict[str, Any]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        part = Part(Path(folder), began + SECONDS, environment_for(is_rehearsal))
        part.is_rehearsal = is_rehearsal
        part.only = only
        try:
            if not is_rehearsal:
                ask = "import jax; print(jax.devices('gpu')[0].device_kind)"
                card = part.figures["card"] = part.output(sys.executable, "-c", ask).strip()
                part.kind = next((kind for kind, gpu in KINDS.items() if gpu.name == card), None)
            PARTS[name](part)
        except Failure as failure:
            part.failures["start"] = str(failure)
    if not (part.figures.keys() - {"card"} or part.failures):
        part.failures["start"] = "nothing was checked"
    return {"seconds": time.monotonic() - began, "figures": part.figures, "failures": part.failures}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, help="a JSON file, which is written after each part")
    parser.add_argument("--recipe", help="in `recipes` and `resumes`, this one alone")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    results = {}
    for name in options.parts or PARTS:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        result = results[name] = run_part(name, options.rehearse, options.recipe)
        for key, figure in result["figures"].items():
            print(f"  {key}: {round(figure, 2) if isinstance(figure, float) else figure}")
        for key, failure in result["failures"].items():
            print(f"  FAILED {key}: {failure}")
        if options.out:
            options.out.write_text(json.dumps(results, indent=1) + "\n")
    if failed := [name for name, result in results.items() if result["failures"]]:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
