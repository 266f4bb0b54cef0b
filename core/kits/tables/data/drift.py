"""Whether the rows to predict are like those that were trained on."""

from collections import Counter

import numpy as np

from trainer.config.errors import InputError, listing
from trainer.core.engine.host import notices
from trainer.core.kits.tables.data import cells
from trainer.core.kits.tables.data.block import Block
from trainer.core.kits.tables.data.encoder import Encoder, Numeric
from trainer.core.kits.tables.data.options import TableOptions

# In fewer rows than this, a gap or an outlier in each says nothing about the whole column.
_MANY = 5


class Drift:
    def __init__(self, encoder: Encoder, readings: dict[str, str], options: TableOptions) -> None:
        self._encoder = encoder
        self._readings = readings
        self._options = options
        self._rows = 0
        self._filled: Counter[str] = Counter()
        self._outside: Counter[str] = Counter()
        self._rescaled: Counter[str] = Counter()
        self._far: dict[str, float] = {}

    def add(self, block: Block) -> None:
        missing = self._options.absent
        self._rows += block.length
        for name in (*(c.name for c in self._encoder.categorical), *self._encoder.texts):
            self._filled[name] += cells.count_filled(block.columns[name], missing)
        for column in self._encoder.numeric:
            values = column.read(block, self._readings[column.name], missing)
            self._filled[column.name] += int((~np.isnan(values[:, 0])).sum())
            if values.shape[1] == 1 and column.gain[0]:  # New dates are rightly later.
                self._add_numbers(column, values[:, 0])

    def _add_numbers(self, column: Numeric, values: np.ndarray) -> None:
        low, high = column.usual
        beyond = np.fmax(low - values, values - high)
        self._outside[column.name] += int((beyond > 0).sum())
        if (is_far := beyond > 3 * (high - low)).any():
            self._far.setdefault(column.name, values[is_far][0])
        sizes = abs(values[values != 0])
        is_rescaled = (sizes > 10 * max(-low, high)) | (sizes < max(low, -high) / 10)
        self._rescaled[column.name] += int(is_rescaled.sum())

    def check(self, table: object) -> None:
        """Refuse a column that has been lost or is in another unit, and name lesser oddities."""
        empty = [name for name in self._encoder.features if not self._filled[name]]
        lost = [name for name in empty if name in self._encoder.complete]
        if lost and self._rows >= _MANY:
            raise InputError(
                f"{table}: {listing(map(repr, lost))} has no value in any row, but had one in "
                "every row of training. The model needs that column. Fill it, or train with it "
                "in data.drop."
            )
        if (lost and self._rows) or (empty and self._rows > 20):
            notices.warn(f"{table}: {listing(map(repr, empty))} has no value in any row.")
        for column in () if self._options.extrapolate else self._encoder.numeric:
            name = column.name
            low, high = column.usual
            such = f", such as {self._far[name]:g}," if name in self._far else ""
            doubt = (
                f"{table}: {self._outside[name]:,} value(s) of {name!r}{such} lie outside the "
                f"{low:.4g} to {high:.4g} of training. Is it in the same unit?"
            )
            if self._rescaled[name] >= max(self._filled[name] / 2, _MANY):
                raise InputError(f"{doubt} If it is, set data.extrapolate = true.")
            if such or self._outside[name] >= max(0.75 * self._filled[name], _MANY):
                notices.warn(doubt)
