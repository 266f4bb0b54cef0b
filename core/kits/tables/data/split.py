"""Choosing a table's held-out rows as they stream past, from counts alone."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from trainer.config.errors import RecipeError
from trainer.core.engine.data.hashing import occurrences
from trainer.core.engine.data.order import mix, permute
from trainer.core.engine.data.splitting import held_out
from trainer.core.engine.protocols.data import DataRequest
from trainer.core.kits.tables.data import cells, labels
from trainer.core.kits.tables.data.block import Block
from trainer.core.kits.tables.data.encoder import stable_hashes
from trainer.core.kits.tables.data.options import TableOptions
from trainer.core.kits.tables.data.reader import Rows

GROUP_BUCKETS = 2**18


def group_buckets(block: Block, options: TableOptions, seed: int) -> np.ndarray:
    """A random bucket for each row, the same for all rows of a group."""
    values, rows = cells.categories(block.columns[str(options.group)], options.absent)
    buckets = mix(stable_hashes(values) + np.uint64(seed)) % np.uint64(GROUP_BUCKETS)
    return buckets.astype(int)[rows]


def plan_split(
    request: DataRequest, sizes: list[int], buckets: np.ndarray
) -> dict[str, list[int] | int]:
    """How many rows of each stratum to hold out, or from which bucket on, as JSON.

    `sizes` counts the labelled rows of each class, or of the whole table, and `buckets` the rows
    in each group bucket.
    """
    total = sum(sizes)
    wanted = held_out(request.holdout, total)
    if request.split == "group" and wanted:
        used = np.flatnonzero(buckets)
        if len(used) < 2:
            raise RecipeError("data.group: the column has one value, so no group can be held out.")
        shares = 1 - np.cumsum(buckets[used])[:-1] / buckets.sum()
        first = int(used[1:][np.abs(shares - request.holdout).argmin()])
        return {
            "from_bucket": max(first, _first_unseen_bucket(request)),
            "seed": request.split_seed,
        }
    if request.split == "order" or not wanted:
        return {"from_row": total - wanted}
    if request.split == "reverse":
        return {"to_row": wanted}
    # Largest remainders make the strata add up, and each class keeps a row to train on.
    exact = np.array(sizes) * wanted / total
    most = np.maximum(np.array(sizes) - 1, 0)
    held = np.minimum(exact.astype(int), most)
    spare = [i for i in np.argsort(held - exact, kind="stable") if held[i] < most[i]]
    held[spare[: wanted - held.sum()]] += 1
    return {"sizes": sizes, "held": held.tolist()}


def _first_unseen_bucket(request: DataRequest) -> int:
    """A group that the inherited weights trained on is not held out, even with other rows."""
    before = request.inherited.encoder.get("split", {}) if request.inherited else {}
    if "seed" not in before or request.assume_unseen:
        return 0
    if before["seed"] != request.split_seed:
        raise RecipeError(
            "data.split_seed: another seed would hold out groups that these weights have trained "
            f"on. Keep {before['seed']} or, if all groups are new, set data.assume_unseen = true."
        )
    return before["from_bucket"]


def labelled_blocks(
    table: Rows,
    verb: str,
    options: TableOptions,
    label: labels.Label,
    reading: str | None,
    plan: Mapping[str, list[int] | int] | None = None,
    seed: int = 0,
) -> Iterator[tuple[Block, np.ndarray, np.ndarray]]:
    """The blocks without their unlabelled rows, with their labels and which rows are held out."""
    plan = plan or {}
    seen = np.zeros(max(len(label.classes), 1), np.int64)
    start = 0
    for block in table.blocks(verb):
        block = replace(labels.mapped(block, options), numbers=start + np.arange(block.length))
        start += block.length
        values = label.read(block, reading, options)
        block = block.keep(~np.isnan(values))
        values = values[~np.isnan(values)]
        strata = values.astype(int) if label.classes else np.zeros(len(values), int)
        if not len(values):
            continue
        if "from_bucket" in plan:
            held = group_buckets(block, options, seed) >= plan["from_bucket"]
        elif "from_row" in plan:
            held = seen.sum() + np.arange(len(values)) >= plan["from_row"]
        elif "to_row" in plan:
            held = seen.sum() + np.arange(len(values)) < plan["to_row"]
        elif plan:
            sizes = np.array(plan["sizes"])[strata]
            quotas = np.array(plan["held"])[strata]
            keys = strata.astype(np.uint64) + mix(seed)
            held = permute((seen[strata] + occurrences(strata)) % sizes, sizes, keys) < quotas
        else:
            held = np.zeros(len(values), bool)
        seen += np.bincount(strata, minlength=len(seen))
        yield block, values, held
