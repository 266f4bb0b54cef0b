"""A decoder-only transformer in the form of Llama, Mistral, Qwen2 and Qwen3."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from trainer.config.errors import RecipeError
from trainer.config.overrides import flatten
from trainer.config.schema import Count, Positive
from trainer.core.engine.host import hub
from trainer.core.engine.protocols.hardware import Hardware
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.language.models import llama_format
from trainer.core.kits.language.models.attention import Cache, Positions, attend
from trainer.core.kits.language.models.decoder import Decoder, sizes_for
from trainer.core.kits.language.models.stack import Remat, mlp_output

_DEVIATION = 0.02
_USUAL_CONTEXT = 1024  # For the data, as a pretrained model's own may be a hundred times that.


class Llama(Decoder):
    """RMSNorm, rotary positions, grouped-query attention and a gated MLP.

    `family` is transformers' model type: "qwen2" has biases on the queries, keys and values, and
    "qwen3" normalizes each head's queries and keys.
    """

    sharding_rules: ClassVar = {
        "token_embedding/embedding": ["model", ""],
        "(query|key|value|gate|up|head)/(kernel|lora_b)": ["", "model"],
        "(query|key|value|gate|up)/bias": ["model"],
        "(output|down)/(kernel|lora_a)": ["model", ""],
    }
    pretrained_weights = staticmethod(llama_format.pretrained_weights)
    pinned_arguments = staticmethod(llama_format.pinned_arguments)
    transformers_layers = staticmethod(llama_format.transformers_layers)
    to_transformers = staticmethod(llama_format.to_transformers)

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        form = llama_format.pretrained_form(arguments)
        context = (form | dict(arguments)).get("context")
        source = hub.source_of(arguments)
        context = min(context, _USUAL_CONTEXT) if source and isinstance(context, int) else context
        text = {"kind": "text", "context": context, "tokenizer": source}
        data = flatten({"data": {key: value for key, value in text.items() if value}})
        return {f"model.{key}": value for key, value in form.items()} | data

    def __init__(
        self,
        family: Literal["llama", "mistral", "qwen2", "qwen3"] = "llama",
        layers: Count = 4,
        heads: Count = 4,
        width: Count = 128,
        kv_heads: Count | None = None,
        head_size: Count | None = None,
        mlp_width: Count | None = None,
        context: Count | None = None,
        vocabulary: Count | None = None,
        tied: bool = True,
        attention_bias: bool = False,
        mlp_bias: bool = False,
        window: Count | None = None,
        rope_theta: Positive = 10000.0,
        rope_scaling: dict[str, Any] | None = None,
        norm_epsilon: Positive = 1e-6,
        param_dtype: Literal["float32", "bfloat16"] = "float32",
        remat: Remat = False,
        pretrained: str | None = None,
        ignore_config: list[str] | None = None,
        scan: bool | None = None,
        revision: str | None = None,
        quantize: Literal["nf4"] | None = None,
        *,
        hardware: Hardware | None = None,
        spec: DataSpec | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        size = head_size or width // heads
        kv_heads = kv_heads or heads
        if heads % kv_heads:
            raise RecipeError(
                f"model.kv_heads: must divide heads = {heads}, which {kv_heads} does not."
            )
        if size % 2 or not size:
            raise RecipeError(f"model.head_size: rotary positions need it even, but it is {size}.")
        llama_format.check_family(
            family, attention_bias=attention_bias, mlp_bias=mlp_bias, window=window
        )
        self.context, vocabulary = sizes_for("llama", spec, context, vocabulary)
        self.hardware = hardware or Hardware()
        residual_deviation = _DEVIATION / math.sqrt(2 * layers)
        make = _Layers(
            jnp.dtype(param_dtype), norm_epsilon, residual_deviation, self.hardware, rngs
        )
        normal = nnx.initializers.normal(_DEVIATION)
        self.token_embedding = nnx.Embed(
            vocabulary, width, embedding_init=normal, param_dtype=make.dtype, rngs=rngs
        )
        turns = _frequencies(size, rope_theta, rope_scaling)
        inner = mlp_width or 8 * math.ceil(width / 3)
        self.blocks = nnx.List(
            [
                Block(
                    Attention(
                        width, heads, kv_heads, size, family, attention_bias, window, turns, make
                    ),
                    width,
                    inner,
                    mlp_bias,
                    make,
                )
                for _ in range(layers)
            ]
        )
        self.norm = make.norm(width)
        self.head = None if tied else make.linear(width, vocabulary, False)
        self.remat = remat
        self.scan = scan
        self.quantized_layers = "^blocks/" if quantize else None
        self.cache_shape = kv_heads, size

    def embed(self, x: jax.Array, positions: Positions) -> jax.Array:
        return self.token_embedding(x.reshape(-1))


@dataclass(frozen=True)
class _Layers:
    dtype: Any
    epsilon: float
    residual_deviation: float
    hardware: Hardware
    rngs: nnx.Rngs

    def linear(self, inputs: int, outputs: int, bias: bool, residual: bool = False) -> nnx.Linear:
        start = nnx.initializers.normal(self.residual_deviation if residual else _DEVIATION)
        return nnx.Linear(
            inputs,
            outputs,
            use_bias=bias,
            kernel_init=start,
            param_dtype=self.dtype,
            rngs=self.rngs,
        )

    def norm(self, width: int) -> nnx.RMSNorm:
        return nnx.RMSNorm(width, epsilon=self.epsilon, param_dtype=self.dtype, rngs=self.rngs)


class Attention(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        size: int,
        family: str,
        bias: bool,
        window: int | None,
        frequencies: tuple[float, ...],
        make: _Layers,
    ) -> None:
        self.query, self.key, self.value = (
            make.linear(width, count * size, bias or family == "qwen2")
            for count in (heads, kv_heads, kv_heads)
        )
        self.output = make.linear(heads * size, width, bias, residual=True)
        self.query_norm, self.key_norm = (
            make.norm(size) if family == "qwen3" else None for _ in range(2)
        )
        self.window = window
        self.frequencies = frequencies
        self.hardware = make.hardware

    def __call__(
        self, x: jax.Array, positions: Positions, cache: Cache | None
    ) -> tuple[jax.Array, Any]:
        length = positions.positions.shape[1]
        size = 2 * len(self.frequencies)
        q, k, v = (
            checkpoint_name(layer(x), "attention").reshape(len(x) // length, length, -1, size)
            for layer in (self.query, self.key, self.value)
        )
        if self.query_norm and self.key_norm:
            q = self.query_norm(q)
            k = self.key_norm(k)
        angles = jnp.float32(positions.positions)[:, :, None, None] * np.array(
            [[[self.frequencies]]], "f"
        )
        q = apply_rope(q, angles)
        k = apply_rope(k, angles)
        mixed, cache = attend(q, k, v, positions, cache, self.hardware, self.window)
        return self.output(mixed.reshape(len(x), -1)), cache


class Block(nnx.Module):
    def __init__(
        self, attention: Attention, width: int, inner: int, bias: bool, make: _Layers
    ) -> None:
        self.attention_norm = make.norm(width)
        self.attention = attention
        self.mlp_norm = make.norm(width)
        self.mlp = nnx.Dict(
            gate=make.linear(width, inner, bias),
            up=make.linear(width, inner, bias),
            down=make.linear(inner, width, bias, residual=True),
        )
        # It drops nothing, but knows whether the model is training.
        self.dropout = nnx.Dropout(0.0)

    def __call__(
        self, x: jax.Array, positions: Positions, cache: Cache | None
    ) -> tuple[jax.Array, Any]:
        mixed, cache = self.attention(self.attention_norm(x), positions, cache)
        x = checkpoint_name(x + mixed, "attention")
        normed = self.mlp_norm(x)
        gate, up = (checkpoint_name(self.mlp[name](normed), "mlp") for name in ("gate", "up"))
        return x + mlp_output(self.mlp["down"], _swiglu, self.attention.hardware, gate, up), cache


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def apply_rope(x: jax.Array, angles: jax.Array) -> jax.Array:
    """Each entry of a head's first half, with its partner in the second, rotated by its angle."""
    cos = jnp.cos(angles).astype(x.dtype)
    sin = jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _frequencies(size: int, theta: float, scaling: Mapping[str, Any] | None) -> tuple[float, ...]:
    """Radians for each position. Llama 3 slows only the long waves."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies = 1 / np.float32(theta) ** exponents
    if scaling:
        llama_format.check_scaling(scaling)
        kept = 0.0
        if scaling["rope_type"] == "llama3":
            turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low = scaling["low_freq_factor"]
            high = scaling["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling["factor"])
    return tuple(frequencies.tolist())
