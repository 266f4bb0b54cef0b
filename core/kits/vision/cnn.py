"""A small convolutional network for images."""

import itertools
import math
from collections.abc import Sequence

import jax
from flax import nnx

from trainer.config.schema import BelowOne, Count
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.supervised import layers


class CNN(nnx.Module):
    """Stages of convolution and 2 x 2 max pooling, one for each of `channels`, then dense layers.

    An image is (height, width) or (height, width, channels).
    """

    def __init__(
        self,
        channels: Sequence[Count] = (32, 64),
        kernel_size: Count = 3,
        hidden: Sequence[Count] = (128,),
        activation: layers.Activation = "relu",
        dropout: BelowOne = 0.0,
        batch_norm: bool = False,
        outputs: Count | None = None,
        *,
        spec: DataSpec,
        rngs: nnx.Rngs,
    ) -> None:
        shape = layers.image_shape(spec, "cnn")
        depths = [(*shape, 1)[2], *channels]
        window = (kernel_size, kernel_size)
        self.convolutions = nnx.List(
            [nnx.Conv(a, b, window, rngs=rngs) for a, b in itertools.pairwise(depths)]
        )
        self.norms = nnx.List([layers.batch_norm_layer(n, rngs) for n in channels if batch_norm])
        width = depths[-1] * math.prod(math.ceil(side / 2 ** len(channels)) for side in shape[:2])
        self.hidden = layers.Hidden([width, *hidden], activation, dropout, batch_norm, rngs)
        self.output = nnx.Linear(
            [width, *hidden][-1], layers.output_count(outputs, spec), rngs=rngs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = layers.as_float(x).reshape(*x.shape[:3], -1)
        for index, convolution in enumerate(self.convolutions):
            x = self.norms[index](convolution(x)) if self.norms else convolution(x)
            x = nnx.max_pool(self.hidden.activation(x), (2, 2), (2, 2), "SAME")
        return self.output(self.hidden(self.hidden.dropout(x.reshape(len(x), -1))))
