"""A recipe given from Python, in which live objects stand for kinds and for data."""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any

import optax
from flax import linen, nnx

from trainer.config import schema
from trainer.core.engine.assembly import plugins
from trainer.core.engine.data.arrays import held_in_memory
from trainer.core.engine.host import files
from trainer.core.engine.parameters.network import adapter_for

# The places at which an object is short for a table with that kind.
_COMPONENTS = ("model", "task", "optimizer", "source", "eval_source", "logger", "schedule")
_LISTS = ("losses", "hooks", "augment")
_PLAIN = (str, int, float, type(None))


def named(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe with an import path in place of each live object."""
    return _named({**recipe, **({"data": _data(recipe["data"])} if "data" in recipe else {})}, ())


def _data(data: Any) -> Any:
    if not isinstance(data, Mapping):
        is_indexed = hasattr(data, "__len__") or hasattr(getattr(data, "func", data), "__len__")
        return (
            data
            if isinstance(data, _PLAIN)
            else {"kind": "examples" if is_indexed else "stream", "source": data}
        )
    if isinstance(data.get("kind"), Mapping):
        return {**data, "kind": held_in_memory(data["kind"])}
    arrays = {
        k: v for k, v in data.items() if getattr(v, "ndim", 0) and k not in schema.Data.model_fields
    }
    if not arrays or data.get("kind", "arrays") != "arrays" or "path" in data:
        return data
    return {k: v for k, v in data.items() if k not in arrays} | {"kind": held_in_memory(arrays)}


def _named(value: Any, at: tuple[str, ...]) -> Any:
    is_component = at[-1:] and (at[-1] in _COMPONENTS or (at[-2:-1] and at[-2] in _LISTS))
    if isinstance(value, dict):
        return {key: _named(item, (*at, key)) for key, item in value.items()}
    if isinstance(value, _PLAIN):
        return value
    if at[-1] in ("kind", "env") or ("reward" in at[-2:] and callable(value)):
        return _path_of(value, ".".join(at))
    if is_component and at[-2:] != ("mesh", "model"):
        return {"kind": _path_of(value, ".".join((*at, "kind")))}
    if isinstance(value, list):
        return [_named(item, (*at, str(index))) for index, item in enumerate(value)]
    return value


def _path_of(thing: Any, key: str) -> str:
    """Its import path if it has one, and else a name under which this process remembers it."""
    module = getattr(thing, "__module__", "__main__")
    name = getattr(thing, "__qualname__", "")
    if module != "__main__" and name and getattr(sys.modules.get(module), name, None) is thing:
        return f"{module}:{name}"
    # Named by its code, so that an earlier run is not read back with a cell that was edited since.
    title = getattr(thing, "__name__", type(thing).__name__).strip("<>")
    name = f"{key}/{title}-{files.sha256_text(repr(_code_of(thing)))[:8]}"
    plugins.LIVE[name] = _factory(thing, key)
    return f"{plugins.LIVE_PREFIX}{name}"


def _factory(thing: Any, key: str) -> Any:
    if isinstance(thing, nnx.Module):
        return lambda: nnx.clone(thing)
    is_made = isinstance(thing, linen.Module | optax.GradientTransformation) or adapter_for(thing)
    return (lambda: thing) if is_made else thing


def _code_of(thing: Any) -> Any:
    if isinstance(thing, CodeType):
        constants = [
            sorted(map(repr, c)) if isinstance(c, frozenset) else c for c in thing.co_consts
        ]
        return (
            thing.co_code,
            thing.co_names,
            [_code_of(c) if isinstance(c, CodeType) else c for c in constants],
        )
    if isinstance(thing, partial):
        return _code_of(thing.func)
    if inspect.isroutine(thing):
        code = getattr(inspect.unwrap(thing), "__code__", None)
        return code and _code_of(code)
    own = thing if inspect.isclass(thing) else type(thing)
    return [(name, _code_of(f)) for name, f in sorted(vars(own).items()) if inspect.isfunction(f)]
