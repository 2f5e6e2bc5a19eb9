"""The `xla` back end: `lax.conv_general_dilated` and its transposes."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._dispatch.features import Pass, Support
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv import segments
from jaxplay._ops.conv.backends import epilogue, padding
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import Axis, Problem, Role
from jaxplay._precision.rounding import round_off_gpu, round_to

Forward = Callable[[Problem, Policy, jax.Array, jax.Array], jax.Array]

SUPPORT = Support(dict.fromkeys(Pass, epilogue.FEATURES | {"padding_mode", "segment_ids"}))

_MOST_UNROLLED_TAPS = 16


def product(problem: Problem, policy: Policy, x: Operands) -> list[jax.Array]:
    shape, (a, b) = problem.shape(problem.role), x.factors.values()
    if 0 in (*a.shape, *b.shape, *shape):
        return epilogue.apply(problem, jnp.zeros(shape, problem.result_dtype), x)

    if (format := policy.arithmetic.format) and problem.dtype == np.float32:
        round_operand = round_off_gpu if format == "tf32" else round_to
        a, b = round_operand(a, format), round_operand(b, format)

    # cuDNN accumulates 16-bit operands in float32. Other platforms need not.
    dtype = problem.result_dtype
    wide = (
        np.dtype(np.float32)
        if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        else dtype
    )
    if problem.is_segmented or is_one_step(problem):
        first = segments.first_taps(problem, x["segment_ids"]) if problem.is_segmented else None
        forward = functools.partial(_sum_over_taps, first)
        return _solve(forward, wide, problem, policy, a, b, x.epilogue)
    return lax.platform_dependent(
        a,
        b,
        x.epilogue,
        cuda=functools.partial(
            _solve, _convolve, dtype if dtype == a.dtype else wide, problem, policy
        ),
        default=functools.partial(_solve, _convolve_cropped, wide, problem, policy),
    )


def _solve(
    forward: Forward,
    dtype: np.dtype,
    problem: Problem,
    policy: Policy,
    a: jax.Array,
    b: jax.Array,
    added: Operands,
) -> list[jax.Array]:
    """Computes the product in `dtype`, by running `forward` or its transpose."""
    if jnp.issubdtype(dtype, jnp.inexact):
        a, b = a.astype(dtype), b.astype(dtype)

    def padded(x: jax.Array, w: jax.Array) -> jax.Array:
        return forward(padding.on_copy(problem), policy, padding.pad(problem, x), w)

    if problem.role == Role.OUTPUT:
        return epilogue.apply(problem, padded(a, b), added)

    def linear(unknown: jax.Array) -> jax.Array:
        return padded(unknown, a) if problem.role == Role.INPUT else padded(a, unknown)

    unknown = jnp.zeros_like(a, shape=problem.shape(problem.role))
    # Inside a nested shard_map only a computed array has the type that the transpose expects.
    return [jax.linear_transpose(linear, unknown)(b * 1)[0].astype(problem.result_dtype)]


def with_zeros_inserted(problem: Problem) -> Problem:
    """The same product on a copy of the input that is dilated already."""
    axes = (
        axis._replace(size=(axis.size - 1) * axis.input_dilation + 1, input_dilation=1)
        for axis in problem.axes
    )
    return dataclasses.replace(problem, axes=tuple(axes))


def is_one_step(problem: Problem) -> bool:
    """Whether it is a decoding step: one window of a depthwise filter in one dimension."""
    if len(problem.axes) != 1 or not problem.group_inputs == problem.group_outputs == 1:
        return False
    axis, is_float = problem.axes[0], jnp.issubdtype(problem.dtype, jnp.floating)
    return is_float and axis == Axis(axis.taps, axis.taps, 1, (0, 0), 1)


def _sum_over_taps(
    first_taps: jax.Array | None, problem: Problem, policy: Policy, x: jax.Array, w: jax.Array
) -> jax.Array:
    """Computes a depthwise 1-D filter as elementwise arithmetic, which XLA can fuse with its
    neighbours."""
    (axis,), taps = problem.axes, jnp.arange(len(w))

    def in_segment(tap: jax.Array | int, products: jax.Array) -> jax.Array:
        return (
            products if first_taps is None else jnp.where(tap >= first_taps[..., None], products, 0)
        )

    if is_one_step(problem):
        return in_segment(taps[None, :, None], x * w.swapaxes(0, 1)).sum(1, keepdims=True)
    x = jnp.pad(x, [(0, 0), axis.padding, (0, 0)])

    def term(tap: jax.Array | int, weights: jax.Array) -> jax.Array:
        return in_segment(tap, lax.dynamic_slice_in_dim(x, tap, axis.positions, 1) * weights[None])

    if len(w) <= _MOST_UNROLLED_TAPS:
        return functools.reduce(jnp.add, map(term, range(len(w)), w))
    return lax.scan(lambda y, own: (y + term(*own), None), term(0, w[0]), (taps[1:], w[1:]))[0]


def _convolve(problem: Problem, policy: Policy, x: jax.Array, w: jax.Array) -> jax.Array:
    rank = len(problem.axes)
    data = (0, rank + 1, *range(1, rank + 1))
    if any(jax.export.is_symbolic_dim(side) for axis in problem.axes for side in axis.padding):
        edges = [(*axis.padding, axis.input_dilation - 1) for axis in problem.axes]
        x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
        axes = (
            axis._replace(size=size, padding=(0, 0), input_dilation=1)
            for axis, size in zip(problem.axes, x.shape[1:])
        )
        problem = dataclasses.replace(problem, axes=tuple(axes))  # lax takes only known padding.
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in problem.axes],
        padding=[axis.padding for axis in problem.axes],
        lhs_dilation=[axis.input_dilation for axis in problem.axes],
        rhs_dilation=[axis.dilation for axis in problem.axes],
        dimension_numbers=lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data),
        feature_group_count=problem.groups,
        precision=policy.arithmetic.precision,
        preferred_element_type=None
        if jnp.issubdtype(x.dtype, jnp.inexact)
        else problem.result_dtype,
    )


def _convolve_cropped(problem: Problem, policy: Policy, x: jax.Array, w: jax.Array) -> jax.Array:
    """Keeps negative padding out of the convolution and its transposes.

    Up to jax 0.11, XLA's CPU convolution gives wrong numbers when it both crops and pads.
    """
    if any(jax.export.is_symbolic_dim(size) for size in (*x.shape[1:-1], *w.shape[:-2])):
        return _convolve(problem, policy, x, w)
    edges, axes = [], []
    for axis in problem.axes:
        before = axis.padding[0]
        read = (axis.positions - 1) * axis.stride + axis.reach
        after = read - before - ((axis.size - 1) * axis.input_dilation + 1)
        if 0 <= before < axis.reach and 0 <= after < axis.reach:
            edges.append((0, 0, 0))
            axes.append(axis._replace(padding=(before, after)))
        else:
            edges.append((before, after, axis.input_dilation - 1))
            axes.append(axis._replace(size=read, padding=(0, 0), input_dilation=1))
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    return _convolve(dataclasses.replace(problem, axes=tuple(axes)), policy, x, w)
