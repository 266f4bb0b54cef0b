"""The second pass over a recipe: a table's keys against its component's signature."""

import functools
import inspect
import json
import sys
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from trainer.config import schema, secrets
from trainer.config.errors import Problems
from trainer.config.validation import unknown_key, wrong_value

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# A default under one of these keys would be read back as a path relative to the stored recipe.
_PATH_KEYS = ("path", "kind", "env")


@dataclass(frozen=True)
class Bound:
    """A component with its checked arguments.

    Attributes:
        defaults: By dotted key, the values of the arguments not given, where TOML can write them.
    """

    factory: Callable[..., Any]
    arguments: dict[str, Any]
    defaults: dict[str, Any]

    @property
    def partial(self) -> Callable[..., Any]:
        return functools.partial(self.factory, **self.arguments)

    def asks_for(self, name: str) -> bool:
        return name in parameters_of(self.factory)

    def requires(self, name: str) -> bool:
        wanted = parameters_of(self.factory).get(name)
        return wanted is not None and wanted.default is wanted.empty

    def __call__(self, **offered: Any) -> Any:
        """Call it, adding those of the `offered` values that it asks for."""
        given = {name: value for name, value in offered.items() if self.asks_for(name)}
        return self.factory(**(self.arguments | given))


def parameters_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # NNX's metaclass hides a module's signature, so a class is read through its __init__.
    if inspect.isclass(factory):
        if factory.__init__ is object.__init__:
            return {}
        return dict(list(inspect.signature(factory.__init__).parameters.items())[1:])
    return dict(inspect.signature(factory).parameters)


def bind(
    factory: Callable[..., Any],
    given: Mapping[str, Any],
    table: str,
    *,
    supplied: Collection[str] = (),
    fields: Collection[str] = (),
    types: Mapping[str, Any] | None = None,
) -> Bound:
    """Check `given` against `factory`, and raise a RecipeError with all that is wrong.

    Args:
        supplied: Arguments that the runner passes, which a recipe may not set.
        fields: The table's other keys, to be suggested for a misspelt one.
        types: Types to check in place of the annotations, by argument.
    """
    secrets.check_given(given, table)
    problems = Problems()
    if not callable(factory):
        problems.add(f"{table}.kind", f"must name a class or a function, not {factory!r}.")
        problems.raise_any()
    everything = parameters_of(factory)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in everything.values())
    wanted = {n: p for n, p in everything.items() if p.kind in _NAMED and n not in supplied}
    arguments = {}
    defaults = {}
    for name, value in given.items():
        if name in wanted:
            try:
                arguments[name] = _convert(value, type_of(factory, wanted[name], types or {}))
            except ValidationError as failure:
                # A stored recipe holds the defaults, which need not fit their own annotations.
                if not (_is_plain(wanted[name]) and repr(value) == repr(_written(wanted[name]))):
                    problems.add(f"{table}.{name}", wrong_value(failure.errors()[0]))
        elif takes_any and name not in supplied:
            arguments[name] = value
        else:
            problems.add(f"{table}.{name}", unknown_key(name, table, [*wanted, *fields]))
    for name, parameter in wanted.items():
        if name not in given and parameter.default is parameter.empty:
            problems.add(f"{table}.{name}", f"is required by {getattr(factory, '__name__', 'it')}.")
        elif name not in given and name not in (*_PATH_KEYS, *fields) and _is_plain(parameter):
            defaults[f"{table}.{name}"] = _written(parameter)
    problems.raise_any()
    return Bound(factory, arguments, defaults)


def check_types(factory: Any, given: Mapping[str, Any], table: str) -> None:
    """Those of the arguments that are given, for code that reads them to fill in the others."""
    names = parameters_of(factory)
    known = {name: value for name, value in given.items() if name in names}
    bind(factory, known, table, supplied=names.keys() - given.keys())


def _written(parameter: inspect.Parameter) -> Any:
    return json.loads(json.dumps(parameter.default))


def _is_plain(parameter: inspect.Parameter) -> bool:
    """Whether the default would come back the same after being written in a recipe."""
    default = parameter.default
    items = default if type(default) in (tuple, list) else [default]
    lied = parameter.annotation in (int, "int") and type(default) is not int
    if lied or (isinstance(default, str) and secrets.secrets_in((parameter.name,), default)):
        return False
    return all(type(item) in (bool, int, float, str) for item in items)


def type_of(factory: Any, parameter: inspect.Parameter, types: Mapping[str, Any]) -> Any:
    """The first of these that can be checked: the known type, the annotation, the default's."""
    default = parameter.default
    by_default = {bool: bool, int: int | float, float: float, str: str, tuple: tuple | str}
    annotation = parameter.annotation
    if isinstance(annotation, str):
        function = factory.__init__ if inspect.isclass(factory) else factory
        namespace = vars(sys.modules.get(factory.__module__, typing))
        try:
            hints = typing.get_type_hints(function, namespace, include_extras=True)
            annotation = hints[parameter.name]
        except (NameError, TypeError, KeyError):
            annotation = parameter.empty
    # JAX's and Optax's own annotations are unions of array types, which say little about TOML.
    useful = annotation is not parameter.empty and "jax" not in repr(annotation)
    fallback: Any = by_default.get(type(default), Any)
    for candidate in (types.get(parameter.name), annotation if useful else None, fallback):
        try:
            if candidate is not None:
                return TypeAdapter(candidate)
        except PydanticUserError:
            continue
    raise AssertionError("The fallback can always be checked.")


def _convert(value: Any, adapter: TypeAdapter) -> Any:
    """Strictly, but as JSON, so that a list is also a tuple. 1e4 may be an integer."""
    try:
        return adapter.validate_json(json.dumps(value, default=str), strict=True)
    except ValidationError:
        whole = [schema.whole(v) for v in value] if isinstance(value, list) else schema.whole(value)
        return adapter.validate_json(json.dumps(whole, default=str), strict=True)
