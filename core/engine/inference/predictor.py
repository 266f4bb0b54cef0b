"""From a user's rows or arrays, through a trained model, to columns of predictions."""

from typing import Any

import jax
import numpy as np

from trainer.config.errors import InputError
from trainer.config.recipe import in_recipe
from trainer.core.engine.assembly import components
from trainer.core.engine.data.arrays import array_inputs
from trainer.core.engine.data.sources import ArraySource
from trainer.core.engine.inference.trained import TrainedModel, data_kind, text_codec
from trainer.core.engine.parameters.calling import forward
from trainer.core.engine.parameters.network import Weights
from trainer.core.engine.protocols import checks
from trainer.core.engine.protocols.data import Arrays, DecodesLabels, Inputs, ReadsInputs
from trainer.core.engine.protocols.spec import Batch
from trainer.core.engine.protocols.task import Batched, Decides, HasLabel, Predicts

_BATCH_BYTES = 4 * 2**20
_MOST_ROWS = 1024


class Predictor:
    """A run's model with these weights, and the meaning that its task and data give its outputs.

    Attributes:
        task: The task, if it has `predict`. Otherwise the model's own outputs are given.
    """

    def __init__(self, trained: TrainedModel, weights: Weights) -> None:
        self._network = trained.network
        self._weights = weights
        self._schema = trained.data_schema
        run = trained.run
        self.task: Predicts | None = None
        self._data = data_kind(run)
        with in_recipe(run.source):
            factory = run.recipe.task.kind and components.find("task", run.recipe.task.kind)
            if isinstance(factory, Predicts):
                task = components.read_task(run.recipe)
                task = task and components.with_tokenizer(task, lambda: text_codec(run))
                spec = self._schema.spec if run.recipe.data else None
                losses = components.read_losses(run.recipe)
                own = components.build_task(task, losses, spec, run.recipe.run.batch_size).own
                self.task = own if isinstance(own, Predicts) else None
        self.label = self.task.label if isinstance(self.task, HasLabel) else None
        is_decoded = self.label and isinstance(self._data, DecodesLabels)
        if self._schema.spec.label_scale != 1 and not is_decoded:
            raise InputError(
                "The model was trained on a scaled label. To give values in the label's units, "
                "task.kind needs a `predict` method, and data.kind must be importable."
            )
        self._forward = jax.jit(self.apply)

    def read(self, data: object) -> Inputs:
        read = self._data.inputs if isinstance(self._data, ReadsInputs) else array_inputs
        return read(data, self._schema)

    def decode(self, y: np.ndarray) -> np.ndarray:
        return self._data.decode(y, self._schema) if isinstance(self._data, DecodesLabels) else y

    def columns(self, arrays: Arrays | None) -> Arrays:
        """The predictions for these inputs. None gives the same columns with no rows."""
        count = (self._schema.spec.outputs or 1) if self.label == "classes" else 1
        output = self.outputs(arrays) if arrays else np.zeros((0, count), np.float32)
        if self.label != "classes":
            output = self.decode(output) if self.label else output
            return {"prediction": output[:, 0] if output.shape[1:] == (1,) else output}
        classes = self.decode(np.arange(count))
        chances = {f"probability_{name}": output[..., k] for k, name in enumerate(classes)}
        return {"prediction": self.predicted_classes(output), **chances}

    def decide(self, probabilities: Any) -> Any:
        if isinstance(self.task, Decides):
            return self.task.decide(probabilities)
        return probabilities.argmax(-1)

    def predicted_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Each row's class by name or, where several may apply, a 0 or a 1 for each."""
        chosen = self.decide(probabilities)
        return chosen if chosen.shape == probabilities.shape else self.decode(chosen)

    def apply(self, weights: Weights, batch: Batch) -> tuple[jax.Array, checks.Checks]:
        predict = self.task.predict if self.task else forward
        batched = self.task is None or (isinstance(self.task, Batched) and self.task.batched)
        with checks.collecting() as checked:
            model = self._network.bind(weights, jax.random.key(0), batched=batched)
            return predict(model, batch), checked

    def outputs(self, arrays: Arrays) -> np.ndarray:
        count = len(next(iter(arrays.values())))
        row_bytes = max(sum(array.nbytes for array in arrays.values()) // count, 1)
        most = min(1 << max(_BATCH_BYTES // row_bytes, 1).bit_length() - 1, _MOST_ROWS)
        outputs = []
        for start in range(0, count, most):
            length = min(most, count - start)
            # Rows repeat up to a power of two, so that a server compiles only a few sizes.
            rows = start + np.arange(1 << (length - 1).bit_length()) % length
            output, checked = jax.device_get(
                self._forward(self._weights, ArraySource(arrays)[rows])
            )
            checks.raise_failure(checked, "In prediction")
            outputs.append(output[:length])
        return np.concatenate(outputs)
