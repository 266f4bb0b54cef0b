"""A kind of data: an endless stream of sums. `trainer sample RUN --prompt 12+30=` works on it."""

import jax
import numpy as np

import trainer
from trainer.protocols import DataSchema, Dataset, TextCodec


class Bytes:
    size = 128
    end_token = ord("\n")

    def encode(self, text):
        return list(text.encode("ascii"))

    def decode(self, ids):
        return bytes(ids).decode("ascii")


class Lines:
    """Example n is always the same line."""

    def __len__(self):
        return 100

    def __getitem__(self, numbers):
        pairs = [np.random.default_rng(n).integers(10, 50, 2) for n in numbers.ravel()]
        tokens = np.int32([Bytes().encode(f"{a}+{b}={a + b}\n") for a, b in pairs])
        tokens = tokens.reshape(*numbers.shape, 9)
        return {"x": tokens[..., :-1], "y": tokens[..., 1:]}


class Batches:
    """This process's `rows` of each batch of `size` examples, after `step` earlier batches."""

    def __init__(self, step, size, rows, position):
        self.next_rows = step * size + rows
        self.size = size

    def __next__(self):
        batch = Lines()[self.next_rows]
        self.next_rows = self.next_rows + self.size
        return batch

    def position(self):
        return None  # The step is enough to resume from. Otherwise, return any JSON.

    def close(self):
        pass


class Sums:  # [data] kind = "sums.py:Sums"
    def open(self, request):
        row = jax.ShapeDtypeStruct((8,), np.int32)
        schema = DataSchema(trainer.DataSpec({"x": row, "y": row}, outputs=Bytes.size))
        return Dataset(Lines(), None, schema, stream=Batches, text_codec=self.text_codec(schema))

    def text_codec(self, schema):
        return TextCodec(Bytes(), context=8)
