"""A small residual network for images (He et al., 2016)."""

from collections.abc import Sequence
from typing import Annotated

import jax
from flax import nnx
from pydantic import Field

from trainer.config.schema import Count
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.supervised import layers


class ResNet(nnx.Module):
    """A convolution, a stage of `blocks` for each of `channels`, a mean over pixels and a layer.

    The first convolution has `stride`, and each stage after the first halves the image.
    """

    def __init__(
        self,
        channels: Annotated[Sequence[Count], Field(min_length=1)] = (16, 32, 64),
        blocks: Count = 1,
        stride: Count = 1,
        outputs: Count | None = None,
        *,
        spec: DataSpec,
        rngs: nnx.Rngs,
    ) -> None:
        depth = (*layers.image_shape(spec, "resnet"), 1)[2]
        self.stem = Convolution(depth, channels[0], 2 * (stride // 2) + 3, stride, rngs)
        widths = [width for width in channels for _ in range(blocks)]
        self.blocks = nnx.List(
            [
                Block(widths[max(i - 1, 0)], width, 2 if i and i % blocks == 0 else 1, rngs)
                for i, width in enumerate(widths)
            ]
        )
        self.output = nnx.Linear(widths[-1], layers.output_count(outputs, spec), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(layers.as_float(x).reshape(*x.shape[:3], -1)))
        for block in self.blocks:
            x = block(x)
        return self.output(x.mean(axis=(1, 2)))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs) -> None:
        self.first = Convolution(inputs, outputs, 3, stride, rngs)
        self.second = Convolution(outputs, outputs, 3, 1, rngs)
        reshapes = stride > 1 or inputs != outputs
        self.shortcut = Convolution(inputs, outputs, 1, stride, rngs) if reshapes else None

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.second(nnx.relu(self.first(x)))
        return nnx.relu(change + (self.shortcut(x) if self.shortcut else x))


class Convolution(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.filter = nnx.Conv(inputs, outputs, (size, size), stride, use_bias=False, rngs=rngs)
        self.norm = layers.batch_norm_layer(outputs, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.filter(x))
