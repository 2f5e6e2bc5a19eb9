"""Runs a product in pieces, one after another, so that a back end's scratch stays bounded."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._conv.reference import add_bias
from jaxplay._conv.spec import Problem, Role
from jaxplay._runtime.integers import ceil_div

Product = Callable[..., jax.Array]  # Takes a problem and its operands.

# Neighbouring groups share cache lines, so they are the last to be split.
_GROUPS_PER_LINE = 64

# The axis of each array that a size spans. The product is summed over a size that its result lacks.
_AXES = {
    "groups": {Role.INPUT: -1, Role.FILTER: -1, Role.OUTPUT: -1},
    "batch": {Role.INPUT: 0, Role.OUTPUT: 0},
    "inputs": {Role.INPUT: -1, Role.FILTER: -2},
    "outputs": {Role.FILTER: -1, Role.OUTPUT: -1},
}


class Sizes(NamedTuple):
    groups: int
    batch: int
    inputs: int  # Of one group.
    outputs: int

    @classmethod
    def of(cls, problem: Problem) -> "Sizes":
        return cls(problem.groups, problem.batch, problem.group_inputs, problem.group_outputs)


def largest(problem: Problem, fits: Callable[[Problem], bool]) -> Sizes:
    """The sizes of a piece that fits, or else all ones."""
    while not fits(problem) and max(sizes := Sizes.of(problem)) > 1:
        if sizes.groups > 1:
            by_batch = sizes.batch > 1 and sizes.batch * _GROUPS_PER_LINE > sizes.groups
            name = "batch" if by_batch else "groups"
        else:
            name = max(sizes._fields, key=functools.partial(getattr, sizes))
        problem = _resized(problem, name, ceil_div(getattr(sizes, name), 2))
    return Sizes.of(problem)


def run(product: Product, piece: Sizes, problem: Problem, *operands: jax.Array) -> jax.Array:
    """Loops over the first size that exceeds the piece's, and within that over the others."""
    sizes = Sizes.of(problem)
    name = next((name for name, own, most in zip(_AXES, sizes, piece) if own > most), None)
    if name is None:
        return product(problem, *operands)
    size, step, axes = getattr(sizes, name), getattr(piece, name), _AXES[name]
    summed = problem.role not in axes
    dtype = np.dtype(np.float32) if summed else problem.result_dtype
    a, b, *bias = operands

    def part(array: jax.Array, axis: int | None, start: jax.Array | int, count: int) -> jax.Array:
        if axis is None:
            return array
        unit = array.shape[axis] // size
        return lax.dynamic_slice_in_dim(array, start * unit, count * unit, axis)

    def add_piece(result: jax.Array, start: jax.Array | int, count: int) -> jax.Array:
        own = dataclasses.replace(_resized(problem, name, count), result_dtype=dtype)
        roles = problem.role.others()
        parts = [part(x, axes.get(role), start, count) for role, x in zip(roles, (a, b))]
        if summed:
            return result + run(product, piece, own, *parts)
        parts += [part(x, None if name == "batch" else 0, start, count) for x in bias]
        axis = axes[problem.role]
        first = start * (result.shape[axis] // size)
        return lax.dynamic_update_slice_in_dim(
            result, run(product, piece, own, *parts), first, axis
        )

    result = jnp.zeros_like(a, dtype, problem.shape(problem.role))
    result = lax.fori_loop(0, size // step, lambda i, y: add_piece(y, i * step, step), result)
    if rest := size % step:
        result = add_piece(result, size - rest, rest)
    if summed and bias:
        result = add_bias(result, *bias)
    return result.astype(problem.result_dtype)


def _resized(problem: Problem, name: str, size: int) -> Problem:
    groups, batch, inputs, outputs = Sizes.of(problem)._replace(**{name: size})
    return dataclasses.replace(
        problem, groups=groups, batch=batch, inputs=groups * inputs, outputs=groups * outputs
    )
