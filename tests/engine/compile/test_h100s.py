"""What NVIDIA's compiler makes of our programs. This needs the `cuda` extra, and no GPU."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from trainer.config.recipe import SHIPPED

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs the `cuda` extra"),
]
# Limits that the manual states. Every copy of a table needs the rows that all devices looked up,
# and every device holds the whole of a task's carry.
STATED = {"clicks": {"sends"}, "ppo": {"sends", "work"}, "pendulum": {"sends", "work"}}
PRELUDE = """
import jax, jax.numpy as jnp
from trainer.config.schema import Devices
from trainer.core.engine.compile.gpus import KINDS
from trainer.core.engine.devices import machine, sharding
machine.has_gpu = lambda: True
machine.configure(Devices(platform="cpu"))
layout = sharding.Layout(KINDS["h100"].devices(1))
def like(shape, dtype): return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.replicated)
"""


@pytest.fixture
def python(sh, users_environment):
    def run(*words):
        ended = subprocess.run(
            [sys.executable, *words], capture_output=True, text=True, env=users_environment
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    return run


@pytest.mark.parametrize(
    "name", ["llama", "transformers", *sorted(path.stem for path in SHIPPED.glob("*.toml"))]
)
def test_products_stay_short_and_more_devices_add_no_work_or_traffic(online, python, name):
    if name == "transformers":
        pytest.importorskip("torchax")
    found = json.loads(python(Path(__file__).with_name("h100s.py"), name))
    assert found
    for case, faults in found.items():
        assert [each for each in faults if each[0] not in STATED.get(name, ())] == [], case


@pytest.mark.parametrize("gpu", ["h100", "a100"])
def test_a_packed_row_of_65536_tokens_takes_under_3_gib(user, gpu):
    tokens = np.arange(2 * 65_536, dtype=np.int32).reshape(2, -1)
    np.savez("rows.npz", x=tokens % 256, y=tokens % 256, segments=tokens // 5000)
    user.recipe(
        run={"batch_size": 1, "precision": "bfloat16"},
        data={"path": "rows.npz", "holdout": 0},
        model={"kind": "llama", "hidden": None, "layers": 2, "heads": 4, "width": 256},
        task={"kind": "language"},
    )
    needed = user.json("run", "r.toml", "--dry-run", "--on", gpu)["needed"]
    print(f"{needed / 2**30:.2f} GiB")
    assert needed < 3 * 2**30


def test_a_scatter_adds_atomically_or_else_sorts_and_never_loops(python):
    script = """
add = jax.jit(lambda ids, rows: jnp.zeros((500, 64)).at[ids].add(rows))
lowered = add.lower(like((4096,), "int32"), like((4096, 64), "float32"))
lowered.compile({"xla_dump_to": "dump"})
print(lowered.compile({"xla_gpu_deterministic_ops": True}).as_text())
"""
    deterministic = python("-c", PRELUDE + script)
    assert " sort(" in deterministic
    assert " while(" not in deterministic
    kernels = "".join(path.read_text() for path in Path("dump").glob("*.ptx"))
    assert ".add.f32" in kernels
    assert ".cas." not in kernels


def test_decoding_uses_cudnn_and_asks_the_host_once_in_eight_tokens(python):
    script = """
import trainer
from flax import nnx
from trainer.core.kits.language.models.llama import Llama
sizes = {"layers": 1, "kv_heads": 2, "context": 4096, "vocabulary": 512, "param_dtype": "bfloat16"}
model = nnx.eval_shape(lambda: Llama(**sizes, hardware=layout.hardware, rngs=nnx.Rngs(0)))
graph, weights = nnx.split(model)
def answers(weights, x):
    return trainer.generate(nnx.merge(graph, weights), x, jax.random.key(0), 64, temperature=0)
weights = jax.tree.map(lambda a: like(a.shape, a.dtype), weights)
print(jax.jit(answers).lower(weights, like((8, 32), "int32")).compile().as_text())
"""
    program = python("-c", PRELUDE + script)
    loops = [line for line in program.splitlines() if " while(" in line]
    assert sorted('"known_trip_count":{"n":"8"}' in line for line in loops) == [False, True]
    assert "__cudnn$fmha" in program
