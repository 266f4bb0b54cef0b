"""From a user's rows or arrays, through a trained model, to columns of predictions."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, in_recipe, listing
from trainer.core import embedding, notices
from trainer.core.assembly import components
from trainer.core.assembly.stored import Step, StoredRun
from trainer.core.assembly.trained import rebuild
from trainer.core.data.arrays import load_arrays
from trainer.core.data.sources import ArraySource, as_in_training
from trainer.core.data.table.block import Block
from trainer.core.data.table.data import TableData
from trainer.core.data.table.encoder import Encoder
from trainer.core.data.table.reader import TableInMemory
from trainer.core.evaluation import report_strays
from trainer.core.network import Weights
from trainer.core.source import Arrays
from trainer.core.spec import Batch
from trainer.core.tasks.supervised import class_logits, forward

_BATCH_BYTES = 4 * 2**20
_MOST_ROWS = 1024


class Predictor:
    """A run's model with the weights of one checkpoint, and the meaning of its outputs."""

    def __init__(self, run: StoredRun, weights: str | None, step: Step) -> None:
        self.run, self.rebuilt = run, rebuild(run)
        checkpoint, arrays = run.weights(weights, step)
        self.step, self.weights = checkpoint.step, jax.device_put(self.rebuilt.check(arrays))
        stored = run.fitted.encoder.get("encoder")
        self.encoder = Encoder.from_json(stored) if stored else None
        self.classes: np.ndarray | None = None
        if self.encoder and self.encoder.label.classes:
            self.classes = self.encoder.label.typed_classes()
        elif run.recipe.task.kind == "classification":
            self.classes = np.arange(run.fitted.spec.outputs or 0)
        self._forward = jax.jit(self._apply)

    def read(self, data: Any) -> "TableInput | ArrayInput":
        return TableInput(self, self.encoder, data) if self.encoder else ArrayInput(self.run, data)

    def columns(self, arrays: Arrays | None) -> Arrays:
        """The predictions for these inputs. None gives the same columns with no rows."""
        classes = self.classes
        nothing = np.zeros((0, 1 if classes is None else len(classes)), np.float32)
        output = self._outputs(arrays) if arrays else nothing
        if classes is not None:
            chances = {f"probability_{name}": output[:, k] for k, name in enumerate(classes)}
            return {"prediction": classes[output.argmax(axis=1)], **chances}
        if self.encoder:
            output = output.astype(float) * self.encoder.label.scale + self.encoder.label.center
        return {"prediction": output[:, 0] if output.shape[1:] == (1,) else output}

    def _apply(self, weights: Weights, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        network = self.rebuilt.network
        with embedding.recording() as tape:
            output = forward(network.bind(weights, jax.random.key(0)), network.cast(batch))
        if self.classes is not None:
            logits = class_logits(output, output.shape[:1], len(self.classes))
            output = jax.nn.softmax(logits[:, : len(self.classes)])
        return output, tape.strays

    def _outputs(self, arrays: Arrays) -> np.ndarray:
        count = len(next(iter(arrays.values())))
        row_bytes = max(sum(array.nbytes for array in arrays.values()) // count, 1)
        most = min(1 << max(_BATCH_BYTES // row_bytes, 1).bit_length() - 1, _MOST_ROWS)
        outputs = []
        for start in range(0, count, most):
            length = min(most, count - start)
            # Rows repeat up to a power of two, so that a server compiles only a few sizes.
            rows = start + np.arange(1 << (length - 1).bit_length()) % length
            output, strays = jax.device_get(self._forward(self.weights, ArraySource(arrays)[rows]))
            report_strays(self.rebuilt.network, strays, "In prediction")
            outputs.append(output[:length])
        return np.concatenate(outputs)


class TableInput:
    """A table's rows as the model takes them, each part beside the block that it came from.

    Attributes:
        unseen: For each column, the rows so far whose category training never saw.
    """

    def __init__(self, predictor: Predictor, encoder: Encoder, data: Any) -> None:
        with in_recipe(predictor.run.folder.recipe):
            kind = components.read_data(predictor.rebuilt.recipe)
        assert isinstance(kind, TableData)
        self._kind, self._encoder = kind, encoder
        is_path = isinstance(data, str | os.PathLike)
        self._table = kind.files(os.fspath(data), encoder) if is_path else TableInMemory(data)
        self.names = self._table.names
        self.unseen: Counter[str] = Counter()

    def __iter__(self) -> Iterator[tuple[Block | None, Arrays]]:
        yield from self._kind.unlabelled(self._table, self._encoder, self.unseen)
        if self.unseen:
            counts = listing(f"{count:,} in {name!r}" for name, count in self.unseen.items())
            notices.say(f"Values that training never saw were taken as unknown: {counts}.")


class ArrayInput:
    """An array `x`, a dict of arrays or a path to them, behind the interface of TableInput."""

    def __init__(self, run: StoredRun, data: Any) -> None:
        example = run.fitted.spec.example
        wanted = {name: example[name] for name in ("x", "ids") if name in example}
        if not wanted:
            raise InputError(
                "To predict, trainer calls model(x), but this run's arrays are "
                f"{listing(example)}. "
                "Call trainer.load(RUN).model from Python instead."
            )
        if isinstance(data, str | os.PathLike):
            if run.recipe.data and run.recipe.data.kind == "text":
                raise InputError(
                    "This is a language model. Use `trainer sample`, or `trainer eval --data`."
                )
            data = load_arrays(os.fspath(data))
        given = data.items() if hasattr(data, "items") else [("x", data)]
        arrays = {name: np.asarray(array) for name, array in given}
        has_rows = all(array.size for array in arrays.values())
        self._parts = [as_in_training(arrays, wanted, "The input")] if has_rows else []
        self.names: list[str] = []
        self.unseen: Counter[str] = Counter()

    def __iter__(self) -> Iterator[tuple[Block | None, Arrays]]:
        return ((None, arrays) for arrays in self._parts)
