"""What data made of text offers, so that a model which was trained on it can be sampled from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trainer.config.errors import InputError

Prompt = str | list[dict[str, object]]  # Text, or the messages of a conversation.


@dataclass(frozen=True)
class SamplingParams:
    tokens: int = 200
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0


class Tokenizer(Protocol):
    """Its ids run from 0 to `size - 1`. The `end_token` ends a text, if it has one."""

    size: int
    end_token: int | None

    def encode(self, text: str) -> np.ndarray | Sequence[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class TextCodec:
    """A tokenizer, and the length of the rows that the model trains on.

    A subclass may add a chat template, and the files that `export` writes beside the model.
    """

    is_chat = False

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer = tokenizer
        self.context = context

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @property
    def end_tokens(self) -> list[int]:
        """Those at which generation stops."""
        return [] if self.tokenizer.end_token is None else [self.tokenizer.end_token]

    @property
    def size(self) -> int:
        return self.tokenizer.size

    @property
    def end_token(self) -> int | None:
        return self.tokenizer.end_token

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(token) for token in ids if token >= 0])

    def answer(self, ids: Sequence[int]) -> str:
        """What the model has written, without its end token."""
        return self.decode([token for token in ids if token not in self.end_tokens])

    def ask(self, prompt: Prompt, chat: bool) -> list[int]:
        """As `prompt` does, for text or for a whole conversation."""
        if not isinstance(prompt, str):
            raise InputError("it is a conversation, and this run's data has no chat template.")
        return self.prompt(prompt, chat)

    def before_reply(self, prompt: Prompt) -> str:
        """The text of a conversation up to the first word of the assistant's reply."""
        return self.decode(self.ask(prompt, True))

    def encode(self, text: str) -> list[int]:
        return [int(token) for token in self.tokenizer.encode(text)]

    def prompt(self, text: str, chat: bool, system: str | None = None) -> list[int]:
        """The tokens after which the model writes, of which there is at least one."""
        if chat:
            raise InputError("--chat: this run's data has no chat template.")
        return self.encode(text) or [self.tokenizer.end_token or 0]

    def files(self) -> Mapping[str, str]:
        """The content of tokenizer.json and its like, by name."""
        return {}
