"""From a user's rows or arrays, through a trained model, to columns of predictions."""

from typing import Any

import jax
import numpy as np

from trainer.config.recipe import in_recipe
from trainer.core.assembly import components
from trainer.core.data.arrays import array_inputs
from trainer.core.data.sources import ArraySource
from trainer.core.host import notices
from trainer.core.loop.faults import report_strays
from trainer.core.parameters import embedding
from trainer.core.parameters.network import Weights
from trainer.core.protocols.data import Arrays, Inputs
from trainer.core.protocols.spec import Batch
from trainer.core.runs.trained import TrainedModel, can_import, data_kind
from trainer.core.tasks.supervised import forward

_BATCH_BYTES = 4 * 2**20
_MOST_ROWS = 1024


class Predictor:
    """A run's model with these weights, and the meaning that its task and data give its outputs.

    Attributes:
        task: The task, if it has `predict`. Otherwise the model's own outputs are given.
    """

    def __init__(self, trained: TrainedModel, weights: Weights) -> None:
        self._network, self._weights, self._schema = trained.network, weights, trained.data_schema
        run, self.task = trained.run, None
        self._data = data_kind(run)
        if (kind := run.recipe.task.kind) and not can_import(run, "task"):
            notices.warn(f"{kind} cannot be imported, so these are the model's own outputs.")
        elif kind and hasattr(components.find("task", kind), "predict"):
            with in_recipe(run.folder.recipe):
                task, spec = (
                    components.read_task(run.recipe),
                    self._schema.spec if run.recipe.data else None,
                )
                losses = components.read_losses(run.recipe)
                self.task = components.build_task(task, losses, spec, run.recipe.run.batch_size).own
        self._forward = jax.jit(self._apply)

    def read(self, data: Any) -> Inputs:
        return getattr(self._data, "inputs", array_inputs)(data, self._schema)

    def columns(self, arrays: Arrays | None) -> Arrays:
        """The predictions for these inputs. None gives the same columns with no rows."""
        label = getattr(self.task, "label", None)
        count = (self._schema.spec.outputs or 1) if label == "classes" else 1
        output = self.outputs(arrays) if arrays else np.zeros((0, count), np.float32)
        decode = getattr(self._data, "decode", lambda y, schema: y)
        if label == "classes":
            classes = decode(np.arange(count), self._schema)
            chances = {f"probability_{name}": output[..., k] for k, name in enumerate(classes)}
            if getattr(self.task, "multilabel", False):
                return {"prediction": (output > 0.5).astype(np.int32), **chances}
            return {"prediction": classes[output.argmax(axis=-1)], **chances}
        output = decode(output, self._schema) if label else output
        return {"prediction": output[:, 0] if output.shape[1:] == (1,) else output}

    def _apply(self, weights: Weights, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        predict = self.task.predict if self.task else forward
        batched = self.task is None or getattr(self.task, "batched", False)
        with embedding.recording() as tape:
            model = self._network.bind(weights, jax.random.key(0), batched=batched)
            return predict(model, batch), tape.strays

    def outputs(self, arrays: Arrays) -> np.ndarray:
        count = len(next(iter(arrays.values())))
        row_bytes = max(sum(array.nbytes for array in arrays.values()) // count, 1)
        most = min(1 << max(_BATCH_BYTES // row_bytes, 1).bit_length() - 1, _MOST_ROWS)
        outputs = []
        for start in range(0, count, most):
            length = min(most, count - start)
            # Rows repeat up to a power of two, so that a server compiles only a few sizes.
            rows = start + np.arange(1 << (length - 1).bit_length()) % length
            output, strays = jax.device_get(self._forward(self._weights, ArraySource(arrays)[rows]))
            report_strays(self._network, strays, "In prediction")
            outputs.append(output[:length])
        return np.concatenate(outputs)
