"""Choosing the examples to hold out."""

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.hashing import Hashes, Part, hashes_of
from trainer.core.engine.data.order import permute
from trainer.core.engine.data.sources import Subset
from trainer.core.engine.data.unseen import choose_held_out
from trainer.core.engine.protocols.data import DataRequest, DataSchema, Dataset, ReadsFiles, Source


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
    if not request.holdout:
        return Dataset(source, None, schema)
    hashes = hashes_of(source) if request.ancestors else None
    is_held = choose(len(source), hashes, request)
    train, heldout = (
        Part(source, _compact(rows), hashes.of(rows)) if hashes else Subset(source, _compact(rows))
        for rows in (np.flatnonzero(~is_held), np.flatnonzero(is_held))
    )
    return Dataset(train, heldout or None, schema)


def choose(count: int, hashes: Hashes | None, request: DataRequest) -> np.ndarray:
    """Whether each of so many examples is held out."""
    if request.split == "group":
        raise RecipeError('data.split: "group" needs a table. Use "random" or "order".')
    usual = set_apart(count, request.holdout, request.split, request.split_seed)
    return choose_held_out(hashes, usual, request) if hashes and request.ancestors else usual


def set_apart(count: int, share: float, split: str, seed: int) -> np.ndarray:
    """Whether each of so many examples is in the share that this kind of split takes."""
    ranks = np.arange(count)
    if split == "reverse":
        ranks = ranks[::-1]
    elif split != "order" and share:
        ranks = permute(ranks, count, seed)
    return ranks >= count - held_out(share, count)


def _compact(rows: np.ndarray) -> np.ndarray | range:
    is_range = rows.size and rows[-1] - rows[0] + 1 == len(rows)
    return range(rows[0], rows[-1] + 1) if is_range else rows
