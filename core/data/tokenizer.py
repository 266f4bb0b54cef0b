"""Text to token ids and back: by characters, by bytes, or with a tokenizer.json."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trainer.config.errors import InputError
from trainer.core.host import notices


class Tokenizer(Protocol):
    """`separator` is the token between documents, which also starts an empty prompt.

    It is the `end_token` too, unless it is only a newline, which must not end generation.
    """

    size: int
    separator: int
    end_token: int | None

    @property
    def definition(self) -> str:
        """The content of a tokenizer.json that gives the same ids."""

    def encode(self, text: str) -> np.ndarray: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Characters:
    """One token for each character of `alphabet`."""

    end_token: int | None = None

    def __init__(self, alphabet: str) -> None:
        self._alphabet, self._points = alphabet, _code_points(alphabet)
        self._order = np.argsort(self._points)
        self.size, self.separator = len(alphabet), max(alphabet.find("\n"), 0)

    @property
    def definition(self) -> str:
        return _definition(self._alphabet, byte_fallback=False)

    def encode(self, text: str) -> np.ndarray:
        points = _code_points(text)
        ids = self._order.take(np.searchsorted(self._points[self._order], points), mode="clip")
        if (unknown := self._points[ids] != points).any():
            raise InputError(
                f"The character {text[unknown.argmax()]!r} is not among the {self.size} that this "
                'model knows. Remove it, or train with tokenizer = "bytes".'
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._alphabet[index] for index in ids)


class Bytes:
    """One token for each byte of UTF-8."""

    size, separator = 256, ord("\n")
    end_token: int | None = None

    @property
    def definition(self) -> str:
        return _definition([f"<0x{byte:02X}>" for byte in range(256)], byte_fallback=True)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="replace"), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Subwords:
    """A Hugging Face tokenizer, from the content of its tokenizer.json."""

    def __init__(self, definition: str) -> None:
        self.definition = definition
        tokenizers = notices.import_extra("tokenizers", "A tokenizer.json")
        try:
            editable = tokenizers.Tokenizer.from_str(definition)
            editable.truncation = editable.padding = None
            self._tokenizer = editable.compile()
        except Exception as error:
            raise InputError(f"data.tokenizer: not a tokenizer.json: {error}") from None
        vocabulary = self._tokenizer.get_vocab()
        self.size = max(vocabulary.values()) + 1
        ends = [vocabulary[end] for end in ("<|endoftext|>", "</s>", "[SEP]") if end in vocabulary]
        self.separator = int([*ends, *self.encode("\n"), 0][0])
        self.end_token: int | None = self.separator

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)


def load_tokenizer(stored: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer that a run stored as its encoder."""
    if "alphabet" in stored:
        return Characters(stored["alphabet"])
    return Subwords(stored["definition"]) if "definition" in stored else Bytes()


def _definition(tokens: Sequence[str], byte_fallback: bool) -> str:
    """A byte-pair tokenizer with no pairs to merge."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": byte_fallback}
    steps = [*([{"type": "ByteFallback"}] if byte_fallback else []), {"type": "Fuse"}]
    decoder = {"type": "Sequence", "decoders": steps}
    return json.dumps({"version": "1.0", "added_tokens": [], "model": model, "decoder": decoder})


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
