"""A decoder-only transformer in GPT-2's form."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from trainer.config.errors import RecipeError
from trainer.config.overrides import flatten
from trainer.config.schema import BelowOne, Count, Positive
from trainer.core.engine.host import hub
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.language.models import gpt2_format
from trainer.core.kits.language.models.attention import Cache, Positions, attend
from trainer.core.kits.language.models.decoder import Decoder, sizes_for
from trainer.core.kits.language.models.stack import Remat, mlp_output

_DEVIATION = 0.02


class GPT(Decoder):
    """Learned positions, pre-norm blocks, and an output layer tied to the token embedding.

    `vocabulary` and `context` come from the data unless given. `pretrained` fills in the other
    keys, and gives the first weights and the tokenizer.
    """

    sharding_rules: ClassVar = {
        "token_embedding/embedding": ["model", ""],
        "(qkv|up)/kernel": ["", "model"],
        "(qkv|up)/bias": ["model"],
        "(output|down)/kernel": ["model", ""],
    }
    pretrained_weights = staticmethod(gpt2_format.pretrained_weights)
    pinned_arguments = staticmethod(gpt2_format.pinned_arguments)
    transformers_layers = staticmethod(gpt2_format.transformers_layers)
    to_transformers = staticmethod(gpt2_format.to_transformers)

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {**arguments, **gpt2_format.pretrained_form(arguments)}
        text = {
            "kind": "text",
            "context": arguments.get("context"),
            "tokenizer": hub.source_of(arguments),
        }
        return flatten({"model": arguments, "data": {k: v for k, v in text.items() if v}})

    def __init__(
        self,
        layers: Count = 4,
        heads: Count = 4,
        width: Count = 128,
        context: Count | None = None,
        vocabulary: Count | None = None,
        bias: bool = True,
        dropout: BelowOne = 0.0,
        gelu: Literal["tanh", "exact"] = "tanh",
        norm_epsilon: Positive = 1e-5,
        remat: Remat = False,
        pretrained: str | None = None,
        scan: bool | None = None,
        revision: str | None = None,
        *,
        hardware: Hardware | None = None,
        spec: DataSpec | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if width % heads:
            raise RecipeError(f"model.heads: must divide width = {width}, which {heads} does not.")
        self.context, vocabulary = sizes_for("gpt", spec, context, vocabulary)
        self.hardware = hardware or Hardware()
        normal = nnx.initializers.normal(_DEVIATION)
        self.token_embedding = nnx.Embed(vocabulary, width, embedding_init=normal, rngs=rngs)
        self.position_embedding = nnx.Embed(self.context, width, embedding_init=normal, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.blocks = nnx.List(
            [
                Block(width, heads, layers, bias, dropout, gelu, norm_epsilon, self.hardware, rngs)
                for _ in range(layers)
            ]
        )
        self.norm = nnx.LayerNorm(width, epsilon=norm_epsilon, use_bias=bias, rngs=rngs)
        self.head = None
        self.remat = remat
        self.scan = scan
        self.cache_shape = heads, width // heads

    def embed(self, x: jax.Array, positions: Positions) -> jax.Array:
        hidden = self.token_embedding(x) + self.position_embedding(positions.positions)
        return self.dropout(hidden.reshape(x.size, -1))


class Block(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        layers: int,
        bias: bool,
        dropout: float,
        gelu: str,
        epsilon: float,
        hardware: Hardware,
        rngs: nnx.Rngs,
    ) -> None:
        def linear(inputs: int, outputs: int, deviation: float = _DEVIATION) -> nnx.Linear:
            start = nnx.initializers.normal(deviation)
            return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=start, rngs=rngs)

        residual = _DEVIATION / math.sqrt(2 * layers)
        self.attention_norm = nnx.LayerNorm(width, epsilon=epsilon, use_bias=bias, rngs=rngs)
        self.attention = nnx.Dict(
            qkv=linear(width, 3 * width), output=linear(width, width, residual)
        )
        self.mlp_norm = nnx.LayerNorm(width, epsilon=epsilon, use_bias=bias, rngs=rngs)
        self.mlp = nnx.Dict(up=linear(width, 4 * width), down=linear(4 * width, width, residual))
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.heads = heads
        self.approximate = gelu == "tanh"
        self.hardware = hardware

    def __call__(
        self, x: jax.Array, positions: Positions, cache: Cache | None
    ) -> tuple[jax.Array, Any]:
        shape = (-1, positions.positions.shape[1], self.heads, x.shape[1] // self.heads)
        parts = self._project(self.attention_norm(x))
        q, k, v = (checkpoint_name(part, "attention").reshape(shape) for part in parts)
        mixed, cache = attend(q, k, v, positions, cache, self.hardware)
        x = checkpoint_name(
            x + self.dropout(self.attention["output"](mixed.reshape(x.shape))), "attention"
        )
        inner = checkpoint_name(self.mlp["up"](self.mlp_norm(x)), "mlp")
        activation = partial(gelu, approximate=self.approximate)
        output = mlp_output(self.mlp["down"], activation, self.hardware, inner)
        return x + self.dropout(output), cache

    def _project(self, x: jax.Array) -> list[jax.Array]:
        """Queries, keys and values. Cutting the weights in three moves less than cutting these."""
        layer = self.attention["qkv"]
        if self.hardware.is_one_cpu or type(layer) is not nnx.Linear:  # It has an adapter.
            return jnp.split(layer(x), 3, axis=1)
        kernels = jnp.split(layer.kernel[...], 3, axis=1)
        parts = [x @ self.hardware.split(each, None, self.hardware.model_axes) for each in kernels]
        if layer.bias is None:
            return parts
        return list(map(jnp.add, parts, jnp.split(layer.bias[...], 3)))


def gelu(x: jax.Array, approximate: bool) -> jax.Array:
    # JAX's exact form goes through erfc, which costs several times as much as erf on a CPU.
    return jax.nn.gelu(x) if approximate else x * (1 + jax.lax.erf(x * math.sqrt(0.5))) / 2
