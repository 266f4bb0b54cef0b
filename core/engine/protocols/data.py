"""What a kind of data offers: examples by index, and a schema for the run to keep."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from trainer.core.engine.protocols.lineage import Lineage
from trainer.core.engine.protocols.scores import Questions
from trainer.core.engine.protocols.spec import Batch, DataSpec, Json
from trainer.core.engine.protocols.text import TextCodec

Arrays = dict[str, np.ndarray]


class Source(Protocol):
    """Examples by index. The arrays that come back have the shape of `indices` in front."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray) -> Arrays: ...


class Origin(NamedTuple):
    """One of the user's own examples, for `trainer explain` and the report.

    Attributes:
        position: Its number in the user's data, from 0 and before any split.
        describe: Gives its `source`, such as a file and line, and perhaps its `text`.
        arrays: That example alone, as a batch of one, if training packs it with others.
    """

    position: int
    describe: Callable[[], dict[str, str]]
    arrays: Arrays | None = None


@runtime_checkable
class HasOrigins(Protocol):
    """An optional part of a Source."""

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        """For each of these examples, the user's own that it is made of."""


class Batches(Protocol):
    """One process's share of each batch, in order."""

    def __next__(self) -> Arrays: ...

    def position(self) -> Json:
        """JSON from which its like can go on with the next batch, or None if the step is enough.

        A dict with a true `is_shared` is the same on every process, and serves any number of them.
        """

    def close(self) -> None: ...


class Stream(Protocol):
    def __call__(self, step: int, size: int, rows: np.ndarray, position: Json) -> Batches:
        """These `rows` of each batch of `size` examples that follows `step` earlier ones."""


def _unrecorded() -> None:
    return None


@dataclass(frozen=True)
class DataSchema:
    """All that a run keeps about its data, in data.json.

    Attributes:
        fingerprint: Descriptions of the content, which must be the same on resuming.
        encoder: What turns raw input into arrays, as JSON: a table's encoder or a tokenizer.
        version: The stored format in which the run began.
        readings: Keys of the recipe with which the run has read its own files, though it does not
            say so. Each set is tried in turn.
        ancestors: Reads what the run was given as the request's `ancestors`. It is stored apart.
    """

    spec: DataSpec
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    encoder: Mapping[str, Json] = field(default_factory=dict)
    version: int = 4
    readings: Sequence[Mapping[str, Json]] = ()
    ancestors: Callable[[], Lineage | None] = field(default=_unrecorded, compare=False)

    def __getstate__(self) -> dict[str, Json]:
        """Data workers get a copy, and have no use for the ancestors."""
        return vars(self) | {"ancestors": _unrecorded}

    def to_json(self) -> dict[str, Json]:
        forms = self.spec.example.items()
        example = {name: {"shape": a.shape, "dtype": a.dtype.name} for name, a in forms}
        stored = {name: value for name, value in vars(self).items() if name != "ancestors"}
        return stored | {"spec": {**vars(self.spec), "example": example}}

    @classmethod
    def from_json(cls, stored: Mapping[str, Json]) -> "DataSchema":
        forms = stored["spec"]["example"].items()
        example = {n: jax.ShapeDtypeStruct(tuple(a["shape"]), a["dtype"]) for n, a in forms}
        spec = DataSpec(**stored["spec"] | {"example": example})
        return cls(**{**stored, "spec": spec})


@dataclass(frozen=True)
class Dataset:
    """Data ready for training.

    Attributes:
        train: None for a task that makes its own batches.
        epoch: The examples in an epoch, where that is not the length of `train`.
        test: What `trainer eval` scores, where it can avoid the examples that chose the best
            checkpoint.
        workers: The processes that read `train`; with 0, the training process does.
        stream: What to train on, if it is read in order. `train` is then only its start.
        text_codec: For text, what hooks turn prompts into tokens with, and tokens into text.
        show: Describes one example to a person, for `--dry-run`.
        parts: The parts of `heldout`, if each is to be scored under a name of its own too.
        sets: Other held-out data by name, which the runner adds from [[eval.sets]].
        questions: Those of [[eval.sets]] that have a score of their own.
        usage: From a run's steps and batch size, what it will read of each of several sources.
        is_heldout_apart: Whether `heldout` comes from elsewhere, though there is no `eval_path`.
        keeps_ids: Whether its kind has itself made room for inherited `vocabularies`.
        lineage: The examples that the run and its ancestors use, which the runner adds.
    """

    train: Source | None
    heldout: Source | None
    schema: DataSchema
    epoch: int | None = None
    test: Source | None = None
    workers: int = 0
    stream: Stream | None = None
    text_codec: TextCodec | None = None
    show: Callable[[Arrays], str] | None = None
    parts: Mapping[str, Source] = field(default_factory=dict)
    sets: Mapping[str, Source] = field(default_factory=dict)
    usage: Callable[[int, int], list[dict[str, Json]]] | None = None
    is_heldout_apart: bool = False
    lineage: Lineage | None = None
    keeps_ids: bool = False
    questions: Mapping[str, Questions] = field(default_factory=dict)

    @property
    def is_scored(self) -> bool:
        return bool(self.heldout or self.sets or self.questions)


class Inherited(NamedTuple):
    """An encoder whose ids must keep their meaning, because some weights know them.

    Attributes:
        whole: Whether all of those weights are taken.
        by: "warm_start", "fork", "teacher", or "mixture" for an earlier source's.
        step: Where a fork begins.
        position: Where the run that it forks stood in its stream.
        spec: The form of the data that the weights know.
    """

    encoder: Mapping[str, Json]
    whole: bool
    by: str = "warm_start"
    step: int = 0
    position: Json = None
    spec: DataSpec | None = None


@dataclass(frozen=True)
class DataRequest:
    """The runner's keys of [data], and what the task and the model need.

    Attributes:
        label: The task's `label`, or None to let the data decide.
        scale_label: Whether a label of values may be standardized.
        takes_ids: Whether the model takes categories as `ids`; if not they join `x`, one-hot.
        takes_words: Whether it takes `words`, the hashes of a table's free text and lists.
        ignored_label: The task's `ignore_label`, if the recipe gives one.
        schema: What the run stored when it began, if it is being continued.
        classes: The names of a pretrained head's classes, in its order.
        seed: The run's, for a kind that shuffles its own stream.
        ancestors: The examples that were used by the runs that the weights come from. It is None
            for a run that holds examples out by their positions alone.
    """

    holdout: float = 0.0
    eval_path: str | None = None
    split: str = "random"
    split_seed: int = 0
    shuffle: bool = True
    label: str | None = None
    scale_label: bool = False
    takes_ids: bool = True
    ignored_label: int | None = None
    schema: DataSchema | None = None
    inherited: Inherited | None = None
    takes_words: bool = False
    seed: int = 0
    ancestors: Lineage | None = None
    assume_unseen: bool = False
    classes: Sequence[str] = ()


class Inputs(NamedTuple):
    """Rows to predict.

    Attributes:
        parts: Some rows at a time: the user's own columns, and the arrays for the model.
        names: The names of the user's columns.
        unseen: For each column, the rows read so far whose category training never saw.
    """

    parts: Iterable[tuple[Mapping[str, Sequence[object]], Arrays]]
    names: Sequence[str]
    unseen: Counter[str]
    always_kept: Sequence[str] = ()


class Preprocessing(NamedTuple):
    """How an exported model turns what its users have into the model's arrays.

    Attributes:
        examples: Some rows of each input, which `inputs` can read too. An export is tried on them.
        encode: JAX code from those inputs to a batch.
        categories: For each input that is text, the id that `encode` gets for each value. Any other
            value is 0.
        offsets: For each input that needs float64, a number that is subtracted from it first.
    """

    examples: Arrays
    encode: Callable[[Batch], Batch]
    categories: Mapping[str, Mapping[str, int]]
    offsets: Mapping[str, float] = {}


class Factory(Protocol):
    """An argument `source` or `eval_source` with this annotation is a table with a `kind`.

    Calling it calls what that names, with the table's keys and with those `offered` that it takes.
    """

    def __call__(self, **offered: object) -> object: ...

    def asks_for(self, name: str) -> bool: ...


@runtime_checkable
class DataKind(Protocol):
    """A kind of data, built from the keys of [data]. A user's plain Source is wrapped in one.

    It may also have `recipe_defaults`, as a model may, and any of the parts below.
    """

    def open(self, request: DataRequest) -> Dataset:
        """Fit, encode and split. It should refuse data that differs from the request's schema."""


@runtime_checkable
class ReadsFiles(Protocol):
    def read(self, path: str, schema: DataSchema) -> Source:
        """All the labelled examples of another file, encoded as the run's own were."""


@runtime_checkable
class ReadsInputs(Protocol):
    def inputs(self, data: object, schema: DataSchema) -> Inputs:
        """Rows to predict, from a path or a Python object. Without this they must be arrays."""


@runtime_checkable
class DecodesLabels(Protocol):
    def decode(self, y: np.ndarray, schema: DataSchema) -> np.ndarray:
        """The user's labels for these class numbers or scaled values."""


@runtime_checkable
class HasColumns(Protocol):
    """A run on such data ends with its held-out score, and its report ranks the columns."""

    def column_places(self, schema: DataSchema) -> dict[str, tuple[str, slice | np.ndarray]]:
        """For each of the user's columns, its array in a batch and its part of the second axis."""


@runtime_checkable
class Preprocesses(Protocol):
    def preprocessing(self, schema: DataSchema) -> Preprocessing:
        """For `export --format onnx` and `jax`. Without this, an export takes the data's arrays."""


@runtime_checkable
class HasProcessor(Protocol):
    def transformers_files(self, schema: DataSchema, normalization: Json) -> Mapping[str, str]:
        """The files with which a `pipeline` reads such input, for the model's `mean` and `std`."""


@runtime_checkable
class HasText(Protocol):
    def text_codec(self, schema: DataSchema) -> TextCodec | None:
        """For `sample` and `export`, from the schema alone."""
