"""The examples that are held out from a stream's start, which a stream that repeats gives again."""

from collections import Counter
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.collating import fields_of
from trainer.core.engine.protocols.data import DataSchema

# Independent draws repeat 42% of their values before as many are drawn as there are values.
_FEW_REPEAT = 0.2


class Held:
    """The first `count` of these examples. `example in held` says whether to pass one over.

    Among draws from a few categories, an equal example is a new one. Passing all those over would
    hide a part of the distribution from the model, and make its score worse than chance.

    Attributes:
        recurs: Whether one of them comes again among the `first`.
    """

    def __init__(self, first: list[Any], count: int, schema: DataSchema, are_draws: bool) -> None:
        self.count = count
        self._fields = sorted(schema.encoder["fields"].values())
        contents = list(map(self._content, first)) if count else []
        self._contents = set(contents[:count])
        self.recurs = not self._contents.isdisjoint(contents[count:])
        if are_draws:
            one_pass = Counter(contents[: len(set(contents))])
            if sum(times > 1 for times in one_pass.values()) > _FEW_REPEAT * len(one_pass):
                self._contents = set()
            self._contents = {each for each in self._contents if one_pass[each] <= 2}
        if count and self._contents.issuperset(contents[count:]):
            raise RecipeError(
                "data.eval_examples: the stream goes on with the very examples that are held out, "
                "so their score would say nothing about new ones. Hold out fewer, or give "
                "data.eval_source."
            )

    def __contains__(self, example: Any) -> bool:
        return bool(self._contents) and self._content(example) in self._contents

    def _content(self, example: Any) -> bytes:
        fields = fields_of(example)
        return b"".join(np.asarray(fields.get(name)).tobytes() for name in self._fields)
