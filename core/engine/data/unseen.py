"""Held out means unseen: no example that a run or an ancestor trained on is scored as held out.

Each kind of data asks `choose_held_out` which of its examples to hold out. Whatever it then does,
`keep_unseen` goes through every source that will be scored.
"""

from dataclasses import replace

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.hashing import (
    Hashes,
    counts_in,
    hashes_of,
    merged,
    occurrences,
    only,
    union,
)
from trainer.core.engine.data.order import mix
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import DataRequest, Dataset, Source
from trainer.core.engine.protocols.lineage import Lineage

_CHANCE = 1e-3  # Below this, the rows that two tables share are taken to be copies.


def seen(hashes: Hashes, trained: np.ndarray) -> np.ndarray:
    """Which of these examples are among the `trained`.

    Among draws, an example is its content together with which occurrence it is. And those of
    another table are new, unless more of them have a twin than chance explains.
    """
    counts = counts_in(trained, hashes.values)
    if hashes.aliases is not None:
        counts += counts_in(trained, hashes.aliases)
    if not (hashes.are_draws and counts.any()):
        return counts > 0
    from scipy.stats import binom

    matched = occurrences(hashes.values) < counts
    # The share of the trained rows with a twin among the others estimates a new row's chance.
    chance = np.mean(counts_in(trained, trained) > 1)
    is_unlikely = binom.sf(np.count_nonzero(counts) - 1, len(counts), chance) < _CHANCE
    has_them_all = matched.sum() == len(trained)
    return matched & (is_unlikely or has_them_all)


def choose_held_out(
    hashes: Hashes,
    usual: np.ndarray,
    request: DataRequest,
    groups: np.ndarray | None = None,
    for_validation: bool = False,
) -> np.ndarray:
    """Which examples to hold out: about as many as the `usual` split does, and mostly those.

    No ancestor has trained on one, those that an ancestor held out come first, and the `groups`
    stay whole.
    """
    if request.split == "reverse":  # Among equal rows, the earliest count as the trained ones.
        back = np.arange(len(usual))[::-1]
        groups = None if groups is None else groups[back]
        request = replace(request, split="order")
        return choose_held_out(hashes.of(back), usual[back], request, groups, for_validation)[back]
    ancestors = request.ancestors
    assert ancestors is not None
    if for_validation:
        trained, held_before = ancestors.trained, ancestors.validated
    else:
        trained = np.sort(np.concatenate([ancestors.trained, ancestors.validated]))
        held_before = ancestors.held_out
    values = hashes.values
    is_seen = seen(hashes, trained)
    if hashes.are_draws and not is_seen.any():
        return usual
    if groups is None:
        groups = np.arange(len(values)) if hashes.are_draws else values
    _, firsts, members, sizes = np.unique(groups, True, True, True)
    is_free = np.bincount(members, is_seen) == 0
    if request.split == "order":
        is_free &= np.bincount(members, ~usual) == 0
    was_held = np.zeros(len(values), bool)
    if held_before.size and (is_seen.any() or not hashes.are_draws):
        later = occurrences(values) - counts_in(trained, values)
        was_held = later < counts_in(held_before, values)
    order = np.lexsort(
        (
            mix(firsts.astype(np.uint64) + mix(request.split_seed)),
            ~usual[firsts],
            np.bincount(members, was_held) == 0,
        )
    )
    order = order[is_free[order] & (sizes[order] < len(values))]
    fitting = order[sizes[order] <= usual.sum()]
    chosen = fitting[np.cumsum(sizes[fitting]) <= usual.sum()]
    if usual.any() and not chosen.size:
        chosen = order[np.argsort(sizes[order], kind="stable")[:1]]
    held = np.isin(members, chosen)
    if usual.any() and not held.any():
        if is_seen.any():
            raise _nothing_left("data.validation" if for_validation else "data.holdout")
        notices.say("data.holdout: each example has its like in training, so none is held out.")
    elif is_seen[usual].any():
        notices.say(
            f"{is_seen.sum():,} of the {len(values):,} examples were used by the run that these "
            f"weights come from. The {held.sum():,} that are held out are among the others."
        )
    return held


def keep_unseen(data: Dataset, request: DataRequest) -> Dataset:
    """The data with no trained example left to score, and with its lineage."""
    ancestors = request.ancestors
    if ancestors is None:
        return data
    lineage = merged(ancestors, lineage_of(data))
    is_split = not request.eval_path and not data.is_heldout_apart
    known = None
    if not (ancestors.is_complete or request.assume_unseen):
        known = union(ancestors.held_out, ancestors.validated)

    def checked(source: Source | None, key: str, is_split: bool) -> Source | None:
        if source and is_split and known is not None:
            source = _known_to_be_unseen(source, known, key)
        return without_trained(source, lineage, key, is_split) if source else None

    key = "data.holdout" if is_split else "data.eval_path"
    if data.is_heldout_apart:
        key = "data.eval_source"
    if data.test:
        validation = checked(data.heldout, "data.validation", True)
        data = replace(data, heldout=validation, test=checked(data.test, key, is_split))
    else:
        data = replace(data, heldout=checked(data.heldout, key, is_split))
    return replace(data, lineage=lineage)


def without_trained(source: Source, lineage: Lineage, key: str, is_split: bool = False) -> Source:
    """A source to score. It is refused if it is a file of its own that is mostly training data."""
    wanted = ~seen(hashes_of(source), lineage.trained)
    if wanted.all():
        return source
    if not is_split and wanted.mean() < 0.5:
        raise RecipeError(
            f"{key}: {1 - wanted.mean():.0%} of this is training data, so its score would say "
            "nothing about new examples. Name data that has not been trained on."
        )
    if not wanted.any():
        raise _nothing_left(key)
    notices.say(f"{key}: {1 - wanted.mean():.2%} of this was trained on, and is not scored.")
    return only(source, wanted)


def shares_seen(source: Source, lineage: Lineage) -> dict[str, float]:
    """The share that was `trained_on` and, for draws, the share that has `twins` in training."""
    hashes = hashes_of(source)
    shares = {"trained_on": float(seen(hashes, lineage.trained).mean())}
    if hashes.are_draws:
        shares["twins"] = float((counts_in(lineage.trained, hashes.values) > 0).mean())
    return shares


def _known_to_be_unseen(source: Source, known: np.ndarray, key: str) -> Source:
    wanted = counts_in(known, hashes_of(source).values) > 0
    if not wanted.any():
        raise RecipeError(
            f"{key}: there is no telling which of these examples the run that the weights come "
            "from was trained on. Give data.eval_path or, if you know that it saw none of them, "
            "set data.assume_unseen = true."
        )
    return source if wanted.all() else only(source, wanted)


def lineage_of(data: Dataset) -> Lineage:
    """What a run that has no ancestors uses of this data."""
    if data.lineage or data.train is None:
        return data.lineage or Lineage()
    train = hashes_of(data.train)
    is_complete = train.are_contents and not data.stream
    if data.test:
        return Lineage(_sorted(train), _sorted_of(data.heldout), _sorted_of(data.test), is_complete)
    return Lineage(_sorted(train), held_out=_sorted_of(data.heldout), is_complete=is_complete)


def _sorted_of(source: Source | None) -> np.ndarray:
    return _sorted(hashes_of(source)) if source else np.zeros(0, np.uint64)


def _sorted(hashes: Hashes) -> np.ndarray:
    implied = [] if hashes.implied is None else [hashes.implied]
    return np.sort(np.concatenate([hashes.values, *implied]))


def _nothing_left(key: str) -> RecipeError:
    return RecipeError(
        f"{key}: every example that could be held out has been trained on, here or by the run that "
        "these weights come from. Give data.eval_path, or set data.holdout = 0."
    )
