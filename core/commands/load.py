"""`trainer.load`: a trained model with its encoders, and no need of its training data."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError, in_recipe, listing
from trainer.core import embedding, notices
from trainer.core.assembly import components
from trainer.core.assembly.stored import Step, StoredRun
from trainer.core.assembly.trained import rebuild
from trainer.core.data.arrays import load_arrays
from trainer.core.data.sources import ArraySource, check_example, example_of
from trainer.core.data.table.block import Block
from trainer.core.data.table.data import TableData
from trainer.core.data.table.encoder import Encoder
from trainer.core.data.table.reader import Rows, TableInMemory
from trainer.core.evaluation import report_strays
from trainer.core.network import Weights
from trainer.core.source import Arrays
from trainer.core.spec import Batch
from trainer.core.tasks.supervised import class_logits, forward

_BATCH_BYTES = 4 * 2**20
_MOST_ROWS = 1024


def load(run: str | os.PathLike[str], weights: str | None = None, step: Step = None) -> "Trained":
    """Open a run, or one of its checkpoints. This executes the run's plug-in files.

    Args:
        weights: "model", a target's name or a safetensors file; by default `eval.weights`.
        step: A number, "latest" or "best"; by default the best, if the recipe names a metric.
    """
    return Trained(StoredRun.open(run), weights, step)


class Trained:
    """A model ready for use.

    Attributes:
        model: The NNX module, in evaluation mode.
        recipe: The resolved recipe, as nested dicts.
        step: The step of the checkpoint that it came from.
    """

    def __init__(self, run: StoredRun, weights: str | None, step: Step) -> None:
        self._run, self._fitted = run, run.fitted
        self._rebuilt = rebuild(run)
        checkpoint, arrays = run.weights(weights, step)
        self._weights = jax.device_put(self._rebuilt.check(arrays))
        self._forward = jax.jit(self._apply)
        self.model: Any = self._rebuilt.network.bind(self._weights, jax.random.key(0))
        self.recipe: dict[str, Any] = run.recipe.as_dict()
        self.step: int = checkpoint.step

    def predict(self, data: Any) -> dict[str, np.ndarray]:
        """The columns that `trainer predict` writes: `prediction`, and `probability_<class>`.

        A model of a table takes a path, a data frame, an Arrow table, a dict of columns, a list
        of dicts or one dict. Other models take an array `x`, a dict of arrays, or a path to them.
        """
        parts = [columns for _, columns in Prediction(self, data)] or [self._columns(None)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def __repr__(self) -> str:
        return f"<model from {self._run.folder.path}, step {self.step}>"

    @cached_property
    def _encoder(self) -> Encoder | None:
        stored = self._fitted.encoder.get("encoder")
        return Encoder.from_json(stored) if stored else None

    @cached_property
    def _classes(self) -> np.ndarray | None:
        if self._encoder:
            return self._encoder.label.typed_classes() if self._encoder.label.classes else None
        is_classifier = self.recipe["task"]["kind"] == "classification"
        return np.arange(self._fitted.spec.outputs or 0) if is_classifier else None

    def _apply(self, weights: Weights, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        network = self._rebuilt.network
        with embedding.recording() as tape:
            output = forward(network.bind(weights, jax.random.key(0)), network.cast(batch))
        if self._classes is not None:
            logits = class_logits(output, output.shape[:1], len(self._classes))
            output = jax.nn.softmax(logits[:, : len(self._classes)])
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
            output, strays = jax.device_get(self._forward(self._weights, ArraySource(arrays)[rows]))
            report_strays(self._rebuilt.network, strays, "In prediction")
            outputs.append(output[:length])
        return np.concatenate(outputs)

    def _columns(self, arrays: Arrays | None) -> dict[str, np.ndarray]:
        classes = self._classes
        nothing = np.zeros((0, 1 if classes is None else len(classes)), np.float32)
        output = self._outputs(arrays) if arrays else nothing
        if classes is not None:
            chances = {f"probability_{name}": output[:, k] for k, name in enumerate(classes)}
            return {"prediction": classes[output.argmax(axis=1)], **chances}
        if self._encoder:
            output = output.astype(float) * self._encoder.label.scale + self._encoder.label.center
        return {"prediction": output[:, 0] if output.shape[1:] == (1,) else output}


class Prediction:
    """The predictions for some input, block by block, beside the block of a table that gave them.

    Attributes:
        table: The input, if it is a table.
        unseen: For each column, the rows so far whose category training never saw.
    """

    def __init__(self, trained: Trained, data: Any) -> None:
        self._trained, self._data = trained, data
        self.unseen: Counter[str] = Counter()
        self.table: Rows | None = None
        if trained._encoder:
            with in_recipe(trained._run.folder.recipe):
                self._kind: TableData = components.read_data(trained._rebuilt.recipe)  # type: ignore[assignment]
            is_path = isinstance(data, str | os.PathLike)
            self.table = (
                self._kind.files(os.fspath(data), trained._encoder)
                if is_path
                else TableInMemory(data)
            )

    def __iter__(self) -> Iterator[tuple[Block | None, dict[str, np.ndarray]]]:
        trained = self._trained
        if self.table is None or trained._encoder is None:
            yield None, trained._columns(self._arrays())
            return
        for block, arrays in self._kind.unlabelled(self.table, trained._encoder, self.unseen):
            yield block, trained._columns(arrays)
        if self.unseen:
            counts = listing(f"{count:,} in {name!r}" for name, count in self.unseen.items())
            notices.say(f"Values that training never saw were taken as unknown: {counts}.")

    def _arrays(self) -> Arrays | None:
        data, example = self._data, self._trained._fitted.spec.example
        if isinstance(data, str | os.PathLike):
            if self._trained.recipe.get("data", {}).get("kind") == "text":
                raise InputError(
                    "This is a language model. Use `trainer sample`, or `trainer eval --data`."
                )
            data = load_arrays(os.fspath(data))
        arrays = {
            k: np.asarray(v) for k, v in (data.items() if hasattr(data, "items") else [("x", data)])
        }
        wanted = {name: example[name] for name in ("x", "ids") if name in example}
        if not all(array.size for array in arrays.values()):
            return None
        check_example(example_of(ArraySource(arrays)), wanted, "The input")
        return {
            name: arrays[name].astype(form.dtype) if form.dtype.kind == "f" else arrays[name]
            for name, form in wanted.items()
        }
