"""Calling the user's reward functions, on the host."""

import inspect
import json
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from trainer.config.errors import RunError, listing
from trainer.config.places import cache_folder
from trainer.core.engine.protocols.task import Reward

Record = dict[str, Any]


def records_in(rows: np.ndarray) -> list[Record]:
    """From the array `record` of prompts data, which has only the place of a very long one."""
    found = (json.loads(bytes(row)) for row in rows)
    return [record if isinstance(record, dict) else _stored(*record) for record in found]


def _stored(file: str, start: int, end: int) -> Record:
    with (cache_folder() / file).open("rb") as stored:
        stored.seek(start)
        return json.loads(stored.read(end - start))


def scores(
    reward: Reward, records: Sequence[Record], answers: Sequence[str], key: str = "task.reward"
) -> np.ndarray:
    """One for each answer. Anything else raises a message with the prompt that led to it."""
    name = name_of(reward)
    try:
        found = _call(reward, records, answers)
    except RunError as error:
        raise RunError(f"{key}: {error}") from None
    except Exception as error:
        record, answer = next(
            (pair for pair in zip(records, answers, strict=True) if _raises(reward, *pair)),
            (records[0], answers[0]),
        )
        raise RunError(
            f"{key}: {name} raised {type(error).__name__}: {error}. {_about(record, answer)}"
        ) from error
    values = np.asarray(found, object) if np.iterable(found) else np.array([])
    if values.shape != (len(answers),):
        raise RunError(
            f"{key}: {name} must return a number for each of its {len(answers)} completions, "
            f"not {found!r:.100}. {_about(records[0], answers[0])}"
        )
    for value, record, answer in zip(values, records, answers, strict=True):
        if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise RunError(
                f"{key}: {name} gave {value!r:.100}, which is not a finite number. "
                f"{_about(record, answer)}"
            )
    return values.astype(float)


def name_of(reward: Reward) -> str:
    """A partial is called after its function, and an object after its class."""
    function = getattr(reward, "func", reward)
    return getattr(function, "__name__", type(function).__name__)


def _call(reward: Reward, records: Sequence[Record], answers: Sequence[str]) -> Any:
    fields = dict.fromkeys(name for record in records for name in record)
    asked = list(inspect.signature(reward).parameters.values())
    takes_all = any(each.kind is each.VAR_KEYWORD for each in asked)
    named = [each for each in asked[2:] if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    for each in (each for each in named if each.name not in fields and each.default is each.empty):
        raise RunError(f"it asks for {each.name!r}, and the data has {listing(fields)}.")
    names = fields.keys() - {"prompt", *(each.name for each in asked[:2])}
    names = names if takes_all else fields.keys() & {each.name for each in named}
    columns = {name: [record.get(name) for record in records] for name in names}
    return reward([record["prompt"] for record in records], list(answers), **columns)


def _raises(reward: Reward, record: Record, answer: str) -> bool:
    try:
        _call(reward, [record], [answer])
    except Exception:
        return True
    return False


def _about(record: Record, answer: str) -> str:
    return f"The prompt was {record['prompt']!r:.300}, and the completion {answer!r:.300}."
