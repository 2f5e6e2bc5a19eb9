"""The arrays of a convolution, and what their axes mean.

A product has two factors, named for their roles. Any other operand belongs to its epilogue.
"""

from typing import Self

import jax

from jaxplay._runtime.operands import NamedArrays
from jaxplay._runtime.partition import Labels

FACTORS = ("input", "filter", "output")

# The axes before the spatial ones, and those after them. None if there are no spatial ones.
_AXES: dict[str, tuple[Labels | None, Labels]] = {
    "input": (("batch",), ("inputs",)),
    "filter": ((), ("inputs", "outputs")),
    "output": (("batch",), ("outputs",)),
    "bias": (None, ("outputs",)),
}


def labels(name: str, spatial_rank: int) -> Labels:
    before, after = _AXES[name]
    return after if before is None else (*before, *[None] * spatial_rank, *after)


def axis_of(label: str, name: str, spatial_rank: int) -> int | None:
    """None if the array has none. "groups" are the outer part of every array's last axis."""
    own = labels(name, spatial_rank)
    if label == "groups":
        return len(own) - 1
    return own.index(label) if label in own else None


class Operands(NamedArrays):
    """The two factors come first, in the order of their roles."""

    @property
    def factors(self) -> Self:
        return type(self)(**{name: self[name] for name in FACTORS if name in self})

    @property
    def epilogue(self) -> Self:
        return self.replace(**dict.fromkeys(FACTORS))

    def with_factors(self, **factors: jax.Array) -> Self:
        """With these in place of both factors."""
        return type(self)(**type(self)(**factors).factors, **self.epilogue)
