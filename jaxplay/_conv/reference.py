"""The `xla` back end: `lax.conv_general_dilated` and its transposes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._conv.spec import Policy, Problem, Role


def convolve(problem: Problem, policy: Policy, x: jax.Array, w: jax.Array) -> jax.Array:
    """The forward, in the types that `lax` gives it."""
    rank = len(problem.axes)
    data = (0, rank + 1, *range(1, rank + 1))
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=[axis.stride for axis in problem.axes],
        padding=[axis.padding for axis in problem.axes],
        lhs_dilation=[axis.input_dilation for axis in problem.axes],
        rhs_dilation=[axis.dilation for axis in problem.axes],
        dimension_numbers=lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data),
        feature_group_count=problem.groups,
        precision=policy.precision,
        preferred_element_type=problem.result_dtype if _is_exact(problem.dtype) else None,
    )


def _is_exact(dtype: np.dtype) -> bool:
    return not jnp.issubdtype(dtype, jnp.inexact)


def product(problem: Problem, policy: Policy, a: jax.Array, b: jax.Array) -> jax.Array:
    shape = problem.shape(problem.role)
    if 0 in (*a.shape, *b.shape, *shape):
        return jnp.zeros(shape, problem.result_dtype)
    if _is_exact(problem.dtype):
        return convolve(problem, policy, a, b)

    def in_type(dtype: np.dtype, a: jax.Array, b: jax.Array) -> jax.Array:
        return _solve(problem, policy, a.astype(dtype), b.astype(dtype)).astype(problem.result_dtype)

    widest = max(problem.dtype, problem.result_dtype, key=lambda dtype: dtype.itemsize)
    if widest.itemsize >= 4:
        return in_type(widest, a, b)
    # cuDNN accumulates 16-bit operands in float32. Other platforms need not.
    wide = functools.partial(in_type, np.dtype(np.float32))
    if problem.dtype != problem.result_dtype:
        return wide(a, b)
    return lax.platform_dependent(a, b, cuda=functools.partial(in_type, widest), default=wide)


def _solve(problem: Problem, policy: Policy, a: jax.Array, b: jax.Array) -> jax.Array:
    if problem.role == Role.OUTPUT:
        return convolve(problem, policy, a, b)

    def forward(unknown: jax.Array) -> jax.Array:
        x, w = (unknown, a) if problem.role == Role.INPUT else (a, unknown)
        return convolve(problem, policy, x, w)

    unknown = jnp.zeros_like(a, shape=problem.shape(problem.role))
    return jax.linear_transpose(forward, unknown)(b)[0]
