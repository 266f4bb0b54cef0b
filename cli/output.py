"""What every command shares: results on standard output, all else on standard error."""

import dataclasses
import json
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import typer

from trainer.cli import process
from trainer.config.errors import TrainerError
from trainer.core import notices


def printable(text: object) -> str:
    """A user's text with its control characters spelt out, so that a terminal only shows it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], str(text))


def tell(message: str, label: str = "", colour: str | None = None) -> None:
    """A line on standard error, which the progress display takes over while it runs."""
    styled = typer.style(label, fg=colour, bold=True) if label and sys.stderr.isatty() else label
    with suppress(OSError):  # A closed terminal or pipe must not end a run.
        print(styled + printable(message), file=sys.stderr, flush=True)


def perform(work: Callable[[], Any], view: str, as_json: bool) -> Any:
    """Do a command's work and show its result, as JSON or with the function `view` of views.py.

    An expected error becomes a few lines and an exit status.
    """
    try:
        with _listening(), _stdout_kept_clean(as_json):
            result = work()
    except TrainerError as error:
        tell(str(error), "error: ", "red")
        if as_json:
            print(json.dumps({"error": str(error)}))
        raise typer.Exit(error.exit_status) from None
    result = _plain(result)
    if as_json:
        print(json.dumps(result))
    else:
        from trainer.cli import views

        getattr(views, view)(result)
    return result


def _plain(value: Any) -> Any:
    """A result as JSON's own types. JSON has no NaN, so that is null."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


@contextmanager
def _listening() -> Iterator[None]:
    """Show the core's notices, each warning once, and its progress bars."""
    seen: set[str] = set()

    def show_warning(message: Any, category: type[Warning], *rest: Any, **more: Any) -> None:
        if not issubclass(category, notices.TrainerWarning):
            if not process.mend_compilation_cache(str(message)):
                ordinary(message, category, *rest, **more)
        elif str(message) not in seen:
            seen.add(str(message))
            tell(str(message), "warning: ", "yellow")

    def meter(label: str, total: float) -> Any:
        from trainer.cli.progress import meter

        return meter(label, total)

    handler, token = _Teller(), notices.meter.set(meter)
    notices.logger.addHandler(handler)
    notices.logger.setLevel(logging.INFO)
    notices.logger.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", notices.TrainerWarning)
            ordinary, warnings.showwarning = warnings.showwarning, show_warning
            yield
    finally:
        notices.logger.removeHandler(handler)
        notices.logger.propagate = True
        notices.meter.reset(token)


@contextmanager
def _stdout_kept_clean(as_json: bool) -> Iterator[None]:
    """Under --json, send what plug-ins and libraries print, from Python or C, to standard error."""
    if not as_json:
        yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
