"""The forms in which conversations are published, each read into OpenAI's list of messages."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.engine.data.hashing import hash_text
from trainer.core.kits.language.data import choices

Message = dict[str, Any]
# What `data.fields` may say that a field is.
Field = Literal[
    "messages", "prompt", "input", "completion", "system", "tools", "chosen", "rejected",
    "choices", "gold", "answerkey", "other",
]  # fmt: skip
Fields = Mapping[Field, str]
# What a record may hold for the model, and a chat template may have no place for.
Part = Literal[
    "system", "user", "assistant", "reasoning", "tools", "tool_calls", "tool", "media", "context"
]

# The names that published files give to each part of a record.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPT = ("prompt", "instruction", "question", "query")
_INPUT = ("input", "context")
_ANSWER = ("completion", "output", "response", "answer")
_SYSTEM = ("system", "system_prompt", "system_message")
_CHOSEN = ("chosen", "preferred_output")
_REJECTED = ("rejected", "non_preferred_output")
_TOOLS = ("tools", "functions")
COLUMNS = (*_MESSAGES, *_PROMPT, *_CHOSEN)  # A header with one of these is that of such records.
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
    def of(cls, record: Any, names: Fields | None = None) -> "Reading":
        """`names` gives, for some of the usual names of a field, the one that this file has."""
        fields = _present(record) if isinstance(record, dict) else {}
        own = {usual: name.lower() for usual, name in (names or {}).items()}
        named: dict[str, Any] = {u: fields.pop(name) for u, name in own.items() if name in fields}
        if "prompt" in named:  # Other fields with the name of a prompt are then not that.
            fields = {k: v for k, v in fields.items() if k not in (*_MESSAGES, *_PROMPT)}
        fields.update(named)
        if isinstance(fields.get("input"), dict):  # As in OpenAI's files of preferences.
            fields |= _present(fields.pop("input"))
        return cls(fields)

    @property
    def has_pair(self) -> bool:
        return self._has(_CHOSEN) and self._has(_REJECTED)

    @property
    def has_answer(self) -> bool:
        if self._has(_ANSWER) or choices.is_answered(self.fields):
            return True
        own = Reading(dict(self.fields))
        return self._has(_MESSAGES) and own._messages(_MESSAGES)[-1]["role"] == "assistant"

    @property
    def has_conversation(self) -> bool:
        return self._has(_MESSAGES) or (self._has(_PROMPT) and self.has_answer)

    def conversations(self, pairs: bool) -> list[Conversation]:
        """Its one conversation or, with `pairs`, the chosen and the rejected one."""
        if not (self.has_pair if pairs else self.has_conversation):
            raise InputError(self._what_is_needed(pairs))
        system = self._take(_SYSTEM)
        tools = self._tools()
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
        """What is asked: text if it is no more than that, and otherwise messages.

        The first of those holds the `tools`, if there are any.
        """
        if not (self._has(_MESSAGES) or self._has(_PROMPT)):
            raise InputError(
                f'it has no "prompt" or "messages", but {listing(self.fields) or "nothing"}. '
                "Name its field with data.fields.prompt."
            )
        is_plain = not self._has(_MESSAGES) and self._is_text(_PROMPT)
        messages = self._messages(_MESSAGES) if self._has(_MESSAGES) else self._prompt()
        if messages[1:] and messages[-1]["role"] == "assistant":
            messages.pop()
        self._add_choices(messages)
        messages = _with_system(messages, self._take(_SYSTEM))
        if tools := self._tools():
            messages[0]["tools"] = tools
        elif is_plain and len(messages) == 1:
            return messages[0]["content"]
        return messages

    def _single(self) -> tuple[list[Message], int, bool]:
        has_messages = self._has(_MESSAGES)
        is_plain = not has_messages and self._is_text(_PROMPT)
        prompt = self._messages(_MESSAGES) if has_messages else self._prompt()
        if (offered := self._add_choices(prompt)) and self._has(tuple(choices.ANSWERS)):
            self.fields["completion"] = choices.take_reply(self.fields, offered)
        if has_messages and (prompt[-1]["role"] == "assistant" or not self._has(_ANSWER)):
            return prompt, 0, False
        if not self._has(_ANSWER):
            raise InputError(self._what_is_needed(pairs=False))
        is_plain = is_plain and self._is_text(_ANSWER)
        answer = self._messages(_ANSWER, "assistant")
        if has_messages:
            return prompt + answer, len(prompt), False
        return *self._joined(prompt, answer, len(answer) - 1), is_plain

    def _add_choices(self, messages: list[Message]) -> dict[str, Any]:
        """List the record's choices after the question with which these messages end."""
        is_asking = messages and messages[-1]["role"] == "user"
        offered = choices.take_choices(self.fields) if is_asking else {}
        if offered:
            messages[-1]["content"] = choices.listed(messages[-1]["content"], offered)
        return offered

    def _tools(self) -> list[Any] | None:
        tools = _parsed(self._take(_TOOLS), "its tools") or None
        return [tools] if isinstance(tools, dict) else tools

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
        self._add_choices(prompt)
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
        history = _parsed(self._take(("history",)), "its 'history'") or []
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
        # Such as a "context" beside an "input", or one that is a list.
        others = (self.fields[key] for key in (*_PROMPT, *_INPUT) if self.fields.get(key))
        if any(str(other).strip() not in prompt[-1]["content"] for other in others):
            self.lost.add("context")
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
        if not all(isinstance(text, str) for text in texts):
            self.lost.add("media")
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
        advice = "Name those that it has with data.fields.prompt and data.fields.completion."
        if pairs:
            advice = "Name those that it has with data.fields.chosen and data.fields.rejected."
        elif self.has_pair:
            advice = 'For preferences, set task.kind = "dpo".'
        return f"it needs {wanted}. Its keys are: {listing(self.fields) or 'none'}. {advice}"


def check_fields(names: Fields | None, records: Iterable[Any], key: str = "data.fields") -> None:
    """Refuse a name that no record has."""
    unseen = {name.lower() for name in (names or {}).values()}
    for record in records if unseen else ():
        unseen -= {name.lower() for name in record} if isinstance(record, dict) else set()
        if not unseen:
            return
    if unseen:
        raise RecipeError(f"{key}: no record has {listing(map(repr, sorted(unseen)))}.")


def check_nothing_lost(lost: set[str], may_drop: Collection[str] | None) -> None:
    """Refuse a record of which the model would not see some parts, unless those may be dropped."""
    if lost - set(may_drop or ()):
        raise InputError(
            f"its {listing(sorted(lost))} cannot reach the model through this chat template. Use "
            "a template that has a place for that, or go on without it by setting data.may_drop = "
            f"{json.dumps(sorted(lost.union(may_drop or ())))}."
        )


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


def hash_messages(messages: str | list[Message]) -> np.uint64:
    """The same for the same words, in whichever form they were published."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    said = [(each["role"], each["content"].strip(), each.get("tool_calls")) for each in messages]
    return hash_text(json.dumps(said, sort_keys=True, default=str))
