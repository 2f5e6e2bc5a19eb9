"""Scales arrays into the range of FP8, and rounds them to it.

Every scale is a power of two. So scaling adds no error, and what FP8 holds already stays exact.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

E4M3 = np.dtype(jnp.float8_e4m3fn)
LARGEST = 448.0
_EXPONENT_BITS = np.int32(0x7F800000)
_LEAST_SCALE = np.float32(2.0**-120)


def largest(x: jax.Array, axes: Sequence[int], counts: jax.Array | None = None) -> jax.Array:
    """The largest finite magnitude along the axes, in float32. Those axes keep a size of one.

    It skips the elements where `counts` is false, which broadcasts to `x`.
    """
    # XLA stores the masked sizes before it reduces columns, so they stay in a narrow type.
    sizes = jnp.abs(x.astype(jnp.bfloat16) if x.dtype.itemsize == 1 else x)
    is_counted = sizes < np.inf if counts is None else counts & (sizes < np.inf)
    top = jnp.max(jnp.where(is_counted, sizes, 0), tuple(axes), keepdims=True, initial=0)
    return top.astype(np.float32)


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
