"""Draws a call of `conv`."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxplay
from tests.drawn.case import Case, as_multiplied, twice


def draw(family, own):
    dtype = np.dtype(family.pick(jnp.bfloat16, jnp.bfloat16, np.float16, np.float32))
    rank, kind = family.pick(1, 2, 2, 3), family.pick("dense", "depthwise", "narrow")
    groups, inputs, outputs = {
        "dense": (family.pick(1, 1, 2), 8 * family.size(12), 8 * family.size(12)),
        "depthwise": (family.size(70), 1, family.pick(1, 1, 2)),
        "narrow": (family.pick(1, 1, 3, 8), family.size(12), family.size(20)),
    }[kind]
    most_taps = {1: 9 if kind == "dense" else 150, 2: 7, 3: 3}[rank]
    taps = [family.size(most_taps) for _ in range(rank)]
    stride, dilation = ([family.pick(1, 1, 1, 2, 3) for _ in range(rank)] for _ in range(2))
    padding = [(family.integers(-1, 4), family.integers(-1, 4)) for _ in range(rank)]
    settings = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    settings |= {"flip": family.chance(0.2), "precision": family.pick(None, None, "highest")}
    # `vmap` can add groups, and `implicit_gemm` declines narrow ones.
    is_wide = kind == "dense" and min(inputs, outputs) >= 16
    backend = family.pick(None, "fft", "direct", "implicit_gemm" if is_wide else "direct")

    sizes = [
        max(2, own.size({1: 300, 2: 20, 3: 6}[rank]) + (count - 1) * spacing - sum(sides))
        for count, spacing, sides in zip(taps, dilation, padding)
    ]
    x_shape, w_shape = (own.size(4), *sizes, groups * inputs), (*taps, inputs, groups * outputs)
    offset, spread = own.pick(0, 0, 50), (math.prod(taps) * inputs) ** -0.5
    operands = {
        "x": lambda: twice(own.normal(x_shape, dtype, mean=offset)),
        "w": lambda: twice(own.normal(w_shape, dtype, spread)),
    }
    if family.chance(0.5):
        operands["bias"] = lambda: twice(own.normal(groups * outputs, dtype))

    def ours(**arrays):
        try:
            return jaxplay.conv(**arrays, **settings, implementation=backend)
        except jaxplay.BackendUnavailableError:
            return jaxplay.conv(**arrays, **settings)

    return Case(
        f"conv of {dtype} on {backend}, x {x_shape} around {offset}, w {w_shape}, with "
        f"{list(operands)[2:]}, {settings}",
        dtype,
        operands,
        list(operands),
        ours,
        functools.partial(_plain, **settings),
        [{"x": 0}, {"x": 1}, {"w": rank + 1}, {"x": rank + 1, "w": rank}],
    )


def _plain(arrays, *, stride, dilation, padding, groups, flip, precision):
    """Sums in float32 or more, and rounds once."""
    dtype, rank = arrays["x"].dtype, len(stride)
    wide = jnp.promote_types(dtype, np.float32)
    x, w = (as_multiplied(arrays[name], precision).astype(wide) for name in "xw")
    x = lax.pad(x, np.zeros((), wide), [(0, 0, 0), *((*sides, 0) for sides in padding), (0, 0, 0)])
    data = (0, rank + 1, *range(1, rank + 1))
    y = lax.conv_general_dilated(
        *(x, jnp.flip(w, range(rank)) if flip else w, stride, "VALID", None, dilation),
        lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data),
        groups,
    )
    if "bias" in arrays:
        y += jnp.expand_dims(arrays["bias"].astype(wide), range(rank + 1))
    return as_multiplied(y.astype(dtype), precision)
