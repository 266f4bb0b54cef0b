"""Running a transformer's blocks in turn: unrolled or as a scan, and with what is made again."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.kits.language.models.attention import Positions

# What the backward pass computes again: nothing, whole blocks, their MLPs, or all but products.
Remat = bool | Literal["mlp", "elementwise"]


def mlp_output(
    layer: Callable[[jax.Array], jax.Array],
    activation: Callable[..., jax.Array],
    hardware: Hardware,
    *inputs: jax.Array,
) -> jax.Array:
    """`layer(activation(*inputs))`. An accelerator stores no activation, and computes it again."""

    def output(*inputs: jax.Array) -> jax.Array:
        return layer(activation(*inputs))

    return output(*inputs) if hardware.platform == "cpu" else jax.checkpoint(output)(*inputs)


def run_blocks(
    blocks: Sequence[Any], hidden: jax.Array, positions: Positions, remat: Remat, scan: bool
) -> jax.Array:
    if scan:
        for _, alike in itertools.groupby(blocks, _form):
            # Without any remat, a scan would store each intermediate value that XLA could fuse.
            hidden = _scanned(list(alike), hidden, positions, remat or "elementwise")
        return hidden
    for block in blocks:
        call = type(block).__call__
        if remat:
            call = nnx.remat(call, policy=_POLICIES[remat])
        hidden, _ = call(block, hidden, positions, None)
    return hidden


def _scanned(blocks: list[Any], hidden: jax.Array, positions: Positions, remat: Remat) -> jax.Array:
    """The weights are stacked here, so that each layer keeps its own name and optimizer state."""
    graph = nnx.graphdef(blocks[0])
    stacked = jax.tree.map(_stacked, *map(nnx.state, blocks))

    def layer(hidden: jax.Array, state: nnx.State) -> tuple[jax.Array, nnx.State]:
        block = nnx.merge(graph, state, copy=True)
        return block(hidden, positions, None)[0], nnx.state(block, nnx.RngCount)

    layer = jax.checkpoint(layer, prevent_cse=False, policy=_POLICIES[remat])
    hidden, counts = jax.lax.scan(layer, hidden, stacked)
    for index, block in enumerate(blocks if counts else ()):  # The next call drops other units.
        nnx.update(block, jax.tree.map(lambda count, index=index: count[index], counts))
    return hidden


@jax.custom_vjp
def _stacked(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


def _unstacked(_: None, gradient: jax.Array) -> tuple[jax.Array, ...]:
    """With its index hidden from XLA, each layer's update is the same kernel, compiled once."""
    indices = jax.lax.optimization_barrier([jnp.uint32(index) for index in range(len(gradient))])
    return tuple(jax.lax.dynamic_index_in_dim(gradient, each, keepdims=False) for each in indices)


_stacked.defvjp(lambda *arrays: (jnp.stack(arrays), None), _unstacked)


def _form(block: Any) -> Any:
    """Blocks differ where only some have adapters, or sharding rules."""
    return jax.tree.structure(nnx.state(block))


def _keeping(*parts: str) -> Callable[..., bool]:
    is_named = jax.checkpoint_policies.save_only_these_names(*parts)

    def policy(primitive: Any, *inputs: Any, **params: Any) -> bool:
        is_cudnn = primitive.name.startswith("dot_product_attention")
        return is_cudnn or is_named(primitive, *inputs, **params)

    return policy


_POLICIES: dict[Remat, Any] = {
    True: None,
    "mlp": _keeping("attention"),
    "elementwise": _keeping("attention", "mlp"),
}
