"""How the core tells the user something without knowing what displays it."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from importlib import import_module
from types import ModuleType

from trainer.config.errors import InputError, install_line, printable

Meter = Callable[[str, float], AbstractContextManager[Callable[[float], None]]]

logger = logging.getLogger("trainer")
_recordings: ContextVar[tuple[list[tuple[str, str]], ...]] = ContextVar("recordings", default=())
_is_hushed = ContextVar("is_hushed", default=False)


class TrainerWarning(UserWarning):
    """Something that the user should know about, but that does not stop the work."""


def say(message: str) -> None:
    _record("say", message)
    if not _is_hushed.get():
        logger.info(printable(message))


def warn(message: str) -> None:
    _record("warn", message)
    if not _is_hushed.get():
        warnings.warn(printable(message), TrainerWarning, stacklevel=2)


@contextmanager
def hushed() -> Iterator[None]:
    """For work that would only repeat what has been said."""
    token = _is_hushed.set(True)
    try:
        yield
    finally:
        _is_hushed.reset(token)


@contextmanager
def recording() -> Iterator[list[tuple[str, str]]]:
    """Keep what is said or warned meanwhile, in a form that JSON holds and `repeat` takes."""
    notes: list[tuple[str, str]] = []
    token = _recordings.set((*_recordings.get(), notes))
    try:
        yield notes
    finally:
        _recordings.reset(token)


def repeat(notes: Iterable[Sequence[str]]) -> None:
    for kind, message in notes:
        (warn if kind == "warn" else say)(message)


def _record(kind: str, message: str) -> None:
    for notes in _recordings.get():
        notes.append((kind, message))


@contextmanager
def _no_meter(label: str, total: float) -> Iterator[Callable[[float], None]]:
    yield lambda done: None


meter: ContextVar[Meter] = ContextVar("meter", default=_no_meter)


def progress(label: str, total: float) -> AbstractContextManager[Callable[[float], None]]:
    """A progress bar for slow work. The context gives a function to call with the amount done."""
    return meter.get()(label, total)


def import_extra(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """An optional dependency, or an error that says what to install."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = package or module.partition(".")[0]
        raise InputError(
            f"{purpose} needs {package} ({error}). Install it: {install_line(package)}"
        ) from None


def size_text(count: float) -> str:
    """A number of bytes for people to read."""
    import humanize

    return humanize.naturalsize(count, binary=True)
