"""What a cell's text means: missing, a number in either convention, or a category."""

import re
from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_MISSING = [
    "",
    "na",
    "n/a",
    "nan",
    "null",
    "?",
    "#n/a",
    "#na",
    "<na>",
    "\\n",
    "nat",
    "n.a.",
    "-nan",
]
# These are no number and no useful feature, but one of them could be a class, as in + and -.
_MISSING_UNLESS_CLASS = ["none", "-", "--", "\u2013", "\u2014", "."]
_SPACES = " \u00a0\u202f\u2009'\u2019"
_UNITS = f"^([+-]?)[$€£¥][{_SPACES}]*|[{_SPACES}]*[$€£¥%]$"


def _number_pattern(decimal: str) -> str:
    grouping = ("," if decimal == "." else ".") + _SPACES
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{2}})*(?:[{grouping}]\d{{3}})+)"
    return rf"^[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?$"


_NUMBER = {decimal: _number_pattern(decimal) for decimal in ".,"}


class Missing:
    """The usual spellings of a missing value but those `kept`, and the recipe's own `markers`."""

    def __init__(self, markers: Iterable[str | float] = (), kept: Iterable[str] = ()) -> None:
        texts = [str(marker).strip().lower() for marker in markers]
        self.numbers = []
        self.words = []
        for text in texts:
            try:
                self.numbers.append(float(text.replace(",", ".")))
            except ValueError:
                self.words.append(text)
        texts += canonical(pa.array(texts, pa.string())).to_pylist()
        values = {word.strip().lower() for word in kept} - {""}
        self._for_classes = pa.array([*(set(_MISSING) - values), *texts])
        self._for_quantities = pa.array([*_MISSING, *_MISSING_UNLESS_CLASS, *texts])
        self._for_features = pa.array([*({*_MISSING, *_MISSING_UNLESS_CLASS} - values), *texts])

    @property
    def spellings(self) -> list[str]:
        """Those of a missing feature, in lower case."""
        return sorted(self._for_features.to_pylist())

    def blank(self, text: pa.Array, classes: bool = False) -> pa.Array:
        """The text with null for each missing value."""
        words = self._for_classes if classes else self._for_features
        return pc.if_else(pc.is_in(pc.ascii_lower(text), words), None, text)

    def blank_quantities(self, text: pa.Array) -> pa.Array:
        """Among numbers or dates, a word such as NA is missing even if it is `kept`."""
        return pc.if_else(pc.is_in(pc.ascii_lower(text), self._for_quantities), None, text)


def looks_missing(cell: str) -> bool:
    return cell.lower() in _MISSING or cell.lower() in _MISSING_UNLESS_CLASS


def looks_numeric(cell: str) -> bool:
    cell = re.sub(_UNITS, r"\1", cell.replace("\u2212", "-"))
    return any(re.match(pattern, cell) for pattern in _NUMBER.values())


def distinct(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """A column's different texts, and each row's position among them. Work on those is quick."""
    encoded = column.cast(pa.string()).fill_null("").dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def canonical(text: pa.Array) -> pa.Array:
    """One spelling for values that programs save differently: 3.0 as 3, TRUE as true."""
    is_long = pc.match_substring_regex(text, r"^-?\d(\.\d+)?e\+1\d$").fill_null(False)
    if pc.any(is_long).as_py():  # So Arrow spells a float from 1e10 on.
        digits = [f"{Decimal(each):f}" for each in text.filter(is_long).to_pylist()]
        text = pc.replace_with_mask(text, is_long, pa.array(digits, text.type))
    # Three zeros stay, as they may be thousands.
    text = pc.replace_substring_regex(text, r"^(-?\d+)[.,](?:00?|0{4,})$", r"\1")
    lower = pc.ascii_lower(text)
    text = pc.if_else(pc.is_in(lower, pa.array(["true", "false"])), lower, text)
    return (
        text
        if pc.all(pc.string_is_ascii(text)).as_py() is not False
        else pc.utf8_normalize(text, "NFC")
    )


def categories(column: pa.Array, missing: Missing) -> tuple[pa.Array, np.ndarray]:
    """Like `distinct`, in canonical spelling and with "" for missing. A value may repeat."""
    values, rows = distinct(column)
    return missing.blank(canonical(values)).fill_null(""), rows


def count_filled(column: pa.Array, missing: Missing) -> int:
    values, rows = categories(column, missing)
    return int((pc.binary_length(values).to_numpy()[rows] > 0).sum())


def numbers(column: pa.Array, decimal: str, missing: Missing) -> tuple[np.ndarray, np.ndarray]:
    """The column's values, NaN where there is none, and which cells are strays.

    A stray is neither missing nor a finite number written with the `decimal` mark.
    """
    stray = np.zeros(len(column), bool)
    if not pa.types.is_string(column.type):
        values = _floats(column.cast(pa.int64()) if pa.types.is_duration(column.type) else column)
    else:
        text = missing.blank_quantities(column)
        try:
            plain = text
            if decimal == ",":
                if pc.any(pc.match_substring(text, ".")).as_py():
                    raise pa.ArrowInvalid
                plain = pc.replace_substring(text, ",", ".")
            values = _floats(plain)
        except pa.ArrowInvalid:
            texts, rows = distinct(text)
            values = _decorated_numbers(texts, decimal)[rows]
            stray = np.isnan(values) & text.is_valid().to_numpy(zero_copy_only=False)
    narrow = pa.types.is_float32(column.type)
    absent = np.isin(values, np.array(missing.numbers, np.float32 if narrow else float))
    stray |= np.isinf(values) & ~absent
    return np.where(absent | stray, np.nan, values), stray


def _decorated_numbers(text: pa.Array, decimal: str) -> np.ndarray:
    """Numbers that may have thousands separators, a currency or percent sign, or brackets."""
    text = pc.replace_substring(text, "\u2212", "-")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
    # Ledgers put the minus last. Without decimals, "3-" is more likely a grade.
    text = pc.replace_substring_regex(text, r"^(.*[.,]\d+)-$", r"-\1")
    text = pc.replace_substring_regex(text, _UNITS, r"\1")
    text = pc.if_else(pc.match_substring_regex(text, _NUMBER[decimal]), text, None)
    text = pc.replace_substring_regex(text, rf"[^\d{decimal}eE+-]|^\+", "")
    return _floats(pc.replace_substring(text, decimal, "."))


def _floats(column: pa.Array) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
