"""Free text as the hashes of its words and of its pairs of neighbouring words."""

import itertools
import re
import unicodedata
import zlib

import numpy as np
import pyarrow as pa

from trainer.core.data.table import cells

# These, and the hash, are part of a run's format.
BUCKETS = 2**16
LENGTH = 128
# In scripts that put no spaces between words, each character counts as one.
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+")


def encode(column: pa.Array) -> np.ndarray:
    """Up to LENGTH ids for each row, single words first, and -1 after them."""
    texts, rows = cells.distinct(column)
    ids = np.full((len(texts), LENGTH), -1, np.int32)
    for row, text in zip(ids, texts.to_pylist(), strict=True):
        found = _WORD.findall(unicodedata.normalize("NFKC", text[: 50 * LENGTH]).casefold())
        grams = list(dict.fromkeys([*found, *map(" ".join, itertools.pairwise(found))]))[:LENGTH]
        row[: len(grams)] = [zlib.crc32(gram.encode()) % BUCKETS for gram in grams]
    return ids[rows]
