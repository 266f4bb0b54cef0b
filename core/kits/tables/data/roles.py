"""What `init` makes of each column of a table, and of its label."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, field

from trainer.core.kits.tables.data import cells, survey
from trainer.core.kits.tables.data.ambiguities import MOST_NUMBERED_CLASSES
from trainer.core.kits.tables.data.options import TableOptions
from trainer.core.kits.tables.data.profile import Values
from trainer.core.kits.tables.data.summary import TableSummary, is_slip

_NAMES_AN_ID = re.compile(
    r"(?:^|[\W_])(?i:id|uuid|key|index|zip|zipcode|postcode|sku)$|[a-z]I[dD]$|^Unnamed: "
)
_HASH_FROM = 100_000


@dataclass
class Roles:
    """What the draft does with each column. `dropped` and `notes` give reasons."""

    types: dict[str, list[str]] = field(default_factory=dict)
    hashed: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    large: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def assign_roles(
    summary: TableSummary,
    values: dict[str, Values],
    sampled: int,
    options: TableOptions,
    sparse_from: int,
) -> Roles:
    """A category column with over `sparse_from` values is `large`."""
    roles = Roles()
    for name in summary.features:
        column = summary.surveys.get(name)
        seen = values[name]
        kind = column.type if column else "category"
        if summary.lists.get(name):
            roles.types.setdefault("list", []).append(name)
            continue
        if (
            column
            and kind in survey.TYPES.values()
            and column.best.stray
            and not is_slip(column.best)
        ):
            kind = _mixed(column, seen, summary, roles)
        if column and kind == "category" and seen.counts.total() >= 20 and _is_text(seen):
            roles.texts.append(name)
            roles.types.setdefault("text", []).append(name)
            continue
        if column and (
            why := _useless(
                name, kind, seen, complete=sampled == summary.rows == seen.counts.total()
            )
        ):
            roles.dropped[name] = why
            continue
        if kind == "number" and seen.integers and _NAMES_AN_ID.search(name):
            kind = "category"
        elif kind == "number" and _are_codes(seen):
            kind = "category"
            roles.notes.append(
                f"The numbers in {name!r} look like codes, so they are read as categories."
            )
        expected = len(seen.counts) * (summary.rows / sampled) ** 0.7
        if kind == "category" and expected > _HASH_FROM and name not in options.hashed:
            roles.hashed[name] = 2 ** math.ceil(math.log2(2 * expected))
        # The draft names the sparse table, so it must be sure to exist once rows are held out.
        surely = sum(1 - 0.5**count for count in seen.counts.values())
        if kind == "category" and (options.hashed | roles.hashed).get(name, surely) > sparse_from:
            roles.large.append(name)
        roles.types.setdefault(kind, []).append(name)
    return roles


def _is_text(seen: Values) -> bool:
    return seen.mean_words >= 4 and seen.unique_share > 0.3


def _are_codes(seen: Values) -> bool:
    """Whole numbers of one length, each often repeated, few for their range, and not round."""
    numbers = seen.integers
    if not numbers or len(numbers) < 4 or seen.unique_share > 0.1:
        return False
    if any(len(text) > 1 and text[0] == "0" for text in seen.counts):
        return True
    is_round = sum(number % 5 == 0 for number in numbers) > 0.6 * len(numbers)
    is_sparse = max(numbers) - min(numbers) > 10 * len(numbers)
    return (
        len(set(map(len, seen.counts))) == 1 and min(numbers) >= 100 and is_sparse and not is_round
    )


def _mixed(column: survey.ColumnSurvey, seen: Values, summary: TableSummary, roles: Roles) -> str:
    """The type of a column that has many words among its numbers or dates."""
    assert column.best.stray is not None
    stray = column.best.stray
    words = [text for text in seen.counts if not cells.looks_numeric(text)]
    if (
        column.type == "number"
        and len(words) == 1
        and len(seen.counts) > 20
        and words[0] not in summary.classes
    ):
        roles.missing += words
        roles.notes.append(
            f"{stray.place()}: {stray.text!r} is the one word among the numbers of "
            f"{column.name!r}; took it to mean missing."
        )
        return "number"
    roles.notes.append(
        f"{stray.place()}: {column.name!r} has {column.best.strays:,} values such as "
        f"{stray.text!r} among its {column.type}s, so it is read as categories."
    )
    return "category"


def _useless(name: str, kind: str, seen: Values, complete: bool) -> str | None:
    """Why a column should be left out, if it should. If `complete`, `seen` has every row."""
    if kind == "empty":
        return "empty"
    if complete and len(seen.counts) == 1:
        return "the same in every row"
    if seen.counts.total() < 20:
        return None
    numbers = seen.integers if kind == "number" else None
    counts_rows = (
        numbers and seen.unique_share == 1 and max(numbers) - min(numbers) < 1.2 * len(numbers)
    )
    steps = Counter(b - a for a, b in itertools.pairwise(numbers or ()))
    if numbers and seen.unique_share > 0.9 and max(steps.values()) > 0.9 * len(numbers):
        return "a counter of the rows"
    if seen.unique_share > 0.9 and (
        kind == "category" or counts_rows or (numbers and _NAMES_AN_ID.search(name))
    ):
        return "an id, nearly unique to each row"
    return None


def choose_task(summary: TableSummary, seen: Values, options: TableOptions, roles: Roles) -> str:
    """Classes for words, two values, or a few whole numbers that count up; else a quantity."""
    column = summary.surveys.get(options.label)
    is_class = summary.label_type == "classes"
    if column and column.type == "number" and not options.label_type:
        # Labels from 1 to 5 or to 10 are more often ratings.
        is_class |= sorted(seen.integers or ()) == [*range(1, len(summary.classes) + 1)] and len(
            summary.classes
        ) not in (5, 10)
        is_class &= len(summary.classes) <= MOST_NUMBERED_CLASSES
        is_class |= (
            bool(column.best.strays)
            and not is_slip(column.best)
            and len(summary.classes) <= MOST_NUMBERED_CLASSES
        )
        if seen.integers and 2 < len(summary.classes) <= MOST_NUMBERED_CLASSES:
            other = "regression" if is_class else "classification"
            roles.notes.append(
                f"The label has {len(summary.classes)} whole-number values. If you want {other}, "
                f"add --set task.kind={other}."
            )
    return "classification" if is_class else "regression"
