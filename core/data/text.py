"""`text` data: tokenized once into the cache, and read as windows of tokens."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import AfterValidator

from trainer.config.errors import InputError, RecipeError, listing
from trainer.config.schema import Count
from trainer.core.data import inputs
from trainer.core.data.arrays import array_inputs
from trainer.core.data.cache import cached_arrays, cached_json
from trainer.core.data.codec import StoredCodec
from trainer.core.data.declared import read_tokenizer
from trainer.core.data.inheriting import keep_places, misfit
from trainer.core.data.inputs import Fingerprint
from trainer.core.data.tokenizer import identity, load_tokenizer
from trainer.core.host import notices
from trainer.core.protocols.data import (
    Arrays,
    DataRequest,
    DataSchema,
    Dataset,
    Inherited,
    Inputs,
    Source,
)
from trainer.core.protocols.spec import DataSpec

_PIECE = 2**20
# Subword tokenizers start a new token at a lone space, so cutting there changes no token.
_LAST_LONE_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)


@dataclass(frozen=True)
class Windows:
    """Windows of `context` tokens `x`, one every `stride`, with the tokens `y` that follow them.

    With `whole`, the last window may run past the end, and `weight` is 0 where it does.
    """

    tokens: np.ndarray
    context: int
    stride: int
    whole: bool = False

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


class TextData:
    """Text files, or JSON Lines with a document in each line's `field`."""

    def __init__(
        self,
        path: str,
        tokenizer: str = "characters",
        context: Count = 256,
        field: str = "text",
        encoding: Annotated[str | None, AfterValidator(inputs.known_encoding)] = None,
        end_token: str | None = None,
    ) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._context = context
        self._field = field
        self._encoding = encoding
        self._end_token = end_token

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
        if request.split != "order":
            raise RecipeError('data.split: text holds out its last part, so this must be "order".')
        fingerprint = inputs.fingerprints(request, self._path)
        paths = [path for path in (self._path, request.eval_path) if path]
        schema = request.schema or self._fit(paths, fingerprint, request.inherited)
        tokens = self._tokens(self._path, schema)
        context = self._context
        kept = int(len(tokens) * (1 - request.holdout))
        if kept <= context or 0 < len(tokens) - kept < 2:
            raise RecipeError(
                f"data.context: {self._path} has {kept:,} tokens to train on and "
                f"{len(tokens) - kept:,} to hold out, too few for windows of {context}."
            )
        heldout: Source | None = None
        if request.eval_path:
            heldout = self.read(request.eval_path, schema)
        elif kept < len(tokens):
            heldout = Windows(tokens[kept:], context, context, whole=True)
        for content in fingerprint.values():
            content.check()
        train = Windows(tokens[:kept], context, stride=1 if request.shuffle else context)
        return Dataset(
            train, heldout, schema, epoch=(kept - 1) // context, text_codec=StoredCodec(schema)
        )

    def read(self, path: str, schema: DataSchema) -> Source:
        return Windows(self._tokens(path, schema), self._context, self._context, whole=True)

    def _fit(
        self, patterns: list[str], fingerprint: dict[str, Fingerprint], inherited: Inherited | None
    ) -> DataSchema:
        encoder: dict[str, Any] = {}
        if self._tokenizer == "characters":
            key = [fingerprint, self._field, self._encoding]
            paths = [path for pattern in patterns for path in inputs.expand(pattern)]

            def check() -> None:
                for content in fingerprint.values():
                    content.check()

            encoder["alphabet"] = cached_json("alphabet", key, lambda: self._alphabet(paths), check)
        elif self._tokenizer != "bytes":
            encoder = read_tokenizer(self._tokenizer, self._end_token)
        if inherited and "alphabet" in encoder and "alphabet" in inherited.encoder:
            before = list(inherited.encoder["alphabet"])
            now = list(encoder["alphabet"])
            encoder["alphabet"] = "".join(keep_places(before, now, "characters"))
        elif inherited and identity(encoder) != identity(inherited.encoder):
            misfit(inherited, "it had another data.tokenizer")
        window = jax.ShapeDtypeStruct((self._context,), np.int32)
        spec = DataSpec({"x": window, "y": window}, load_tokenizer(encoder).size)
        return DataSchema(spec, fingerprint, encoder)

    def _alphabet(self, paths: list[Path]) -> str:
        characters: set[str] = set()
        for piece in self._pieces(paths, "Reading"):
            characters.update("\n" if piece is None else piece)
        if not characters:
            raise InputError(f"{paths[0]} holds no text.")
        return "".join(sorted(characters))

    def _tokens(self, path: str, schema: DataSchema) -> np.ndarray:
        content = Fingerprint.of(path)
        paths = inputs.expand(path)

        def encode() -> Iterator[Arrays]:
            tokenizer = load_tokenizer(schema.encoder)
            dtype = np.uint16 if tokenizer.size <= 2**16 else np.uint32
            yield {"tokens": np.zeros(0, dtype)}
            for piece in self._pieces(paths, "Tokenizing"):
                ids = [tokenizer.separator] if piece is None else tokenizer.encode(piece)
                yield {"tokens": np.asarray(ids, dtype)}

        key = [content, schema.encoder, self._field, self._encoding]
        tokens = cached_arrays(
            "text", [key, [_is_json_lines(p) for p in paths]], encode, content.check
        )["tokens"]
        if len(tokens) < 2:
            raise InputError(f"{path} holds fewer than two tokens, so there is nothing to predict.")
        return tokens

    def _pieces(self, paths: list[Path], verb: str) -> Iterator[str | None]:
        """The text in pieces of bounded size, with None between documents."""
        for number, path in enumerate(paths):
            with (
                inputs.open_text(path, self._encoding) as (text, raw),
                notices.progress(f"{verb} {path.name}", path.stat().st_size) as done,
            ):
                if number:
                    yield None
                for piece in self._documents(text, path) if _is_json_lines(path) else _cut(text):
                    yield piece
                    done(raw.tell())

    def _documents(self, text: Any, path: Path) -> Iterator[str | None]:
        for index, (number, record) in enumerate(inputs.json_lines(text, path)):
            if not isinstance(record, dict) or not isinstance(record.get(self._field), str):
                keys = listing(record) if isinstance(record, dict) else "none"
                raise InputError(
                    f"{path}, line {number}: no text under {self._field!r}. Its keys are: {keys}. "
                    'Name the right one with data.field or, for conversations, use kind = "chat".'
                )
            if index:
                yield None
            yield record[self._field]


def _is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def _cut(text: Any) -> Iterator[str]:
    rest = ""
    while more := text.read(_PIECE):
        rest += more
        space = _LAST_LONE_SPACE.match(rest)
        end = space.end() if space else len(rest)
        yield rest[:end]
        rest = rest[end:]
    yield rest
