"""The examples that are held out from a stream's start, which a stream that repeats gives again."""

import hashlib
from typing import Any

import numpy as np

from trainer.core.data.collating import fields_of
from trainer.core.host import notices
from trainer.core.protocols.data import DataSchema


class Held:
    """The first `count` of these examples. `example in held` says whether to pass one over.

    Attributes:
        recurs: Whether one of them comes again among the `first`.
    """

    def __init__(self, first: list[Any], count: int, schema: DataSchema) -> None:
        self.count = count
        self._fields = sorted(schema.encoder["fields"].values())
        self._digests: set[bytes] = set()
        self.recurs = False
        if not count or schema.version < 3:
            return
        held = set(map(self._digest, first[:count]))
        later = set(map(self._digest, first[count:]))
        self.recurs = not held.isdisjoint(later)
        # Where equal examples are common, passing them over would change what is learnt.
        if len(held) == count and later - held:
            self._digests = held
        elif later <= held:
            notices.warn(
                "data.eval_examples: the stream goes on with the very examples that are held out, "
                "so their score says nothing about new ones. Hold out fewer, or give eval_source."
            )

    def __contains__(self, example: Any) -> bool:
        return bool(self._digests) and self._digest(example) in self._digests

    def _digest(self, example: Any) -> bytes:
        fields = fields_of(example)
        parts = (np.asarray(fields.get(name)).tobytes() for name in self._fields)
        return hashlib.blake2b(b"".join(parts), digest_size=16).digest()
