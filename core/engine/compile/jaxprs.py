"""Traced programs that differ only in their numbers, as one program with a table of those.

Each trial of a sweep is traced on its own, with plain Python numbers. So any code can be fused, and
each constant is exactly what it would be in a run alone.
"""

import hashlib
import inspect
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Operations that only call the program inside them. Nothing is differentiated any further.
_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
)
_OPENED = (*_CALLS, "scan", "while", "cond")


class Program:
    """A jaxpr, with a hash of its `form` and one of its `numbers`."""

    def __init__(self, closed: Any, seen: dict[int, "Program"] | None = None) -> None:
        self.jaxpr = getattr(closed, "jaxpr", closed)
        self.consts = getattr(closed, "consts", ())
        self._closed = closed
        self._seen = {} if seen is None else seen

    def __call__(self, *arguments: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, self.consts, *arguments)

    def inner(self, equation: Any) -> list["Program"]:
        values = [
            v
            for _, value in sorted(equation.params.items())
            for v in (value if type(value) is tuple else [value])
        ]
        found = [v for v in values if isinstance(v, core.ClosedJaxpr | core.Jaxpr)]
        return [self._seen.setdefault(id(each), Program(each, self._seen)) for each in found]

    @cached_property
    def form(self) -> str:
        places: dict[Any, int] = {}

        def named(variables: Any) -> list[Any]:
            return [
                (
                    v.aval.str_short(),
                    None if isinstance(v, core.Literal) else places.setdefault(v, len(places)),
                )
                for v in variables
            ]

        parts: list[Any] = [named([*self.jaxpr.constvars, *self.jaxpr.invars])]
        for equation in self.jaxpr.eqns:
            name = equation.primitive.name
            inner = [(each.form, name in _OPENED or each.numbers) for each in self.inner(equation)]
            settings = None if name in _CALLS else _settings(equation.params)
            parts.append((name, named([*equation.invars, *equation.outvars]), settings, inner))
        return _hash([parts, named(self.jaxpr.outvars)])

    @cached_property
    def numbers(self) -> str:
        used = [v for equation in self.jaxpr.eqns for v in equation.invars] + list(
            self.jaxpr.outvars
        )
        values = [*self.consts, *(v.val for v in used if isinstance(v, core.Literal))]
        inner = [each.numbers for equation in self.jaxpr.eqns for each in self.inner(equation)]
        return _hash([list(map(_bytes, values)), inner])

    @cached_property
    def bytes(self) -> int:
        """All that it computes, were nothing ever freed or fused."""
        made = [v.aval for equation in self.jaxpr.eqns for v in equation.outvars]
        own = sum(getattr(a, "size", 0) * a.dtype.itemsize for a in made if hasattr(a, "dtype"))
        return own + sum(p.bytes for equation in self.jaxpr.eqns for p in self.inner(equation))


def run_one(programs: Sequence[Program], index: jax.Array, *arguments: Any) -> list[Any]:
    """What `programs[index]` gives. All have one form, and `index` may be traced and mapped."""
    first = programs[0]
    if len({program.numbers for program in programs}) == 1:
        return first(*arguments)

    def chosen(values: Sequence[Any], aval: Any) -> Any:
        if len(set(map(_bytes, values))) == 1:
            return values[0]
        return jnp.stack([jnp.asarray(value, aval.dtype) for value in values])[index]

    def read(places: Sequence[Any]) -> Any:
        if isinstance(places[0], core.Literal):
            return chosen([place.val for place in places], places[0].aval)
        return known[places[0]]

    known = dict(zip(first.jaxpr.invars, arguments, strict=True))
    for variable, *values in zip(first.jaxpr.constvars, *(p.consts for p in programs), strict=True):
        known[variable] = chosen(values, variable.aval)
    for equations in zip(*(program.jaxpr.eqns for program in programs), strict=True):
        equation = equations[0]
        inputs = list(map(read, zip(*(each.invars for each in equations), strict=True)))
        inner = list(zip(*map(Program.inner, programs, equations), strict=True))
        if any(len({program.numbers for program in each}) > 1 for each in inner):
            outputs = _restaged(equation, [partial(run_one, each, index) for each in inner], inputs)
        else:
            outputs = applied(equation, inputs)
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, zip(*(program.jaxpr.outvars for program in programs), strict=True)))


def applied(equation: Any, inputs: list[Any]) -> list[Any]:
    if equation.primitive.name in _CALLS:
        (inner,) = Program(None).inner(equation)
        return inner(*inputs)
    outputs = equation.primitive.bind(*inputs, **equation.params)
    return outputs if equation.primitive.multiple_results else [outputs]


def _restaged(equation: Any, inner: list[Any], inputs: list[Any]) -> list[Any]:
    """A call, a loop or a branch, with these functions in place of the programs inside it."""
    name = equation.primitive.name
    params = equation.params
    if name == "cond":
        return jax.lax.switch(inputs[0], inner, *inputs[1:])
    if name == "while":
        body, going = inner
        asked = params["cond_nconsts"]
        fixed = asked + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: going(*inputs[:asked], *carry)[0],
            lambda carry: body(*inputs[asked:fixed], *carry),
            inputs[fixed:],
        )
    if name == "scan":
        fixed, carried = scan_counts(equation)

        def advance(carry: list[Any], each: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = inner[0](*inputs[:fixed], *carry, *each)
            return outputs[:carried], outputs[carried:]

        start = inputs[fixed : fixed + carried]
        rest = inputs[fixed + carried :]
        carry, stacked = jax.lax.scan(advance, start, rest, params["length"], params["reverse"])
        return [*carry, *stacked]
    return inner[0](*inputs)


def scan_counts(equation: Any) -> tuple[int, int]:
    """Its constants and its carried values. What it scans over has one axis less inside."""
    body = equation.params["jaxpr"]
    whole, carried = (
        sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))
        for outside, inside in (
            (equation.invars, body.jaxpr.invars),
            (equation.outvars, body.jaxpr.outvars),
        )
    )
    return whole - carried, carried


def _settings(value: Any) -> Any:
    if isinstance(value, dict | tuple):
        return [_settings(v) for v in (sorted(value.items()) if isinstance(value, dict) else value)]
    return (
        None
        if inspect.isfunction(value) or isinstance(value, core.ClosedJaxpr | core.Jaxpr)
        else value
    )


def _bytes(value: Any) -> bytes:
    is_key = hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value).tobytes()


def _hash(parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
