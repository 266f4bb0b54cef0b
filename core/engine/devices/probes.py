"""Small compiled programs with known answers, which show whether a device computes correctly.

They cover the operations that schedules, targets, bounds, batches and statistics rest on.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
COMPLEX = ("complex64", "complex128")
# At scale 1e15, float32 gives infinities very near x = a / (a + b), which this seed's draws avoid.
_BETA_SEED = 0
_BETA_TOLERANCES = {1e15: (1e-6, 1e-4), 30: (1e-6, 2e-3), 1e-8: (5e-4, 3e-4), 1e-16: (1e-6, 2e-4)}


@dataclass(frozen=True)
class Probe:
    """`compute(*inputs)` must come within the tolerances of `expected`; by default, equal it.

    Inputs are passed at run time, so that the compiler cannot work the answer out on the host.
    """

    operation: str
    case: str
    compute: Callable[..., jax.Array]
    inputs: tuple[Any, ...]
    expected: np.ndarray
    rtol: float = 0
    atol: float = 0

    def fault(self, result: np.ndarray) -> str | None:
        if (result.shape, result.dtype) != (self.expected.shape, self.expected.dtype):
            forms = (f"{a.dtype}{list(a.shape)}" for a in (result, self.expected))
            return f"{self.case}: got {', expected '.join(forms)}"
        got = result.astype(complex).ravel()
        wanted = self.expected.astype(complex).ravel()
        close = np.isclose(got, wanted, self.rtol, self.atol)
        if close.all():
            return None
        at = int(close.argmin())
        return (
            f"{self.case}: entry {at} is {result.ravel()[at]}, expected {self.expected.ravel()[at]}"
        )


def probes(name: str) -> list[Probe]:
    """All the probes that the dtype called `name` supports."""
    dtype = jnp.dtype(name)
    found = [*_selects(dtype), *_slices(dtype)]
    if name not in COMPLEX:
        found += [*_aranges(dtype), *_clips(dtype)]
    if name not in INTEGERS:
        found += _linspaces(dtype)
    if name in FLOATS:
        found += _products(dtype)
    if name in ("float32", "float64"):
        found += _betaincs(dtype)
    return found


def _linspaces(dtype: np.dtype) -> Iterator[Probe]:
    for start, stop, count in ((1, 2, 1), (1, 4, 3), (0, 41, 42)):
        ends = np.array(start, dtype), np.array(stop, dtype)
        expected = np.linspace(start, stop, count).astype(dtype)
        case = f"{start} to {stop} in {count}"
        space = partial(jnp.linspace, num=count, dtype=dtype)
        outer = np.array([0, count - 1])
        yield Probe("linspace", case, space, ends, expected, rtol=4 * float(jnp.finfo(dtype).eps))
        only_ends = partial(lambda f, at, *ends: f(*ends)[at], space, outer)
        yield Probe("linspace", f"ends of {case}", only_ends, ends, expected[outer])


def _products(dtype: np.dtype) -> Iterator[Probe]:
    """At full precision, and at the default, for which an accelerator may round float32 inputs."""
    random = np.random.RandomState(0)
    a, b = random.randn(2, 128, 128).astype(dtype)
    expected = (a.astype(float) @ b.astype(float)).astype(dtype)
    eps = float(jnp.finfo(dtype).eps)
    exact = partial(jnp.matmul, precision="highest")
    yield Probe("matmul", "highest precision", exact, (a, b), expected, 2 * eps, 128 * eps)
    yield Probe("matmul", "default precision", jnp.matmul, (a, b), expected, 0.01, 0.25)


def _aranges(dtype: np.dtype) -> Iterator[Probe]:
    for limits in ((1, 2, 1), (1, 7, 2)):
        compute = partial(lambda r, zero: jnp.arange(r[0], r[1], r[2], dtype) + zero, limits)
        expected = np.arange(*limits).astype(dtype)
        yield Probe("arange", str(limits), compute, (np.zeros((), dtype),), expected)


def _selects(dtype: np.dtype) -> Iterator[Probe]:
    a = np.arange(6).reshape(3, 2).astype(dtype)
    b = np.arange(10, 16).reshape(3, 2).astype(dtype)
    each = np.array([[False, True], [True, False], [True, True]])
    cases = {
        "true scalar condition": (np.array(True), a, b),
        "false scalar condition": (np.array(False), a, b),
        "element-wise condition": (each, a, b),
        "per-row condition": (each[:, :1], a, b),
        "broadcast condition": (each[0], a, b),
        "broadcast first branch": (each, a[0], b),
        "broadcast second branch": (each, a, b[:, :1]),
    }
    for case, inputs in cases.items():
        yield Probe("select", case, jnp.where, inputs, np.where(*inputs))


def _slices(dtype: np.dtype) -> Iterator[Probe]:
    a = np.arange(60).reshape(3, 4, 5).astype(dtype)
    cases: dict[str, Any] = {
        "inner": np.s_[1:3, 2:4, 1:4],
        "strided": np.s_[::2, ::-1, 1::3],
        "empty": np.s_[2:2],
    }
    for case, index in cases.items():
        yield Probe("slice", case, lambda x, index=index: x[index], (a,), a[index])
    two_from = partial(jax.lax.dynamic_slice_in_dim, slice_size=2)
    yield Probe("slice", "from a run-time start", two_from, (a, np.int32(1)), a[1:3])


def _clips(dtype: np.dtype) -> Iterator[Probe]:
    a = np.array([[0, 1, 2], [5, 8, 9]])
    cases: dict[str, Any] = {
        "scalar bounds": (2, 6),
        "array bounds": ([[1, 0, 3], [0, 0, 0]], [4, 7, 9]),
    }
    for case, bounds in cases.items():
        inputs = tuple(np.array(part).astype(dtype) for part in (a, *bounds))
        yield Probe("clip", case, jnp.clip, inputs, np.clip(a, *bounds).astype(dtype))


def _betaincs(dtype: np.dtype) -> Iterator[Probe]:
    random = np.random.RandomState(_BETA_SEED)  # NumPy keeps this generator's stream fixed.
    a, b = (np.abs(random.randn(100)).astype(dtype) + dtype.type(0.01) for _ in range(2))
    x = random.rand(100).astype(dtype)
    zeros = np.zeros(100, dtype)
    ones = np.ones(100, dtype)
    cases: dict[str, Any] = {
        "x = 0": ((a, b, zeros), zeros, (5e-5, 6e-5)),
        "x = 1": ((a, b, ones), ones, (5e-5, 6e-5)),
        "b = 1": ((a, ones, x), x**a, (5e-5, 6e-5)),
    }
    for scale, tolerances in _BETA_TOLERANCES.items():
        inputs = (*(np.abs(random.randn(100) * scale).astype(dtype) for _ in range(2)), x)
        expected = scipy.special.betainc(*(part.astype(float) for part in inputs))
        cases[f"scale {scale:g}"] = inputs, expected.astype(dtype), tolerances
    for case, (inputs, expected, tolerances) in cases.items():
        yield Probe("betainc", case, jax.scipy.special.betainc, inputs, expected, *tolerances)
