"""Finding the operation that first made a NaN or an infinity, by running a jaxpr one at a time.

Each value that is not finite carries the operation that it goes back to. So an infinity that is
there on purpose, such as an attention mask's, is blamed only if it reaches the results.
"""

import linecache
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from trainer.core.engine.compile.jaxprs import Program, applied, scan_counts
from trainer.core.engine.protocols.spec import PyTree

_CORE = Path(__file__).resolve().parents[2]
_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "scripts")]
_OURS = [_CORE, _CORE.parent / "cli", _CORE.parent / "src"]
_BUILT_INS = [_CORE / "kits", _CORE / "engine/data", _CORE / "engine/parameters/calling.py"]


class Value(NamedTuple):
    """`blame` has an equation and those around it. It is empty for an input, and None if finite."""

    array: PyTree
    blame: tuple[Any, ...] | None


def first_operation(function: Callable[..., PyTree], *arguments: PyTree) -> dict[str, Any] | None:
    """None if the results are finite, or if the arguments brought in what is not."""
    program = Program(jax.make_jaxpr(function)(*arguments))
    results = _run(program, list(map(_given, jax.tree.leaves(arguments))), ())
    blame = next((result.blame for result in results if result.blame is not None), None)
    if not blame:
        return None
    frames = [frame for equation in blame for frame in _frames(equation)]
    users = (f for f in frames if not _is_in(f, _LIBRARIES + _OURS))
    frame = next((f for f in users if "-packages/" not in f.file_name), None)
    frame = frame or next((f for f in frames if _is_in(f, _BUILT_INS)), None)
    names = " ".join(str(equation.source_info.name_stack) for equation in blame)
    return {
        "name": blame[0].params.get("target_name", blame[0].primitive.name),
        "in_gradient": "transpose" in names,
        "file": frame and frame.file_name,
        "line": frame and frame.line_num,
        "code": frame and linecache.getline(frame.file_name, frame.line_num).strip(),
    }


def _run(program: Program, inputs: Sequence[Value], around: tuple[Any, ...]) -> list[Value]:
    jaxpr = program.jaxpr
    values = [*map(_given, program.consts), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))
    last_use = {id(v): equation for equation in jaxpr.eqns for v in equation.invars}
    last_use |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(variable: Any) -> Value:
        return Value(variable.val, None) if isinstance(variable, core.Literal) else known[variable]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        results = _apply(program, equation, operands, (equation, *around))
        known.update(zip(equation.outvars, results, strict=True))
        for variable in equation.invars:
            if last_use[id(variable)] is equation and not isinstance(variable, core.Literal):
                known.pop(variable, None)
    return list(map(read, jaxpr.outvars))


def _apply(
    program: Program, equation: Any, inputs: list[Value], here: tuple[Any, ...]
) -> list[Value]:
    name = equation.primitive.name
    inner = program.inner(equation)
    arrays = applied(equation, [each.array for each in inputs])
    if all(map(_is_finite, arrays)):
        return [Value(array, None) for array in arrays]
    if name == "scan":
        return _scan(inner[0], equation, inputs, arrays, here)
    if name == "cond":
        return _run(inner[int(inputs[0].array)], inputs[1:], here)
    if len(inner) == 1 and len(inner[0].jaxpr.invars) == len(inputs) and name != "shard_map":
        return _run(inner[0], inputs, here)
    bad = [each for each in inputs if each.blame is not None]
    bad.sort(key=lambda each: not jnp.isnan(each.array).any())
    blame = bad[0].blame if bad else here
    return [Value(array, None if _is_finite(array) else blame) for array in arrays]


def _scan(
    body: Program, equation: Any, inputs: list[Value], arrays: list[PyTree], here: tuple[Any, ...]
) -> list[Value]:
    fixed, carried = scan_counts(equation)
    carry = inputs[fixed : fixed + carried]
    blames: list[Any] = [None] * (len(arrays) - carried)
    for index in range(equation.params["length"])[:: -1 if equation.params["reverse"] else 1]:
        rows = [Value(each.array[index], each.blame) for each in inputs[fixed + carried :]]
        rows = [row._replace(blame=None) if _is_finite(row.array) else row for row in rows]
        results = _run(body, [*inputs[:fixed], *carry, *rows], here)
        carry = results[:carried]
        blames = [
            b if b is not None else r.blame for b, r in zip(blames, results[carried:], strict=True)
        ]
    return [*carry, *map(Value, arrays[carried:], blames)]


def _given(array: PyTree) -> Value:
    return Value(array, None if _is_finite(array) else ())


def _is_finite(array: PyTree) -> bool:
    is_float = jnp.issubdtype(jnp.result_type(array), jnp.floating)
    return not is_float or bool(np.isfinite(np.asarray(array)).all())


def _frames(equation: Any) -> list[Any]:
    traceback = equation.source_info.traceback
    return [f for f in traceback.frames if not f.file_name.startswith("<")] if traceback else []


def _is_in(frame: Any, folders: list[Path]) -> bool:
    file = Path(frame.file_name).resolve()
    return any(map(file.is_relative_to, folders))
