"""How a run that began before format 3 reads its chat files. This must never change."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from trainer.config.errors import InputError, listing
from trainer.core.kits.language.data.template import BEGIN, END, Messages, Spans, Template
from trainer.core.kits.language.data.tokenizer import load_tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)


class OldConversations:
    def __init__(self, encoder: Mapping[str, Any]) -> None:
        self._encoder = encoder
        self.tokenizer = load_tokenizer(encoder)

    @cached_property
    def _template(self) -> Template:
        return Template({"template": _PLAIN, **self._encoder})

    def encode(self, record: Any, pairs: bool) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens and the marks of its conversation or, with `pairs`, of its two."""
        keys = list(record) if isinstance(record, dict) else []
        if pairs and {"chosen", "rejected"} <= set(keys):
            return [self._tokens(*self._answered(record, key)) for key in ("chosen", "rejected")]
        if not pairs and "messages" in keys:
            return [self._tokens(*self._turns(_checked(record["messages"], "messages"), 0, record))]
        if not pairs and {"prompt", "completion"} <= set(keys):
            return [self._tokens(*self._answered(record, "completion"))]
        wanted = (
            '"prompt", "chosen" and "rejected"'
            if pairs
            else '"messages", or "prompt" and "completion"'
        )
        advice = (
            ' For preferences, set task.kind = "dpo".' if "chosen" in keys and not pairs else ""
        )
        raise InputError(f"it needs {wanted}. Its keys are: {listing(keys) or 'none'}.{advice}")

    def _answered(self, record: dict[str, Any], key: str) -> tuple[str, Spans]:
        prompt = record.get("prompt")
        answer = record[key]
        if isinstance(answer, list) and len(answer) > 1 and not isinstance(prompt, list):
            return self._turns(
                _checked(answer, key), len(answer) - 1, record
            )  # It has its own prompt.
        if isinstance(prompt, str) and isinstance(answer, str) and not self._encoder["turns"]:
            special = self._encoder.get("special", {})
            start = self.tokenizer.decode(list(self.tokenizer.opening)) + prompt
            text = start + answer.removesuffix(end := special.get("eos_token", "")) + end
            return text, [(len(start), len(text))]
        asked = _checked(prompt, "prompt", "user")
        return self._turns([*asked, *_checked(answer, key, "assistant")], len(asked), record)

    def _turns(self, messages: Messages, first: int, record: dict[str, Any]) -> tuple[str, Spans]:
        if not any(message["role"] == "assistant" for message in messages[first:]):
            raise InputError("the assistant says nothing in it, so there is nothing to learn.")
        return self._answers(messages, first, record.get("tools"))

    def _answers(self, messages: Messages, first: int, tools: Any = None) -> tuple[str, Spans]:
        """The text, and where in it the assistant speaks in the messages from number `first` on."""
        marked = self._template.with_blocks(messages, False, tools)
        text = self._template.render(messages, False, tools)
        turns = [
            i for i, message in enumerate(messages) if i >= first and message["role"] == "assistant"
        ]
        if blocks := list(re.finditer(f"{BEGIN}.*?{END}", marked, re.DOTALL)):
            spans = [(b.start() - 2 * n, b.end() - 2 * n - 2) for n, b in enumerate(blocks)]
            return text, spans[-len(turns) :]
        return text, [self._span(messages, turn, text, tools) for turn in turns]

    def _span(self, messages: Messages, turn: int, text: str, tools: Any) -> tuple[int, int]:
        """From the end of this turn's prompt to the end of a conversation that stops after it."""
        prompt = self._template.render(messages[:turn], True, tools) if turn else ""
        start = _shared(prompt, text)
        if text.startswith(so_far := self._template.render(messages[: turn + 1], False, tools)):
            return start, len(so_far)
        # The template writes the last answer in a way of its own, such as with its reasoning.
        words = str(messages[turn].get("content") or "").rpartition("</think>")[2].strip()
        if not words or (found := text.find(words, start)) < 0:
            raise InputError(
                f"the chat template leaves no way to find the answer in message {turn + 1}."
            )
        end = found + len(words)
        return start, end + _shared(so_far.rpartition(words)[2], text[end:])

    def _tokens(self, text: str, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """A token that straddles the edge of a span is trained on."""
        try:
            text.encode()
        except UnicodeError:
            raise InputError(
                "it holds half of a surrogate pair, which is not a character."
            ) from None
        tokens = self.tokenizer.encode(text)

        def before(place: int) -> tuple[int, bool]:
            own = self.tokenizer.encode(text[:place]) if place < len(text) else tokens
            unlike = np.flatnonzero(own[: len(tokens)] != tokens[: len(own)])
            return (int(unlike[0]), True) if unlike.size else (len(own), False)

        trained = np.zeros(len(tokens), bool)
        for start, end in spans:
            trained[before(start)[0] : sum(before(end))] = True
        return tokens, trained


def _shared(a: str, b: str) -> int:
    """The length of their common beginning."""
    if b.startswith(a):
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))


def _checked(messages: Any, key: str, role: str | None = None) -> Messages:
    if role and isinstance(messages, str):
        return [{"role": role, "content": messages}]
    if not (isinstance(messages, list) and messages):
        raise InputError(f"its {key!r} must be {'text or ' if role else ''}a list of messages.")
    for number, message in enumerate(messages, 1):
        where = f"message {number} of its {key!r}"
        if not isinstance(message, dict) or "role" not in message:
            raise InputError(f'{where} must be an object with "role" and "content".')
        if message["role"] not in _ROLES:
            raise InputError(
                f"{where} has the role {message['role']!r:.40}, not one of {listing(_ROLES)}."
            )
        if not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise InputError(f'{where} needs text as its "content".')
    return messages
