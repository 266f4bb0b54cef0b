"""The first pass over a training table: each column's type, and the label's classes."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from trainer.config.errors import InputError, Problems, RecipeError, listing, suggestion
from trainer.core.engine.data.labels import MAX_CLASSES
from trainer.core.kits.tables.data import labels, survey, words
from trainer.core.kits.tables.data.block import Block
from trainer.core.kits.tables.data.options import TableOptions
from trainer.core.kits.tables.data.reader import Rows
from trainer.core.kits.tables.data.split import GROUP_BUCKETS, group_buckets


class TableSummary:
    """Counts over a whole table.

    Attributes:
        features: The columns that the model may read.
        surveys: One for each column that the recipe does not declare categorical.
        quantities: The label as a number, in the rows that have any weight.
        lists: For each surveyed column that has had a value, whether it holds lists.
        classes: The rows under each label, until there are too many labels to be classes.
        unlabelled: The rows under each word that was taken for a missing label.
        buckets: The rows in each bucket of the group column.
        unread: The columns that are left out because a tokenizer's model reads only text.
    """

    def __init__(
        self, table: Rows, options: TableOptions, label_type: str | None, seed: int = 0
    ) -> None:
        check_names(table, options)
        self._table = table
        self._options = options
        self._seed = seed
        self._label_type = options.label_type or label_type
        special = {
            options.label,
            options.weight,
            options.group,
            *options.drop,
            *(options.text or ()),
        }
        declared = {*options.categorical, *options.hashed}
        others = [name for name in table.names if name not in special]
        self.features = [] if options.tokenizer else others
        self.unread = others if options.tokenizer else []
        kinds: dict[str, str | None] = {
            name: None for name in self.features if name not in declared
        }
        if self._label_type == "values" or options.label not in declared:
            kinds[options.label] = "number" if self._label_type == "values" else None
        if options.weight:
            kinds[options.weight] = "number"
        forced = options.decimal, options.date_order
        self.surveys = {name: survey.start(name, kind, forced) for name, kind in kinds.items()}
        self.quantities = survey.start(options.label, "number", forced)
        self.lists: dict[str, bool] = {}
        self.rows = 0
        self.last_block: Block | None = None
        self.unlabelled: Counter[str] = Counter()
        self.classes: Counter[str] = Counter()
        self.buckets = np.zeros(GROUP_BUCKETS if options.group else 0, np.int64)
        self._spellings: dict[str, str] = {}

    def add(self, block: Block) -> None:
        options = self._options
        block = labels.mapped(block, options)
        self.rows = self.rows + block.length
        self.last_block = block
        for column in self.surveys.values():
            column.add(block, options.absent)
        label = self.surveys.get(options.label)
        if label and label.type == "number" and self._label_type != "classes":
            self.quantities.add_weighted(block, options.weight, options.absent)
        for name in self.surveys.keys() & set(self.features) - self.lists.keys():
            if (found := words.holds_lists(block.columns[name], options.absent)) is not None:
                self.lists[name] = found
        if options.group:
            buckets = group_buckets(block, options, self._seed)
            self.buckets += np.bincount(buckets, minlength=GROUP_BUCKETS)
        if self._label_type != "values" and len(self.classes) <= MAX_CLASSES:
            texts, keys, rows = labels.class_names(block, options)
            counts = np.bincount(rows, minlength=len(keys)).tolist()
            said = {"nan", *(str(marker).lower() for marker in options.missing)}
            for text, key, count in zip(texts.to_pylist(), keys.to_pylist(), counts, strict=True):
                if key is not None:
                    self.classes[key] += count
                    self._spellings.setdefault(key, text)
                elif text.isalpha() and text.lower() not in said:
                    self.unlabelled[text] += count
        if self._label_type == "classes":
            self._check_class_count()

    def label(self, label_type: str | None = None) -> tuple[labels.Label, list[int]]:
        """The label, unscaled, and the number of rows in each class or, for values, in all."""
        name = self._options.label
        column = self.surveys.get(self._options.label)
        numeric = column is not None and column.type == "number"
        if (label_type or self.label_type) == "values":
            if (
                column is None
                or column.type not in ("number", "empty")
                or column.best.strays > column.best.fits
            ):
                raise RecipeError(
                    f"data.label: {name!r} does not hold numbers. To predict its values as "
                    'classes, use task.kind = "classification". If they are numbers with a unit, '
                    "name that in data.units."
                )
            if column.best.stray:
                raise survey.stray_error(column)
            return labels.Label(name), self._some([column.best.fits])
        self._check_class_count()
        if column and numeric and is_slip(column.best):
            raise survey.stray_error(column)
        keys = sorted(self.classes, key=_natural)
        sizes = self._some([self.classes[key] for key in keys])
        if len(keys) < 2:
            raise InputError(
                f"{self._table}: every label in {name!r} is {keys[0]!r}; a classifier needs two."
            )
        return labels.Label(name, [self._spellings[key] for key in keys]), sizes

    @property
    def label_type(self) -> str:
        """The declared type; else classes for words and for the whole numbers 0, 1, 2 and on."""
        column = self.surveys.get(self._options.label)
        if self._label_type or column is None or column.type != "number":
            return self._label_type or "classes"
        counts_up = set(self.classes) == set(map(str, range(len(self.classes))))
        return "classes" if counts_up or len(self.classes) == 2 else "values"

    def _some(self, sizes: list[int]) -> list[int]:
        if not sum(sizes):
            raise InputError(f"{self._table} has no row with a label in {self._options.label!r}.")
        return sizes

    def _check_class_count(self) -> None:
        if len(self.classes) > MAX_CLASSES:
            raise RecipeError(
                f"data.label: {self._options.label!r} has over {MAX_CLASSES:,} values, the limit "
                'for classes. To predict a quantity, use task.kind = "regression".'
            )


def is_slip(trial: survey.Trial) -> bool:
    """Whether a column's strays are few enough to be mistakes, rather than values of their own."""
    return 0 < trial.strays <= max(2, 0.02 * trial.fits)


def check_names(table: Rows, options: TableOptions) -> None:
    """Refuse a recipe that names columns which the table lacks."""
    problems = Problems()
    named: dict[str, Iterable[str | None]] = {
        "label": [options.label],
        "weight": [options.weight],
        "group": [options.group],
        "categorical": options.categorical,
        "hashed": options.hashed,
        "drop": options.drop,
        "text": options.text or (),
        "units": options.units or (),
    }
    present = set(table.names)
    for key, names in named.items():
        for name in names:
            if name is not None and name not in present:
                problems.add(f"data.{key}", no_column(table, name))
    problems.raise_any()


def no_column(table: Rows, name: str) -> str:
    if table.has_header or table.names[0] != "column_1":
        advice = suggestion(name, table.names)
        if len(table.names) == 1:
            advice += " Only one column was found; data.separator names the separator."
        return f"{table} has no column {name!r}. {advice}"
    return (
        f"{table} has no column {name!r}, and seems to have no header. Name its columns with "
        f"data.columns, or call them by position: {listing(table.names[:2])} to {table.names[-1]}."
    )


def _natural(key: str) -> tuple[bool, float, str]:
    try:
        return False, float(key), key
    except ValueError:
        return True, 0, key
