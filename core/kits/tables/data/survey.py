"""Deciding how to read each column, by trying every reading on all of its cells."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.config.errors import InputError
from trainer.core.kits.tables.data import cells, dates
from trainer.core.kits.tables.data.block import Block, Cell
from trainer.core.kits.tables.data.options import AmbiguousError

# A reading is a decimal mark, an order of day and month, or "clock" for a time of day.
TYPES = {".": "number", ",": "number", "dmy": "date", "mdy": "date", "clock": "time"}
_PROBE_ROWS = 1000
_ENDS = 3


def parse(
    block: Block, name: str, reading: str, missing: cells.Missing
) -> tuple[np.ndarray, np.ndarray]:
    """A column's values under `reading`, NaN where there is none, and which cells do not fit."""
    convert = cells.numbers if TYPES[reading] == "number" else dates.moments
    return convert(block.columns[name], reading, missing)


@dataclass
class Trial:
    """How one reading has fared on a column. `stray` shows the first cell that did not fit.

    Attributes:
        total, last: The sum of the values, and the last row's.
        ends: How often each of the few lowest and highest values occurs, in rising order.
        is_rising, is_falling: Whether no value is below an earlier one, or above it.
    """

    fits: int = 0
    strays: int = 0
    stray: Cell | None = None
    total: float = 0.0
    last: float = 0.0
    ends: dict[float, int] = field(default_factory=dict)
    is_rising: bool = True
    is_falling: bool = True

    @property
    def innermost(self) -> list[float]:
        """The two `ends` between which any other values lie."""
        return list(self.ends)[_ENDS - 1 : _ENDS + 1] if len(self.ends) == 2 * _ENDS else []

    def add(self, values: np.ndarray) -> None:
        present = values[~np.isnan(values)]
        self.fits += len(present)
        self.total += float(present.sum())
        self.last = float(values[-1])
        known = list(self.ends)
        if self.is_rising:
            self.is_rising = bool((np.diff(np.append(known[-1:], present)) >= 0).all())
        if self.is_falling:
            self.is_falling = bool((np.diff(np.append(known[:1], present)) <= 0).all())
        if len(known) == 2 * _ENDS:  # Sorting all values would cost as much as parsing them.
            present = present[(present <= known[_ENDS - 1]) | (present >= known[_ENDS])]
        counts = Counter(self.ends)
        for value, count in _ends(np.stack(np.unique(present, return_counts=True), axis=1)):
            counts[float(value)] += int(count)
        self.ends = dict(_ends(sorted(counts.items())))


def _ends(rising: Any) -> list[Any]:
    return [*rising[:_ENDS], *rising[_ENDS:][-_ENDS:]]


@dataclass
class ColumnSurvey:
    """The readings of a column that have fitted best so far.

    Attributes:
        is_open: Whether the column may turn out to hold categories, for which no trial is left.
        ambiguous: A cell that the remaining readings understand differently.
    """

    name: str
    trials: dict[str, Trial]
    is_open: bool
    ambiguous: Cell | None = None
    _probed: bool = field(default=False, repr=False)

    @property
    def best(self) -> Trial:
        return next(iter(self.trials.values()), Trial())

    @property
    def type(self) -> str:
        """One of "number", "date", "time", "category" and "empty"."""
        if not self.trials or (self.is_open and self.best.strays > self.best.fits):
            return "category"
        if self.is_open and not self.best.fits:
            return "empty"
        return TYPES[next(iter(self.trials))]

    @property
    def is_telling(self) -> bool:
        """Whether its reading matters, unlike that of whole numbers or ISO dates."""
        return len(self.trials) == 1 or self.ambiguous is not None

    def add(self, block: Block, missing: cells.Missing) -> None:
        if self.is_open and not self._probed:
            self._probe(block, missing)
        readings = {}
        for reading, trial in self.trials.items():
            values, stray = readings[reading] = parse(block, self.name, reading, missing)
            trial.add(values)
            trial.strays += int(stray.sum())
            if trial.stray is None and stray.any():
                trial.stray = block.cell(self.name, int(stray.argmax()))
        fewest = min((trial.strays for trial in self.trials.values()), default=0)
        self.trials = {r: trial for r, trial in self.trials.items() if trial.strays == fewest}
        rivals = [readings[reading][0] for reading in self.trials]
        if len(rivals) > 1 and self.ambiguous is None:
            differs = np.nan_to_num(rivals[0]) != np.nan_to_num(rivals[1])
            if differs.any():
                self.ambiguous = block.cell(self.name, int(differs.argmax()))

    def add_weighted(self, block: Block, weight: str | None, missing: cells.Missing) -> None:
        """Without the rows of weight 0, which may hold anything."""
        if weight and weight in block.columns:
            with_point, with_comma = (parse(block, weight, mark, missing)[0] for mark in ".,")
            block = block.keep((with_point != 0) & (with_comma != 0))
        if block.length:
            self.add(block, missing)

    def _probe(self, block: Block, missing: cells.Missing) -> None:
        """Drop the readings that fit none of a spread of cells, to save trying them on all."""
        stride = -(-block.length // _PROBE_ROWS)
        sample = block.aligned([self.name]).keep(np.arange(block.length) % stride == 0)
        fits = {}
        present = 0
        for reading in self.trials:
            values, stray = parse(sample, self.name, reading, missing)
            fits[reading] = int((~np.isnan(values)).sum())
            present = fits[reading] + int(stray.sum())
            if reading == "," and fits.get(".") == present > 0:
                break  # All plain numbers: no need to try them as dates.
        if present >= min(sample.length, 20):
            kind = (
                TYPES[max(fits, key=lambda reading: fits[reading])] if any(fits.values()) else None
            )
            self.trials = {r: trial for r, trial in self.trials.items() if TYPES[r] == kind}
            self._probed = True


def start(name: str, kind: str | None, forced: Iterable[str | None]) -> ColumnSurvey:
    """A survey of a column of this `kind`, or of any. `forced` readings rule out their rivals."""
    settled = {TYPES[reading]: reading for reading in forced if reading}
    readings = [r for r, t in TYPES.items() if kind in (None, t) and settled.get(t, r) == r]
    return ColumnSurvey(name, {reading: Trial() for reading in readings}, is_open=kind is None)


def settle(
    surveys: Iterable[ColumnSurvey], separator: str | None, before: Mapping[str, str]
) -> dict[str, str]:
    """The reading of each column that is not categories. `before` has the training file's."""
    typed = [survey for survey in surveys if survey.type in TYPES.values()]
    proven = {next(iter(survey.trials)) for survey in typed if len(survey.trials) == 1}
    readings = {}
    for survey in typed:
        if survey.best.stray:
            raise stray_error(survey)
        options = [reading for reading in survey.trials if TYPES[reading] == survey.type]
        agreed = [reading for reading in options if reading in proven]
        if len(agreed) == 1:
            readings[survey.name] = agreed[0]
        elif before.get(survey.name) in options:
            readings[survey.name] = before[survey.name]
        elif survey.ambiguous:
            readings[survey.name] = _break_tie(survey, separator)
        else:
            readings[survey.name] = options[0]
    return readings


def stray_error(survey: ColumnSurvey) -> InputError:
    assert survey.best.stray is not None
    place = survey.best.stray.place()
    text = survey.best.stray.text
    others = f", nor are {survey.best.strays - 1:,} more" if survey.best.strays > 1 else ""
    remedy = (
        "; if the column holds categories, add it to data.categorical" if survey.is_open else ""
    )
    return InputError(
        f"{place}: {text!r} in the column {survey.name!r} is not a {survey.type}{others}. Correct "
        f"it; if it means missing, add it to data.missing{remedy}."
    )


def _break_tie(survey: ColumnSurvey, separator: str | None) -> str:
    """The reading of a column whose cells all fit two, where the separator makes one safe."""
    assert survey.ambiguous is not None
    text = survey.ambiguous.text
    if survey.type == "number" and "," not in text and separator != ";":
        return "."
    place = survey.ambiguous.place()
    if survey.type == "date":
        raise InputError(
            f"{place}: {text!r} in the column {survey.name!r} could be day first or month first. "
            'Say which with data.date_order = "dmy" or "mdy".'
        )
    doubt = (
        f"{place}: the mark in {text!r} (column {survey.name!r}) could be a decimal mark or a "
        "thousands separator."
    )
    remedy = 'Name the decimal mark with data.decimal = "." or ",".'
    if separator == ",":
        raise AmbiguousError(doubt, remedy, {"decimal": "."}, "Took it for the latter.")
    raise InputError(f"{doubt} {remedy}")
