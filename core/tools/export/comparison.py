"""The rows that an export is tried on, and how near to the run's results it must come."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from trainer.config.errors import RunError
from trainer.core.engine.assembly.resolve import open_data, resolve_components
from trainer.core.engine.host import notices
from trainer.core.engine.inference.predictor import Predictor
from trainer.core.engine.inference.trained import TrainedModel
from trainer.core.engine.protocols.data import Arrays
from trainer.core.engine.protocols.spec import DataSpec

_MOST_ROWS = 64
_FEWEST_ROWS = 4
_MOST_VALUES = 2**24  # Of the outputs of all rows, which are large for a language model.


@dataclass(frozen=True)
class Expected:
    """The run's own outputs for some rows.

    Attributes:
        center, scale: Those of the label, in whose units a difference is measured.
        decide: For a classifier, from probabilities to its "prediction".
    """

    outputs: Arrays
    center: float = 0.0
    scale: float = 1.0
    decide: Callable[[np.ndarray], np.ndarray] | None = None

    @classmethod
    def of(cls, predictor: Predictor, outputs: np.ndarray) -> "Expected":
        """What `predict` makes of these outputs of the task."""
        if predictor.label == "classes":
            return cls({"probabilities": outputs}, decide=predictor.predicted_classes)
        outputs = outputs[:, 0] if outputs.shape[1:] == (1,) else outputs
        if predictor.label != "values":
            return cls({"prediction": outputs})
        center, one = predictor.decode(np.array([0.0, 1.0])).tolist()
        return cls({"prediction": predictor.decode(outputs)}, center, one - center)

    def difference(self, found: Arrays, rows: slice, tolerance: float = 1e-4) -> float:
        """The largest, relative to the scale or to larger outputs. Too large a one raises."""
        differences = []
        for name, whole in self.outputs.items():
            ours = whole[rows].astype(float)
            theirs = found[name].astype(float).reshape(ours.shape)
            unlike = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
            size = np.abs(whole[np.isfinite(whole)] - self.center).max(initial=abs(self.scale))
            differences.append(np.abs(theirs[unlike] - ours[unlike]).max(initial=0) / size)
        if not (largest := float(np.max(differences))) <= tolerance:
            raise RunError(
                f"The export differs from the model by {largest:.2g}, so none is written."
            )
        if self.decide and "prediction" in found:
            # From the export's own probabilities, so that rounding may settle a tie either way.
            decided = self.decide(found["probabilities"])
            if not np.array_equal(found["prediction"].astype(str), decided.astype(str)):
                raise RunError("The export names other classes than the model, so none is written.")
        return largest


def example_rows(trained: TrainedModel) -> Arrays:
    """The model's inputs from all over the run's data or, without that, drawn from their ranges."""
    spec = trained.data_schema.spec
    sizes = (math.prod(form.shape) * (spec.outputs or 1) for form in spec.example.values())
    count = int(np.clip(_MOST_VALUES // max([1, *sizes]), _FEWEST_ROWS, _MOST_ROWS))
    arrays = _real_rows(trained, count) or _drawn_rows(spec, count)
    return {name: a for name, a in arrays.items() if name not in ("y", "weight", "segments")}


def _real_rows(trained: TrainedModel, count: int) -> Arrays | None:
    if not trained.recipe.data:
        return None
    recipe = trained.recipe.with_values({"eval.sets": None, "eval.hooks": None})
    try:
        with notices.hushed():
            source = open_data(resolve_components(recipe), trained.data_schema)[1].train
            if not source:
                return None
            return source[np.unique(np.linspace(0, len(source) - 1, count, dtype=int))]
    except Exception:  # A user's own source may fail in any way without its files.
        notices.say("The run's data cannot be read, so the export is tried on drawn rows.")
        return None


def _drawn_rows(spec: DataSpec, count: int) -> Arrays:
    random = np.random.default_rng(0)
    arrays = {}
    values: np.ndarray
    for name, form in spec.example.items():
        shape = (count, *form.shape)
        if jnp.issubdtype(form.dtype, jnp.floating):
            values = random.random(shape)
            values[1::2] = 3 * random.normal(size=shape)[1::2]
        elif form.dtype == np.uint8:
            values = random.integers(256, size=shape)
        elif name == "ids" and form.shape == (len(spec.vocabularies),):
            values = random.integers(list(spec.vocabularies.values()), size=shape)
        elif name == "words" and spec.word_buckets:
            values = random.integers(spec.word_buckets, size=shape)
            values[:, 1:] = 0  # The tokens' types.
        else:
            is_tokens = name == "x" and spec.example.get("y", form) == form
            values = random.integers((spec.outputs or 2) if is_tokens else 2, size=shape)
        arrays[name] = values.astype(form.dtype)
    return arrays
