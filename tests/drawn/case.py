"""What an operation draws, and the dice that it draws with."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from jax import lax


@dataclasses.dataclass
class Dice:
    generator: np.random.Generator

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def some(self, choices, count):
        return [choices[i] for i in sorted(self.generator.permutation(len(choices))[:count])]

    def chance(self, probability, shape=None):
        return self.generator.random(shape) < probability

    def integers(self, least, most, shape=None):
        drawn = self.generator.integers(least, most + 1, shape)
        return int(drawn) if shape is None else drawn.astype(np.int32)

    def size(self, most):
        """From 1 to `most`. Small sizes are likelier, as more goes wrong there."""
        return math.ceil(most * self.generator.random() ** 2) or 1

    def normal(self, shape, dtype, spread=1.0, mean=0.0):
        return np.asarray(self.generator.normal(mean, spread, shape)).astype(dtype)


@dataclasses.dataclass
class Case:
    description: str
    dtype: np.dtype
    # For each array argument, what draws a value: as jaxplay takes it, and as `plain` does.
    operands: dict[str, Callable]
    differentiable: list[str]
    ours: Callable  # Takes the operands by name.
    plain: Callable  # Plain `jnp` in its operands' type. Takes them as a dictionary.
    # The ways to split it over devices. Each gives an axis for some of the operands.
    splits: list[dict[str, int]]


def twice(value):
    """An operand that jaxplay and the plain formula take in the same form."""
    return value, value


def as_multiplied(x, precision):
    """What tensor cores make of an operand. Its tangent and cotangent are rounded too."""
    uses_tf32 = x.dtype == np.float32 and precision != "highest"
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10) if uses_tf32 else x
