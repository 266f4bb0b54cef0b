"""Choosing the examples to hold out."""

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.data.order import permute
from trainer.core.data.sources import Subset
from trainer.core.protocols.data import DataRequest, DataSchema, Dataset, ReadsFiles, Source


def held_out(share: float, count: int) -> int:
    """How many of `count` examples to hold out: at least one, and never all."""
    if not share:
        return 0
    if count < 2:
        raise RecipeError(f"data.holdout: {count} example is too few to split. Set holdout = 0.")
    return min(max(round(share * count), 1), count - 1)


def split(kind: ReadsFiles, source: Source, schema: DataSchema, request: DataRequest) -> Dataset:
    """`source` to train on, less its held-out part or with `eval_path` as `kind` reads it."""
    if request.eval_path:
        return Dataset(source, kind.read(request.eval_path, schema), schema)
    if request.split == "group":
        raise RecipeError('data.split: "group" needs a table. Use "random" or "order".')
    count = len(source)
    kept = count - held_out(request.holdout, count)
    parts: list[np.ndarray | range] = [range(kept), range(kept, count)]
    if request.split != "order" and kept < count:
        held = permute(np.arange(count), count, request.split_seed) >= kept
        parts = [np.flatnonzero(~held), np.flatnonzero(held)]
    train, heldout = (Subset(source, rows) for rows in parts)
    return Dataset(train, heldout or None, schema)
