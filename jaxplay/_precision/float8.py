"""Scales arrays into the range of FP8, and rounds them to it.

Every scale is a power of two. So scaling adds no error, and what FP8 holds already stays exact.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

E4M3 = np.dtype(jnp.float8_e4m3fn)
LARGEST = 448.0
_EXPONENT_BITS, _EXPONENT_UNIT = np.int32(0x7F800000), 0x00800000
_LEAST_SCALE = np.float32(2.0**-120)


def largest(x: jax.Array, axes: Sequence[int], counts: jax.Array | None = None) -> jax.Array:
    """The largest finite magnitude along the axes, in float32. Those axes keep a size of one.

    It skips the elements where `counts` is false, which broadcasts to `x`.
    """
    # A further unit of the exponent turns what is not finite negative. With `where` in its place,
    # XLA stores the whole condition.
    bits = lax.bitcast_convert_type(jnp.abs(x.astype(np.float32)), np.int32) + _EXPONENT_UNIT
    bits = bits if counts is None else bits * counts.astype(np.int32)
    # Otherwise XLA gives it the layout of an FP8 operand, and stores it transposed.
    bits = with_layout_constraint(bits, Layout(tuple(range(bits.ndim))))
    top = jnp.max(bits, tuple(axes), keepdims=True, initial=_EXPONENT_UNIT)
    return lax.bitcast_convert_type(top - _EXPONENT_UNIT, np.float32)


def scale_for(bound: jax.Array) -> jax.Array:
    """The power of two by which magnitudes up to `bound` are divided, to just fit into E4M3."""
    bits = lax.bitcast_convert_type(bound * np.float32(2 / LARGEST), np.int32)
    return jnp.maximum(lax.bitcast_convert_type(bits & _EXPONENT_BITS, np.float32), _LEAST_SCALE)


def quantised(
    x: jax.Array, axes: Sequence[int], bound: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns `x` in E4M3, and scales that are shared along the axes. An infinity becomes NaN.

    A `bound` on the magnitudes, which broadcasts to `x`, spares reading `x` for the scales. It may
    be a thousand times too large.
    """
    scale = scale_for(largest(x if bound is None else bound, axes))
    x = x.astype(np.float32) * (1 / scale)
    return x.astype(E4M3), scale


def widened(x: jax.Array) -> jax.Array:
    """Casts FP8 to float32. Without the barrier, XLA may skip this cast and the one to FP8."""
    return lax.optimization_barrier(x).astype(np.float32)
