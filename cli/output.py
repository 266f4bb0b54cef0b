"""What every command shares: results on standard output, all else on standard error."""

import dataclasses
import functools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from inspect import Parameter, Signature, signature
from types import ModuleType
from typing import Any

import typer

from trainer.cli import process
from trainer.cli.options import Json, Trust
from trainer.cli.text import alert
from trainer.config.errors import TrainerError
from trainer.core.engine.host import notices
from trainer.core.engine.host.trust import trusting
from trainer.core.tools.commands.progress import showing_notices

Result = dict[str, Any]


def as_command(module: ModuleType, needs_trust: bool) -> Callable[..., None]:
    """The module's `command`, with --json added, its result shown and its errors explained."""

    @functools.wraps(module.command)
    def perform(as_json: bool, trust: bool = False, **arguments: Any) -> None:
        try:
            with _listening(), _stdout_kept_clean(as_json), trusting(trust):
                result = _plain(module.command(**arguments))
        except TrainerError as error:
            alert(message := str(error), "error: ", "red")
            if as_json:
                _print(lambda: print(json.dumps({"error": message})))
            raise typer.Exit(error.exit_status) from None
        shown = _print(lambda: print(json.dumps(result)) if as_json else module.show(result))
        if result.get("signal"):
            raise typer.Exit(128 + result["signal"])
        if not shown or (hasattr(module, "failed") and module.failed(result)):
            raise typer.Exit(1)

    flag = Parameter("as_json", Parameter.KEYWORD_ONLY, default=False, annotation=Json)
    parameters = [*signature(module.command).parameters.values(), flag]
    if needs_trust:
        parameters.append(flag.replace(name="trust", annotation=Trust))
    perform.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return perform


def _print(show: Callable[[], None]) -> bool:
    """False if standard output refused it. A reader that has gone, as `head` does, is no fault."""
    try:
        show()
        sys.stdout.flush()
    except BrokenPipeError:
        pass
    except OSError as error:
        alert(f"Could not write to standard output: {error}.", "error: ", "red")
        return False
    return True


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
            alert(str(message), "warning: ", "yellow")

    with showing_notices(), warnings.catch_warnings():
        warnings.simplefilter("always", notices.TrainerWarning)
        ordinary = warnings.showwarning
        warnings.showwarning = show_warning
        yield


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
