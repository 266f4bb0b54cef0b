"""`stream` data: examples that can only be read in order, and that may never end."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from trainer.config.errors import InputError, RecipeError, TrainerError
from trainer.config.schema import Count, Natural
from trainer.core.data import inputs
from trainer.core.data.collating import choose_fields, collate
from trainer.core.data.examples import Collated, schema_of
from trainer.core.data.plugin import Checked, conformed, fingerprint_of
from trainer.core.data.sources import ArraySource, Subset
from trainer.core.data.workers import in_workers
from trainer.core.host import notices
from trainer.core.protocols.data import (
    Arrays,
    Batches,
    DataRequest,
    DataSchema,
    Dataset,
    Factory,
    Source,
)

_SAMPLE = 1024
_MOST_HELD_OUT = 10_000


class StreamData:
    """`source` makes a Grain data set or an iterator, anew for each pass.

    If it asks for `shard` and `shards`, it gives each process only that process's examples.
    """

    def __init__(
        self,
        source: Factory,
        eval_source: Factory | None = None,
        eval_examples: Count | None = None,
        rename: dict[str, str] | None = None,
        outputs: Count | None = None,
        workers: Natural = 0,
    ) -> None:
        self._source = source
        self._eval_source = eval_source
        self._held = eval_examples
        self._rename = rename or {}
        self._outputs = outputs
        self._workers = workers

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.holdout": 0.0, "data.split": "order"}

    def open(self, request: DataRequest) -> Dataset:
        if request.holdout:
            raise RecipeError(
                "data.holdout: a stream has no length to take a share of. Use data.eval_examples "
                "to hold out its first so many, or data.eval_source."
            )
        skipped = 0 if self._eval_source or request.eval_path else self._held or 0
        whole = self._source(shard=0, shards=1)
        first = _first(whole, skipped + _SAMPLE)
        if len(first) <= skipped:
            raise RecipeError(f"data.source: of {len(first):,} examples, none is left.")
        fields = choose_fields(first[0], self._rename, request)
        start = Collated(first, fields, self._outputs)
        fingerprint = {"first examples": fingerprint_of(Checked(start))["last examples"]}
        inputs.check_unchanged(request, fingerprint)
        schema = request.schema or schema_of(start, request, fingerprint)
        arrays = _in_memory(first, schema)
        heldout: Source | None = Subset(arrays, range(skipped)) or None
        if self._eval_source:
            heldout = self._held_out(self._eval_source(shard=0, shards=1), schema)
        elif request.eval_path:
            heldout = self.read(request.eval_path, schema)
        if _is_indexed(whole):
            stream: Any = partial(self._indexed, whole, schema, skipped)
        elif self._workers:
            raise RecipeError(
                "data.workers: only a Grain MapDataset can be shared among workers. "
                "Give an IterDataset its own, with mp_prefetch."
            )
        else:
            stream = partial(_InOrder, self._source, schema, skipped)
        return Dataset(Subset(arrays, range(skipped, len(first))), heldout, schema, stream=stream)

    def read(self, path: str, schema: DataSchema) -> Source:
        if not self._source.asks_for("path"):
            raise InputError(f"{path}: this run's data.source has no `path` to be given another.")
        return self._held_out(self._source(path=path, shard=0, shards=1), schema)

    def _held_out(self, examples: Any, schema: DataSchema) -> Source:
        first = _first(examples, self._held or _MOST_HELD_OUT + 1)
        if not first:
            raise RecipeError("data.eval_source: it has no examples.")
        if len(first) > (self._held or _MOST_HELD_OUT):
            notices.say(
                f"Scoring the first {_MOST_HELD_OUT:,} examples; data.eval_examples sets that."
            )
        return _in_memory(first[: self._held or _MOST_HELD_OUT], schema)

    def _indexed(
        self,
        whole: Any,
        schema: DataSchema,
        skipped: int,
        step: int,
        size: int,
        rows: np.ndarray,
        _: Any,
    ) -> Batches:
        source = Checked(Collated(whole, schema.encoder["fields"]), schema)
        left = len(whole) - skipped
        return in_workers(lambda n: source[skipped + (n * size + rows) % left], step, self._workers)


class _InOrder:
    """Batches from an iterator, which begins again when it ends."""

    def __init__(
        self,
        make: Factory,
        schema: DataSchema,
        skipped: int,
        step: int,
        size: int,
        rows: np.ndarray,
        position: Any,
    ) -> None:
        shards = size // len(rows)
        is_sharded = make.asks_for("shard") and not skipped
        if shards > 1 and not is_sharded:
            notices.say(
                "Each process reads the whole stream and keeps its share. To read only that, let "
                "data.source take `shard` and `shards`, and hold out with data.eval_source."
            )
        shard, shards = (int(rows[0]) // len(rows), shards) if is_sharded else (0, 1)
        self._make = partial(make, shard=shard, shards=shards)
        self._schema = schema
        self._skipped = skipped
        self._size = size // shards
        self._rows = rows % (size // shards)
        self._count = step * self._size
        self._examples = self._new_pass()
        if position is not None:
            self._examples.set_state(position)
            return
        if step:
            notices.say(
                f"This stream cannot go straight to its place, so its first {self._count:,} "
                "examples are read again. A Grain data set needs no such replay."
            )
        deque(itertools.islice(self._examples, skipped), 0)
        self._count = 0
        with notices.progress("Replaying the stream", step) as done:
            for index in range(step):
                self._take()
                done(index + 1)

    def __next__(self) -> Arrays:
        numbers = self._count + self._rows
        examples = self._take()
        batch = collate(
            [examples[row] for row in self._rows], numbers.tolist(), self._schema.encoder["fields"]
        )
        return conformed(batch, self._schema, "The stream", numbers)

    def position(self) -> Any:
        return self._examples.get_state() if hasattr(self._examples, "set_state") else None

    def close(self) -> None:
        getattr(self._examples, "close", lambda: None)()

    def _new_pass(self) -> Any:
        made: Any = self._make()
        return iter(made)

    def _take(self) -> list[Any]:
        examples = _next(self._examples, self._size, self._count)
        while len(examples) < self._size:
            self._examples = self._new_pass()
            deque(itertools.islice(self._examples, self._skipped), 0)
            if not (
                more := _next(
                    self._examples, self._size - len(examples), self._count + len(examples)
                )
            ):
                raise InputError(
                    "The stream has ended, and data.source gives no more when called again."
                )
            examples += more
        self._count += self._size
        return examples


def _first(examples: Any, count: int) -> list[Any]:
    if _is_indexed(examples):
        return [examples[index] for index in range(min(count, len(examples)))]
    try:
        iterator = iter(examples)
    except TypeError:
        raise RecipeError(
            f"data.source: {type(examples).__name__} cannot be iterated over."
        ) from None
    found = _next(iterator, count, 0)
    getattr(iterator, "close", lambda: None)()
    return found


def _next(examples: Iterator[Any], count: int, number: int) -> list[Any]:
    """Up to `count` more examples, of which the first has this `number`."""
    found: list[Any] = []
    try:
        found.extend(itertools.islice(examples, count))
    except TrainerError:
        raise
    except Exception as error:
        raise InputError(
            f"Example {number + len(found)} of the stream could not be read: {error!r}"
        ) from error
    return found


def _in_memory(examples: list[Any], schema: DataSchema) -> Source:
    numbers = np.arange(len(examples))
    arrays = collate(examples, numbers.tolist(), schema.encoder["fields"])
    return ArraySource(conformed(arrays, schema, "The stream", numbers))


def _is_indexed(examples: Any) -> bool:
    """Whether it is a Grain MapDataset with no gaps, as a filter would leave."""
    grain = sys.modules.get("grain")
    if not (grain and isinstance(examples, grain.MapDataset)):
        return False
    return not _is_filtered(examples)


def _is_filtered(examples: Any) -> bool:
    return "Filter" in type(examples).__name__ or any(map(_is_filtered, examples.parents))
