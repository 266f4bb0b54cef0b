"""Parameter names, and choosing parameters by regex and by scope."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.config.errors import InputError, RecipeError, listing
from trainer.core.engine.host import notices

_PATIENCE = 1


@dataclass(frozen=True)
class Parameter:
    """One array of a model.

    Attributes:
        names: Its slash-joined paths in alphabetical order; a tied parameter has several.
        role: "weight" if it takes gradients, "table" if it can take them by rows, "statistic"
            for BatchNorm's running values, and "buffer" for any other array.
        packed_axis: If a state holds it in 4 bits, the axis of its inputs.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    role: str = "weight"
    packed_axis: int | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def learnable(self) -> bool:
        return self.role in ("weight", "table")

    def as_dict(self) -> dict[str, Any]:
        return {"name": self.name, "shape": list(self.shape), "dtype": self.dtype.name}

    def matches(self, pattern: str) -> bool:
        import regex  # Unlike re, it can give up.

        try:
            return any(regex.search(pattern, name, timeout=_PATIENCE) for name in self.names)
        except TimeoutError:
            raise InputError(
                f"The regex '{pattern}' takes over {_PATIENCE} s on the name {self.name}. "
                "Write it without one repetition inside another."
            ) from None

    def within(self, scope: str) -> bool:
        """Whether `scope` is a prefix, in whole path segments, of one of its names."""
        prefix = scope.strip("/") + "/"
        return prefix == "/" or any(f"{name}/".startswith(prefix) for name in self.names)


def select(parameters: Sequence[Parameter], patterns: Iterable[str], key: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is an error at `key`."""
    found = {pattern: {p.name for p in parameters if p.matches(pattern)} for pattern in patterns}
    if idle := [pattern for pattern, names in found.items() if not names]:
        raise RecipeError(*(f"{key}: {no_match(pattern, parameters)}" for pattern in idle))
    return set().union(*found.values())


def narrow(
    parameters: Sequence[Parameter], scope: str | None, exclude: Iterable[str]
) -> tuple[list[Parameter], dict[str, list[Parameter]]]:
    """Those within `scope` that no pattern matches, and what each pattern was first to exclude.

    This serves commands that only look, so a scope or pattern that finds nothing is a warning.
    """
    kept = [p for p in parameters if p.within(scope or "")]
    if scope and not kept:
        notices.warn(
            f"The scope {scope!r} holds no parameter; a scope is whole path segments from the "
            f"start of a name. {_near(scope, parameters)}"
        )
    excluded = {}
    for pattern in dict.fromkeys(exclude):
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(
                f"--exclude '{pattern}': not a regular expression ({error})."
            ) from None
        if not any(p.matches(pattern) for p in parameters):
            notices.warn(f"The pattern {no_match(pattern, parameters)}")
        excluded[pattern] = [p for p in kept if p.matches(pattern)]
        kept = [p for p in kept if not p.matches(pattern)]
    return kept, excluded


def no_match(pattern: str, parameters: Sequence[Parameter]) -> str:
    return f"'{pattern}' matches no parameter. {_near(pattern, parameters)}"


def _near(text: str, parameters: Sequence[Parameter]) -> str:
    word = re.sub(r"[^\w/]", "", text)

    def likeness(name: str) -> float:
        parts = [name, *name.split("/")]
        return max(difflib.SequenceMatcher(None, word, part).ratio() for part in parts)

    names = sorted((name for p in parameters for name in p.names), key=likeness, reverse=True)
    return f"Near names: {listing(names[:4])}." if names else "The model has none."
