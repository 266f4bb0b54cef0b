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
from trainer.core.data.order import mix
from trainer.core.data.table import cells, dates
from trainer.core.data.table.block import Block
from trainer.core.data.table.labels import Label
from trainer.core.data.table.survey import TYPES, parse
from trainer.core.protocols.data import Arrays
from trainer.core.protocols.spec import DataSpec

# No input is taken to lie further from the mean than this many deviations.
_FARTHEST = 1e4


def stable_hashes(values: pa.Array) -> np.ndarray:
    """Hashes of texts that are the same on every machine and in every release."""
    return mix(
        np.fromiter(map(zlib.crc32, values.cast(pa.binary()).to_pylist()), np.uint64, len(values))
    )


def raw_features(block: Block, name: str, reading: str, missing: cells.Missing) -> np.ndarray:
    """A number, date or time column as one or more unscaled features, NaN where it is missing."""
    values, _ = parse(block, name, reading, missing)
    kind = TYPES[reading]
    return values[:, None] if kind == "number" else dates.features(values, kind == "date")


@dataclass
class Numeric:
    """A column that becomes `(features - center) * gain`, 0 if missing, and a flag if `flagged`."""

    name: str
    center: list[float]
    gain: list[float]
    flagged: bool

    @property
    def width(self) -> int:
        return len(self.center) + self.flagged

    def encode(self, features: np.ndarray) -> np.ndarray:
        scaled = np.nan_to_num((features - self.center) * self.gain).clip(-_FARTHEST, _FARTHEST)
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
        return pa.array(self.vocabulary, pa.string())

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
    """

    numeric: list[Numeric]
    categorical: list[Categorical]
    label: Label
    readings: dict[str, str]
    columns: list[str] | None = None
    weight: str | None = None
    one_hot: bool = False
    proven: list[str] = field(default_factory=list)

    @property
    def features(self) -> list[str]:
        return [column.name for column in self.numeric] + [
            column.name for column in self.categorical
        ]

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
        forms = {name: jax.ShapeDtypeStruct(*form) for name, form in example.items()}
        return DataSpec(forms, len(self.label.classes) or 1, sizes, self.label.scale)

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
        x = [c.encode(raw_features(block, c.name, readings[c.name], missing)) for c in self.numeric]
        arrays = {"x": np.hstack([none, *x], dtype=np.float32)}
        if self.categorical:
            ids = [c.encode(block, missing, unseen).astype(np.int32) for c in self.categorical]
            arrays["ids"] = np.column_stack(ids)
        return arrays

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
        x, ids = arrays["x"], arrays.pop("ids")
        starts = np.cumsum([0, *(column.size for column in self.categorical)])
        hot = np.zeros((*ids.shape[:-1], starts[-1]), np.float32)
        np.put_along_axis(hot, ids + starts[:-1], 1, axis=-1)
        return arrays | {"x": np.concatenate([x, hot], axis=-1)}
