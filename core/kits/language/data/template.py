"""Chat templates, rendered in Jinja's sandbox as `transformers` renders them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from trainer.config.errors import InputError, RecipeError
from trainer.core.engine.host import notices

Messages = Sequence[Mapping[str, Any]]
Spans = list[tuple[int, int]]

PLAIN = (
    "{% if tools %}{{ 'Tools:\\n' }}{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize }}:\n"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
# Noncharacters, which stand where a template's own `generation` blocks begin and end.
BEGIN = "\ufdd0"
END = "\ufdd1"
_QUESTION = {"role": "user", "content": "?"}
_ID_LENGTH = 9  # Mistral's templates refuse any other id of a tool call.


class Template:
    """A run's template or, for a conversation with tools, the one that it names "tool_use"."""

    def __init__(self, encoder: Mapping[str, Any], has_tools: bool = False) -> None:
        sandbox = notices.import_extra("jinja2.sandbox", "A chat template", "jinja2")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False} | how
        )
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.fromisoformat(encoder["date"]).strftime(form),
            "marked": lambda caller: f"{BEGIN}{caller()}{END}",
            **encoder.get("special", {}),
        }
        source = (has_tools and encoder.get("tool_template")) or encoder.get("template", PLAIN)
        self._knows_developer = "developer" in source
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1call marked()", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endcall", source)
        try:
            self._template = environment.from_string(source)
        except Exception as error:
            raise RecipeError(
                f"data.template: the chat template is not valid Jinja: {error}"
            ) from None

    def render(self, messages: Messages, prompting: bool = False, tools: Any = None) -> str:
        """The text of a conversation, `prompting` the assistant to answer or not."""
        return self.with_blocks(messages, prompting, tools).replace(BEGIN, "").replace(END, "")

    def with_blocks(self, messages: Messages, prompting: bool, tools: Any) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=prompting, tools=tools, documents=None
            )
        except Exception as error:
            raise InputError(f"the chat template refuses it: {error}") from None

    def fitted(self, messages: Messages) -> list[dict[str, Any]]:
        """The messages in the form that this template takes. Each keeps its distance to the end."""
        fitted = [dict(message) for message in messages]
        for message in fitted:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
        if any("tool_calls" in message for message in fitted):
            fitted = _with_calls_as(fitted, *self._form_of_calls)
        if [m["role"] for m in fitted[:2]] == ["system", "user"] and not self.has_system_role:
            system = fitted.pop(0)["content"]
            fitted[0]["content"] = f"{system}\n\n{fitted[0]['content']}"
        return fitted

    @cached_property
    def has_system_role(self) -> bool:
        return "SYSTEM?" in self._tried([{"role": "system", "content": "SYSTEM?"}, _QUESTION], True)

    @cached_property
    def after_answer(self) -> str:
        """What it writes after the assistant's last word."""
        text = self._tried([_QUESTION, {"role": "assistant", "content": "ANSWER?"}], False)
        return text.partition("ANSWER?")[2]

    @cached_property
    def _form_of_calls(self) -> tuple[bool, bool]:
        """Whether it needs a call's arguments as JSON text, and whether it needs short ids."""
        call = {"type": "function", "function": {"name": "f", "arguments": {"key": "VALUE?"}}}
        messages: Messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        for form in ((False, False), (False, True), (True, False), (True, True)):
            text = self._tried(_with_calls_as(messages, *form), False)
            if "VALUE?" in text and "{'key'" not in text:
                return form
        return False, False

    def _tried(self, messages: Messages, prompting: bool) -> str:
        with suppress(InputError):
            return self.render(messages, prompting)
        return ""


def _with_calls_as(messages: Messages, as_text: bool, short_ids: bool) -> list[dict[str, Any]]:
    changed = json.loads(json.dumps(messages))
    waiting: list[tuple[Any, str]] = []  # Each unanswered call's own id, and its short one.
    for number, message in enumerate(changed):
        for place, call in enumerate(message.get("tool_calls", ())):
            if as_text:
                arguments = call["function"]["arguments"]
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
            if short_ids and len(str(call.get("id"))) != _ID_LENGTH:
                waiting.append((call.get("id"), f"c{number:06}{place:02}"))
                call["id"] = waiting[-1][1]
        if message["role"] == "tool" and waiting:
            own = [pair for pair in waiting if pair[0] == message.get("tool_call_id")] or waiting
            message["tool_call_id"] = own[0][1]
            waiting.remove(own[0])
    return changed


def _refuse(message: str) -> None:
    raise ValueError(message)
