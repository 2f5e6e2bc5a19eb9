"""`accelerate`'s rewrite of max pooling, which changes only how its gradient is computed.

XLA's own gradient searches the input again, and adds to an array of zeros with atomics. Here the
forward keeps a byte that says which tap won each window. Each pixel of the gradient then gathers
from the few windows that hold it, in one pass and in a fixed order.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._base.checks import are_integers
from jaxplay._cuda.device import Device, current_device
from jaxplay._jaxpr.jaxprs import Equation
from jaxplay._ops.conv.backends.limits import KERNEL_TYPES
from jaxplay._ops.conv.fusion.activation import lean_tangent
from jaxplay._rewrite.patterns.pattern import Pattern

_MOST_TAPS = 27  # Each tap is a term of one fused loop.


class _Windows(NamedTuple):
    """Each field has an entry for every axis of the array."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @property
    def pooled(self) -> list[int]:
        """The axes along which a window is more than the element at its own place."""
        return [axis for axis, own in enumerate(zip(*self)) if own != (1, 1, (0, 0))]

    @property
    def pooled_taps(self) -> list[int]:
        return [self.taps[axis] for axis in self.pooled]

    @property
    def places(self) -> list[int]:
        """Where those axes' second halves lie, once each has been split in two."""
        return [axis + earlier + 1 for earlier, axis in enumerate(self.pooled)]


class MaxPooling(Pattern):
    op, primitives = "conv", ("reduce_window_max",)

    @staticmethod
    def read_settings() -> Device | None:
        return current_device()

    def rewrite(self, eqn: Equation) -> list[jax.Array] | None:
        if eqn.primitive.name not in self.primitives or self.settings is None:
            return None
        params, aval, result = eqn.params, eqn.invars[0].aval, eqn.outvars[0].aval
        own = _Windows(
            *(tuple(params[n]) for n in ("window_dimensions", "window_strides", "padding"))
        )
        numbers = (*aval.shape, *own.taps, *own.strides, *itertools.chain(*own.padding))
        if not are_integers(numbers) or min(numbers) < 0 or 0 in (aval.size, result.size):
            return None
        is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1}
        is_small = max(math.prod(own.taps), math.prod(own.strides)) <= _MOST_TAPS
        is_whole = not any(aval.sharding.spec[axis] for axis in own.pooled)
        if not (is_plain and is_small and is_whole and aval.dtype in KERNEL_TYPES):
            return None
        return [_max_pool(own, self.body.read(eqn.invars[0]))]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _max_pool(windows: _Windows, x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, -np.inf, lax.max, *windows)


@_max_pool.defjvp
def _jvp(
    windows: _Windows, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    best, *others = _taps(windows, primals[0], -np.inf)
    winner, has_nan = jnp.zeros_like(best, np.int8), jnp.isnan(best)
    for number, tap in enumerate(others, 1):
        stays = best >= tap  # As in XLA, the first of equals wins.
        best, winner = jnp.where(stays, best, tap), jnp.where(stays, winner, np.int8(number))
        has_nan |= jnp.isnan(tap)
    # Without the barrier, XLA may keep the input and find the winners again in the backward.
    result, winner = lax.optimization_barrier((jnp.where(has_nan, np.nan, best), winner))

    def picked(x: jax.Array) -> jax.Array:
        total: Any = 0
        for firsts, cells in _overlapped_cells(windows, x, 0):
            number: Any = np.int8(0)
            is_read: Any = np.True_
            for axis, first, taps in zip(windows.places, firsts, windows.pooled_taps):
                tap = lax.broadcasted_iota(np.int8, cells.shape, axis) + np.int8(first)
                number, is_read = number * np.int8(taps) + tap, is_read & (tap >= 0) & (tap < taps)
            wins = is_read & (jnp.expand_dims(winner, windows.places) == number)
            total += jnp.where(wins, cells, 0)
        return total.sum(windows.places)

    return result, lean_tangent(picked, tangents[0])


def _taps(windows: _Windows, x: jax.Array, fill: float) -> list[jax.Array]:
    """Returns an array for each tap, with the element of `x` that it reads in each window."""
    found = {}
    for firsts, cells in _overlapped_cells(windows, x, fill):
        for place in np.ndindex(*(cells.shape[axis] for axis in windows.places)):
            tap = np.add(firsts, place)
            if np.all((tap >= 0) & (tap < windows.pooled_taps)):
                own = dict(zip(windows.places, place))
                found[*tap] = cells[*(own.get(axis, slice(None)) for axis in range(cells.ndim))]
    return [found[tap] for tap in sorted(found)]


def _overlapped_cells(
    windows: _Windows, x: jax.Array, fill: float
) -> Iterator[tuple[list[int], jax.Array]]:
    """Cuts `x` into cells that are a stride long, and lines up each that a window overlaps.

    A pooled axis becomes two: the window, and the place in the cell. With each array come the taps
    that its first places meet. The transpose of this is a few broadcasts, where strided slices
    would give a pad between all pixels for each tap.
    """
    value = np.asarray(fill, x.dtype)
    ends = [(0, -size % stride, 0) for size, stride in zip(x.shape, windows.strides)]
    cells = lax.pad(x, value, ends)
    for axis in reversed(windows.pooled):
        cells = cells.reshape(
            *cells.shape[:axis], -1, windows.strides[axis], *cells.shape[axis + 1 :]
        )

    def along(axis: int, place: int) -> list[tuple[int, tuple[int, int, int]]]:
        taps, stride = windows.taps[axis], windows.strides[axis]
        before, after = windows.padding[axis]
        surplus = (before + x.shape[axis] + after - taps) // stride + 1 - cells.shape[place - 1]
        shifts = range(-before // stride, (taps - 1 - before) // stride + 1)
        return [(before + shift * stride, (-shift, surplus + shift, 0)) for shift in shifts]

    for choice in itertools.product(*map(along, windows.pooled, windows.places)):
        moved = {place - 1: edges for place, (_, edges) in zip(windows.places, choice)}
        edges = [moved.get(axis, (0, 0, 0)) for axis in range(cells.ndim)]
        yield [first for first, _ in choice], lax.pad(cells, value, edges)
