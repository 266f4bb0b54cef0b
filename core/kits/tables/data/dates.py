"""Dates and times of day, from their usual spellings to seconds, and from there to features."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.kits.tables.data.cells import Missing, distinct

_DAY = 86400
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_TIME = (
    r"(?P<H>\d{1,2})[:.](?P<M>\d{2})(?:[:.](?P<S>\d{2})(?:[.,]\d+)?)? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<zH>\d{2}):?(?P<zM>\d{2})?)?"
)
_YEAR = r"(?P<y>\d{4}|\d{2})"
_NAME = rf"(?P<m>{'|'.join(_MONTHS)})[a-z]*\.?"
_UNAMBIGUOUS = [
    r"(?P<y>\d{4})[-/.](?P<m>\d{1,2})[-/.](?P<d>\d{1,2})",
    r"(?P<d>\d{1,2})\.(?P<m>\d{1,2})\.(?P<y>\d{4})",
    r"(?P<d>\d{1,2})\.(?P<m>\d{2})\.(?P<y>\d{2})",  # Where all could also be times, they are dates.
    rf"(?P<d>\d{{1,2}})[- ]{_NAME}[- ,]+{_YEAR}",
    rf"{_NAME} (?P<d>\d{{1,2}}),? {_YEAR}",
]
_FORMS = {
    "dmy": [*_UNAMBIGUOUS, rf"(?P<d>\d{{1,2}})[-/](?P<m>\d{{1,2}})[-/]{_YEAR}"],
    "mdy": [*_UNAMBIGUOUS, rf"(?P<m>\d{{1,2}})[-/](?P<d>\d{{1,2}})[-/]{_YEAR}"],
}
_PATTERNS = {
    order: [rf"^{form}(?:[t ,]+{_TIME})?$" for form in forms] for order, forms in _FORMS.items()
}
_PATTERNS["clock"] = [f"^{_TIME}$"]


def moments(column: pa.Array, order: str, missing: Missing) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since 1970 in UTC, NaN where there is none, and which cells are strays.

    `order` is "dmy" or "mdy" for dates such as 01/02/2024, or "clock" for times with no date.
    """
    texts, rows = distinct(column)
    texts = pc.ascii_lower(missing.blank_quantities(texts))
    present = texts.is_valid().to_numpy(zero_copy_only=False)
    seconds = np.full(len(texts), np.nan)
    for pattern in _PATTERNS[order]:
        if (present & np.isnan(seconds)).any():
            seconds = np.fmax(seconds, _seconds(pc.extract_regex(texts, pattern)))
    return seconds[rows], (present & np.isnan(seconds))[rows]


def features(seconds: np.ndarray, is_date: bool) -> np.ndarray:
    """Where in the day each moment falls and, for dates, in the week, the year and all time."""
    periods = [_DAY, 7 * _DAY, 365.2425 * _DAY] if is_date else [_DAY]
    angles = 2 * np.pi * (seconds[:, None] % periods) / periods
    return np.column_stack([np.sin(angles), np.cos(angles), *([seconds] if is_date else [])])


def _seconds(parts: pa.StructArray) -> np.ndarray:
    valid = parts.is_valid().to_numpy(zero_copy_only=False)
    if not valid.any():
        return np.full(len(parts), np.nan)
    fields = dict(zip((field.name for field in parts.type), parts.flatten(), strict=True))

    def number(name: str, default: int = 0) -> np.ndarray:
        if name not in fields:
            return np.full(len(parts), default)
        text = fields[name].fill_null("")
        month = pc.index_in(text, pa.array(["", *_MONTHS]))
        digits = pc.if_else(month.is_valid(), "0", text).cast(pa.int64())
        return digits.to_numpy() + month.fill_null(0).to_numpy()

    def equals(name: str, text: str) -> np.ndarray:
        return pc.equal(fields[name], text).fill_null(False).to_numpy(zero_copy_only=False)

    year = number("y", 1970)
    month = number("m", 1)
    day = number("d", 1)
    year = np.where(year < 69, year + 2000, np.where(year < 100, year + 1900, year))
    first = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = first.astype("datetime64[D]").astype(np.int64) + day - 1
    in_month = days.astype("datetime64[D]").astype("datetime64[M]") == first
    hour = number("H")
    minute = number("M")
    second = number("S")
    valid &= in_month & (month >= 1) & (month <= 12) & (hour <= 24) & (minute < 60) & (second <= 60)
    hour = np.where(equals("half", ""), hour, hour % 12 + 12 * equals("half", "pm"))
    zone = (number("zH") * 3600 + number("zM") * 60) * np.where(equals("sign", "-"), -1, 1)
    return np.where(valid, days * _DAY + hour * 3600 + minute * 60 + second - zone, np.nan)
