"""Text to token ids and back: by characters, by bytes, or with a tokenizer.json."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from trainer.config.errors import InputError
from trainer.core.engine.host import notices
from trainer.core.engine.protocols.text import Tokenizer

USUAL_ENDS = ["<|endoftext|>", "</s>", "[SEP]"]
# In characters. `tokenizers` takes about 200 bytes for each one that it is given at once.
_WINDOW = 2**17
_OVERLAP = 2**12
_PROBED_TOKENS = 4096


class StoredTokenizer(Tokenizer, Protocol):
    """`separator` is the token between documents, which also starts an empty prompt.

    It is the `end_token` too, unless it is only a newline, which must not end generation.
    """

    opening: Sequence[int]  # What the tokenizer itself puts before a text.
    separator: int

    @property
    def vocabulary(self) -> Mapping[str, int]: ...

    @property
    def added(self) -> Collection[int]:
        """The tokens that are never split or merged, such as a turn's end."""

    @property
    def special(self) -> Collection[int]:
        """Those of the `added` ones that stand for no text."""

    @property
    def definition(self) -> str:
        """The content of a tokenizer.json that gives the same ids."""

    def encode(self, text: str) -> np.ndarray: ...


class Characters:
    """One token for each character of `alphabet`."""

    end_token: int | None = None
    opening: Sequence[int] = ()
    added: Collection[int] = ()
    special: Collection[int] = ()

    def __init__(self, alphabet: str) -> None:
        self._alphabet = alphabet
        self._points = _code_points(alphabet)
        self._order = np.argsort(self._points)
        self.size = len(alphabet)
        self.vocabulary = {character: index for index, character in enumerate(alphabet)}
        self.separator = max(alphabet.find("\n"), 0)

    @property
    def definition(self) -> str:
        return _definition(self.vocabulary, byte_fallback=False)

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

    size = 256
    separator = ord("\n")
    opening: Sequence[int] = ()
    added: Collection[int] = ()
    special: Collection[int] = ()
    end_token: int | None = None

    @property
    def vocabulary(self) -> Mapping[str, int]:
        return {f"<0x{byte:02X}>": byte for byte in range(256)}

    @property
    def definition(self) -> str:
        return _definition(self.vocabulary, byte_fallback=True)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="replace"), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Subwords:
    """A Hugging Face tokenizer, from the content of its tokenizer.json."""

    def __init__(self, definition: str, special: Mapping[str, str] | None = None) -> None:
        """Without `special` tokens, the end token goes by its spelling."""
        self.definition = definition
        tokenizers = notices.import_extra("tokenizers", "A tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
            if hasattr(self._tokenizer, "compile"):  # From tokenizers 1.0 on.
                self._tokenizer.truncation = self._tokenizer.padding = None
                self._tokenizer = self._tokenizer.compile()
            else:
                self._tokenizer.no_truncation()
                self._tokenizer.no_padding()
        except Exception as error:
            raise InputError(f"data.tokenizer: not a tokenizer.json: {error}") from None
        self.vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.size = max(self.vocabulary.values()) + 1
        ends = USUAL_ENDS if special is None else [special.get("eos_token", "")]
        self.end_token = next(
            (self.vocabulary[end] for end in ends if end in self.vocabulary), None
        )
        self.separator = (
            int([*self.encode("\n"), 0][0]) if self.end_token is None else self.end_token
        )
        begin = self.vocabulary.get((special or {}).get("bos_token", ""))
        self.opening: Sequence[int] = [
            each for each in self._tokenizer.encode("").ids[:1] if each == begin
        ]

    @property
    def added(self) -> Collection[int]:
        return {token["id"] for token in json.loads(self.definition).get("added_tokens") or ()}

    @cached_property
    def special(self) -> Collection[int]:
        return {
            token
            for token in self.added
            if not self._tokenizer.decode([token], skip_special_tokens=True)
        }

    def encode(self, text: str) -> np.ndarray:
        if len(text) <= 4 * _WINDOW:
            return self._encode(text)
        return np.concatenate(list(encode_pieces(self._encode, [text])))

    def _encode(self, text: str) -> np.ndarray:
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)


def encode_pieces(
    encode: Callable[[str], np.ndarray], pieces: Iterable[str]
) -> Iterator[np.ndarray]:
    """The ids of `encode("".join(pieces))`, from windows of bounded size.

    A cut changes the tokens near it, and some text has no space to cut at. So each window begins
    with the end of the one before, and they are joined where both give the same tokens.
    """
    text = ""
    given = 0  # The ids of `text` that have been yielded already.
    enough = _WINDOW
    for piece in pieces:
        for start in range(0, len(piece), _WINDOW):
            text += piece[start : start + _WINDOW]
            if len(text) < enough:
                continue
            ids = encode(text)
            if joint := _joint(encode, text, ids[given:]):
                text, length, held_back = joint
                yield ids[given:-held_back]
                given = length - held_back
            enough = max(2 * len(text), _WINDOW)
    yield encode(text)[given:]


def _joint(
    encode: Callable[[str], np.ndarray], text: str, ids: np.ndarray
) -> tuple[str, int, int] | None:
    """An end of the text whose own ids end as `ids` do, their number, and half the number alike."""
    for shift in range(64):  # In a long number or a run of one letter, the start decides them all.
        overlap = text[-_OVERLAP - shift :]
        own = encode(overlap)
        alike = len(own) // 2
        if alike >= 8 and np.array_equal(own[-alike:], ids[-alike:]):
            return overlap, len(own), alike // 2
    return None


def load_tokenizer(stored: Mapping[str, Any]) -> StoredTokenizer:
    """The tokenizer that a run stored as its encoder."""
    if "alphabet" in stored:
        return Characters(stored["alphabet"])
    if "definition" not in stored:
        return Bytes()
    definition = stored["definition"]
    if stored.get("amendments"):
        definition = json.dumps(json.loads(definition) | stored["amendments"])
    return Subwords(definition, stored.get("special"))


def _definition(vocabulary: Mapping[str, int], byte_fallback: bool) -> str:
    """A byte-pair tokenizer with no pairs to merge."""
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": byte_fallback}
    steps = [*([{"type": "ByteFallback"}] if byte_fallback else []), {"type": "Fuse"}]
    decoder = {"type": "Sequence", "decoders": steps}
    return json.dumps({"version": "1.0", "added_tokens": [], "model": model, "decoder": decoder})


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)


def identity(stored: Mapping[str, Any]) -> list[Any]:
    """What decides the meaning of a stored encoder's ids, however its tokenizer was written down.

    That is the vocabulary, the ids of a text that is made of it, and a table's own encoder.
    """
    tokenizer = load_tokenizer(stored)
    some = range(0, tokenizer.size, tokenizer.size // _PROBED_TOKENS + 1)
    text = tokenizer.decode([token for token in some if "\ufffd" not in tokenizer.decode([token])])
    return [tokenizer.vocabulary, tokenizer.encode(text).tolist(), stored.get("encoder")]
