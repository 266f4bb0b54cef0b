"""Compiles a Llama for simulated devices, and prints what one of them computes and sends."""

import json
import os

os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np

from trainer.config.recipe import recipe_from
from trainer.core.engine.compile import hlo
from trainer.core.engine.runs.launch import new_run


def work(program):
    kernels = hlo.kernels(program.compile().as_text())
    return {
        "operations": sum(k.times * k.operations for k in kernels),
        "sent": sum(k.times * k.bytes for k in kernels if k.kind == "communication"),
    }


found = {}
for name, count, mesh in (
    ("1", 1, {}),
    ("4", 4, {}),
    ("8", 8, {}),
    ("2x4", 8, {"data": 2, "model": 4}),
):
    batch = 2 * count
    tokens = np.arange((2 * batch - 1) * 256).reshape(-1, 256) % 128
    np.savez("rows.npz", x=tokens, y=tokens)
    np.savez("others.npz", x=tokens[:, ::-1], y=tokens[:, ::-1])
    recipe = {
        "run": {"steps": 1, "batch_size": batch},
        "data": {"kind": "arrays", "path": "rows.npz", "eval_path": "others.npz"},
        "model": {
            "kind": "llama",
            "layers": 1,
            "width": 32,
            "kv_heads": 2,
            "mlp_width": 128,
            "remat": True,
        },
        "task": {"kind": "language"},
        "optimizer": {"kind": "sgd"},
        "devices": {"count": count, "mesh": mesh, "sharding": "fsdp", "kernels": "jax"},
    }
    plan = new_run(recipe_from(recipe, {}))[0]
    found[name] = {"step": work(plan.programs.steps.programs[0])}
    if name in ("1", "2x4"):  # The lone device's whole batch, and the mesh's 15 rows.
        found[name]["odd evaluation"] = work(plan.programs.trace_evaluations()[bool(mesh)].lower())
print(json.dumps(found))
