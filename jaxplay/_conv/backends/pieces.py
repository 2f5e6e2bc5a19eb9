"""Runs a product in pieces, one after another, so that a back end's scratch stays bounded."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._conv.backends import epilogue
from jaxplay._conv.operands import Operands, axis_of
from jaxplay._conv.spec import Problem
from jaxplay._runtime.integers import ceil_div

Product = Callable[[Problem, Operands], jax.Array]

# Neighbouring groups share cache lines, so they are the last to be split.
_GROUPS_PER_LINE = 64


class Sizes(NamedTuple):
    """Named for the labels of the axes that they span."""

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


def run(product: Product, piece: Sizes, problem: Problem, x: Operands) -> jax.Array:
    """Loops over the first size that exceeds the piece's, and within that over the others."""
    sizes, rank = Sizes.of(problem), len(problem.axes)
    label = next((name for name, own, most in zip(sizes._fields, sizes, piece) if own > most), None)
    if label is None:
        return product(problem, x)
    size, step = getattr(sizes, label), getattr(piece, label)
    # The product is summed over a size that its result lacks, and the epilogue follows the sum.
    result_axis = axis_of(label, problem.role.operand, rank)
    dtype = np.dtype(np.float32) if result_axis is None else problem.result_dtype

    def part(name: str, start: jax.Array | int, count: int) -> jax.Array:
        if (axis := axis_of(label, name, rank)) is None:
            return x[name]
        unit = x[name].shape[axis] // size
        return lax.dynamic_slice_in_dim(x[name], start * unit, count * unit, axis)

    def add_piece(result: jax.Array, start: jax.Array | int, count: int) -> jax.Array:
        own = dataclasses.replace(_resized(problem, label, count), result_dtype=dtype)
        parts = Operands(**{name: part(name, start, count) for name in x})
        if result_axis is None:
            return result + run(product, piece, own, parts.factors)
        first = start * (result.shape[result_axis] // size)
        values = run(product, piece, own, parts)
        return lax.dynamic_update_slice_in_dim(result, values, first, result_axis)

    result = jnp.zeros_like(x[x.names[0]], dtype, problem.shape(problem.role))
    result = lax.fori_loop(0, size // step, lambda i, y: add_piece(y, i * step, step), result)
    if rest := size % step:
        result = add_piece(result, size - rest, rest)
    if result_axis is None:
        result = epilogue.apply(result, x)
    return result.astype(problem.result_dtype)


def _resized(problem: Problem, name: str, size: int) -> Problem:
    groups, batch, inputs, outputs = Sizes.of(problem)._replace(**{name: size})
    return dataclasses.replace(
        problem, groups=groups, batch=batch, inputs=groups * inputs, outputs=groups * outputs
    )
