"""The arrays that the attention primitives take and give, and the pass that they ask for."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxplay._base.operands import Names
from jaxplay._dispatch.features import Pass
from jaxplay._dispatch.primitive import Arrays
from jaxplay._dispatch.select import Choice
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.offsets import low_bits
from jaxplay._ops.attention.operands import Operands
from jaxplay._ops.attention.spec import Spec

RESULTS = ("output", "log_sum_exp")
SAVED = (*RESULTS, "remainder", "low_bits")  # The last is optional.


def saved_names(dtype: np.dtype, policy: Policy) -> Names:
    """The names of a forward's results."""
    return SAVED if low_bits.are_saved(dtype, policy) else SAVED[:-1]


class Inputs(NamedTuple):
    """The arrays of a primitive, in their order. The forward has only `x`."""

    x: Operands
    results: Arrays = ()  # The forward's results.
    directions: Sequence[Operands] = ()  # Each holds the tangents of some operands.
    cotangents: Arrays = ()  # The output's cotangent, and perhaps the log-sum-exp's.

    @classmethod
    def of(
        cls, arrays: Arrays, names: Names, saved: Names, directions: Sequence[Names] = ()
    ) -> Self:
        rest = iter(arrays)
        x, results = Operands.named(names, rest), list(Operands.named(saved, rest).values())
        return cls(x, results, [Operands.named(each, rest) for each in directions], list(rest))


class Request(NamedTuple):
    """One pass of a call, as the back ends see it when they are chosen.

    A candidate is then run on the `Inputs`, the spec, the policy, and in a backward the names of
    the `active` operands.
    """

    x: Operands
    spec: Spec
    which: Pass = Pass.FORWARD
    varied: Names = ()  # The operands by which it differentiates.
    tangent: Choice | None = None  # The second order needs the output's tangent, from this choice.

    @property
    def is_empty(self) -> bool:
        return any(0 in each.shape for each in self.x.main)
