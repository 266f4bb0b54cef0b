"""Compiles the cases that have the given words for H100s, and prints their faults as JSON.

The cases are every shipped recipe, and every pair of features. Each one's steps and evaluations are
compiled for one H100, for eight and for sixteen, with a batch that grows with the devices.

- A bfloat16 model has no large float32 product.
- Each of eight devices does as much arithmetic as the one does alone.
- No device of sixteen sends more than one of eight, beyond what a longer ring costs.
"""

import itertools
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
logging.getLogger("jax._src.xla_bridge").disabled = True  # It would report that there is no GPU.

import numpy as np  # noqa: E402

from trainer.config.recipe import SHIPPED, read_recipe, recipe_from  # noqa: E402
from trainer.config.schema import Recipe  # noqa: E402
from trainer.core.engine.compile import hlo  # noqa: E402
from trainer.core.engine.compile.gpus import KINDS  # noqa: E402
from trainer.core.engine.devices.sharding import Layout  # noqa: E402
from trainer.core.engine.runs.building import build  # noqa: E402
from trainer.core.tools.sweeps.fusing import trace_lanes  # noqa: E402
from trainer.core.tools.sweeps.grouping import Lane, trace_step  # noqa: E402

ROWS, CONTEXT, VOCABULARY = 4, 1024, 4096  # ROWS is one device's part of the batch.
FEATURES: dict[str, dict[str, Any]] = {
    "bfloat16": {"run.precision": "bfloat16"},
    "fsdp": {"devices.sharding": "fsdp"},
    "mesh": {},
    "remat": {"model.remat": True},
    "packing": {},
    "window": {"model.family": "mistral", "model.window": 256},
    "lora": {"lora.match": "attention/|mlp/"},
    "dpo": {"task.kind": "dpo", "targets.reference.kind": "frozen"},
    "microbatches": {"run.microbatches": 2},
    "fusion": {},
    "odd": {},
    "scan": {"model.scan": True},
    "skip": {"run.on_spike": "skip"},
    "schedules": {
        "schedules": [{"key": "optimizer.weight_decay", "points": [[0, 0.0], [100, 0.1]]}],
        "params.layer_decay": {"rate": 0.9, "layers": r"blocks/(\d+)"},
        "optimizer.kind": "adamw",
    },
    "mixture": {},
}
# A trial that is itself spread over devices is never fused, nor is a mixture, and pairs of answers
# are not packed.
APART = [{"fusion", "fsdp"}, {"fusion", "mesh"}, {"dpo", "packing"}, {"fusion", "mixture"}]
LARGE, FEWEST = 0.01, 2**20  # A large product's share of the arithmetic, and its operations.
MORE_ARITHMETIC, MORE_SENT = 1.1, 1.2

Programs = dict[str, list[hlo.Kernel]]


def covering() -> list[tuple[str, ...]]:
    """Few sets of features, among which every two are both on, both off, and each on alone."""

    def pairs(chosen: tuple[str, ...]) -> set[Any]:
        return set(itertools.combinations([(name, name in chosen) for name in FEATURES], 2))

    draws = np.random.default_rng(0).random((4096, len(FEATURES))) < 0.5
    sets = (tuple(itertools.compress(FEATURES, draw)) for draw in draws)
    possible = {c: pairs(c) for c in sets if not any(apart <= set(c) for apart in APART)}
    left, cases = set().union(*possible.values()), []
    while left:
        cases.append(max(possible, key=lambda chosen: len(possible[chosen] & left)))
        left -= possible[cases[-1]]
    return cases


def language_recipe(features: list[str], count: int) -> Recipe:
    """A Llama with two heads of keys, which a mesh splits four ways."""
    devices = 1 if "fusion" in features else count
    batch = ROWS * devices
    heldout = 2 * batch - ("odd" in features)
    shape = (2 * heldout, *[2] * ("dpo" in features), CONTEXT)
    tokens = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) % VOCABULARY
    arrays = {"x": tokens, "y": tokens, "weight": np.ones(shape, "f")}
    np.savez("rows.npz", **arrays, **({"segments": tokens // 300} if "packing" in features else {}))
    sizes = {"layers": 2, "width": 512, "heads": 8, "kv_heads": 2, "mlp_width": 1024}
    raw = {
        "run": {"steps": 100, "batch_size": batch},
        "data": {"kind": "arrays", "path": "rows.npz", "holdout": 0.5},
        "model": {"kind": "llama", "tied": False, **sizes},
        "task": {"kind": "language"},
        "optimizer": {"clip_norm": 1.0},
        "eval": {"batch_size": batch},
    }
    if "mixture" in features:
        raw["data"] = {"sources": [raw["data"] | {"name": name} for name in "ab"]}
    overrides = {key: value for name in features for key, value in FEATURES[name].items()}
    if "mesh" in features and count > 1:
        overrides["devices.mesh"] = {"data": count // 4, "model": 4}
    return recipe_from(raw, overrides)


def transformers_recipe(precision: str, features: list[str], count: int) -> Recipe:
    """The same Llama as a PyTorch module."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained("llama")
    model = {"kind": "transformers", "pretrained": str(Path("llama").absolute())}
    values = {"model": model, "run.precision": precision}
    if "mesh" in features and count > 1:
        values["devices.rules"] = [
            {"match": "(q|k|v|gate|up)_proj|lm_head", "axes": ["model", ""]},
            {"match": "(o|down)_proj", "axes": ["", "model"]},
        ]
    return language_recipe(features, count).with_values(values)


def shipped_recipe(name: str, precision: str, count: int) -> Recipe:
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20_000)
    overrides = {"data.path": "text.txt"} if name.startswith(("shakespeare", "distill")) else {}
    recipe = read_recipe(SHIPPED / f"{name}.toml", overrides | {"run.precision": precision})
    sizes = {"run.batch_size": recipe.run.batch_size * count, "eval.batch_size": 2 * count}
    if str(recipe.task.kind).endswith("PPO"):  # Its batches are cut from a rollout.
        sizes["task.envs"] = recipe.task.arguments.get("envs", 8) * count
    return recipe.with_values(sizes)


def compiled(recipe: Recipe, count: int, is_fused: bool) -> Programs:
    devices, settings = KINDS["h100"].devices(count), recipe.devices
    own = devices[:1] if is_fused else devices
    layout = Layout(own, settings.sharding == "fsdp", settings.mesh, is_fused=is_fused)
    plan = build(recipe, None, layout)
    steps = plan.programs.steps
    if is_fused:  # Two trials for each device.
        lane = Lane(None, plan, cache(partial(trace_step, plan)))
        steps = trace_lanes([lane] * 2 * count, devices)[0]
    evaluations = [traced.lower() for traced in plan.programs.trace_evaluations()]
    programs = dict(zip(("step", "logged step"), steps.programs, strict=False))
    programs |= zip(("evaluation", "last evaluation"), evaluations, strict=False)
    # The variants are compared with the lone device's plain programs.
    names = [name for name in programs if count == 8 or " " not in name]
    return {
        name: hlo.kernels(plan.programs.compile(programs[name]).as_text(), count) for name in names
    }


def arithmetic(kernels: list[hlo.Kernel]) -> float:
    return sum(each.times * each.operations for each in kernels)


def sent(kernels: list[hlo.Kernel]) -> float:
    return sum(each.times * each.bytes for each in kernels if each.kind == "communication")


def faults(
    recipe: Recipe, one: Programs, eight: Programs, sixteen: Programs
) -> Iterator[tuple[str, str]]:
    for name, kernels in (*one.items(), *eight.items()):
        for each in kernels if recipe.run.precision == "bfloat16" else ():
            share = each.times * each.operations / max(arithmetic(kernels), 1)
            if each.dtype == "f32" and share > LARGE and each.operations > FEWEST:
                shape = each.instruction.outputs[0].shape
                yield "float32", f"{name}: a product of shape {shape} is {share:.0%} of the work"
    for name, kernels in eight.items():
        # A last batch has fewer rows than a whole one, so no device may have more to do for it.
        alone = arithmetic(one[name.split()[-1]])
        if arithmetic(kernels) > MORE_ARITHMETIC * alone:
            yield "work", f"{name}: each of 8 does {arithmetic(kernels) / alone:.2f} of one's work"
    for name in eight.keys() & sixteen.keys():
        before, after = sent(eight[name]), sent(sixteen[name])
        # On a mesh the data axis goes from 2 to 4, and a ring's share from 1/2 to 3/4.
        allowed = 1.5 if recipe.devices.mesh else MORE_SENT
        if after > allowed * before + 2**14:
            yield "sends", f"{name}: {before:,.0f} bytes among 8, and {after:,.0f} among 16"


def check(case: str) -> list[tuple[str, str]]:
    first, *rest = words = case.split()
    if first == "llama":
        make = partial(language_recipe, rest)
    elif first == "transformers":
        make = partial(transformers_recipe, rest[0], rest[1:])
    else:
        make = partial(shipped_recipe, first, *rest)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["TRAINER_CACHE"] = folder
        programs = [compiled(make(count), count, "fusion" in words) for count in (1, 8, 16)]
        return list(dict.fromkeys(faults(make(8), *programs)))


def main() -> None:
    names = ["transformers", *(path.stem for path in SHIPPED.glob("*.toml"))]
    cases = [" ".join(("llama", *features)) for features in covering()]
    cases += [f"{name} {precision}" for name in names for precision in ("float32", "bfloat16")]
    cases.append("transformers bfloat16 mesh")
    cases = [case for case in cases if set(sys.argv[1:]) <= set(case.split())]
    with ProcessPoolExecutor(min(len(cases), os.cpu_count()), get_context("spawn")) as pool:
        print(json.dumps(dict(zip(cases, pool.map(check, cases), strict=True))))


if __name__ == "__main__":
    main()
