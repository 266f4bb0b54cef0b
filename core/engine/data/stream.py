"""`stream` data: examples that can only be read in order, and that may never end."""

import hashlib
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trainer.config.errors import InputError, RecipeError, TrainerError
from trainer.config.schema import Count, Natural
from trainer.core.engine.data import inputs
from trainer.core.engine.data.collating import choose_fields, collate
from trainer.core.engine.data.examples import ExampleData
from trainer.core.engine.data.hashing import are_draws
from trainer.core.engine.data.held import Held
from trainer.core.engine.data.order import examples_at, mix
from trainer.core.engine.data.plugin import UserSource, conformed, fingerprint_of, fit_schema
from trainer.core.engine.data.seeding import GlobalGenerators
from trainer.core.engine.data.sources import ArraySource, Subset
from trainer.core.engine.data.workers import in_workers
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import (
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
_MOST_REDRAWS = 100


class StreamData(ExampleData):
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
        super().__init__(source, eval_source, rename, outputs, workers)
        self._held = eval_examples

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
        whole: Any = self._source(shard=0, shards=1)
        first = _first(whole, skipped + _SAMPLE, seed=0)
        if len(first) <= skipped:
            raise RecipeError(f"data.source: of {len(first):,} examples, none is left.")
        fields = choose_fields(first[0], self._rename, request)
        sample = UserSource(first, fields)
        fingerprint = {"first examples": fingerprint_of(sample)["last examples"]}
        fingerprint["all first examples"] = _content(sample)
        _check_recorded(request, fingerprint)
        schema = request.schema or fit_schema(sample, self._outputs, request, fingerprint)
        arrays = _in_memory(first, schema)
        heldout: Source | None = Subset(arrays, range(skipped)) or None
        if self._eval_source:
            heldout = self._held_out(self._eval_source(shard=0, shards=1), schema)
        elif request.eval_path:
            heldout = self.read(request.eval_path, schema)
        if heldout and not skipped:
            fingerprint["data.eval_path"] = _content(heldout)
            _check_recorded(request, fingerprint)
            schema = replace(schema, fingerprint=fingerprint)
        held = Held(first, skipped, schema, are_draws(schema.spec.example))
        repeats = _is_grain_map(whole) and len(whole) == sys.maxsize
        is_new = request.schema is None
        if is_new and skipped and repeats and _has_stage(whole, "RandomMap") and not held.recurs:
            raise RecipeError(
                "data.eval_examples: this data set repeats and changes its examples at random, so "
                "the held-out ones could not be told when they come again. Give data.eval_source."
            )
        if _is_indexed(whole):
            stream: Any = partial(self._indexed, whole, schema, held)
        elif self._workers:
            raise RecipeError(
                "data.workers: only a Grain MapDataset can be shared among workers. "
                "Give an IterDataset its own, with mp_prefetch."
            )
        else:
            stream = partial(_InOrder, self._source, schema, held)
        start = [n for n in range(skipped, len(first)) if first[n] not in held]
        train = Subset(arrays, np.array(start))
        is_apart = bool(self._eval_source)
        return Dataset(train, heldout, schema, stream=stream, is_heldout_apart=is_apart)

    def read(self, path: str, schema: DataSchema) -> Source:
        return self._held_out(self._source_at(path, shard=0, shards=1), schema)

    def _held_out(self, examples: Any, schema: DataSchema) -> Source:
        first = _first(examples, self._held or _MOST_HELD_OUT + 1, seed=-1)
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
        held: Held,
        step: int,
        size: int,
        rows: np.ndarray,
        _: Any,
    ) -> Batches:
        source = UserSource(_Epochs(whole, held), schema.encoder["fields"], schema)
        return in_workers(lambda number: source[number * size + rows], step, self._workers)


def _check_recorded(request: DataRequest, now: Mapping[str, str]) -> None:
    """Compare those of these fingerprints that the run has."""
    was = request.schema.fingerprint if request.schema else {}
    inputs.check_unchanged(request, {**was, **{key: now[key] for key in now.keys() & was}})


class _Epochs:
    """Endless passes over a Grain MapDataset, without its held-out examples."""

    def __init__(self, whole: Any, held: Held) -> None:
        self._held = held
        self._left = len(whole) - held.count
        self._reshuffles = _has_stage(whole, "Shuffle")
        # Grain shuffles and draws anew in each pass, which would bring held-out examples back.
        self._is_anew = not (held.count or len(whole) == sys.maxsize)
        self._examples = whole.repeat() if self._is_anew else whole

    def __len__(self) -> int:
        return min(self._left, 2**31)

    def __getitem__(self, position: int) -> Any:
        if self._is_anew:
            return self._examples[position]
        seed = 0 if self._reshuffles and position >= self._left else None
        place = int(examples_at(np.array([position]), self._left, seed)[0])
        for _ in range(_MOST_REDRAWS):
            if (example := self._examples[self._held.count + place]) not in self._held:
                break
            place = int(mix(place + position)[0]) % min(self._left, 2**40)
        return example


class _InOrder:
    """Batches from an iterator, which begins again when it ends."""

    def __init__(
        self,
        make: Factory,
        schema: DataSchema,
        held: Held,
        step: int,
        size: int,
        rows: np.ndarray,
        position: Any,
    ) -> None:
        skipped = held.count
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
        self._held = held
        self._size = size // shards
        self._rows = rows % (size // shards)
        self._count = step * self._size
        self._has_ended = False
        self._generators = GlobalGenerators(shard)
        self._examples = self._new_pass()
        if position is not None:
            self._examples.set_state(position)
            return
        if step:
            notices.say(
                f"This stream cannot go straight to its place, so its first {self._count:,} "
                "examples are read again. A Grain data set needs no such replay."
            )
        _next(self._examples, skipped, 0, self._generators)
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
        is_anew = _is_grain_map(made) and not self._held.count
        return iter(made.repeat() if is_anew and len(made) < sys.maxsize else made)

    def _more(self, count: int, number: int) -> list[Any]:
        examples = (each for each in self._examples if each not in self._held)
        return _next(examples, count, number, self._generators)

    def _take(self) -> list[Any]:
        examples = self._more(self._size, self._count)
        while len(examples) < self._size:
            if not self._has_ended:
                notices.say(
                    "The stream has ended, so data.source is called again. Unless it shuffles "
                    "anew, each pass has the same order."
                )
            self._has_ended = True
            self._examples = self._new_pass()
            _next(self._examples, self._held.count, 0, self._generators)
            if not (more := self._more(self._size - len(examples), self._count + len(examples))):
                raise InputError(
                    "The stream has ended, and data.source gives no more when called again."
                )
            examples += more
        self._count += self._size
        return examples


def _first(examples: Any, count: int, seed: int) -> list[Any]:
    if _is_indexed(examples):
        return [examples[index] for index in range(min(count, len(examples)))]
    try:
        iterator = iter(examples)
    except TypeError:
        raise RecipeError(
            f"data.source: {type(examples).__name__} cannot be iterated over."
        ) from None
    found = _next(iterator, count, 0, GlobalGenerators(seed))
    getattr(iterator, "close", lambda: None)()
    return found


def _next(
    examples: Iterator[Any], count: int, number: int, generators: GlobalGenerators
) -> list[Any]:
    """Up to `count` more examples, of which the first has this `number`."""
    found: list[Any] = []
    try:
        with generators.in_use():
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
    return _is_grain_map(examples) and not _has_stage(examples, "Filter")


def _is_grain_map(examples: Any) -> bool:
    grain = sys.modules.get("grain")
    return grain is not None and isinstance(examples, grain.MapDataset)


def _content(source: Source) -> str:
    arrays = source[np.arange(len(source))]
    digest = hashlib.sha256(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
    return f"{len(source):,} examples with SHA-256 {digest.hexdigest()[:32]}"


def _has_stage(examples: Any, kind: str) -> bool:
    parents = examples.parents
    return kind in type(examples).__name__ or any(_has_stage(each, kind) for each in parents)
