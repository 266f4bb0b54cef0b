"""`text` data: tokenized once into the cache, and read as windows of tokens."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError, RecipeError, listing
from trainer.config.schema import Count
from trainer.core.data import inputs, records
from trainer.core.data.arrays import array_inputs
from trainer.core.data.cache import cached_arrays, cached_json
from trainer.core.data.codec import StoredCodec
from trainer.core.data.declared import read_tokenizer
from trainer.core.data.inheriting import check_same_tokenizer, keep_places
from trainer.core.data.inputs import Fingerprint
from trainer.core.data.tokenizer import encode_pieces, load_tokenizer
from trainer.core.host import notices
from trainer.core.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inherited,
    Inputs,
    Origin,
    Source,
)
from trainer.core.protocols.spec import DataSpec

_PIECE = 2**20
_LAST_LONE_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Windows:
    """Windows of `context` tokens `x`, one every `stride`, with the tokens `y` that follow them.

    With `whole`, the last window may run past the end, and `weight` is 0 where it does.
    """

    tokens: Any
    context: int
    stride: int
    whole: bool = False
    describe: Callable[[int], dict[str, str]] | None = None
    start: int = 0

    def origins(self, indices: np.ndarray) -> list[list[Origin]]:
        """A window is known by its first token's place in the whole text."""
        describe = self.describe or (lambda place: {"source": f"token {place:,}"})
        places = (self.start + indices * self.stride).tolist()
        return [[Origin(place, partial(describe, place))] for place in places]

    def __len__(self) -> int:
        starts = len(self.tokens) - (1 if self.whole else self.context)
        return -(-starts // self.stride)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        places = indices[..., None] * self.stride + np.arange(self.context + 1)
        window = self.tokens.take(places, mode="clip").astype(np.int32)
        arrays = {"x": window[..., :-1], "y": window[..., 1:]}
        if self.whole:
            arrays["weight"] = (places[..., 1:] < len(self.tokens)).astype(np.float32)
        return arrays


def split_tokens(
    path: str,
    tokens: Any,
    context: int,
    request: DataRequest,
    schema: DataSchema,
    describe: Callable[[int], dict[str, str]],
) -> Dataset:
    """Windows to train on, and those of the last part, which is held out."""
    if request.split != "order":
        raise RecipeError('data.split: text holds out its last part, so this must be "order".')
    kept = int(len(tokens) * (1 - request.holdout))
    if kept <= context or 0 < len(tokens) - kept < 2:
        raise RecipeError(
            f"data.context: {path} has {kept:,} tokens to train on and "
            f"{len(tokens) - kept:,} to hold out, too few for windows of {context}."
        )
    train = Windows(tokens[:kept], context, 1 if request.shuffle else context, False, describe)
    heldout = Windows(tokens[kept:], context, context, True, describe, kept)
    return Dataset(train, heldout if kept < len(tokens) else None, schema, (kept - 1) // context)


class TextData:
    """Text files, or records with a document in each one's `field`."""

    def __init__(
        self,
        path: str,
        tokenizer: str = "characters",
        context: Count = 256,
        field: str = "text",
        encoding: Annotated[str | None, AfterValidator(inputs.known_encoding)] = None,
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
        tokens = self._tokens(self._path, schema)
        describe = partial(self._describe, tokens, schema)
        data = split_tokens(self._path, tokens, self._context, request, schema, describe)
        heldout = self.read(request.eval_path, schema) if request.eval_path else data.heldout
        for content in fingerprint.values():
            content.check()
        return replace(data, heldout=heldout, text_codec=StoredCodec(schema))

    def read(self, path: str, schema: DataSchema) -> Source:
        return Windows(self._tokens(path, schema), self._context, self._context, whole=True)

    def _describe(self, tokens: np.ndarray, schema: DataSchema, place: int) -> dict[str, str]:
        tokenizer = load_tokenizer(schema.encoder)
        where = f"token {place:,}"
        first, *others = inputs.expand(self._path)
        if not (others or self._container(first, records.WHOLE in schema.encoder)):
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
        return DataSchema(spec, fingerprint, encoder | {records.WHOLE: True})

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

    def _tokens(self, path: str, schema: DataSchema) -> np.ndarray:
        content = Fingerprint.of(path)
        paths = inputs.expand(path)
        is_whole = records.WHOLE in schema.encoder
        is_old = schema.version < 3 and content in schema.fingerprint.values()

        def encode() -> Iterator[Arrays]:
            tokenizer = load_tokenizer(schema.encoder)
            dtype = np.uint16 if tokenizer.size <= 2**16 else np.uint32
            opening = [] if schema.version < 3 else list(tokenizer.opening)
            between = list(dict.fromkeys([tokenizer.separator, *opening]))
            yield {"tokens": np.array(opening, dtype)}
            for number, pieces in enumerate(self._documents(paths, "Tokenizing", is_whole, is_old)):
                if number:
                    yield {"tokens": np.array(between, dtype)}
                if is_whole:
                    encoded = encode_pieces(tokenizer.encode, pieces)
                else:
                    encoded = map(tokenizer.encode, pieces)
                for ids in encoded:
                    yield {"tokens": ids.astype(dtype)}

        key = [content, schema.encoder, schema.version, is_old, self._reading(paths)]
        tokens = cached_arrays("text", key, encode, content.check)["tokens"]
        if len(tokens) < 2:
            raise InputError(f"{path} holds fewer than two tokens, so there is nothing to predict.")
        return tokens

    def _reading(self, paths: list[Path]) -> list[Any]:
        """What decides the text of these files, besides their content."""
        endings = [path.suffixes for path in paths]
        return [self._field, self._encoding, self._plain, self._skip_missing, endings]

    def _documents(
        self, paths: list[Path], verb: str, is_whole: bool = True, is_old: bool = False
    ) -> Iterator[Iterable[str]]:
        """Each record's text, or the pieces of a plain file."""
        for path in paths:
            if is_old:
                container = "json" if _was_json_lines(path) else None
            else:
                container = self._container(path, is_whole)
            if container:
                found = records.read_records(path, container, self._encoding, verb)
                yield from ([text] for text in self._texts(found, is_whole))
            else:
                yield self._pieces(path, verb, is_old)

    def _pieces(self, path: Path, verb: str, is_old: bool) -> Iterator[str]:
        with (
            inputs.open_text(path, self._encoding, zstd=not is_old) as (text, raw),
            notices.progress(f"{verb} {path.name}", path.stat().st_size) as done,
        ):
            for piece in _cut(text):
                yield piece
                done(raw.tell())

    def _container(self, path: Path, is_whole: bool) -> str | None:
        container = records.container_of(path, self._encoding, [self._field])
        if self._plain or (container == "csv" and not is_whole):
            return None
        if container == "json" and not (is_whole or records.is_named_as_json(path)):
            first = records.first_record(path, self._encoding) or {}
            return container if self._field in first else None
        return container

    def _texts(self, found: Iterable[tuple[str, Any]], is_whole: bool) -> Iterator[str]:
        """A record with no text is refused if it has a field in which that could be instead."""
        may_skip = self._skip_missing or not is_whole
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
            elif text is None and (may_skip or count or not names or self._field in fields):
                skipped.append((place, names))
            else:
                raise self._no_text(place, names)
        for place, names in skipped:
            if not count or not (may_skip or names <= beside_text):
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


def _was_json_lines(path: Path) -> bool:
    """Before format 3, the name alone decided."""
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def _cut(text: Any) -> Iterator[str]:
    """The places matter only to a run without `records.WHOLE`, which encodes each piece alone."""
    rest = ""
    while more := text.read(_PIECE):
        rest += more
        space = _LAST_LONE_SPACE.match(rest)
        end = space.end() if space else len(rest)
        yield rest[:end]
        rest = rest[end:]
    yield rest
