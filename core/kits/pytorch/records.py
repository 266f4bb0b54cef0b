"""`records` data: sentences to tag, prompts to complete, or pairs of texts to embed."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError, RecipeError, listing, suggestion
from trainer.config.schema import Count
from trainer.core.engine.data import inputs
from trainer.core.engine.data.cache import cached_arrays, cached_json
from trainer.core.engine.data.hashing import Hashes
from trainer.core.engine.data.inheriting import Misfit, class_misfits, in_heads_order, keep_places
from trainer.core.engine.data.inputs import known_encoding
from trainer.core.engine.data.labels import IGNORED
from trainer.core.engine.data.sources import example_of
from trainer.core.engine.data.splitting import split
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inherited,
    Inputs,
    Origin,
)
from trainer.core.engine.protocols.spec import DataSpec, Json
from trainer.core.engine.protocols.text import TextCodec
from trainer.core.kits.language.data.chat_forms import hash_messages
from trainer.core.kits.language.data.tokenizer import identity, load_tokenizer
from trainer.core.kits.pytorch import record_files, sentences, subwords
from trainer.core.kits.pytorch.record_files import EMBEDDINGS, FIELDS, SEQ2SEQ, TAGGING, Placed

UNREAD = -2  # In `starts`, a word that has no token.
_BLANKS = {"attention_mask": 0, "labels": IGNORED}
_PREDICTED_AT_ONCE = 64
_UNLIMITED = 2**30


@dataclass(frozen=True)
class Records:
    """Rows of different lengths, padded to the longest as they are read, by default with -1."""

    stored: Arrays
    ends: Mapping[str, np.ndarray]
    widths: Mapping[str, int]
    blanks: Mapping[str, int]
    path: str

    def __len__(self) -> int:
        return len(self.stored["hashes"])

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        arrays = {}
        for name, ends in self.ends.items():
            places = ends[indices][..., None] + np.arange(self.widths[name])
            values = self.stored[name].take(places, mode="clip")
            is_own = places < ends[indices + 1][..., None]
            arrays[name] = np.where(is_own, values, self.blanks.get(name, -1))
        return arrays

    def hashes(self) -> Hashes:
        """Those of what the model reads, so that records with one input stay on one side."""
        return Hashes(self.stored["hashes"])

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        places = ((n, f"{self.path}, record {n + 1}") for n in indices.tolist())
        return [[Origin(n, partial(dict, source=place))] for n, place in places]


class Seq2SeqCodec(TextCodec):
    """A prompt is what the encoder reads, cut to the run's context."""

    def __init__(self, encoder: Mapping[str, Json]) -> None:
        super().__init__(load_tokenizer(encoder), _UNLIMITED)
        self._stored = encoder["tokenizer"]

    def prompt(self, text: str, chat: bool, system: str | None = None) -> list[int]:
        super().prompt(text, chat)  # It refuses a conversation.
        return subwords.backend(self._stored).encode(text).ids

    def answer(self, ids: Sequence[int]) -> str:
        return subwords.backend(self._stored).decode([int(token) for token in ids if token >= 0])

    def files(self) -> Mapping[str, str]:
        return self._stored["files"]


class RecordData:
    """The first record shows which of the jobs it is.

    Args:
        label: The field that holds the tags or, in CoNLL, the number of their column.
        tags: The names of tags that are given as numbers.
    """

    def __init__(
        self,
        path: str,
        tokenizer: str,
        context: Count = 512,
        fields: Mapping[record_files.Field, str] | None = None,
        label: str | int | None = None,
        tags: list[str] | None = None,
        encoding: Annotated[str, AfterValidator(known_encoding)] | None = None,
    ) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._context = context
        self._tags = tags
        self._reading = encoding, fields, label

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.holdout": 0.1, "task.kind": "model_loss"}

    def open(self, request: DataRequest) -> Dataset:
        fingerprint = inputs.fingerprints(request, self._path)
        schema = request.schema or DataSchema(DataSpec({}), fingerprint, self._encoder(request))
        source = self.read(self._path, schema)
        if cut := int(source.stored["is_cut"].sum()):
            notices.say(
                f"{cut:,} record(s) are longer than the {self._context} tokens of data.context. "
                "The rest of those is not read."
            )
        tags = schema.encoder.get("tags", [])
        size = schema.encoder["tokenizer"]["size"]
        spec = DataSpec(example_of(source), len(tags) or None, word_buckets=size, tags=tags)
        schema = request.schema or replace(schema, spec=spec)
        return replace(split(self, source, schema, request), text_codec=self.text_codec(schema))

    def read(self, path: str, schema: DataSchema) -> Records:
        def encode() -> Iterator[Arrays]:
            encoder = dict(schema.encoder)
            if encoder["job"] == EMBEDDINGS:  # Triplets may score a model that trained on pairs.
                encoder["negatives"] = self._negatives(path)
            return self._encode(self.records(path), encoder, is_labelled=True)

        content = inputs.Fingerprint.of(path)
        key = [content, schema.encoder, self._reading, self._tags]
        return _source(cached_arrays("records", key, encode, content.check), schema.encoder, path)

    def inputs(self, data: Any, schema: DataSchema) -> Inputs:
        """A path, or a list of records, of texts or of lists of words."""
        read = FIELDS[schema.encoder["job"]][0]
        if isinstance(data, str | os.PathLike):
            given = list(record_files.read(os.fspath(data), *self._reading))
        else:
            items = [item if isinstance(item, dict) else {read: item} for item in data]
            given = [(f"item {number}", item) for number, item in enumerate(items, 1)]
        placed = list(map(self._renamed, given))
        for _, record in placed:
            if read not in record and isinstance(text := record.get("text"), str):
                record[read] = text
            if read == "words" and isinstance(text := record.get(read), str):
                record[read] = text.split()
        pieces = list(self._encode(iter(placed), schema.encoder, is_labelled=False))
        stored = {name: np.concatenate([each[name] for each in pieces]) for name in pieces[0]}
        if read == "words" and stored["is_cut"].any():
            raise InputError(
                f"{placed[stored['is_cut'].argmax()][0]}: it has over data.context = "
                f"{self._context} tokens, so its last words would get no tags. Split it."
            )
        source = _source(stored, schema.encoder, "")
        names = list(dict.fromkeys(name for _, record in given for name in record))
        parts = (
            ({name: [given[n][1].get(name) for n in rows] for name in names}, source[rows])
            for rows in np.array_split(np.arange(len(given)), -(-len(given) // _PREDICTED_AT_ONCE))
        )
        shown = next((n for ours, n in (self._reading[1] or {}).items() if ours == read), read)
        return Inputs(parts, names, Counter(), [n for n in (shown, "tokens", "text") if n in names])

    def decode(self, y: np.ndarray, schema: DataSchema) -> np.ndarray:
        """A list of tags for each sentence."""
        decoded = np.empty(len(y), object)
        for number, row in enumerate(y):
            decoded[number] = [schema.encoder["tags"][tag] for tag in row if tag >= 0]
        return decoded

    def text_codec(self, schema: DataSchema) -> TextCodec | None:
        return Seq2SeqCodec(schema.encoder) if schema.encoder["job"] == SEQ2SEQ else None

    def transformers_files(self, schema: DataSchema, normalization: Json) -> Mapping[str, str]:
        return schema.encoder["tokenizer"]["files"]

    def records(self, path: str) -> Iterator[Placed]:
        return map(self._renamed, record_files.read(path, *self._reading))

    def _renamed(self, placed: Placed) -> Placed:
        return placed[0], record_files.with_our_names(placed[1], *self._reading[1:])

    def _encoder(self, request: DataRequest) -> dict[str, Json]:
        encoding, fields, label = self._reading
        table = {"path": self._path, "encoding": encoding, "fields": fields, "label": label}
        place, first = next(self.records(self._path), (self._path, {}))
        if not (job := record_files.job_of({k: v for k, v in table.items() if v is not None})):
            raise RecipeError(
                f"data.fields: {place} has {listing(map(repr, first)) or 'nothing'}. It needs "
                "lists of words and tags, a prompt and a completion, or an anchor and a positive. "
                "Name those, as in data.fields.prompt = NAME, and the tags in data.label."
            )
        if unknown := [name for name in (fields or {}).values() if name not in first]:
            raise RecipeError(f"data.fields: {place} has no {listing(map(repr, unknown))}.")
        if job != TAGGING and self._tags:
            raise RecipeError("data.tags: these records have no tags. Remove the key.")
        stored = subwords.read_tokenizer(self._tokenizer, self._context, job)
        special = json.loads(stored["files"]["tokenizer_config.json"])
        definition = json.loads(stored["files"]["tokenizer.json"]) | {"truncation": None}
        encoder: dict[str, Json] = {
            "job": job,
            "tokenizer": stored,
            "definition": json.dumps(definition),
            "special": {name: special.get(name) for name in ("eos_token", "pad_token")},
        }
        if job == EMBEDDINGS:
            encoder["prompt"] = sentences.default_prompt(self._tokenizer)
        return encoder | ({"tags": self._all_tags(request)} if job == TAGGING else {})

    def _negatives(self, path: str) -> list[str]:
        names = {name for _, record in self.records(path) for name in record}
        names -= {name for ours, name in (self._reading[1] or {}).items() if name != ours}
        return sorted(filter(record_files.NEGATIVE.fullmatch, names))

    def _all_tags(self, request: DataRequest) -> list[str]:
        def survey() -> list[str]:
            found = {tag for placed in self.records(self._path) for tag in self._tags_of(placed)}
            return sorted(found, key=lambda tag: (tag != "O", tag[2:], tag))

        content = inputs.Fingerprint.of(self._path)
        tags = self._tags or cached_json("tags", [content, self._reading], survey, content.check)
        if request.inherited and "tags" in request.inherited.encoder:
            return keep_places(request.inherited.encoder["tags"], tags, "tags", request.inherited)
        if set(tags) <= set(request.classes):
            return list(request.classes)
        return in_heads_order(tags, request.classes)

    def _tags_of(self, placed: Placed) -> list[str]:
        tags = record_files.field_of(placed, "tags")
        names = dict(enumerate(self._tags or ()))
        if unnamed := [tag for tag in tags if not isinstance(tag, str) and tag not in names]:
            raise InputError(
                f"{placed[0]}: the tag {unnamed[0]} has no name. List the names in their order, "
                'as in data.tags = ["O", "B-PER", "I-PER"].'
            )
        return [names.get(tag, tag) for tag in tags]

    def _encode(
        self, records: Iterator[Placed], encoder: Mapping[str, Json], is_labelled: bool
    ) -> Iterator[Arrays]:
        tokenizer = subwords.backend(encoder["tokenizer"])
        job = encoder["job"]
        names = list(FIELDS[job][: 2 if is_labelled and job != TAGGING else 1])
        names += encoder.get("negatives", []) if is_labelled else []
        prompt = encoder.get("prompt")
        placed = None
        for placed in records:
            texts = [record_files.field_of(placed, name) for name in names]
            given = [prompt + text for text in texts] if prompt else texts
            found = [tokenizer.encode(text, is_pretokenized=job == TAGGING) for text in given]
            rows = {name: each.ids for name, each in zip(names, found, strict=True)}
            if job != EMBEDDINGS:
                rows = {"input_ids": found[0].ids, "attention_mask": found[0].attention_mask}
                rows |= {"labels": found[1].ids} if found[1:] else {}
            if job == TAGGING:
                rows |= self._aligned(placed, texts[0], found[0].word_ids, encoder, is_labelled)
            yield {
                **{name: np.array(row, np.int32) for name, row in rows.items()},
                **{f"{name}.length": np.array([len(row)]) for name, row in rows.items()},
                "hashes": np.array([hash_messages(" ".join(np.ravel(texts[0])))]),
                "is_cut": np.array([any(each.overflowing for each in found)]),
            }
        if placed is None:
            raise InputError("There are no records to read.")

    def _aligned(
        self, placed: Placed, words: list[str], owners: Any, encoder: Json, is_labelled: bool
    ) -> dict[str, Any]:
        """Where each word `starts`, and its tag, which only that token has among the `labels`."""
        firsts = {word: place for place, word in reversed(list(enumerate(owners)))}
        starts = np.array([firsts.get(word, UNREAD) for word in range(len(words))])
        if not is_labelled:
            return {"starts": starts}
        tags = self._tags_of(placed)
        if len(tags) != len(words):
            raise InputError(f"{placed[0]}: it has {len(words)} words and {len(tags)} tags.")
        known = encoder["tags"]
        for tag in set(tags) - set(known):
            raise InputError(f"{placed[0]}: training has no tag {tag!r}. {suggestion(tag, known)}")
        numbers = np.array([known.index(tag) for tag in tags])
        labels = np.full(len(owners), IGNORED)
        labels[starts[starts >= 0]] = numbers[starts >= 0]
        return {"starts": starts, "tags": numbers, "labels": labels}


def misfits(data: Dataset, inherited: Inherited) -> list[Misfit] | None:
    """None unless both are records."""
    before = inherited.encoder
    now = data.schema.encoder
    if not ("job" in before and "job" in now):
        return None
    if identity(before) != identity(now):
        return [Misfit("it had another data.tokenizer", "input_ids")]
    return class_misfits(*({"classes": each.get("tags", [])} for each in (before, now)))


def meaning(encoder: Mapping[str, Json]) -> Json:
    is_ours = {"job", "definition"} <= encoder.keys()
    return [identity(encoder), encoder.get("tags")] if is_ours else None


def _source(stored: Arrays, encoder: Mapping[str, Json], path: str) -> Records:
    lengths = {name: stored[f"{name}.length"] for name in stored if f"{name}.length" in stored}
    ends = {name: np.append(0, np.cumsum(each)) for name, each in lengths.items()}
    widths = {name: int(each.max()) for name, each in lengths.items()}
    pad = subwords.backend(encoder["tokenizer"]).token_to_id(encoder["special"]["pad_token"] or "")
    return Records(stored, ends, widths, _BLANKS | {"input_ids": pad or 0}, path)
