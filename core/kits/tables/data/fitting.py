"""The second pass over a training table: statistics and vocabularies of its training rows."""

from typing import Any

import numpy as np

from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.engine.data.inheriting import in_heads_order
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.pytorch import subwords
from trainer.core.kits.tables.data import ambiguities, cells, survey
from trainer.core.kits.tables.data.carrying import carry_classes, carry_encoder
from trainer.core.kits.tables.data.encoder import (
    Categorical,
    Encoder,
    Numeric,
    raw_features,
    unit_of,
)
from trainer.core.kits.tables.data.options import TableOptions
from trainer.core.kits.tables.data.reader import Rows
from trainer.core.kits.tables.data.split import labelled_blocks, plan_split
from trainer.core.kits.tables.data.summary import TableSummary
from trainer.core.kits.tables.data.words import LENGTH

MAX_VOCABULARY = 1_000_000
MAX_ONE_HOT = 20_000
_SAMPLED_CELLS = 2_000_000
_BINS = 16


class Moments:
    """A running mean and deviation of each feature, over the rows that have it."""

    def __init__(self, stride: int | None = None) -> None:
        """With a `stride`, it also keeps a sample of one row in so many."""
        self.count = 0
        self.lacking = 0
        self._stride = stride
        self.sample: list[np.ndarray] = []
        self.limits = [np.inf, -np.inf]  # type: ignore[var-annotated]
        self.unit = None  # type: ignore[var-annotated]
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, features: np.ndarray) -> None:
        present = features[~np.isnan(features[:, 0])]
        self.lacking += len(features) - len(present)
        if len(present):
            self.limits = [min(self.limits[0], present.min()), max(self.limits[1], present.max())]
            self.sample += [present[:: self._stride].copy()] if self._stride else []
            mean = present.mean(axis=0)
            total = self.count + len(present)
            shift = mean - self.mean
            between = shift**2 * self.count * len(present) / total
            self._squares = self._squares + ((present - mean) ** 2).sum(axis=0) + between
            self.mean = self.mean + shift * len(present) / total
            self.count = total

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
    ambiguities.check_last_row(summary, options)
    label, sizes = summary.label()
    if request.inherited:
        label, sizes = carry_classes(label, sizes, request.inherited)
    elif label.classes and request.classes:
        counts = dict(zip(label.classes, sizes, strict=True))
        label.classes = in_heads_order(label.classes, request.classes)
        sizes = [counts[name] for name in label.classes]
    ambiguities.check_classes(label.classes, summary, options)
    surveys = [s for s in summary.surveys.values() if s.name != label.name or not label.classes]
    readings = survey.settle(surveys, table.separator, {})
    if not label.classes:
        ambiguities.check_quantity(summary.quantities, options)
    plan = plan_split(request, sizes, summary.buckets)

    lists = _pooled(summary, request)
    empty = [s.name for s in surveys if s.type == "empty"]
    rows = max(_SAMPLED_CELLS // max(len(readings), 1), 2000)
    stride = -(-summary.rows // rows) if options.scaling == "robust" else None
    moments = {name: Moments(stride) for name in summary.features if name in readings}
    others = {*readings, *empty, *options.hashed, *lists}
    words: dict[str, set[str]] = {name: set() for name in summary.features if name not in others}
    filled = dict.fromkeys([*options.hashed, *lists, *(options.text or ())], 0)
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
            column.unit = column.unit or unit_of(block, name)  # type: ignore[assignment]
            column.add(raw_features(block, name, readings[name], options.absent, column.unit))
        for name in filled:
            filled[name] += cells.count_filled(block.columns[name], options.absent)
        for name, vocabulary in words.items():
            vocabulary.update(cells.categories(block.columns[name], options.absent)[0].to_pylist())
            if len(vocabulary) > MAX_VOCABULARY:
                raise RecipeError(
                    f"data: the column {name!r} has over {MAX_VOCABULARY:,} values, the limit for "
                    f'a vocabulary. Hash it with hashed = {{ "{name}" = 4000000 }}, or drop it.'
                )

    ambiguities.check_categories({label.name: label.classes, **words}, options)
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
        texts=[*(options.text or ()), *lists],
        lists=lists,
        class_counts=sizes if label.classes else [],
        complete=[
            *(name for name, column in moments.items() if not column.lacking),
            *(name for name, vocabulary in words.items() if "" not in vocabulary),
            *(name for name, count in filled.items() if count == label_moments.count),
        ],
    )
    if options.tokenizer:
        encoder.tokenizer = _read_tokenizer(options.tokenizer, options, summary)
    if request.inherited and "encoder" in request.inherited.encoder:
        before = Encoder.from_json(request.inherited.encoder["encoder"])
        encoder = carry_encoder(encoder, before, options.scaling, request.scale_label)
    _check_usable(encoder, table)
    return {"encoder": encoder.to_json(), "split": plan, "unlabelled": summary.rows - sum(sizes)}


def _read_tokenizer(source: str, options: TableOptions, summary: TableSummary) -> dict[str, Any]:
    if len(options.text or ()) not in (1, 2):
        raise RecipeError(
            "data.text: the model's tokenizer reads one column, or a pair. Name that, as in text = "
            f'["{[*(options.text or ()), *summary.unread, "review"][0]}"].'
        )
    if summary.unread:
        notices.say(f"The model reads only text, and not {listing(map(repr, summary.unread))}.")
    return subwords.read_tokenizer(source, options.context or LENGTH)


def _pooled(summary: TableSummary, request: DataRequest) -> list[str]:
    """The columns of lists whose items are pooled. A warm start keeps a category that it had."""
    before = request.inherited.encoder.get("encoder", {}) if request.inherited else {}
    categories = {column["name"] for column in before.get("categorical", ())}
    lists = [
        name for name in summary.features if summary.lists.get(name) and name not in categories
    ]
    if lists and not request.takes_words:
        raise RecipeError(
            f"model.kind: {listing(map(repr, lists))} holds lists. To pool their items, give the "
            "model's __call__ a `words` argument, as the built-in ones have. Otherwise add the "
            "column to data.drop, or to data.categorical, where each whole list is a category."
        )
    if lists:
        notices.say(f"{listing(map(repr, lists))}: each list's last {LENGTH} items are pooled.")
    return lists


def _numeric(name: str, moments: Moments) -> Numeric:
    center = moments.mean
    spread = moments.deviation
    if moments.sample:
        sample = np.concatenate(moments.sample)
        low, center, high = np.quantile(sample, [0.25, 0.5, 0.75], axis=0)
        # Where most values are the same, the others give the scale.
        others = [
            np.median(gaps[gaps > 0]) if gaps.any() else 0 for gaps in np.abs(sample - center).T
        ]
        spread = np.where(spread > 0, np.where(high > low, (high - low) / 1.35, others), 0)
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    limits = list(map(float, moments.limits))
    column = Numeric(
        name, center.tolist(), gain.tolist(), moments.lacking > 0, limits=limits, unit=moments.unit
    )
    if moments.sample:
        column.smooth = True
        column.knots = [_knots(values) for values in column.encode(sample).T[: len(center)]]
    return column


def _knots(values: np.ndarray) -> list[float]:
    """Quantiles of the rows, and of the different values, which a common one cannot crowd out."""
    levels = np.linspace(0, 1, _BINS + 1)
    distinct = np.unique(values)
    if len(distinct) <= 2 * _BINS:
        return distinct.astype(np.float32).tolist()
    by_rows = np.unique(np.quantile(values, levels, method="nearest"))
    spare = 2 * _BINS + 2 - len(by_rows) if len(distinct) < len(values) / 10 else 0
    by_values = np.quantile(distinct, np.linspace(0, 1, spare), method="nearest")
    return np.unique(np.concatenate([by_rows, by_values], dtype=np.float32)).tolist()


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
