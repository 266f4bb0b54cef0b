"""A decoder-only transformer in GPT-2's form."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from trainer.config.errors import RecipeError
from trainer.config.overrides import flatten
from trainer.config.schema import BelowOne, Count, Positive
from trainer.core.models import gpt2_format
from trainer.core.protocols.spec import DataSpec

_DEVIATION = 0.02


class GPT(nnx.Module):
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
    to_transformers = staticmethod(gpt2_format.to_transformers)

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {**arguments, **gpt2_format.pretrained_form(arguments)}
        text = {
            "kind": "text",
            "context": arguments.get("context"),
            "tokenizer": arguments.get("pretrained"),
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
        remat: bool = False,
        pretrained: str | None = None,
        *,
        spec: DataSpec | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if width % heads:
            raise RecipeError(f"model.heads: must divide width = {width}, which {heads} does not.")
        tokens = spec.example.get("x") if spec else None
        if spec and (tokens is None or tokens.ndim != 1 or tokens.dtype.kind not in "iu"):
            raise RecipeError('model.kind: gpt reads rows of tokens. Use data.kind = "text".')
        self.context = _at_least("context", context, None if tokens is None else tokens.shape[0])
        vocabulary = _at_least("vocabulary", vocabulary, spec.outputs if spec else None)
        normal = nnx.initializers.normal(_DEVIATION)
        self.token_embedding = nnx.Embed(vocabulary, width, embedding_init=normal, rngs=rngs)
        self.position_embedding = nnx.Embed(self.context, width, embedding_init=normal, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs if dropout else None)
        self.blocks = nnx.List(
            [
                Block(width, heads, layers, bias, dropout, gelu, norm_epsilon, rngs)
                for _ in range(layers)
            ]
        )
        self.norm = nnx.LayerNorm(width, epsilon=norm_epsilon, use_bias=bias, rngs=rngs)
        self.remat = remat

    def __call__(self, x: jax.Array) -> jax.Array:
        """The logits of the next token, (batch, length, vocabulary), for tokens (batch, length)."""
        return self.logits(self.features(x))

    def next_token_logits(self, tokens: jax.Array, position: jax.Array) -> jax.Array:
        return self.logits(self.features(tokens)[:, position])

    def features(self, x: jax.Array) -> jax.Array:
        batch, length = x.shape
        hidden = self.token_embedding(x) + self.position_embedding(jnp.arange(length))
        # As one matrix of all tokens: XLA's products on a CPU are much quicker in two dimensions.
        hidden = self.dropout(hidden.reshape(batch * length, -1))
        remat = self.remat and not self.dropout.deterministic  # Only a backward pass gains by it.
        apply = nnx.remat(Block.__call__, static_argnums=2) if remat else Block.__call__
        for block in self.blocks:
            hidden = apply(block, hidden, length)
        return self.norm(hidden).reshape(batch, length, -1)

    def logits(self, features: jax.Array) -> jax.Array:
        flat = self.token_embedding.attend(features.reshape(-1, features.shape[-1]))
        return flat.reshape(*features.shape[:-1], -1)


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
        self.heads, self.approximate = heads, gelu == "tanh"

    def __call__(self, x: jax.Array, length: int) -> jax.Array:
        qkv = self.attention["qkv"](self.attention_norm(x))
        shape = (-1, length, self.heads, x.shape[1] // self.heads)
        mixed = causal_attention(*(part.reshape(shape) for part in jnp.split(qkv, 3, axis=1)))
        x += self.dropout(self.attention["output"](mixed.reshape(x.shape)))
        inner = gelu(self.mlp["up"](self.mlp_norm(x)), self.approximate)
        return x + self.dropout(self.mlp["down"](inner))


def gelu(x: jax.Array, approximate: bool) -> jax.Array:
    # JAX's exact form goes through erfc, which costs several times as much as erf on a CPU.
    return jax.nn.gelu(x) if approximate else x * (1 + jax.lax.erf(x * math.sqrt(0.5))) / 2


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Each token's mix of the values up to its own. All are (batch, length, heads, size)."""
    _, length, _, size = q.shape
    if _has_fused_attention(q):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    # Plain batched products: on a CPU, jax.nn.dot_product_attention takes twice as long.
    q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
    scores = (q @ k.swapaxes(-1, -2)).astype(jnp.float32) / math.sqrt(size)
    scores = jnp.where(jnp.tri(length, dtype=bool), scores, -1e30)
    return (jax.nn.softmax(scores).astype(v.dtype) @ v).swapaxes(1, 2)


def _has_fused_attention(q: jax.Array) -> bool:
    """Whether cuDNN's kernel takes this: NVIDIA Ampere or later, 16 bits, and modest heads."""
    device = jax.local_devices()[0]
    if device.platform != "gpu" or "cuda" not in device.client.platform_version.lower():
        return False
    _, length, _, size = q.shape
    fits = q.dtype == jnp.bfloat16 and size % 8 == 0 and size <= 128 and length % 2 == 0
    return fits and float(device.compute_capability) >= 8


def _at_least(key: str, given: int | None, needed: int | None) -> int:
    if given is None and needed is None:
        raise RecipeError(f"model.{key}: is required, as there is no [data] to give it.")
    if given is not None and given < (needed or 0):
        raise RecipeError(f"model.{key}: is {given}, but the data needs {needed}.")
    return given or needed or 0
