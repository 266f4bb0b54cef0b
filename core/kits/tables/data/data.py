"""`table` data: fitted and encoded once into the cache, and mapped from there."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.engine.data import inputs
from trainer.core.engine.data.cache import cached_arrays, cached_json
from trainer.core.engine.data.hashing import Hashes, Part, hashes_of
from trainer.core.engine.data.mixing import Joined
from trainer.core.engine.data.sources import Subset, example_of
from trainer.core.engine.data.splitting import held_out, set_apart
from trainer.core.engine.data.unseen import choose_held_out
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inputs,
    Origin,
    Preprocessing,
    Source,
)
from trainer.core.engine.protocols.spec import Json
from trainer.core.kits.tables.data import labels, portable, survey
from trainer.core.kits.tables.data.ambiguities import check_quantity, total_row
from trainer.core.kits.tables.data.block import Cell
from trainer.core.kits.tables.data.drift import Drift
from trainer.core.kits.tables.data.encoder import Encoder
from trainer.core.kits.tables.data.fitting import fit
from trainer.core.kits.tables.data.options import TableOptions
from trainer.core.kits.tables.data.reader import Rows, TableFiles, TableInMemory
from trainer.core.kits.tables.data.split import group_buckets, labelled_blocks
from trainer.core.kits.tables.data.summary import no_column

_NOT_FITTED: Json = {
    "eval_path": None,
    "shuffle": True,
    "schema": None,
    "seed": 0,
    "ancestors": None,
}


@dataclass(frozen=True)
class Encoded:
    """Encoded rows as the model takes them, and their `numbers` in the table."""

    arrays: Arrays
    encoder: Encoder
    numbers: np.ndarray
    table: Callable[[], Rows]
    contents: np.ndarray

    def hashes(self) -> Hashes:
        return Hashes(self.contents, are_draws=not self.encoder.tokenizer)

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        return [[Origin(n, partial(self._describe, n))] for n in self.numbers[indices].tolist()]

    def _describe(self, row: int) -> dict[str, str]:
        for block in self.table().blocks("Searching"):
            if row < block.length:
                cells = (f"{name}={block.cell(name, row).text}" for name in block.columns)
                return {"source": block.place(row), "text": listing(cells, 20)}
            row -= block.length
        raise InputError(f"{self.table()} has changed.")

    def __len__(self) -> int:
        return len(self.arrays["x"])

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return self.encoder.present({n: a.take(indices, axis=0) for n, a in self.arrays.items()})


class _Surveyed(NamedTuple):
    """How to read some columns of another table, its number of rows, and any row of totals."""

    readings: dict[str, str]
    rows: int
    total: Cell | None
    quantities: survey.ColumnSurvey


class TableData(TableOptions):
    """A table of features and a label."""

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.split": "group"} if "group" in arguments else {}

    def open(self, request: DataRequest) -> Dataset:
        if (request.split == "group") != (self.group is not None) and request.holdout:
            raise RecipeError('data.group: split = "group" and a group column go together.')
        if request.label and self.label_type not in (None, request.label):
            raise RecipeError(f"data.label_type: the task needs {request.label!r}. Remove the key.")
        fingerprint = inputs.fingerprints(request, self.path)

        table = cache(partial(TableFiles, self.path, self.hints()))

        def fit_table() -> dict[str, Any]:
            table().describe_skipped()
            return fit(table(), self, request)

        key = self._key(fingerprint["data.path"])
        check = fingerprint["data.path"].check
        inherited = request.inherited and request.inherited._replace(spec=None)
        asked = asdict(replace(request, **_NOT_FITTED, inherited=inherited))
        stored = (
            request.schema.encoder
            if request.schema
            else cached_json("fit", [key, asked], fit_table, check)
        )
        encoder = Encoder.from_json(stored["encoder"])
        schema = DataSchema(encoder.spec, fingerprint, stored)

        def encode() -> Iterator[Arrays]:
            return self._encode(
                table(), encoder, encoder.readings, stored["split"], request.split_seed
            )

        arrays = cached_arrays("table", [key, stored, request.split_seed], encode, check)
        _report_unlabelled(self.path, stored["unlabelled"])
        if encoder.tokenizer and (long := int((arrays["train.words"][:, 0, -1] >= 0).sum())):
            notices.say(
                f"{long:,} training row(s) fill all {encoder.tokenizer['context']} tokens of "
                "data.context. Whatever follows those is not read."
            )
        parts = [_part(arrays, part, encoder, table) for part in ("train", "held")]
        train, heldout, groups = _resplit(parts, arrays, request)
        scored = heldout or None
        if request.eval_path:
            scored = self._read(request.eval_path, schema, is_new=request.schema is None)
            fingerprint["data.eval_path"].check()
        if not self.validation:
            return Dataset(train, scored, schema, keeps_ids=True)
        is_apart = self._validation_rows(len(train), groups, request)
        if request.ancestors:
            is_apart = choose_held_out(hashes_of(train), is_apart, request, groups, True)
        rest, validation = (Subset(train, np.flatnonzero(rows)) for rows in (~is_apart, is_apart))
        return Dataset(rest, validation, schema, test=scored, keeps_ids=True)

    def _validation_rows(
        self, count: int, groups: np.ndarray | None, request: DataRequest
    ) -> np.ndarray:
        """Which training rows choose the best step. They are split off as the held-out ones are."""
        if count < 2:
            raise RecipeError(
                "data.validation: one training row is too few to split. Remove the key."
            )
        share = self.validation or 0
        if groups is None:
            return set_apart(count, share, request.split, request.split_seed + 1)
        kept = count - held_out(share, count)
        if (is_apart := groups >= np.sort(groups)[kept]).all():
            is_apart = groups > groups.min()
        if not is_apart.any():
            raise RecipeError("data.validation: the training rows are all of one group.")
        return is_apart

    def column_places(self, schema: DataSchema) -> dict[str, tuple[str, slice | np.ndarray]]:
        return Encoder.from_json(schema.encoder["encoder"]).places

    def read(self, path: str, schema: DataSchema) -> Source:
        return self._read(path, schema, is_new=True)

    def _read(self, path: str, schema: DataSchema, is_new: bool) -> Source:
        """The labels are doubted only in a file that `is_new` to the run."""
        encoder = Encoder.from_json(schema.encoder["encoder"])

        def encode() -> Iterator[Arrays]:
            table = self._files(path, encoder)
            has_weight = encoder.weight in table.names
            wanted = [*encoder.features, self.label, *([str(encoder.weight)] if has_weight else [])]
            readings, rows, total, quantities = self._survey(table, encoder, wanted)
            if is_new and not encoder.label.classes:
                check_quantity(quantities, self)
            if total and self.skip_last != 0:
                notices.say(f"{total.place()}: left out this row of totals.")
                rows -= 1
            yield {"rows": np.array([rows])}
            for arrays in self._encode(table, encoder, readings):
                numbers = arrays.get("train.numbers", np.zeros(0))
                yield {name: array[numbers < rows] for name, array in arrays.items()}

        content = inputs.Fingerprint.of(path)
        key = [self._key(content), schema.encoder, is_new]
        arrays = cached_arrays("table", key, encode, content.check)
        if "train.x" not in arrays:
            raise InputError(f"{path} has no row with a label in {self.label!r}.")
        source = _part(arrays, "train", encoder, partial(self._files, path, encoder))
        _report_unlabelled(path, int(arrays["rows"][0]) - len(source))
        return source

    def inputs(self, data: Any, schema: DataSchema) -> Inputs:
        encoder = Encoder.from_json(schema.encoder["encoder"])
        is_path = isinstance(data, str | os.PathLike)
        table: Rows = (
            self._files(os.fspath(data), encoder, keep_blank=True)
            if is_path
            else TableInMemory(data)
        )
        unseen: Counter[str] = Counter()
        return Inputs(self._unlabelled(table, encoder, unseen), table.names, unseen)

    def decode(self, y: np.ndarray, schema: DataSchema) -> np.ndarray:
        label = labels.Label(**schema.encoder["encoder"]["label"])
        if label.classes:
            return label.typed_classes()[y]
        return y.astype(float) * label.scale + label.center

    def transformers_files(self, schema: DataSchema, normalization: Json) -> Mapping[str, str]:
        return (schema.encoder["encoder"].get("tokenizer") or {}).get("files", {})

    def preprocessing(self, schema: DataSchema) -> Preprocessing:
        return portable.preprocessing(Encoder.from_json(schema.encoder["encoder"]), self)

    def _files(self, path: str, encoder: Encoder, **hints: Any) -> TableFiles:
        """A file other than the training one, which may be saved in another form."""
        table = TableFiles(path, replace(self.hints(encoder.features, encoder.columns), **hints))
        table.describe_skipped()
        return table

    def _unlabelled(
        self, table: Rows, encoder: Encoder, unseen: Counter[str]
    ) -> Iterator[tuple[Mapping[str, Any], Arrays]]:
        """Every row's features as the model takes them, with the columns that they came from."""
        readings, *_ = self._survey(table, encoder, encoder.features)
        drift = Drift(encoder, readings, self)
        for block in table.blocks("Predicting"):
            bare = labels.mapped(block, self)
            drift.add(bare)
            yield (
                block.columns,
                encoder.present(encoder.encode(bare, readings, self.absent, unseen)),
            )
        drift.check(table)
        if unseen:
            counts = listing(f"{count:,} in {name!r}" for name, count in unseen.items())
            notices.say(f"Values that training never saw were taken as unknown: {counts}.")

    def _key(self, fingerprint: str) -> dict[str, Any]:
        return asdict(self) | {"path": fingerprint}

    def _survey(self, table: Rows, encoder: Encoder, names: list[str]) -> _Surveyed:
        present = set(table.names)
        if lacking := [name for name in names if name not in present]:
            more = f" It also lacks {listing(map(repr, lacking[1:]))}." if lacking[1:] else ""
            raise InputError(f"{no_column(table, lacking[0])} The model needs that column.{more}")
        forced = self.decimal, self.date_order
        surveys = [
            survey.start(name, survey.TYPES[encoder.readings[name]], forced)
            for name in names
            if name in encoder.readings
        ]
        quantities = survey.start(self.label, "number", forced)
        rows = 0
        block = None
        for block in table.blocks("Surveying"):
            rows += block.length
            block = labels.mapped(block, self)
            for column in surveys:
                column.add(block, self.absent)
            if self.label in names and not encoder.label.classes:
                quantities.add_weighted(block, encoder.weight, self.absent)
        before = {name: r for name, r in encoder.readings.items() if r in encoder.proven}
        return _Surveyed(
            survey.settle(surveys, table.separator, before),
            rows,
            total_row(block, surveys, rows),
            quantities,
        )

    def _encode(
        self,
        table: Rows,
        encoder: Encoder,
        readings: Mapping[str, str],
        plan: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> Iterator[Arrays]:
        label = encoder.label
        blocks = labelled_blocks(
            table, "Encoding", self, label, readings.get(label.name), plan, seed
        )
        for block, values, held in blocks:
            arrays = encoder.encode(block, readings, self.absent, Counter())
            arrays["y"] = label.encode(values)
            arrays["numbers"] = np.asarray(block.numbers)
            arrays["hashes"] = encoder.hashes(block, readings, self.absent, values)
            if self.group and plan:
                arrays["groups"] = group_buckets(block, self, seed)
            if encoder.weight and encoder.weight in readings:
                arrays["weight"] = encoder.weights(block, readings[encoder.weight], self.absent)
            elif encoder.weight:
                arrays["weight"] = np.ones(block.length, np.float32)
            yield {f"train.{name}": array[~held] for name, array in arrays.items()}
            yield {f"held.{name}": array[held] for name, array in arrays.items()}


def _part(arrays: Arrays, part: str, encoder: Encoder, table: Callable[[], Rows]) -> Encoded:
    prefix = f"{part}."
    own = {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}
    numbers = own.pop("numbers")
    hashes = own.pop("hashes")
    own.pop("groups", None)
    return Encoded(own, encoder, numbers, table, hashes)


def _resplit(
    parts: list[Encoded], arrays: Arrays, request: DataRequest
) -> tuple[Source, Source, np.ndarray | None]:
    """The rows to train on and to hold out in view of their contents, and the former's groups."""
    train, heldout = parts
    unchanged = train, heldout, arrays.get("train.groups")
    if not (request.ancestors and len(heldout)):
        return unchanged
    order = np.argsort(np.concatenate([train.numbers, heldout.numbers]), kind="stable")
    contents = np.concatenate([train.contents, heldout.contents])[order]
    hashes = train.hashes()._replace(values=contents)
    groups = None
    if "train.groups" in arrays:
        groups = np.concatenate([arrays["train.groups"], arrays["held.groups"]])[order]
    usual = order >= len(train)
    is_held = choose_held_out(hashes, usual, request, groups)
    if (is_held == usual).all():
        return unchanged
    whole = Joined([train, heldout], example_of(train))
    rest, held = (
        Part(whole, order[rows], hashes.of(rows))
        for rows in (np.flatnonzero(~is_held), np.flatnonzero(is_held))
    )
    return rest, held, None if groups is None else groups[~is_held]


def _report_unlabelled(path: str, count: int) -> None:
    if count:
        notices.say(f"{path}: left out {count:,} row(s) with no label.")
