"""A long sequence of tokens as windows to train on, and its last part to hold out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.hashing import Hashes
from trainer.core.engine.data.order import mix
from trainer.core.engine.protocols.data import Arrays, DataRequest, DataSchema, Dataset, Origin
from trainer.core.engine.protocols.lineage import Lineage


@dataclass(frozen=True)
class Windows:
    """Windows of `context` tokens `x`, one every `stride`, with the tokens `y` that follow them.

    With `whole`, the last window may run past the end, and `weight` is 0 where it does.

    Attributes:
        passages: Gives the `ends` and `hashes` of those that its tokens belong to.
        start: The place of its first token in the whole text.
        is_scored: For each passage, if some are not.
    """

    tokens: Any
    context: int
    stride: int
    passages: Callable[[], Arrays]
    whole: bool = False
    describe: Callable[[int], dict[str, str]] | None = None
    start: int = 0
    is_scored: np.ndarray | None = None

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        """A window is known by its first token's place in the whole text."""
        describe = self.describe or (lambda place: {"source": f"token {place:,}"})
        places = (self.start + indices * self.stride).tolist()
        return [[Origin(place, partial(describe, place))] for place in places]

    def hashes(self) -> Hashes:
        hashes = self.passages()["hashes"]
        return Hashes(hashes if self.is_scored is None else hashes[self.is_scored])

    def only(self, wanted: np.ndarray) -> "Windows":
        is_scored = np.zeros(len(self.passages()["ends"]), bool)
        is_scored[slice(None) if self.is_scored is None else self.is_scored] = wanted
        return replace(self, is_scored=is_scored)

    def __len__(self) -> int:
        starts = len(self.tokens) - (1 if self.whole else self.context)
        return -(-starts // self.stride)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        places = indices[..., None] * self.stride + np.arange(self.context + 1)
        window = self.tokens.take(places, mode="clip").astype(np.int32)
        arrays = {"x": window[..., :-1], "y": window[..., 1:]}
        if self.whole:
            counts = places[..., 1:] < len(self.tokens)
            if self.is_scored is not None:
                owners = np.searchsorted(self.passages()["ends"], self.start + places, "right")
                counts &= self.is_scored.take(owners[..., 1:], mode="clip")
            arrays["weight"] = counts.astype(np.float32)
        return arrays


def split_tokens(
    path: str, text: Windows, kept: int, request: DataRequest, schema: DataSchema
) -> Dataset:
    """Windows to train on from the first `kept` tokens of the `text`, and those of the rest."""
    tokens = text.tokens
    context = text.context
    if request.split != "order":
        raise RecipeError('data.split: text holds out its last part, so this must be "order".')
    if kept <= context or 0 < len(tokens) - kept < 2:
        raise RecipeError(
            f"data.context: {path} has {kept:,} tokens to train on and "
            f"{len(tokens) - kept:,} to hold out, too few for windows of {context}."
        )
    if kept == len(tokens):
        trained = held = text.passages
    else:
        ancestors = request.ancestors or Lineage()
        parts = cache(lambda: _split_passages(text.passages(), kept, ancestors))
        trained, held = (lambda: parts()[0]), (lambda: parts()[1])
    stride = 1 if request.shuffle else context
    train = replace(text, tokens=tokens[:kept], stride=stride, passages=trained, whole=False)
    heldout = replace(text, tokens=tokens[kept:], passages=held, start=kept)
    return Dataset(train, heldout if kept < len(tokens) else None, schema, (kept - 1) // context)


def _split_passages(passages: Arrays, kept: int, ancestors: Lineage) -> tuple[Arrays, Arrays]:
    """Those before and after a place. A passage that comes again in one text is a new example."""
    ends = passages["ends"]
    hashes = passages["hashes"]
    first = min(int(np.searchsorted(ends, kept + 1, "right")), len(ends) - 1)
    last = int(np.searchsorted(ends, kept))
    before = {name: array[: last + 1] for name, array in passages.items()}
    after = np.where(np.isin(hashes[first:], before["hashes"]), mix(hashes[first:]), hashes[first:])
    if first <= last:  # The place is inside a passage, whose rest is unseen unless all was seen.
        rest = mix(hashes[first : first + 1] + np.uint64(ends[first] - kept))[0]
        was_seen = hashes[first] in ancestors.trained and rest not in ancestors.held_out
        after[0] = hashes[first] if was_seen else rest
    return before, {"ends": ends[first:], "hashes": after}
