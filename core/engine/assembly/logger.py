"""[log] logger, checked before the run begins."""

import inspect
from collections.abc import Callable
from typing import Any

from trainer.config import schema
from trainer.config.errors import RecipeError
from trainer.core.engine.assembly import plugins
from trainer.core.engine.assembly.arguments import bind, parameters_of

_OFFERED = ("run", "recipe")


def read_logger(table: schema.Logger) -> Callable[..., Any]:
    """What makes the function of a record. It may ask for the `run` folder and the `recipe`."""
    logger = plugins.resolve(table.kind, "log.logger")
    key = "log.logger"
    try:
        names = parameters_of(logger) if callable(logger) else {}
    except ValueError:  # It is written in C, and has no signature to check.
        return lambda **surroundings: logger
    is_class = inspect.isclass(logger)
    if not ("__call__" in dir(logger) if is_class else names):
        raise RecipeError(
            f"{key}: must name a function that takes a record, or a class that makes one."
        )
    offered = [n for n in _OFFERED if n in names and names[n].default is names[n].empty]
    offered = [name for name in offered if name not in table.arguments]
    first = [] if is_class else list(names)[:1]
    bound = bind(logger, table.arguments, key, supplied=[*first, *offered])

    def make(**surroundings: object) -> object:
        given = bound.arguments | {name: surroundings[name] for name in offered}
        return logger(**given) if is_class else lambda record: logger(record, **given)

    return make
