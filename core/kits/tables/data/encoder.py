"""From a block of cells to arrays, with statistics fitted on the training rows."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.config.errors import InputError
from trainer.core.engine.data.hashing import hash_rows
from trainer.core.engine.data.order import mix
from trainer.core.engine.protocols.data import Arrays
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.pytorch import subwords
from trainer.core.kits.tables.data import cells, dates, words
from trainer.core.kits.tables.data.block import Block
from trainer.core.kits.tables.data.labels import AS_WRITTEN, Label
from trainer.core.kits.tables.data.survey import TYPES, parse

# No input is taken to lie further from the mean than this many deviations.
FARTHEST = 1e4


def stable_hashes(values: pa.Array) -> np.ndarray:
    """Hashes of texts that are the same on every machine and in every release."""
    return mix(
        np.fromiter(map(zlib.crc32, values.cast(pa.binary()).to_pylist()), np.uint64, len(values))
    )


def raw_features(
    block: Block, name: str, reading: str, missing: cells.Missing, unit: str | None
) -> np.ndarray:
    """A number, date or time column as one or more unscaled features, NaN where it is missing.

    Durations are counted in `unit`, whatever this file counts them in.
    """
    values, _ = parse(block, name, reading, missing)
    if unit and (own := unit_of(block, name)):
        values = values * (np.timedelta64(1, own) / np.timedelta64(1, unit))  # type: ignore[call-overload]
    kind = TYPES[reading]
    return values[:, None] if kind == "number" else dates.features(values, kind == "date")


def unit_of(block: Block, name: str) -> str | None:
    return getattr(block.columns[name].type, "unit", None)


@dataclass
class Numeric:
    """A column that becomes `(features - center) * gain`, 0 if missing, and a flag if `flagged`.

    Attributes:
        smooth: Whether that `z` then becomes `z / sqrt(1 + (z / 3)^2)`.
        knots: For each feature, encoded values that cut its range into bins.
        limits: The least and the greatest value in training.
    """

    name: str
    center: list[float]
    gain: list[float]
    flagged: bool
    smooth: bool = False
    knots: list[list[float]] = field(default_factory=list)
    limits: list[float] | None = None
    unit: str | None = None

    @property
    def width(self) -> int:
        return len(self.center) + self.flagged

    @property
    def usual(self) -> list[float]:
        """The limits or, for a run that did not note them, six deviations each way."""
        return self.limits or [self.center[0] + side / (self.gain[0] or 1) for side in (-6, 6)]

    def read(self, block: Block, reading: str, missing: cells.Missing) -> np.ndarray:
        return raw_features(block, self.name, reading, missing, self.unit)

    def encode(self, features: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num((features - self.center) * self.gain).clip(-FARTHEST, FARTHEST)
        scaled = scaled / np.sqrt(1 + (scaled / 3) ** 2) if self.smooth else scaled
        return np.hstack([scaled, np.isnan(features[:, :1])]) if self.flagged else scaled


@dataclass
class Categorical:
    """A column that becomes an id: a hash below `buckets`, or else 1 and up, with 0 for unknown."""

    name: str
    vocabulary: list[str] = field(default_factory=list)
    buckets: int | None = None

    @property
    def size(self) -> int:
        return self.buckets or len(self.vocabulary) + 1

    @cached_property
    def _known(self) -> pa.Array:
        return cells.canonical(pa.array(self.vocabulary, pa.string()))

    def encode(self, block: Block, missing: cells.Missing, unseen: Counter[str]) -> np.ndarray:
        values, rows = cells.categories(block.columns[self.name], missing)
        if self.buckets:
            return (stable_hashes(values) % np.uint64(self.buckets))[rows]
        ids = (pc.index_in(values, self._known).fill_null(-1).to_numpy() + 1)[rows]
        filled = pc.binary_length(values).to_numpy()[rows] > 0
        if count := int(((ids == 0) & filled).sum()):
            unseen[self.name] += count
        return ids


@dataclass
class Encoder:
    """All that was learned from the training file.

    Attributes:
        readings: How each number, date and time column was read there.
        columns: Its columns in order, if it had no header.
        proven: The readings that some cell there called for; only they settle a doubt later.
        one_hot: Whether categories reach the model inside `x`, and not as `ids`.
        texts: The columns that become `words`: those of free text, and the `lists`.
        earlier_sizes: Those of the categorical columns before each time that they grew.
        tokenizer: That of a pretrained model. All the `texts` then become one row of its tokens.
        complete: The columns that had a value in every training row.
    """

    numeric: list[Numeric]
    categorical: list[Categorical]
    label: Label
    readings: dict[str, str]
    columns: list[str] | None = None
    weight: str | None = None
    one_hot: bool = False
    proven: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    class_counts: list[int] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    earlier_sizes: list[list[int]] = field(default_factory=list)
    tokenizer: dict[str, Any] | None = None
    complete: list[str] = field(default_factory=list)

    @property
    def features(self) -> list[str]:
        return [*(c.name for c in self.numeric), *(c.name for c in self.categorical), *self.texts]

    @property
    def places(self) -> dict[str, tuple[str, slice | np.ndarray]]:
        """Where each column is in an example: an array, and a part of its first axis."""
        if self.tokenizer:
            return {" and ".join(self.texts): ("words", slice(0, 2))}
        widths = [(c.name, "x", c.width) for c in self.numeric]
        widths += [
            (c.name, "x", c.size) if self.one_hot else (c.name, "ids", 1) for c in self.categorical
        ]
        places: dict[str, tuple[str, slice | np.ndarray]] = {}
        ends = Counter[str]()
        for name, array, width in [*widths, *((name, "words", 1) for name in self.texts)]:
            places[name] = array, slice(ends[array], ends[array] + width)
            ends[array] += width
        if self.one_hot and self.earlier_sizes:
            numbers = sum(column.width for column in self.numeric)
            moved = np.append(np.arange(numbers), numbers + self.one_hot_places)
            places |= {c.name: ("x", moved[places[c.name][1]]) for c in self.categorical}
        return places

    @cached_property
    def one_hot_places(self) -> np.ndarray:
        """For each column's ids in turn, their places among the one-hot entries of `x`.

        Ids that were added later come after all the earlier ones, so that no entry ever moves.
        """
        ages = [
            np.searchsorted([sizes[n] for sizes in self.earlier_sizes], range(column.size), "right")
            for n, column in enumerate(self.categorical)
        ]
        return np.argsort(np.argsort(np.concatenate(ages), kind="stable"))

    @property
    def spec(self) -> DataSpec:
        sizes = {column.name: column.size for column in self.categorical}
        width = sum(column.width for column in self.numeric)
        example = {"x": ((width + self.one_hot * sum(sizes.values()),), "float32")}
        if sizes and not self.one_hot:
            example["ids"] = (len(sizes),), "int32"
        example["y"] = (), "int32" if self.label.classes else "float32"  # type: ignore[assignment]
        if self.weight:
            example["weight"] = (), "float32"  # type: ignore[assignment]
        if self.texts:
            example["words"] = (len(self.texts), words.LENGTH), "int32"  # type: ignore[assignment]
        buckets = words.BUCKETS if self.texts else None
        if self.tokenizer:
            example["words"] = (2, self.tokenizer["context"]), "int32"  # type: ignore[assignment]
            buckets = self.tokenizer["size"]
        knots = [
            each
            for c in self.numeric
            if c.knots
            for each in ([*c.knots, [0.0, 1.0]] if c.flagged else c.knots)
        ]
        forms = {name: jax.ShapeDtypeStruct(*form) for name, form in example.items()}
        return DataSpec(
            forms,
            len(self.label.classes) or 1,
            sizes,
            self.label.scale,
            class_counts=self.class_counts,
            knots=knots if len(knots) == width else [],
            word_buckets=buckets,
            earlier_vocabularies=self.earlier_sizes,
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Encoder":
        parts = {
            "numeric": [Numeric(**column) for column in stored["numeric"]],
            "categorical": [Categorical(**column) for column in stored["categorical"]],
            "label": Label(**stored["label"]),
        }
        return cls(**{**stored, **parts})

    def encode(
        self,
        block: Block,
        readings: Mapping[str, str],
        missing: cells.Missing,
        unseen: Counter[str],
    ) -> Arrays:
        """The block's `x` and `ids`. Categories that training never saw are counted in `unseen`."""
        none = np.zeros((block.length, 0), np.int8)
        x = [c.encode(c.read(block, readings[c.name], missing)) for c in self.numeric]
        arrays = {"x": np.hstack([none, *x], dtype=np.float32)}
        if self.categorical:
            ids = [c.encode(block, missing, unseen).astype(np.int32) for c in self.categorical]
            arrays["ids"] = np.column_stack(ids)
        if self.tokenizer:
            columns = [block.columns[name] for name in self.texts]
            arrays["words"] = subwords.encode_columns(columns, self.tokenizer)
        elif self.texts:
            arrays["words"] = np.stack([self._words(block, name) for name in self.texts], axis=1)
        return arrays

    def hashes(
        self, block: Block, readings: Mapping[str, str], missing: cells.Missing, labels: np.ndarray
    ) -> np.ndarray:
        """Of each row's features and label, however they are spelt, ordered or encoded.

        The keys that say what a cell means, `missing` and `label_map`, make no other row of it.
        """
        usual = cells.Missing()
        arrays = {}
        for column in self.numeric:
            reading = readings[column.name]
            try:
                arrays[column.name] = column.read(block, reading, cells.Missing(missing.words))
            except InputError:  # A number stands for a missing date.
                arrays[column.name] = column.read(block, reading, missing)
        for name in (*(column.name for column in self.categorical), *self.texts):
            values, rows = cells.categories(block.columns[name], usual)
            arrays[name] = stable_hashes(values)[rows]
        if self.label.classes:
            written = block.columns.get(AS_WRITTEN, block.columns[self.label.name])
            values, rows = cells.categories(written, usual)
            labels = stable_hashes(values)[rows]
        return hash_rows({f"column {name}": a for name, a in arrays.items()} | {"y": labels})

    def _words(self, block: Block, name: str) -> np.ndarray:
        column = block.columns[name]
        return words.encode_lists(column, name) if name in self.lists else words.encode(column)

    def weights(self, block: Block, reading: str, missing: cells.Missing) -> np.ndarray:
        assert self.weight is not None
        values, _ = parse(block, self.weight, reading, missing)
        if not (values >= 0).all():
            cell = block.cell(self.weight, int((values >= 0).argmin()))
            raise InputError(
                f"{cell.place()}: the weight in {self.weight!r} is {cell.text!r}; it must be a "
                "number, 0 or more."
            )
        return values.astype(np.float32)

    def present(self, arrays: Arrays) -> Arrays:
        """Encoded arrays as the model takes them."""
        if not (self.one_hot and self.categorical):
            return arrays
        arrays = dict(arrays)
        x = arrays["x"]
        ids = arrays.pop("ids")
        starts = np.cumsum([0, *(column.size for column in self.categorical)])
        hot = np.zeros((*ids.shape[:-1], starts[-1]), np.float32)
        np.put_along_axis(hot, self.one_hot_places[ids + starts[:-1]], 1, axis=-1)
        return arrays | {"x": np.concatenate([x, hot], axis=-1)}
