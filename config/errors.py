"""Expected failures, which the command line shows without a traceback."""

import difflib
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TrainerError(Exception):
    """One or more problems, each a sentence or two for the user."""

    exit_status = 1

    def __init__(self, *problems: str) -> None:
        super().__init__(printable("\n".join(problems)))
        self.problems = problems


class InputError(TrainerError):
    """The input is wrong, and nothing was changed."""

    exit_status = 2


class RecipeError(InputError):
    """Problems of the form `key: what is wrong`, which gain their file's name as they rise."""


class RunError(TrainerError):
    """The run failed. Its earlier checkpoints are whole."""


class DivergedError(RunError):
    """Training produced a value that is not finite."""


class Problems:
    """Collects recipe errors, so that the user gets all those of one pass together."""

    def __init__(self) -> None:
        self._found: list[str] = []

    def add(self, key: str, message: str) -> None:
        self._found.append(f"{key}: {message}")

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except RecipeError as error:
            self._found.extend(error.problems)

    def raise_any(self) -> None:
        if self._found:
            raise RecipeError(*dict.fromkeys(self._found))


def printable(text: object) -> str:
    """A user's text with its control characters spelt out, so that a terminal only shows it."""
    unsafe = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], str(text))


def command_line(*words: object) -> str:
    """A command for a message to advise, quoted so that it can be pasted into a shell."""
    return shlex.join(["trainer", *map(str, words)])


def install_line(package: str) -> str:
    """It names this very Python. Another's pip would fetch the unrelated project `trainer`."""
    return shlex.join([sys.executable, "-m", "pip", "install", package])


def listing(items: Iterable[object], most: int = 12) -> str:
    """The items with commas between, cut short after `most`."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is probably a misspelling of."""
    lowered = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), lowered, n=1, cutoff=0.65)
    return lowered[close[0]] if close else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice or, with none near, lists them."""
    choices = list(choices)
    if close := nearest(word, choices):
        return f"Did you mean {close!r}?"
    return f"Choose from: {listing(choices, 20)}." if choices else "There are none to choose from."
