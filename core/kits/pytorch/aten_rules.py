"""ATen operations in JAX, where torchax's are wrong or missing and PyTorch decomposes none.

A rule gets the operation's arguments as JAX arrays. By keyword it may ask for the `form` of its
first result, the tensor that is its `source`, and a way to `draw` a key. Its results are cast.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from trainer.config.errors import RecipeError

aten = torch.ops.aten
Array = jax.Array
Sizes = Sequence[int]


def _each(sizes: Sizes, axes: int) -> list[int]:
    return np.broadcast_to(sizes, axes).tolist()


def convolution(
    x: Array, weight: Array, bias: Array | None, *settings: Any, form: Any = None
) -> Array:
    """With the channels last, which is how both a CPU and cuDNN are quickest."""
    stride, padding, dilation, is_transposed, _, groups = settings
    axes = weight.ndim - 2
    if is_transposed:
        plain = stride, padding, dilation, False, 0, groups
        result = jax.ShapeDtypeStruct(form.shape, x.dtype)

        def forward(y: Array) -> Array:
            return convolution(y, weight, None, *plain)[tuple(map(slice, x.shape))]

        (y,) = jax.linear_transpose(forward, result)(x)
        return y if bias is None else y + bias.reshape(-1, *[1] * axes)
    sides = "DHW"[-axes:]
    y = jax.lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        jnp.moveaxis(weight, (1, 0), (-2, -1)),
        _each(stride, axes),
        [(margin, margin) for margin in _each(padding, axes)],
        rhs_dilation=_each(dilation, axes),
        dimension_numbers=(f"N{sides}C", f"{sides}IO", f"N{sides}C"),
        feature_group_count=groups,
    )
    return jnp.moveaxis(y if bias is None else y + bias, -1, 1)


def convolution_backward(gradient: Array, x: Array, weight: Array, _: Any, *settings: Any) -> Any:
    def forward(x: Array, weight: Array) -> Array:
        return convolution(x, weight, None, *settings[:-1], form=gradient)

    of_bias = gradient.sum([0, *range(2, gradient.ndim)])
    return *jax.vjp(forward, x, weight)[1](gradient), of_bias


def _windows(x: Array, result: Sizes, kernel: Sizes, stride: Sizes, *more: Sizes) -> Any:
    """The arguments of `reduce_window` that give the `result` shape, which settles `ceil_mode`."""
    rest = x.ndim - len(kernel)
    stride, padding, dilation = (_each(each, len(kernel)) for each in (stride or kernel, *more))
    sides = zip(x.shape[rest:], result[rest:], kernel, stride, padding, dilation, strict=True)
    margins = [(p, max((m - 1) * s + d * (k - 1) + 1 - n - p, 0)) for n, m, k, s, p, d in sides]
    ones = [1] * rest
    return [*ones, *kernel], ones + stride, [(0, 0)] * rest + margins, None, ones + dilation


def avg_pool(
    axes: int, x: Array, kernel: Sizes, stride: Sizes = (), padding: Any = 0, *more: Any, form: Any
) -> Array:
    """PyTorch's result for ones shows what it divides each window by."""
    windows = _windows(x, form.shape, _each(kernel, axes), stride, padding, [1])
    zero = np.zeros((), x.dtype)
    ones = np.ones((1,) * (x.ndim - axes) + x.shape[-axes:], np.float32)
    pool = getattr(aten, f"avg_pool{axes}d")
    theirs = pool(torch.from_numpy(ones), kernel, stride, padding, *more).numpy()
    counts = jax.lax.reduce_window(ones, np.float32(0), jax.lax.add, *windows)
    return jax.lax.reduce_window(x, zero, jax.lax.add, *windows) * (theirs / counts)


def max_pool(
    axes: int,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Any = 0,
    dilation: Any = 1,
    *unused: Any,
    form: Any,
) -> tuple[Array, Array]:
    """The first largest entry of each window, and its place in the flattened image."""
    windows = _windows(x, form.shape, _each(kernel, axes), stride, padding, dilation)
    sizes, strides, margins, _, steps = windows

    def stacked(array: Array, outside: float) -> Array:
        padded = jnp.pad(array, margins, constant_values=outside)
        parts = []
        for corner in itertools.product(*map(range, sizes)):
            starts = np.multiply(corner, steps)
            ends = starts + np.subtract(form.shape, 1) * strides + 1
            parts.append(jax.lax.slice(padded, starts.tolist(), ends.tolist(), strides))
        return jnp.stack(parts)

    places = jnp.arange(math.prod(x.shape[-axes:])).reshape(x.shape[-axes:])
    entries = stacked(x, -jnp.inf)
    is_first = jax.nn.one_hot(entries.argmax(0), len(entries), dtype=bool, axis=0)
    chosen = jnp.where(is_first, stacked(jnp.broadcast_to(places, x.shape), 0), 0).sum(0)
    if max(steps) > 1:  # JAX cannot differentiate a dilated window.
        return jnp.where(is_first, entries, 0).sum(0), chosen
    return jax.lax.reduce_window(x, np.array(-np.inf, x.dtype), jax.lax.max, *windows), chosen


def adaptive_avg_pool(axes: int, x: Array, *unused: Any, form: Any) -> Array:
    for axis in range(-axes, 0):
        units = torch.eye(x.shape[axis])
        matrix = torch.nn.functional.adaptive_avg_pool1d(units, form.shape[axis]).numpy()
        x = along(x, axis, matrix)
    return x


def adaptive_avg_pool_backward(axes: int, gradient: Array, x: Array) -> Array:
    pool = partial(adaptive_avg_pool, axes, form=gradient)
    return jax.linear_transpose(pool, x.astype(jnp.float32))(gradient.astype(jnp.float32))[0]


def along(x: Array, axis: int, matrix: np.ndarray) -> Array:
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 0), precision="highest"), -1, axis)


def _scatter_to_places(axes: int, gradient: Array, x: Array, places: Array) -> Array:
    rows = math.prod(x.shape[:-axes])
    at = jnp.arange(rows)[:, None], places.reshape(rows, -1)
    return (
        jnp.zeros_like(x).reshape(rows, -1).at[at].add(gradient.reshape(rows, -1)).reshape(x.shape)
    )


def _in_storage(shape: Sizes, strides: Sizes, offset: int) -> np.ndarray:
    return np.asarray(offset + np.tensordot(strides, np.indices(shape), 1), int)


def as_strided(x: Array, *unused: Any, form: Any, source: torch.Tensor) -> Array:
    own = _in_storage(source.shape, source.stride(), int(source.storage_offset())).ravel()
    wanted = _in_storage(form.shape, form.strides, form.offset)
    if not np.isin(wanted, own).all():
        raise NotImplementedError("it reads outside its tensor")
    order = np.argsort(own, kind="stable")
    return x.ravel()[order[np.searchsorted(own, wanted, sorter=order)]]


def slice_scatter(
    x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    start, _, step = slice(start, end, step).indices(x.shape[dim])
    if step == 1:
        return jax.lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), start, dim)
    return x.at[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)].set(part)


def select_scatter(x: Array, part: Array, dim: int, index: int) -> Array:
    return jax.lax.dynamic_update_index_in_dim(x, part.astype(x.dtype), index, dim % x.ndim)


def searchsorted(
    rising: Array, values: Any, right: bool = False, side: Any = None, **_: Any
) -> Any:
    search = partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    if rising.ndim == 1:
        return search(rising, values)
    return jnp.vectorize(search, signature="(n),(m)->(m)")(rising, values)


def topk(
    x: Array, k: int, dim: int = -1, largest: bool = True, *unused: Any
) -> tuple[Array, Array]:
    """Among equal entries, as in a router that starts at zero, it takes those of PyTorch."""
    rows = jnp.moveaxis(x, dim, -1)
    first = torch.zeros(rows.shape[-1]).topk(k).indices.numpy()
    order = np.concatenate([first, np.setdiff1d(np.arange(rows.shape[-1]), first)])
    places = jnp.asarray(order)[jax.lax.top_k((rows if largest else -rows)[..., order], k)[1]]
    return jnp.moveaxis(jnp.take_along_axis(rows, places, -1), -1, dim), jnp.moveaxis(
        places, -1, dim
    )


def native_batch_norm(x: Array, weight: Any, bias: Any, mean: Any, *more: Any) -> Any:
    """`F.batch_norm` has its own function. This serves InstanceNorm, which calls the kernel."""
    if mean is not None:
        raise RecipeError("model.kind: InstanceNorm cannot keep running statistics here.")
    axes = (0, *range(2, x.ndim))
    x = x.astype(jnp.float32)
    mean = x.mean(axes, keepdims=True)
    scale = jax.lax.rsqrt(x.var(axes, keepdims=True) + more[-1])
    y = (x - mean) * scale
    y = y if weight is None else y * weight.reshape(mean.shape)
    return y if bias is None else y + bias.reshape(mean.shape), mean.ravel(), scale.ravel()


def _filled(value: Any, form: Any) -> Array:
    return jnp.full(form.shape, value)


def _zeros(*unused: Any, form: Any) -> Array:
    return jnp.zeros(form.shape)


def _uniform(
    _: Any, low: float = 0, high: float = 1, *, form: Any, draw: Any, **unused: Any
) -> Array:
    return jax.random.uniform(draw(), form.shape, jnp.float32, low, high)


def _normal(mean: Any = 0, std: Any = 1, *size: Any, form: Any, draw: Any, **unused: Any) -> Array:
    return mean + std * jax.random.normal(draw(), form.shape)


def _standard_normal(_: Any, *moments: Any, form: Any, draw: Any, **unused: Any) -> Array:
    return _normal(*moments, form=form, draw=draw)


def _bernoulli(x: Array, p: Any = None, *, form: Any, draw: Any, **unused: Any) -> Array:
    return jax.random.uniform(draw(), form.shape) < (x if p is None else p)


def _randint(*given: Any, form: Any, draw: Any, **unused: Any) -> Array:
    *low, high = (each for each in given if isinstance(each, int))
    return jax.random.randint(draw(), form.shape, sum(low), high)


def _multinomial(
    chances: Array, count: int, replacement: bool = False, *, form: Any, draw: Any, **unused: Any
) -> Array:
    if replacement:
        return jax.random.categorical(draw(), jnp.log(chances)[..., None, :], shape=form.shape)
    return jax.lax.top_k(jnp.log(chances) + jax.random.gumbel(draw(), chances.shape), count)[1]


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    """No dimensions at all mean all of them."""

    def rule(x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        axes = None if dim in (None, []) or not x.ndim else tuple(np.ravel(dim).tolist())
        return reduce(x, axes, keepdims=keepdim)

    return rule


RULES: dict[Any, Callable[..., Any]] = {
    aten.convolution: convolution,
    aten.convolution_backward: convolution_backward,
    aten.native_batch_norm: native_batch_norm,
    aten.as_strided: as_strided,
    aten.slice_scatter: slice_scatter,
    aten.select_scatter: select_scatter,
    aten.searchsorted: searchsorted,
    aten.topk: topk,
    aten.select: lambda x, dim, index: jax.lax.index_in_dim(x, index, dim % x.ndim, False),
    aten.copy: lambda x, new, *unused: jnp.broadcast_to(new, x.shape),
    aten.sum: _reduction(jnp.sum),
    aten.mean: _reduction(jnp.mean),
    aten.amax: _reduction(jnp.max),
    aten.amin: _reduction(jnp.min),
    aten.any: _reduction(jnp.any),
    aten.full: lambda size, value, *, form: _filled(value, form),
    aten.full_like: lambda x, value, *, form: _filled(value, form),
    aten.rand: _uniform,
    aten.rand_like: _uniform,
    aten.uniform: _uniform,
    aten.normal: _normal,
    aten.randn: _standard_normal,
    aten.randn_like: _standard_normal,
    aten.normal_functional: _standard_normal,
    aten.bernoulli: _bernoulli,
    aten.randint: _randint,
    aten.randint_like: _randint,
    aten.multinomial: _multinomial,
    aten.randperm: lambda count, *, draw, **unused: jax.random.permutation(draw(), count),
}
for _name in ("_to_copy", "alias", "clone", "detach", "lift_fresh", "lift_fresh_copy"):
    RULES[getattr(aten, _name)] = lambda x: x
for _name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"):
    RULES[getattr(aten, _name)] = _zeros
for _name in ("view", "_unsafe_view", "squeeze", "unsqueeze"):
    RULES[getattr(aten, _name)] = lambda x, *unused, form: x.reshape(form.shape)
for _axes in (2, 3):
    RULES[getattr(aten, f"avg_pool{_axes}d")] = partial(avg_pool, _axes)
    RULES[getattr(aten, f"max_pool{_axes}d_with_indices")] = partial(max_pool, _axes)
    RULES[getattr(aten, f"_adaptive_avg_pool{_axes}d")] = partial(adaptive_avg_pool, _axes)
    RULES[getattr(aten, f"_adaptive_avg_pool{_axes}d_backward")] = partial(
        adaptive_avg_pool_backward, _axes
    )
    RULES[getattr(aten, f"adaptive_max_pool{_axes}d_backward")] = partial(_scatter_to_places, _axes)
