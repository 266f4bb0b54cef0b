"""The forms in which conversations are published, each read into OpenAI's list of messages."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainer.config.errors import InputError, listing

Message = dict[str, Any]

# The names that published files give to each part of a record.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPT = ("prompt", "instruction", "question", "query")
_INPUT = ("input", "context")
_ANSWER = ("completion", "output", "response", "answer")
_SYSTEM = ("system", "system_prompt", "system_message")
_CHOSEN = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_TOOLS = ("tools", "functions")
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "observation", "function_response", "ipython"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass
class Conversation:
    """Messages whose content is text, and which of them the model is to learn.

    Attributes:
        is_plain: Whether it was given as a prompt and an answer, which need no template.
    """

    messages: list[Message]
    trained: list[bool]
    tools: list[Any] | None
    is_plain: bool


@dataclass
class Reading:
    """One record, from which each part is taken as it is used.

    Attributes:
        lost: What the record holds for the model, but no conversation can.
    """

    fields: dict[str, Any]
    lost: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, record: Any) -> "Reading":
        fields = _present(record) if isinstance(record, dict) else {}
        if isinstance(fields.get("input"), dict):  # As in OpenAI's files of preferences.
            fields |= _present(fields.pop("input"))
        return cls(fields)

    @property
    def has_pair(self) -> bool:
        return self._has(_CHOSEN) and self._has(_REJECTED)

    @property
    def has_conversation(self) -> bool:
        return self._has(_MESSAGES) or (self._has(_PROMPT) and self._has(_ANSWER))

    def conversations(self, pairs: bool) -> list[Conversation]:
        """Its one conversation or, with `pairs`, the chosen and the rejected one."""
        if not (self.has_pair if pairs else self.has_conversation):
            raise InputError(self._what_is_needed(pairs))
        system = self._take(_SYSTEM)
        tools = _parsed(self._take(_TOOLS), "its tools") or None
        tools = [tools] if isinstance(tools, dict) else tools
        found = []
        for messages, first, is_plain in self._pair() if pairs else [self._single()]:
            count = len(messages)
            messages = _with_system(messages, system)
            first += len(messages) - count
            trained = [
                index >= first and message["role"] == "assistant" and _counts(message)
                for index, message in enumerate(messages)
            ]
            if not any(message["role"] == "assistant" for message in messages[first:]):
                raise InputError("the assistant says nothing in it, so there is nothing to learn.")
            found.append(Conversation(messages, trained, tools, is_plain))
        return found

    def question(self) -> str | list[Message]:
        """What is asked: text if it is no more than that, and otherwise messages."""
        if not (self._has(_MESSAGES) or self._has(_PROMPT)):
            raise InputError(
                f'it has no "prompt" or "messages", but {listing(self.fields) or "nothing"}.'
            )
        is_plain = not self._has(_MESSAGES) and self._is_text(_PROMPT)
        messages = self._messages(_MESSAGES) if self._has(_MESSAGES) else self._prompt()
        messages = _with_system(messages, self._take(_SYSTEM))
        if is_plain and len(messages) == 1:
            return messages[0]["content"]
        return messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages

    def _single(self) -> tuple[list[Message], int, bool]:
        if self._has(_MESSAGES):
            messages = self._messages(_MESSAGES)
            if messages[-1]["role"] != "assistant" and self._has(_ANSWER):
                return messages + self._messages(_ANSWER, "assistant"), len(messages), False
            return messages, 0, False
        is_plain = self._is_text(_PROMPT) and self._is_text(_ANSWER)
        prompt = self._prompt()
        answer = self._messages(_ANSWER, "assistant")
        return *self._joined(prompt, answer, len(answer) - 1), is_plain

    def _pair(self) -> list[tuple[list[Message], int, bool]]:
        is_plain = all(map(self._is_text, (_PROMPT, _CHOSEN, _REJECTED)))
        has_prompt = self._has(_PROMPT) or self._has(_MESSAGES)
        answers = [
            self._messages(keys, "assistant", not has_prompt) for keys in (_CHOSEN, _REJECTED)
        ]
        shared = 0
        while shared < min(map(len, answers)) - 1 and answers[0][shared] == answers[1][shared]:
            shared += 1
        prompt = self._prompt() if self._has(_PROMPT) else []
        if not prompt and has_prompt:
            prompt = self._messages(_MESSAGES)
            prompt = prompt[:-1] if prompt[-1:] == answers[0] else prompt
        if not prompt and answers[0][0]["role"] == "assistant":
            raise InputError('its "chosen" and "rejected" have no "prompt".')
        return [(*self._joined(prompt, answer, shared), is_plain) for answer in answers]

    def _joined(
        self, prompt: list[Message], answer: list[Message], first: int
    ) -> tuple[list[Message], int]:
        """An answer that repeats the prompt stands for both, and is learnt from number `first`."""
        if answer[0]["role"] == "assistant":
            return prompt + answer, len(prompt)
        said = {message["content"].strip() for message in answer}
        missing = [message for message in prompt if message["content"].strip() not in said]
        return missing + answer, len(missing) + first

    def _prompt(self) -> list[Message]:
        history = self._take(("history",)) or []
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError("its 'history' must be a list of [question, answer] pairs.")
        earlier = [
            {"role": role, "content": self._text(words, "its 'history'")}
            for pair in history
            for role, words in zip(("user", "assistant"), pair, strict=True)
        ]
        prompt = self._messages(_PROMPT, "user")
        if self._is_text(_INPUT) and (more := self._take(_INPUT)).strip():
            prompt[-1]["content"] += f"\n\n{more}"
        return earlier + prompt

    def _messages(
        self, keys: tuple[str, ...], role: str | None = None, has_speakers: bool = False
    ) -> list[Message]:
        key = next(key for key in keys if key in self.fields)
        given = self.fields.pop(key)
        if isinstance(given, str) and has_speakers and _SPEAKER.match(given):
            parts = _SPEAKER.split(given)[1:]
            given = [
                {"role": r, "content": c} for r, c in zip(parts[::2], parts[1::2], strict=True)
            ]
        if role and type(given) in (str, int, float):
            return [{"role": role, "content": str(given)}]
        given = _parsed(given, f"its {key!r}")
        given = [given] if isinstance(given, dict) else given
        if not (isinstance(given, list) and given):
            raise InputError(f"its {key!r} must be {'text or ' if role else ''}a list of messages.")
        return [self._message(m, f"message {n} of its {key!r}") for n, m in enumerate(given, 1)]

    def _message(self, given: Any, where: str) -> Message:
        message = _present(given) if isinstance(given, dict) else {}
        speaker = message.pop("role", None) or message.pop("from", None)
        if speaker is None:
            raise InputError(f'{where} must be an object with "role" and "content".')
        role = next((r for r, names in _ROLES.items() if str(speaker).lower() in names), None)
        if role is None:
            raise InputError(f"{where} has the role {speaker!r:.40}, not one of {listing(_ROLES)}.")
        content = message.pop("content" if "content" in message else "value", None)
        calls = message.pop("tool_calls", None) or message.pop("function_call", None)
        if speaker == "function_call":
            calls = content
            content = None
        if calls := _parsed(calls, f"the tool calls in {where}"):
            listed = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [_call(call, where) for call in listed]
        if thought := next(filter(None, map(message.get, _REASONING)), None):
            message["reasoning_content"] = self._text(thought, where)
        if role == "tool" and not (isinstance(content, str) or _is_parts(content)):
            content = "" if content is None else json.dumps(content, ensure_ascii=False)
        if content is None and not (calls or thought):
            raise InputError(f'{where} needs text as its "content".')
        return {"role": role, "content": self._text(content or "", where), **message}

    def _text(self, content: Any, where: str) -> str:
        if isinstance(content, str):
            return content
        if not _is_parts(content):
            raise InputError(f'{where} needs text as its "content".')
        texts = [part if isinstance(part, str) else part.get("text") for part in content]
        for part, text in zip(content, texts, strict=True):
            if not isinstance(text, str):
                self.lost.add(f"content of the type {str(part['type'])[:40]!r}")
        return "".join(text for text in texts if isinstance(text, str))

    def _has(self, keys: tuple[str, ...]) -> bool:
        return any(key in self.fields for key in keys)

    def _is_text(self, keys: tuple[str, ...]) -> bool:
        return isinstance(next((self.fields[k] for k in keys if k in self.fields), None), str)

    def _take(self, keys: tuple[str, ...]) -> Any:
        return next((self.fields.pop(key) for key in keys if key in self.fields), None)

    def _what_is_needed(self, pairs: bool) -> str:
        wanted = (
            '"chosen" and "rejected"'
            if pairs
            else '"messages", "conversations", "prompt" and "completion", or "instruction" and '
            '"output"'
        )
        advice = ' For preferences, set task.kind = "dpo".' if self.has_pair else ""
        return f"it needs {wanted}. Its keys are: {listing(self.fields) or 'none'}.{advice}"


def _present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in fields.items() if value is not None}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in content
    )


def _parsed(value: Any, what: str) -> Any:
    """Files often hold nested parts as JSON text, since Parquet needs one type for a column."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise InputError(f"{what} must be JSON, not the text {value!r:.60}.") from None


def _call(given: Any, where: str) -> dict[str, Any]:
    call = _present(given) if isinstance(given, dict) else {}
    function = call.pop("function", None)
    function = function or {key: call.pop(key) for key in ("name", "arguments") if key in call}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"a tool call in {where} has no function with a name.")
    arguments = _parsed(function.get("arguments"), f"the arguments of a tool call in {where}")
    return {
        "type": "function",
        **call,
        "function": _present(function) | {"arguments": arguments or {}},
    }


def _with_system(messages: list[Message], system: Any) -> list[Message]:
    if not system:
        return messages
    if not isinstance(system, str):
        raise InputError("its 'system' must be text.")
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if system.strip() in first["content"]:
        return messages
    return [first | {"content": f"{system}\n\n{first['content']}"}, *rest]


def _counts(message: Message) -> bool:
    weight = message.get("weight", message.get("train", 1))
    if weight not in (0, 1):
        raise InputError(f"a message has the weight {weight!r:.40}, which must be 0 or 1.")
    return bool(weight)
