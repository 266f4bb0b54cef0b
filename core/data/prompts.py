"""`prompts` data: questions with no answers to imitate, and whatever else their records hold."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError
from trainer.config.schema import Count
from trainer.core.data import inputs, records
from trainer.core.data.cache import cached_arrays
from trainer.core.data.chat_forms import Reading
from trainer.core.data.codec import StoredCodec
from trainer.core.data.declared import read_tokenizer
from trainer.core.data.inheriting import check_same_tokenizer
from trainer.core.data.splitting import split
from trainer.core.data.tokenizer import load_tokenizer
from trainer.core.host import notices
from trainer.core.protocols.data import Arrays, DataRequest, DataSchema, Dataset, Origin, Source
from trainer.core.protocols.spec import DataSpec
from trainer.core.protocols.text import Prompt

_UNLIMITED = 2**30


def read_prompts(
    pattern: str, encoding: str | None
) -> Iterator[tuple[str, dict[str, Any], Prompt]]:
    """Each record's place, fields and prompt. Plain text has a prompt on each line."""
    count = 0
    for path in inputs.expand(pattern):
        has_records = records.is_named_as_records(path) or records.first_record(path, encoding)
        found = (
            records.read_records(path, encoding, "Reading")
            if has_records
            else _lines(path, encoding)
        )
        for place, record in found:
            record = {"prompt": record} if isinstance(record, str) else record
            try:
                yield place, record, Reading.of(record).question()
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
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
    """`x` is a prompt's tokens and then -1. `record` is its JSON as bytes, and then spaces."""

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
        return arrays

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        def describe(index: int) -> dict[str, str]:
            text = bytes(self[np.array(index)]["record"]).decode().strip()
            return {"source": f"record {self.stored['number'][index] + 1}", "text": text}

        return [[Origin(int(self.stored["number"][i]), partial(describe, i))] for i in indices]


class PromptData:
    """A prompt of over `longest` tokens is left out, as a cut one would be another question."""

    def __init__(
        self,
        path: str,
        tokenizer: str = "bytes",
        longest: Count = 1024,
        template: bool = True,
        end_token: str | None = None,
        encoding: Annotated[str, AfterValidator(inputs.known_encoding)] = "utf-8",
    ) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._longest = longest
        self._template = template
        self._end_token = end_token
        self._encoding = encoding

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.holdout": 0.1}

    def text_codec(self, schema: DataSchema) -> StoredCodec:
        return StoredCodec(schema, _UNLIMITED)

    def open(self, request: DataRequest) -> Dataset:
        fingerprint = inputs.fingerprints(request, self._path)
        schema = request.schema or DataSchema(DataSpec({}), fingerprint, self._encoder(request))
        source = self._prompts(self._path, schema)
        example = {
            n: jax.ShapeDtypeStruct(a.shape, a.dtype) for n, a in source[np.array(0)].items()
        }
        schema = replace(schema, spec=DataSpec(example, load_tokenizer(schema.encoder).size))
        return replace(split(self, source, schema, request), text_codec=self.text_codec(schema))

    def read(self, path: str, schema: DataSchema) -> Source:
        return self._prompts(path, schema)

    def _encoder(self, request: DataRequest) -> dict[str, Any]:
        encoder: dict[str, Any] = {}
        if self._tokenizer == "characters":
            fields = (r.values() for _, r, _ in read_prompts(self._path, self._encoding))
            characters = {c for value in itertools.chain.from_iterable(fields) for c in str(value)}
            inherited = request.inherited.encoder.get("alphabet") if request.inherited else None
            encoder["alphabet"] = inherited or "".join(sorted(characters))
        elif self._tokenizer != "bytes":
            encoder = read_tokenizer(self._tokenizer, self._end_token, request.inherited)
        if request.inherited:
            check_same_tokenizer(encoder, request.inherited)
        return encoder | {"turns": self._template and "template" in encoder}

    def _prompts(self, pattern: str, schema: DataSchema) -> Prompts:
        content = inputs.Fingerprint.of(pattern)
        key = [content, schema.encoder, self._longest, self._encoding]
        stored = cached_arrays(
            "prompts", key, partial(self._encode, pattern, schema), content.check
        )
        sizes = {"x": stored["sizes"][:, 0], "record": stored["sizes"][:, 1]}
        ends = {name: np.append(0, np.cumsum(each)) for name, each in sizes.items()}
        return Prompts(stored, ends, {name: int(each.max()) for name, each in sizes.items()})

    def _encode(self, pattern: str, schema: DataSchema) -> Iterator[Arrays]:
        codec = self.text_codec(schema)
        kept = count = 0
        for count, (place, record, prompt) in enumerate(read_prompts(pattern, self._encoding), 1):
            try:
                tokens = np.array(codec.ask(prompt, codec.is_chat), np.int32)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            if len(tokens) <= self._longest:
                kept += 1
                text = json.dumps(record | {"prompt": prompt}, default=str).encode()
                yield {"x": tokens, "record": np.frombuffer(text, np.uint8)}
                yield {
                    "sizes": np.array([[len(tokens), len(text)]]),
                    "number": np.array([count - 1]),
                }
        too_long = f"longer than data.longest = {self._longest} tokens"
        if not kept:
            raise InputError(f"{pattern}: every prompt is {too_long}.")
        if kept < count:
            notices.warn(f"Left out {count - kept:,} of the {count:,} prompts, as {too_long}.")
