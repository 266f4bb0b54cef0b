"""A multiple-choice record as a question that lists its choices, and the right one as a reply."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from trainer.config.errors import InputError

_CHOICES = ("choices", "options", "endings")
# The ways in which each field may name the right choice.
ANSWERS = {
    "completion": ("text", "label"),
    "output": ("text", "label", "index"),
    "response": ("text", "label", "index"),
    "gold": ("index",),
    "answerkey": ("label",),
    "answer": ("text", "label", "index"),
    "label": ("label", "index"),
}


def is_answered(fields: Mapping[str, Any]) -> bool:
    """Whether a record has choices, and says which is right."""
    return any(name in fields for name in ANSWERS) and bool(take_choices(dict(fields)))


def take_choices(fields: dict[str, Any]) -> dict[str, Any]:
    """Each choice by its label, taken out of a record's fields. Most records have none."""
    if {"a", "b", "c"} <= fields.keys() and str(fields.get("answer")).upper() in [*"ABCDE"]:
        return {name: fields.pop(name.lower()) for name in "ABCDE" if name.lower() in fields}
    for name in _CHOICES:
        if choices := _labelled(fields.get(name), name):
            del fields[name]
            return choices
    return {}


def listed(question: str, choices: Mapping[str, Any]) -> str:
    """The question with a line for each choice, unless it lists them already."""
    patterns = (rf"{re.escape(label)}\W+{re.escape(str(text))}" for label, text in choices.items())
    if all(re.search(pattern, question) for pattern in patterns):
        return question
    return question + "\n" + "".join(f"{label}. {text}\n" for label, text in choices.items())


def take_reply(fields: dict[str, Any], choices: Mapping[str, Any]) -> Any:
    """The right choice's line. An answer in other words, such as a worked one, stays as it is."""
    name, answer, meant = _take_answer(fields, choices)
    if not meant and "text" in ANSWERS[name] and not re.fullmatch(r"-?\d+|\w|", _written(answer)):
        return answer
    label = take_label({name: answer}, choices)
    return f"{label}. {choices[label]}"


def take_label(fields: dict[str, Any], choices: Mapping[str, Any]) -> str:
    """That of the right choice."""
    name, answer, meant = _take_answer(fields, choices)
    if len(meant) == 1:
        return meant.pop()
    raise InputError(
        f"its {name!r} is {answer!r:.40}, which fits {len(meant)} of its {len(choices)} choices. "
        f"Say what it is with data.fields.gold = {name!r} for an index from 0, or with "
        "data.fields.answerkey for a label, or data.fields.completion for a choice's text."
    )


def _written(answer: Any) -> str:
    return str(answer).strip().removesuffix(".0")  # As a data frame writes whole numbers.


def _take_answer(fields: dict[str, Any], choices: Mapping[str, Any]) -> tuple[str, Any, set[str]]:
    """The field that names the right choice, its value, and the labels that this may mean."""
    name = next(name for name in ANSWERS if name in fields)
    answer = fields.pop(name)
    written = _written(answer)
    ways = {
        # Beside choices that are text, a number of JSON's own is an index.
        "text": [label for label, text in choices.items() if text == answer],
        "label": [label for label in choices if label.lower() == written.strip("().").lower()],
        "index": [label for index, label in enumerate(choices) if str(index) == written],
    }
    return name, answer, {label for way in ANSWERS[name] for label in ways[way]}


def _labelled(given: Any, name: str) -> dict[str, Any]:
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    if not given:
        return {}
    if isinstance(given, dict) and all(isinstance(given.get(k), list) for k in ("label", "text")):
        return dict(zip(map(str, given["label"]), given["text"], strict=False))
    if isinstance(given, dict) and all(len(label) == 1 for label in given):
        return given
    if isinstance(given, dict) and name == "options":  # Settings of some kind.
        return {}
    if isinstance(given, list) and all(isinstance(each, str | int | float) for each in given):
        labels = [*ascii_uppercase, *map(str, range(len(ascii_uppercase), len(given)))]
        return dict(zip(labels, given, strict=False))
    raise InputError(
        f"its {name!r} must be a JSON list of texts, not {given!r:.60}. If they are not choices, "
        f"give them another name with data.fields.other = {name!r}."
    )
