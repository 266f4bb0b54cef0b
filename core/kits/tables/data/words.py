"""Free text as the hashes of its words and their pairs, and a list as those of its items."""

import itertools
import json
import re
import unicodedata
import zlib
from contextlib import suppress

import numpy as np
import pyarrow as pa

from trainer.core.kits.tables.data import cells

# These, and the hash, are part of a run's format.
BUCKETS = 2**16
LENGTH = 128
# In scripts that put no spaces between words, each character counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")
_SAMPLE = 1000
_ITEM = re.compile(r"""\"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s,\[\]]+)""")


def holds_lists(column: pa.Array, missing: cells.Missing) -> bool | None:
    """Whether each cell is a list of ids or words, as JSON or Python spell one. None if empty."""
    if not pa.types.is_string(column.type):
        return None if column.null_count == len(column) else False
    filled = missing.blank(column).drop_null()[:_SAMPLE]
    texts = filled.unique().to_pylist()
    if not texts:
        return None
    if not all(text.startswith("[") and text.endswith("]") for text in texts):
        return False
    return any(len(_items(text)) != 1 for text in texts)


def encode_lists(column: pa.Array, name: str) -> np.ndarray:
    """The ids of each row's last LENGTH items, and -1 after them."""
    texts, rows = cells.distinct(column)
    ids = np.full((len(texts), LENGTH), -1, np.int32)
    for row, text in zip(ids, texts.to_pylist(), strict=True):
        items = _items(text)[-LENGTH:]
        row[: len(items)] = [zlib.crc32(f"{name}\n{item}".encode()) % BUCKETS for item in items]
    return ids[rows]


def _items(text: str) -> list[str]:
    with suppress(ValueError, TypeError, RecursionError):
        text = json.dumps(json.loads(text), ensure_ascii=False)  # One spelling of each character.
    items = ("".join(groups) for groups in _ITEM.findall(text))
    return [item.removesuffix(".0") for item in items if item not in ("null", "None", "nan")]


def encode(column: pa.Array) -> np.ndarray:
    """Up to LENGTH ids for each row, single words first, and -1 after them."""
    texts, rows = cells.distinct(column)
    ids = np.full((len(texts), LENGTH), -1, np.int32)
    for row, text in zip(ids, texts.to_pylist(), strict=True):
        found = _WORD.findall(unicodedata.normalize("NFKC", text[: 50 * LENGTH]).casefold())
        grams = list(dict.fromkeys([*found, *map(" ".join, itertools.pairwise(found))]))[:LENGTH]
        row[: len(grams)] = [zlib.crc32(gram.encode()) % BUCKETS for gram in grams]
    return ids[rows]
