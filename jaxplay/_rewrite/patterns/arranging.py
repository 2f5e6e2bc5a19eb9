"""Moves the elements of real arrays from one order of factors to another."""

import math
from collections.abc import Sequence

import jax
from jax import lax
from jax.core import ShapedArray

from jaxplay._rewrite.patterns.axes import Axis, Layout, View, factors_of, flat
from jaxplay._sharding import partition

Numbers = tuple[int, ...]  # The numbers of some factors.


def arranged(sizes: Numbers, array: jax.Array, own: Numbers, axes: Sequence[Numbers]) -> jax.Array:
    """Rearranges an array whose elements run through the factors `own` to have these axes.

    It is constant along any factor that the axes lack.
    """
    wanted = [number for axis in axes for number in axis]
    array = array.reshape([sizes[i] for i in own])
    if (kept := tuple(i for i in own if i in wanted)) != own:
        array = array[tuple(slice(None) if i in wanted else 0 for i in own)]
    array = array.transpose(sorted(range(len(kept)), key=lambda i: wanted.index(kept[i])))
    present = [i for i, number in enumerate(wanted) if number in own]
    spread = lax.broadcast_in_dim(array, [sizes[i] for i in wanted], present)
    return spread.reshape([math.prod(sizes[i] for i in axis) for axis in axes])


def rearranged(array: jax.Array, own: Axis, wanted: Layout) -> jax.Array:
    """Does what `arranged` does, given the factors themselves."""
    axes = list(map(flat, wanted))
    factors = list(dict.fromkeys([*flat(own), *(factor for axis in axes for factor in axis)]))
    numbers = [tuple(map(factors.index, axis)) for axis in (flat(own), *axes)]
    return arranged(tuple(factor.size for factor in factors), array, numbers[0], numbers[1:])


def as_type(
    array: jax.Array, own: Layout, wanted: Layout, aval: ShapedArray, summed: Axis = ()
) -> jax.Array:
    """Sums over some factors, and arranges the others as `wanted`, with the sharding of `aval`."""
    axes = (summed, *wanted) if summed else wanted

    def move(array: jax.Array) -> list[jax.Array]:
        array = rearranged(array, factors_of(own), axes)
        return [array.sum(0) if summed else array]

    return partition.run_on_xla(move, [aval], array)[0]


def moved(array: jax.Array, own: View, wanted: View) -> jax.Array:
    """Turns an array laid out as `own` into one that is laid out and sharded as `wanted`."""
    return as_type(array, own.layout, wanted.layout, wanted.source.aval.update(dtype=array.dtype))
