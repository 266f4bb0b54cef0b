"""`prompts` data: questions with no answers to imitate, and whatever else their records hold."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError
from trainer.config.places import cache_folder
from trainer.config.schema import Count
from trainer.core.engine.data import inputs, records
from trainer.core.engine.data.cache import cached_arrays
from trainer.core.engine.data.hashing import Hashes
from trainer.core.engine.data.inputs import known_encoding
from trainer.core.engine.data.splitting import split
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Origin,
    Source,
)
from trainer.core.engine.protocols.spec import DataSpec
from trainer.core.engine.protocols.text import Prompt
from trainer.core.kits.language.data.chat_forms import (
    COLUMNS,
    Fields,
    Part,
    Reading,
    check_fields,
    check_nothing_lost,
    hash_messages,
)
from trainer.core.kits.language.data.codec import StoredCodec
from trainer.core.kits.language.data.declared import read_tokenizer
from trainer.core.kits.language.data.misfits import check_same_tokenizer
from trainer.core.kits.language.data.tokenizer import load_tokenizer

_UNLIMITED = 2**30
# A prompt or a record is unusually long from so many times the median on, and from these sizes.
_UNUSUAL = 4
_USUAL_TOKENS = 128
_USUAL_BYTES = 4096
_REFERENCE_BYTES = 256


def read_prompts(
    pattern: str,
    encoding: str | None,
    fields: Fields | None = None,
    may_drop: Collection[str] | None = None,
    plain: bool | None = None,
) -> Iterator[tuple[str, dict[str, Any], Prompt]]:
    """Each record's place, fields and prompt. Plain text has a prompt on each line."""
    count = 0
    for path in inputs.expand(pattern):
        container = records.container_of(path, encoding, [*COLUMNS, *(fields or {}).values()])
        found: Iterator[tuple[str, Any]]
        if plain or container is None:
            found = _lines(path, encoding)
        else:
            found = records.read_records(path, container, encoding, "Reading")
        for place, record in found:
            record = {"prompt": record} if isinstance(record, str) else record
            reading = Reading.of(record, fields)
            try:
                prompt = reading.question()
                check_nothing_lost(reading.lost, may_drop)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            yield place, record, prompt
            count += 1
    if not count:
        raise InputError(f"{pattern} has no prompts.")


def _lines(path: Any, encoding: str | None) -> Iterator[tuple[str, str]]:
    with inputs.open_text(path, encoding) as (text, _):
        for number, line in enumerate(text, 1):
            if line.strip():
                yield f"{path}, line {number}", line.removesuffix("\n")


@dataclass(frozen=True)
class Prompts:
    """`x` is a prompt's tokens and then -1. `record` is its JSON as bytes, and then spaces.

    In place of an unusually long record stands the JSON array `[file, start, end]`, which says
    where in the cache its bytes are.
    """

    stored: Arrays
    ends: Mapping[str, np.ndarray]
    widths: Mapping[str, int]

    def __len__(self) -> int:
        return len(self.stored["number"])

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        arrays = {}
        for name, blank in (("x", -1), ("record", ord(" "))):
            places = self.ends[name][indices][..., None] + np.arange(self.widths[name])
            is_own = places < self.ends[name][indices + 1][..., None]
            arrays[name] = np.where(is_own, self.stored[name].take(places, mode="clip"), blank)
        width = self.widths["record"]
        for at in map(tuple, np.argwhere(self.stored["sizes"][indices, 1] > width)):
            mapped: Any = self.stored["record"].base
            file = os.path.relpath(mapped.filename, cache_folder().resolve())
            start, end = self.ends["record"][indices[at] : indices[at] + 2].tolist()
            arrays["record"][at] = list(json.dumps([file, start, end]).ljust(width).encode())
        return arrays

    def hashes(self) -> Hashes:
        return Hashes(self.stored["hashes"])

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        def describe(index: int) -> dict[str, str]:
            start, end = self.ends["record"][index : index + 2]
            text = bytes(self.stored["record"][start:end]).decode()
            return {"source": f"record {self.stored['number'][index] + 1}", "text": text}

        return [[Origin(int(self.stored["number"][i]), partial(describe, i))] for i in indices]


class PromptCodec(StoredCodec):
    def answer(self, ids: Sequence[int]) -> str:
        """As in TRL, a reward sees no special tokens."""
        return super().answer([token for token in ids if token not in self.tokenizer.special])


class PromptData:
    """A prompt of over `longest` tokens is left out, as a cut one would be another question."""

    def __init__(
        self,
        path: str,
        tokenizer: str = "bytes",
        longest: Count | None = None,
        template: bool = True,
        end_token: str | None = None,
        encoding: Annotated[str, AfterValidator(known_encoding)] = "utf-8",
        fields: Fields | None = None,
        may_drop: list[Part] | None = None,
        plain: bool | None = None,
    ) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._longest = longest
        self._template = template
        self._end_token = end_token
        self._fields = fields
        self._may_drop = may_drop
        self._reading = encoding, fields, may_drop, plain

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.holdout": 0.1}

    def text_codec(self, schema: DataSchema) -> StoredCodec:
        return PromptCodec(schema, _UNLIMITED, self._may_drop)

    def open(self, request: DataRequest) -> Dataset:
        fingerprint = inputs.fingerprints(request, self._path)
        schema = request.schema or DataSchema(DataSpec({}), fingerprint, self._encoder(request))
        source = self._prompts(self._path, schema)
        example = {
            n: jax.ShapeDtypeStruct(a.shape, a.dtype) for n, a in source[np.array(0)].items()
        }
        usual = _longest_usual(source.stored["sizes"][:, 0], _USUAL_TOKENS)
        spec = DataSpec(example, load_tokenizer(schema.encoder).size, usual_length=usual)
        schema = replace(schema, spec=spec)
        return replace(split(self, source, schema, request), text_codec=self.text_codec(schema))

    def read(self, path: str, schema: DataSchema) -> Source:
        return self._prompts(path, schema)

    def _encoder(self, request: DataRequest) -> dict[str, Any]:
        check_fields(self._fields, (r for _, r, _ in read_prompts(self._path, *self._reading)))
        encoder: dict[str, Any] = {}
        if self._tokenizer == "characters":
            characters: set[str] = set()
            for _, record, prompt in read_prompts(self._path, *self._reading):
                characters.update(*map(str, record.values()))
                characters.update(prompt if isinstance(prompt, str) else "")
            inherited = request.inherited.encoder.get("alphabet") if request.inherited else None
            encoder["alphabet"] = inherited or "".join(sorted(characters))
        elif self._tokenizer != "bytes":
            encoder = read_tokenizer(self._tokenizer, self._end_token, request.inherited)
        check_same_tokenizer(encoder, request.inherited)
        return encoder | {"turns": self._template and "template" in encoder}

    def _prompts(self, pattern: str, schema: DataSchema) -> Prompts:
        content = inputs.Fingerprint.of(pattern)
        key = [content, schema.encoder, self._longest, self._reading]
        stored = cached_arrays(
            "prompts", key, partial(self._encode, pattern, schema), content.check
        )
        sizes = {"x": stored["sizes"][:, 0], "record": stored["sizes"][:, 1]}
        ends = {name: np.append(0, np.cumsum(each)) for name, each in sizes.items()}
        widths = {name: int(each.max()) for name, each in sizes.items()}
        usual = max(_longest_usual(sizes["record"], _USUAL_BYTES), _REFERENCE_BYTES)
        return Prompts(stored, ends, widths | {"record": min(widths["record"], usual)})

    def _encode(self, pattern: str, schema: DataSchema) -> Iterator[Arrays]:
        codec = self.text_codec(schema)
        kept = count = 0
        found = read_prompts(pattern, *self._reading)
        for count, (place, record, prompt) in enumerate(found, 1):
            try:
                tokens = np.array(codec.ask(prompt, codec.is_chat), np.int32)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if len(tokens) <= (self._longest or _UNLIMITED):
                kept += 1
                text = json.dumps(record | {"prompt": prompt}, default=str).encode()
                yield {"x": tokens, "record": np.frombuffer(text, np.uint8)}
                yield {
                    "sizes": np.array([[len(tokens), len(text)]]),
                    "number": np.array([count - 1]),
                    "hashes": np.array([hash_messages(prompt)]),
                }
        too_long = f"longer than data.longest = {self._longest} tokens"
        if not kept:
            raise InputError(f"{pattern}: every prompt is {too_long}.")
        if kept < count:
            notices.warn(f"Left out {count - kept:,} of the {count:,} prompts, as {too_long}.")


def _longest_usual(sizes: np.ndarray, always_usual: int) -> int:
    return int(sizes[sizes <= max(_UNUSUAL * np.median(sizes), always_usual)].max())
