"""`text` data: tokenized once into the cache, and read as windows of tokens."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError, listing
from trainer.config.schema import Count
from trainer.core.engine.data import inputs, records
from trainer.core.engine.data.arrays import array_inputs
from trainer.core.engine.data.cache import cached_arrays, cached_json
from trainer.core.engine.data.inheriting import keep_places
from trainer.core.engine.data.inputs import Fingerprint, known_encoding
from trainer.core.engine.host import files, notices
from trainer.core.engine.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inherited,
    Inputs,
    Source,
)
from trainer.core.engine.protocols.spec import DataSpec, Json
from trainer.core.kits.language.data.codec import StoredCodec
from trainer.core.kits.language.data.declared import read_tokenizer
from trainer.core.kits.language.data.documents import (
    between_groups,
    documents_of,
    joined,
    order_for_split,
)
from trainer.core.kits.language.data.misfits import check_same_tokenizer
from trainer.core.kits.language.data.passages import cached_passages
from trainer.core.kits.language.data.tokenizer import encode_pieces, load_tokenizer
from trainer.core.kits.language.data.windows import Windows, split_tokens

_PIECE = 2**20
_LAST_LONE_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


class TextData:
    """Text files, or records with a document in each one's `field`."""

    def __init__(
        self,
        path: str,
        tokenizer: str = "characters",
        context: Count = 256,
        field: str = "text",
        encoding: Annotated[str | None, AfterValidator(known_encoding)] = None,
        end_token: str | None = None,
        plain: bool | None = None,
        skip_missing: bool | None = None,
    ) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._context = context
        self._field = field
        self._encoding = encoding
        self._end_token = end_token
        self._plain = plain
        self._skip_missing = skip_missing

    @staticmethod
    def recipe_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {"data.holdout": 0.1, "data.split": "order", "task.kind": "language"}

    def text_codec(self, schema: DataSchema) -> StoredCodec:
        return StoredCodec(schema)

    def inputs(self, data: Any, schema: DataSchema) -> Inputs:
        if isinstance(data, str | Path):
            raise InputError(
                "This is a language model. Use `trainer sample`, or `trainer eval --data`."
            )
        return array_inputs(data, schema)

    def open(self, request: DataRequest) -> Dataset:
        fingerprint = inputs.fingerprints(request, self._path)
        paths = [path for path in (self._path, request.eval_path) if path]
        schema = request.schema or self._fit(paths, fingerprint, request.inherited)
        stored, key = self._tokens(self._path, schema)
        kept = int(len(stored["tokens"]) * (1 - request.holdout))
        if request.ancestors and request.holdout:
            passages = self._windows(stored, key, schema).passages()
            order = order_for_split(stored, passages, request.ancestors)
            if (np.diff(order) < 0).any():
                key = [key, files.sha256_text(order.tobytes().hex())]
                reorder = partial(_joined, documents_of(stored, order), schema)
                stored = cached_arrays("text", key, reorder, fingerprint["data.path"].check)
            kept = between_groups(stored, kept)
        describe = partial(self._describe, stored["tokens"], schema)
        text = replace(self._windows(stored, key, schema), describe=describe)
        data = split_tokens(self._path, text, kept, request, schema)
        heldout = self.read(request.eval_path, schema) if request.eval_path else data.heldout
        for content in fingerprint.values():
            content.check()
        return replace(data, heldout=heldout, text_codec=StoredCodec(schema))

    def read(self, path: str, schema: DataSchema) -> Source:
        return self._windows(*self._tokens(path, schema), schema)

    def _windows(self, stored: Arrays, key: Json, schema: DataSchema) -> Windows:
        newlines = partial(_newlines, schema)  # It loads the tokenizer.
        passages = cached_passages(key, stored["tokens"], stored["breaks"], newlines=newlines)
        return Windows(stored["tokens"], self._context, self._context, passages, whole=True)

    def _describe(self, tokens: np.ndarray, schema: DataSchema, place: int) -> dict[str, str]:
        tokenizer = load_tokenizer(schema.encoder)
        where = f"token {place:,}"
        first, *others = inputs.expand(self._path)
        if not (others or self._container(first)):
            starts = range(0, place, _PIECE)
            pieces = (tokens[start : min(start + _PIECE, place)] for start in starts)
            counts = sum(
                (np.bincount(p, minlength=tokenizer.size) for p in pieces), np.zeros(1, int)
            )
            breaks = (
                tokenizer.decode([t]).count("\n") * counts[t]
                for t in np.flatnonzero(counts).tolist()
            )
            where = f"line {1 + sum(breaks)}"
        text = tokenizer.decode(tokens[place : place + self._context + 1].tolist())
        return {"source": f"{self._path}, {where}", "text": text}

    def _fit(
        self, patterns: list[str], fingerprint: dict[str, Fingerprint], inherited: Inherited | None
    ) -> DataSchema:
        encoder: dict[str, Any] = {}
        if self._tokenizer == "characters":
            paths = [path for pattern in patterns for path in inputs.expand(pattern)]
            key = [fingerprint, self._reading(paths)]

            def check() -> None:
                for content in fingerprint.values():
                    content.check()

            encoder["alphabet"] = cached_json("alphabet", key, lambda: self._alphabet(paths), check)
        elif self._tokenizer != "bytes":
            encoder = read_tokenizer(self._tokenizer, self._end_token, inherited)
        if inherited and "alphabet" in encoder and "alphabet" in inherited.encoder:
            before = list(inherited.encoder["alphabet"])
            now = list(encoder["alphabet"])
            encoder["alphabet"] = "".join(keep_places(before, now, "characters", inherited))
        elif inherited:
            check_same_tokenizer(encoder, inherited)
        window = jax.ShapeDtypeStruct((self._context,), np.int32)
        spec = DataSpec({"x": window, "y": window}, load_tokenizer(encoder).size)
        return DataSchema(spec, fingerprint, encoder)

    def _alphabet(self, paths: list[Path]) -> str:
        characters: set[str] = set()
        for number, document in enumerate(self._documents(paths, "Reading")):
            if number:
                characters.add("\n")
            for piece in document:
                characters.update(piece)
        if not characters:
            raise InputError(f"{paths[0]} holds no text.")
        return "".join(sorted(characters))

    def _tokens(self, path: str, schema: DataSchema) -> tuple[Arrays, Json]:
        """The documents as `documents.joined` gives them, and their key in the cache."""
        content = Fingerprint.of(path)
        paths = inputs.expand(path)

        def encode() -> Iterator[Arrays]:
            tokenizer = load_tokenizer(schema.encoder)
            documents = self._documents(paths, "Tokenizing")
            encoded = (encode_pieces(tokenizer.encode, pieces) for pieces in documents)
            yield from _joined(encoded, schema)

        key = [content, schema.encoder, self._reading(paths)]
        stored = cached_arrays("text", key, encode, content.check)
        if len(stored["tokens"]) < 2:
            raise InputError(f"{path} holds fewer than two tokens, so there is nothing to predict.")
        return stored, key

    def _reading(self, paths: list[Path]) -> list[Any]:
        """What decides the text of these files, besides their content."""
        endings = [path.suffixes for path in paths]
        return [self._field, self._encoding, self._plain, self._skip_missing, endings]

    def _documents(self, paths: list[Path], verb: str) -> Iterator[Iterable[str]]:
        """Each record's text, or the pieces of a plain file."""
        for path in paths:
            if container := self._container(path):
                found = records.read_records(path, container, self._encoding, verb)
                yield from ([text] for text in self._texts(found))
            else:
                yield self._pieces(path, verb)

    def _pieces(self, path: Path, verb: str) -> Iterator[str]:
        with (
            inputs.open_text(path, self._encoding) as (text, raw),
            notices.progress(f"{verb} {path.name}", path.stat().st_size) as done,
        ):
            for piece in _cut(text):
                yield piece
                done(raw.tell())

    def _container(self, path: Path) -> str | None:
        return None if self._plain else records.container_of(path, self._encoding, [self._field])

    def _texts(self, found: Iterable[tuple[str, Any]]) -> Iterator[str]:
        """A record with no text is refused if it has a field in which that could be instead."""
        beside_text: set[str] = set()
        count = 0
        skipped = []
        for place, record in found:
            fields = record if isinstance(record, dict) else {self._field: record}
            names = {name for name, value in fields.items() if value is not None}
            text = fields.get(self._field)
            if isinstance(text, str):
                beside_text |= names
                count += 1
                yield text
            elif text is None and (
                self._skip_missing or count or not names or self._field in fields
            ):
                skipped.append((place, names))
            else:
                raise self._no_text(place, names)
        for place, names in skipped:
            if not count or not (self._skip_missing or names <= beside_text):
                raise self._no_text(place, names)
        if skipped:
            notices.warn(
                f"Left out {len(skipped):,} record(s) with no {self._field!r}, first at "
                f"{skipped[0][0]}."
            )

    def _no_text(self, place: str, names: set[str]) -> InputError:
        return InputError(
            f"{place}: no text under {self._field!r}. Its keys are: "
            f"{listing(sorted(names)) or 'none'}. Name the right one with data.field, leave such "
            "records out with data.skip_missing = true, or train on the file as it stands with "
            'data.plain = true. For conversations, use kind = "chat".'
        )


def _newlines(schema: DataSchema) -> list[int]:
    """The tokens that end a line or a paragraph."""
    if "\n" not in schema.encoder.get("alphabet", "\n"):
        return []
    tokenizer = load_tokenizer(schema.encoder)
    return sorted({int(token) for end in ("\n", "\n\n") for token in tokenizer.encode(end)[-1:]})


def _joined(documents: Iterable[Iterable[np.ndarray]], schema: DataSchema) -> Iterator[Arrays]:
    tokenizer = load_tokenizer(schema.encoder)
    opening = list(tokenizer.opening) if schema.encoder.get("has_opening", True) else []
    between = list(dict.fromkeys([tokenizer.separator, *opening]))
    return joined(documents, opening, between, np.uint16 if tokenizer.size <= 2**16 else np.uint32)


def _cut(text: Any) -> Iterator[str]:
    rest = ""
    while more := text.read(_PIECE):
        rest += more
        space = _LAST_LONE_SPACE.match(rest)
        end = space.end() if space else len(rest)
        yield rest[:end]
        rest = rest[end:]
    yield rest
