"""`chat` data: conversations, tokenized once and packed into rows."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError, RecipeError
from trainer.config.schema import Count
from trainer.core.engine.data import inputs, records
from trainer.core.engine.data.cache import cached_arrays
from trainer.core.engine.data.hashing import Hashes
from trainer.core.engine.data.inputs import known_encoding
from trainer.core.engine.data.order import permute
from trainer.core.engine.data.splitting import choose
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inputs,
    Origin,
    Source,
)
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.kits.language.data.chat_forms import (
    COLUMNS,
    Fields,
    Part,
    Reading,
    check_fields,
    hash_messages,
)
from trainer.core.kits.language.data.codec import StoredCodec
from trainer.core.kits.language.data.conversations import Conversations
from trainer.core.kits.language.data.declared import read_tokenizer, with_template
from trainer.core.kits.language.data.misfits import check_same_tokenizer
from trainer.core.kits.language.data.template import PLAIN
from trainer.core.kits.language.data.tokenizer import load_tokenizer

PAIRS = "preferences"  # The `label` of a task that compares two answers.


@dataclass(frozen=True)
class Rows:
    """Examples made of the stored sequences that each entry of `members` numbers.

    They follow one another in one row or, for a pair, have a row each.
    """

    stored: Arrays
    starts: np.ndarray
    members: list[list[int]]
    spec: DataSpec
    describe: Callable[[int, Arrays], dict[str, str]]
    lines: np.ndarray

    @classmethod
    def of(
        cls,
        stored: Arrays,
        lines: np.ndarray,
        spec: DataSpec,
        describe: Callable[[int, Arrays], dict[str, str]],
    ) -> "Rows":
        lengths = stored["lengths"]
        if "segments" in spec.example:
            members = _packed(lines, lengths[:, 0] - 1, spec.example["x"].shape[0])
        else:
            members = np.arange(lengths.size).reshape(lengths.shape)[lines].tolist()
        return cls(stored, np.append(0, np.cumsum(lengths)), members, spec, describe, lines)

    def hashes(self) -> Hashes:
        return _hashes(self.stored).of(self.lines)

    def only(self, wanted: np.ndarray) -> "Rows":
        return Rows.of(self.stored, self.lines[wanted], self.spec, self.describe)

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        sides = self.stored["lengths"].shape[1]

        def origin(members: list[int]) -> Origin:
            record = int(self.stored["records"][members[0] // sides])
            alone = replace(self, members=[members])[np.arange(1)]
            return Origin(record, partial(self.describe, record, alone), alone)

        rows = (self.members[index] for index in indices)
        return [[origin(row[at : at + sides]) for at in range(0, len(row), sides)] for row in rows]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        example = self.spec.example
        arrays = {
            name: np.zeros((*indices.shape, *a.shape), a.dtype) for name, a in example.items()
        }
        for at in np.ndindex(indices.shape):
            filled = 0
            for place, number in enumerate(self.members[indices[at]]):
                start, end = self.starts[number : number + 2]
                span = slice(filled, filled + end - start - 1)
                where = (*at, place, span) if example["x"].ndim == 2 else (*at, span)
                arrays["x"][where] = self.stored["tokens"][start : end - 1]
                arrays["y"][where] = self.stored["tokens"][start + 1 : end]
                arrays["weight"][where] = self.stored["trained"][start + 1 : end]
                if "segments" in arrays:
                    arrays["segments"][where] = place + 1
                    filled = span.stop
        return arrays


class ChatData:
    """Conversations, or pairs of a chosen and a rejected answer, in any of their usual forms."""

    def __init__(
        self,
        path: str,
        tokenizer: str = "bytes",
        context: Count = 1024,
        pack: bool = True,
        template: str | bool = True,
        end_token: str | None = None,
        encoding: Annotated[str, AfterValidator(known_encoding)] = "utf-8",
        fields: Fields | None = None,
        may_drop: list[Part] | None = None,
        truncate: bool | None = None,
    ) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._context = context
        self._pack = pack
        self._template = template
        self._end_token = end_token
        self._encoding = encoding
        self._fields = fields
        self._may_drop = may_drop
        self._truncate = truncate

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A context that the user has not chosen must not cut a conversation."""
        unchosen = {} if "context" in arguments else {"data.truncate": False}
        return {"data.holdout": 0.1, "task.kind": "language", **unchosen}

    def text_codec(self, schema: DataSchema) -> StoredCodec:
        return StoredCodec(schema, may_drop=self._may_drop)

    def inputs(self, data: Any, schema: DataSchema) -> Inputs:
        raise InputError(
            "This is a language model. Use `generate`, `trainer sample` or `trainer predict`."
        )

    def open(self, request: DataRequest) -> Dataset:
        fingerprint = inputs.fingerprints(request, self._path)
        schema = request.schema or self._fit(request, fingerprint)
        stored = self._encoded(self._path, schema)
        count = len(stored["lengths"])
        numbers = np.arange(count)
        is_held = choose(count, _hashes(stored), request)
        train = self._rows(self._path, stored, numbers[~is_held], schema)
        heldout = (
            self.read(request.eval_path, schema)
            if request.eval_path
            else self._rows(self._path, stored, numbers[is_held], schema)
        )
        codec = self.text_codec(schema)
        return Dataset(
            train, heldout or None, schema, text_codec=codec, show=partial(_shown, codec)
        )

    def read(self, path: str, schema: DataSchema) -> Source:
        stored = self._encoded(path, schema)
        return self._rows(path, stored, np.arange(len(stored["lengths"])), schema)

    def _rows(self, pattern: str, stored: Arrays, lines: np.ndarray, schema: DataSchema) -> Rows:
        def describe(number: int, batch: Arrays) -> dict[str, str]:
            place, _ = next(itertools.islice(self._records(pattern, "Searching"), number, None))
            example = {name: array[0] for name, array in batch.items()}
            return {"source": place, "text": _shown(StoredCodec(schema), example)}

        return Rows.of(stored, lines, schema.spec, describe)

    def _records(self, pattern: str, verb: str) -> Iterator[tuple[str, Any]]:
        for path in inputs.expand(pattern):
            names = [*COLUMNS, *(self._fields or {}).values()]
            container = records.container_of(path, self._encoding, names) or "json"
            yield from records.read_records(path, container, self._encoding, verb)

    def _fit(self, request: DataRequest, fingerprint: Mapping[str, str]) -> DataSchema:
        check_fields(self._fields, (record for _, record in self._records(self._path, "Reading")))
        encoder: dict[str, Any] = {}
        if self._tokenizer != "bytes":
            encoder = read_tokenizer(self._tokenizer, self._end_token, request.inherited)
        tokenizer = load_tokenizer(encoder)
        if isinstance(self._template, str):
            encoder.pop("tool_template", None)
            with inputs.reading(Path(self._template)):
                encoder |= with_template(Path(self._template).read_text("utf-8-sig"))
        elif self._template and "template" not in encoder:
            notices.say(
                "The tokenizer has no chat template, so a plain one is used. See data.template."
            )
            encoder["template"] = "{{ bos_token }}" + PLAIN if tokenizer.opening else PLAIN
        check_same_tokenizer(encoder, request.inherited)
        shape = (2, self._context) if request.label == PAIRS else (self._context,)
        example = dict.fromkeys(("x", "y"), jax.ShapeDtypeStruct(shape, np.int32))
        example["weight"] = jax.ShapeDtypeStruct(shape, np.float32)
        if self._pack and request.label != PAIRS:
            example["segments"] = example["x"]
        spec = DataSpec(example, tokenizer.size)
        encoder |= {"turns": bool(self._template)}
        return DataSchema(spec, fingerprint, encoder)

    def _encoded(self, pattern: str, schema: DataSchema) -> Arrays:
        """All the `tokens`, whether each is `trained` on, and for each line its `lengths`."""
        content = inputs.Fingerprint.of(pattern)
        shape = schema.spec.example["x"].shape

        def encode() -> Iterator[Arrays]:
            count = cut = lost = idle = longest = 0
            reader = Conversations(schema.encoder, self._fields, self._may_drop)
            for hashes, sequences in self._sequences(pattern, reader, len(shape) == 2):
                kept = [(t[: shape[-1] + 1], marks[: shape[-1] + 1]) for t, marks in sequences]
                count += 1
                cut += any(len(t) > shape[-1] + 1 for t, _ in sequences)
                longest = max(longest, *(len(t) - 1 for t, _ in sequences))
                is_idle = not all(marks[1:].any() for _, marks in sequences)
                holds_its_place = is_idle and schema.encoder.get("keeps_idle")
                if holds_its_place or all(marks[1:].any() for _, marks in kept):
                    tokens, marks = map(np.concatenate, zip(*kept, strict=True))
                    lengths = np.array([[len(each) for each, _ in kept]])
                    yield {"tokens": tokens.astype(np.int32), "trained": marks, "lengths": lengths}
                    yield {"records": np.array([count - 1]), "hashes": np.array([hashes])}
                elif is_idle:
                    idle += 1
                else:
                    lost += 1
            reader.report()
            if cut and self._truncate is False:
                raise InputError(
                    f"{pattern}: {cut:,} of its {count:,} conversations are longer than the "
                    f"{shape[-1]} tokens of data.context. Set data.context = {longest} to keep all "
                    "of them whole, or data.truncate = true to cut them short."
                )
            if idle:
                why = "no answer with a weight of 1 that the chat template shows"
                if idle == count:
                    raise InputError(f"{pattern} has {why}.")
                notices.warn(f"Left out {idle:,} of the {count:,} conversations, with {why}.")
            if lost + idle == count:
                why = (
                    f"no answer that begins within data.context = {shape[-1]} tokens"
                    if count
                    else "no lines"
                )
                raise InputError(f"{pattern} has {why}.")
            if cut or lost:
                notices.warn(
                    f"{cut:,} of the {count:,} conversations are cut short at data.context = "
                    f"{shape[-1]} tokens, and {lost:,} are left out as none of their answer "
                    "remains."
                )

        reading = [self._encoding, self._fields, self._may_drop, self._truncate]
        return cached_arrays(
            "chat", [content, schema.encoder, shape, reading], encode, content.check
        )

    def _sequences(
        self, pattern: str, reader: Conversations, pairs: bool
    ) -> Iterator[tuple[list[np.uint64], list[Any]]]:
        """For each record, the hashes of its conversation and its prompt, and its sequences."""
        for place, record in self._records(pattern, "Tokenizing"):
            try:
                sequences = reader.encode(record, pairs)
                reading = Reading.of(record, self._fields)
                messages = reading.conversations(pairs)[0].messages
                yield [hash_messages(messages), hash_messages(messages[:-1])], sequences
            except RecipeError:
                raise
            except InputError as error:
                raise InputError(f"{place}: {error}") from None


def _hashes(stored: Arrays) -> Hashes:
    return Hashes(stored["hashes"][:, 0], implied=stored["hashes"][:, 1])


def _packed(lines: np.ndarray, lengths: np.ndarray, room: int) -> list[list[int]]:
    """Each line, in a shuffled order, goes whole into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rows_with: dict[int, list[int]] = {}  # For each amount of room, a heap of the rows with that.
    amounts: list[int] = []  # Its keys, in order.
    for line in lines[permute(np.arange(len(lines)), len(lines), 0)].tolist():
        length = int(lengths[line])
        if (place := bisect.bisect_left(amounts, length)) < len(amounts):
            left = amounts[place]
            row = heapq.heappop(rows_with[left])
            if not rows_with[left]:
                del rows_with[left], amounts[place]
        else:
            left = room
            row = len(rows)
            rows.append([])
        rows[row].append(line)
        left -= length
        if left not in rows_with:
            bisect.insort(amounts, left)
        heapq.heappush(rows_with.setdefault(left, []), row)
    return rows


def _shown(codec: StoredCodec, example: Arrays) -> str:
    """The first conversation, or each of a pair, with brackets around what is trained on."""
    texts = []
    for x, y, weight in zip(
        *(np.atleast_2d(example[name]) for name in ("x", "y", "weight")), strict=True
    ):
        weight = weight * (example.get("segments", 1) == 1)
        end = np.flatnonzero(weight)[-1] + 1
        tokens = [int(x[0]), *y[:end].tolist()]
        text = before = codec.tokenizer.decode(tokens[:1])
        for is_trained, places in itertools.groupby(range(end), weight.__getitem__):
            so_far = codec.tokenizer.decode(tokens[: max(places) + 2])  # Spaces depend on context.
            words = so_far[len(before) :]
            text += f"⟦{words}⟧" if is_trained else words
            before = so_far
        texts.append(text)
    return "\n\n".join(texts)
