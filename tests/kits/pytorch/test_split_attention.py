"""On several GPUs, each attends over its own rows. XLA's attention stands in for cuDNN's."""

import subprocess
import sys

import pytest

SCRIPT = """
import jax, numpy as np, torch
jax.config.update("jax_num_cpu_devices", 2)
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.kits.pytorch.operations import scaled_dot_product_attention

rows, by_xla = [], jax.nn.dot_product_attention
def stand_in(q, *others, implementation, **named):
    rows.append(len(q))
    return by_xla(q, *others, **named)
jax.nn.dot_product_attention = stand_in

torch.manual_seed(0)
parts = [torch.randn(4, heads, 6, 8).bfloat16().float().requires_grad_() for heads in (4, 2, 2)]
mixed = torch.nn.functional.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
mixed.square().sum().backward()
hardware = Hardware("gpu", 9.0, jax.sharding.Mesh(np.array(jax.devices()), ("data",)))
def loss(parts):
    mixed = scaled_dot_product_attention(
        *parts, is_causal=True, enable_gqa=True, draw=None, hardware=hardware
    )
    return (mixed.astype("float32") ** 2).sum()
gradients = jax.jit(jax.grad(loss))([jax.numpy.bfloat16(each.detach().numpy()) for each in parts])
assert rows == [2], rows
for ours, theirs in zip(gradients, parts):
    np.testing.assert_allclose(np.float32(ours), theirs.grad, atol=0.1, rtol=0.03)
"""


@pytest.mark.parity
def test_its_gradients_are_pytorchs():
    pytest.importorskip("torchax")
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
