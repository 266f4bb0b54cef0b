"""Where the assistant speaks in a rendered conversation, and which parts the template left out.

A template may move, drop or rewrite any part. So the conversation is rendered with a numbered mark
at the end of each part. A turn begins where the text stops agreeing with the prompt for that turn,
and ends where it stops agreeing with a conversation that ends there. Both are compared only from
their last mark on, so they need just the few messages before the turn.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from trainer.config.errors import InputError
from trainer.core.kits.language.data.chat_forms import Conversation, Message
from trainer.core.kits.language.data.template import BEGIN, END, Spans, Template

_MARK = re.compile("\ufdd2(\\d+)\ufdd3")
_ANY_MARK = re.compile(f"{_MARK.pattern}|[{BEGIN}{END}]")


class Rendered(NamedTuple):
    text: str
    spans: Spans
    lost: set[str]


class _Part(NamedTuple):
    message: int | None
    name: str


class _Marked:
    """A conversation with a mark in each part. With `marks` false it is as it was."""

    def __init__(self, messages: list[Message], tools: Any, marks: bool = True) -> None:
        self.parts: list[_Part] = []
        self.tools = [self._tool(tool) for tool in tools] if tools and marks else tools
        self.messages = (
            [self._message(*pair) for pair in enumerate(messages)] if marks else messages
        )

    def lost_in(self, text: str) -> set[str]:
        marks = _marks_in(text)
        return {part.name for number, part in enumerate(self.parts) if number not in marks}

    def _message(self, index: int, message: Message) -> Message:
        marked = dict(message)
        thought, closing, words = message["content"].rpartition("</think>")
        if thought.replace("<think>", "").strip():
            thought = self._mark(thought, index, "reasoning")
        role = "system" if message["role"] == "developer" else message["role"]
        marked["content"] = thought + closing + self._mark(words, index, role)
        if reasoning := message.get("reasoning_content"):
            own = self._mark(reasoning, index, "reasoning")
            marked |= {key: own for key, value in message.items() if value is reasoning}
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, index) for call in calls]
        return marked

    def _call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        """Its name and its first argument's, which may be in JSON text."""
        function = self._tool(call["function"], index, "tool_calls")
        arguments = function["arguments"]
        mark = partial(self._mark, index=index, name="tool_calls")
        if isinstance(arguments, str):
            arguments = re.sub(r'^\{"\w+', lambda found: mark(found[0]), arguments)
        elif isinstance(arguments, dict):
            pairs = enumerate(arguments.items())
            arguments = {key if place else mark(key): value for place, (key, value) in pairs}
        return call | {"function": function | {"arguments": arguments}}

    def _tool(self, tool: Any, index: int | None = None, name: str = "tools") -> Any:
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"], index, name)}
        if isinstance(tool, dict) and isinstance(tool.get("name"), str):
            return tool | {"name": self._mark(tool["name"], index, name)}
        return tool

    def _mark(self, text: str, index: int | None, name: str) -> str:
        """It stands before what templates strip from a text's end, or look for there."""
        end = len(text.rstrip().removesuffix("</tool_response>").rstrip())
        if not end:
            return text
        self.parts.append(_Part(index, name))
        return f"{text[:end]}\ufdd2{len(self.parts) - 1}\ufdd3{text[end:]}"


def render(template: Template, conversation: Conversation) -> Rendered:
    messages = template.fitted(conversation.messages)
    is_trained = conversation.trained[-len(messages) :]
    if re.search("[\ufdd0-\ufdd3]", "".join(message["content"] for message in messages)):
        raise InputError("it holds one of U+FDD0 to U+FDD3, which are not characters.")
    text = template.render(messages, False, conversation.tools)
    marked = _Marked(messages, conversation.tools)
    whole = template.with_blocks(marked.messages, False, marked.tools)
    if _ANY_MARK.sub("", whole) != text:  # This template changes the words, and the marks too.
        marked = _Marked(messages, conversation.tools, marks=False)
        whole = template.with_blocks(messages, False, marked.tools)
    whole = _with_moved_system(template, marked, whole)

    shown = {marked.parts[number].message for number in _marks_in(whole)}
    hidden = {part.message for part in marked.parts} - shown
    turns = dict(_turns(template, marked, whole, shown))
    spans = [span for turn, span in turns.items() if is_trained[turn] and turn not in hidden]
    return Rendered(_ANY_MARK.sub("", whole), _unmarked(spans, whole), marked.lost_in(whole))


def render_prompt(template: Template, messages: list[Message], tools: Any) -> Rendered:
    """The text that the assistant answers. Templates leave earlier reasoning out by design."""
    messages = template.fitted(messages)
    text = template.render(messages, True, tools)
    marked = _Marked(messages, tools)
    whole = template.render(marked.messages, True, marked.tools)
    if _ANY_MARK.sub("", whole) != text:
        return Rendered(text, [], set())
    return Rendered(text, [], marked.lost_in(whole) - {"reasoning"})


def _with_moved_system(template: Template, marked: _Marked, whole: str) -> str:
    """Mistral's templates show the system message only while the user's message is the last.

    The text then begins with the prompt for the last answer, as the model will see it in use.
    """
    system = {n for n, part in enumerate(marked.parts) if part.name == "system"}
    roles = [message["role"] for message in marked.messages]
    if not system - _marks_in(whole).keys() or "user" not in roles:
        return whole
    asked = marked.messages[: len(roles) - roles[::-1].index("user")]
    prompt = template.with_blocks(asked, True, marked.tools)
    if not system <= _marks_in(prompt).keys():
        return whole
    return prompt + whole[_agreement(prompt, whole, _marks_in(whole)) :]


def _turns(
    template: Template, marked: _Marked, whole: str, shown: set[int | None]
) -> Iterator[tuple[int, tuple[int, int]]]:
    """The number of each of the assistant's messages, and its span in the marked text."""
    messages = marked.messages
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    blocks = [found.span() for found in re.finditer(f"{BEGIN}.*?{END}", whole, re.DOTALL)]
    if len(blocks) == len(turns):
        yield from zip(turns, blocks, strict=True)
        return
    marks = _marks_in(whole)
    system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
    question: list[Message] = []
    recent = len(system)
    end = 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            before = [*system, *question, *messages[recent:index]]
            prompt = template.with_blocks(before, True, marked.tools) if before else ""
            so_far = template.with_blocks([*before, message], False, marked.tools)
            start = max(_agreement(prompt, whole, marks), end)
            end = _agreement(so_far, whole, marks)
            inside = {marked.parts[number].message for number in _marks_in(whole[start:end])}
            is_found = inside == {index} & shown if marked.parts else whole.startswith(so_far)
            if not is_found:
                raise InputError(
                    f"the chat template leaves no way to find the answer in message {index + 1}."
                )
            yield index, (start, end)
        if index in shown and message["role"] == "user":
            question = [message]
            recent = index + 1
        elif index in shown and message["role"] == "assistant":
            recent = index


def _marks_in(text: str) -> dict[int, int]:
    return {int(found[1]): found.end() for found in _MARK.finditer(text)}


def _agreement(part: str, whole: str, marks: dict[int, int]) -> int:
    """The place in `whole` up to which it agrees with `part`, from their last common mark on."""
    own = _marks_in(part)
    at, start = max(((own[n], marks[n]) for n in own if n in marks), default=(0, 0))
    tail = part[at:]
    if whole.startswith(tail, start):
        return start + len(tail)
    pairs = enumerate(zip(tail, whole[start : start + len(tail)], strict=False))
    length = next((place for place, (a, b) in pairs if a != b), len(whole) - start)
    # Two different tags begin alike.
    return start + len(re.sub(r"[<\[][^<>\[\]\s]*$", "", tail[:length]))


def _unmarked(spans: Spans, whole: str) -> Spans:
    """The same spans in the text without its marks."""
    places = []
    length = before = 0
    for place in (place for span in spans for place in span):
        length += len(_ANY_MARK.sub("", whole[before:place]))
        places.append(length)
        before = place
    return list(zip(places[::2], places[1::2], strict=True))
