"""The second pass over a training table: statistics and vocabularies of its training rows."""

from typing import Any

import numpy as np

from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.data.table import cells, survey
from trainer.core.data.table.carrying import carry_classes, carry_encoder
from trainer.core.data.table.encoder import Categorical, Encoder, Numeric, raw_features
from trainer.core.data.table.options import TableOptions
from trainer.core.data.table.reader import Rows
from trainer.core.data.table.split import labelled_blocks, plan_split
from trainer.core.data.table.summary import TableSummary
from trainer.core.host import notices
from trainer.core.protocols.data import DataRequest

MAX_VOCABULARY = 1_000_000
MAX_ONE_HOT = 20_000


class Moments:
    """A running mean and deviation of each feature, over the rows that have it."""

    def __init__(self) -> None:
        self.count, self.lacking = 0, 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, features: np.ndarray) -> None:
        present = features[~np.isnan(features[:, 0])]
        self.lacking += len(features) - len(present)
        if len(present):
            mean, total = present.mean(axis=0), self.count + len(present)
            shift = mean - self.mean
            between = shift**2 * self.count * len(present) / total
            self._squares = self._squares + ((present - mean) ** 2).sum(axis=0) + between
            self.mean, self.count = self.mean + shift * len(present) / total, total

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviation, and 0 where there is only rounding error."""
        deviation = np.sqrt(self._squares / self.count)
        return np.where(deviation > 1e-12 * np.abs(self.mean), deviation, 0)


def fit(table: Rows, options: TableOptions, request: DataRequest) -> dict[str, Any]:
    """The encoder, the plan of the split and the number of unlabelled rows, as JSON."""
    summary = TableSummary(table, options, request.label, request.split_seed)
    for block in table.blocks("Surveying"):
        summary.add(block)
    label, sizes = summary.label()
    if request.inherited:
        label, sizes = carry_classes(label, sizes, request.inherited)
    surveys = [s for s in summary.surveys.values() if s.name != label.name or not label.classes]
    readings = survey.settle(surveys, table.separator, {})
    plan = plan_split(request, sizes, summary.buckets)

    empty = [s.name for s in surveys if s.type == "empty"]
    moments = {name: Moments() for name in summary.features if name in readings}
    words: dict[str, set[str]] = {
        name: set() for name in summary.features if name not in {*readings, *empty, *options.hashed}
    }
    label_moments = Moments()
    blocks = labelled_blocks(
        table, "Fitting", options, label, readings.get(label.name), plan, request.split_seed
    )
    for block, values, held in blocks:
        counted = ~held
        if options.weight:  # A row of weight 0 may hold placeholders.
            counted &= (
                survey.parse(block, options.weight, readings[options.weight], options.absent)[0]
                != 0
            )
        block = block.keep(counted)
        label_moments.add(values[counted, None])
        for name, column in moments.items():
            column.add(raw_features(block, name, readings[name], options.absent))
        for name, vocabulary in words.items():
            vocabulary.update(cells.categories(block.columns[name], options.absent)[0].to_pylist())
            if len(vocabulary) > MAX_VOCABULARY:
                raise RecipeError(
                    f"data: the column {name!r} has over {MAX_VOCABULARY:,} values, the limit for "
                    f'a vocabulary. Hash it with hashed = {{ "{name}" = 4000000 }}, or drop it.'
                )

    if not label_moments.count and options.weight:
        raise RecipeError("data.weight: every row to train on has a weight of 0.")
    if not label_moments.count:
        raise RecipeError("data.holdout: that leaves no labelled row to train on.")
    if request.scale_label and not label.classes:
        label.center = float(label_moments.mean[0])
        label.scale = float(label_moments.deviation[0]) or 1.0
    if empty := empty + [name for name, column in moments.items() if not column.count]:
        notices.say(f"{table}: left out {listing(map(repr, empty))}, with no value to train on.")
    encoder = Encoder(
        numeric=[_numeric(name, column) for name, column in moments.items() if column.count],
        categorical=[
            Categorical(name, sorted(words.get(name, ())), options.hashed.get(name))
            for name in summary.features
            if name in words or name in options.hashed
        ],
        label=label,
        readings=readings,
        columns=None if table.has_header else table.names,
        weight=options.weight,
        one_hot=not request.takes_ids,
        proven=sorted({readings[s.name] for s in surveys if s.name in readings and s.is_telling}),
    )
    if request.inherited:
        encoder = carry_encoder(encoder, request.inherited, request.scale_label)
    _check_usable(encoder, table)
    return {"encoder": encoder.to_json(), "split": plan, "unlabelled": summary.rows - sum(sizes)}


def _numeric(name: str, moments: Moments) -> Numeric:
    deviation = moments.deviation
    gain = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
    return Numeric(name, moments.mean.tolist(), gain.tolist(), flagged=moments.lacking > 0)


def _check_usable(encoder: Encoder, table: Rows) -> None:
    if not encoder.features:
        raise InputError(f"{table} has no column to learn from beside the label.")
    if encoder.one_hot and sum(column.size for column in encoder.categorical) > MAX_ONE_HOT:
        largest = max(encoder.categorical, key=lambda column: column.size)
        raise RecipeError(
            f"model.kind: the model takes only x, and the categories ({largest.name!r} has "
            f"{largest.size:,}) are too many to add to it one-hot. Give its __call__ an `ids` "
            "argument, or drop or hash the column."
        )
