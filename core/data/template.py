"""Chat templates, rendered in Jinja's sandbox as `transformers` renders them."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from trainer.config.errors import InputError, RecipeError
from trainer.core.host import notices

Messages = Sequence[Mapping[str, Any]]
Spans = list[tuple[int, int]]

PLAIN = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
# Noncharacters, which stand where a template's own `generation` blocks begin and end.
_BEGIN = "\ufdd0"
_END = "\ufdd1"


class Template:
    def __init__(self, encoder: Mapping[str, Any]) -> None:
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
            "marked": lambda caller: f"{_BEGIN}{caller()}{_END}",
            **encoder.get("special", {}),
        }
        source = re.sub(
            r"(\{%[-+]?\s*)generation\b", r"\1call marked()", encoder.get("template", PLAIN)
        )
        try:
            self._template = environment.from_string(
                re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endcall", source)
            )
        except Exception as error:
            raise RecipeError(
                f"data.template: the chat template is not valid Jinja: {error}"
            ) from None

    def render(self, messages: Messages, prompting: bool = False, tools: Any = None) -> str:
        """The text of a conversation, `prompting` the assistant to answer or not."""
        return self._marked(messages, prompting, tools).replace(_BEGIN, "").replace(_END, "")

    def answers(self, messages: Messages, first: int, tools: Any = None) -> tuple[str, Spans]:
        """The text, and where in it the assistant speaks in the messages from number `first` on."""
        marked = self._marked(messages, False, tools)
        text = self.render(messages, False, tools)
        turns = [
            i for i, message in enumerate(messages) if i >= first and message["role"] == "assistant"
        ]
        if blocks := list(re.finditer(f"{_BEGIN}.*?{_END}", marked, re.DOTALL)):
            spans = [(b.start() - 2 * n, b.end() - 2 * n - 2) for n, b in enumerate(blocks)]
            return text, spans[-len(turns) :]
        return text, [self._span(messages, turn, text, tools) for turn in turns]

    def _span(self, messages: Messages, turn: int, text: str, tools: Any) -> tuple[int, int]:
        """From the end of this turn's prompt to the end of a conversation that stops after it."""
        prompt = self.render(messages[:turn], True, tools) if turn else ""
        start = _shared(prompt, text)
        if text.startswith(so_far := self.render(messages[: turn + 1], False, tools)):
            return start, len(so_far)
        # The template writes the last answer in a way of its own, such as with its reasoning.
        words = str(messages[turn].get("content") or "").rpartition("</think>")[2].strip()
        if not words or (found := text.find(words, start)) < 0:
            raise InputError(
                f"the chat template leaves no way to find the answer in message {turn + 1}."
            )
        end = found + len(words)
        return start, end + _shared(so_far.rpartition(words)[2], text[end:])

    def _marked(self, messages: Messages, prompting: bool, tools: Any) -> str:
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=prompting, tools=tools, documents=None
            )
        except Exception as error:
            raise InputError(f"the chat template refuses it: {error}") from None


def _shared(a: str, b: str) -> int:
    """The length of their common beginning."""
    if b.startswith(a):
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(b))


def _refuse(message: str) -> None:
    raise ValueError(message)
