"""What an array of labels holds: values, class numbers, shares of classes, or flags."""

from dataclasses import replace

import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.engine.protocols.spec import DataSpec

IGNORED = -100  # PyTorch's and Hugging Face's mark for "no label".
MAX_CLASSES = 100_000
# With the most that there may be.
CATEGORICAL = {"classes": MAX_CLASSES, "tokens": 1_000_000, "preferences": 1_000_000}

_FLOAT32_REACH = 100  # Up to here, rounding moves a number by under 1e-5 of its scale.


def with_labels(
    spec: DataSpec,
    labels: np.ndarray,
    request: DataRequest,
    where: str,
    numbers: np.ndarray | None = None,
) -> DataSpec:
    """The spec with what these labels say, read as the task asks or else by their dtype."""
    kind = request.label
    ignored = request.ignored_label
    if kind == "values" or (kind is None and labels.dtype.kind not in "iub"):
        return replace(spec, outputs=spec.outputs or int(np.prod(labels.shape[1:])))
    if kind is None:
        return replace(spec, outputs=spec.outputs or max(int(labels.max()) + 1, 2))
    if ignored is None and (labels == IGNORED).any():
        ignored = IGNORED
    known = labels if ignored is None else np.where(labels == ignored, 0, labels)
    spec = replace(spec, ignored_label=ignored)
    is_row = kind == "classes" and labels.ndim == 2 and labels.shape[1] > 1
    if is_row and (known.dtype.kind == "f" or known.max() <= 1):
        exclusive = np.allclose(known.sum(axis=1), 1, atol=0.01)
        spec = replace(spec, outputs=labels.shape[1], label_form="shares" if exclusive else "flags")
        if not exclusive:
            notices.say("The rows of 'y' do not add up to 1, so each class is a label of its own.")
    check_labels(labels, replace(spec, outputs=spec.outputs or CATEGORICAL[kind]), where, numbers)
    outputs = spec.outputs or max(int(known.max()) + 1, 2)
    if kind == "classes" and not spec.label_form:
        counted = labels[labels != ignored].astype(int).ravel()
        spec = replace(spec, class_counts=np.bincount(counted, minlength=outputs).tolist())
    return replace(spec, outputs=outputs)


def check_labels(
    labels: np.ndarray, spec: DataSpec, where: str, numbers: np.ndarray | None = None
) -> None:
    """Refuse labels that are not of the spec's classes. Optax would take -1 as the last class.

    `numbers` are those of the examples, if they are not 0, 1, 2 and so on.
    """
    if spec.label_form:
        wrong = ~((labels >= 0) & (labels <= 1))
        rule = "a row of labels has values from 0 to 1"
    else:
        wrong = (labels < 0) | (labels >= (spec.outputs or 0))
        rule = f"classes are whole numbers from 0 to {(spec.outputs or 0) - 1}"
        if labels.dtype.kind == "f":
            wrong |= labels != np.round(labels)
    if spec.ignored_label is not None:
        wrong &= labels != spec.ignored_label
    if wrong.any():
        value = labels[wrong][0]
        row = np.argwhere(wrong)[0, 0]
        advice = 'To predict a quantity, use task.kind = "regression".'
        if value < 0 and value == np.round(value):
            advice = f"If that means no label, set task.ignore_label = {int(value)}. {advice}"
        example = row if numbers is None else numbers[row]
        raise InputError(f"{where}: 'y' holds {value} in example {example}, but {rule}. {advice}")


def needs_float64(center: float, scale: float) -> bool:
    """Whether float32 would blur numbers that lie about `scale` apart around `center`."""
    return abs(center) > _FLOAT32_REACH * abs(scale)
