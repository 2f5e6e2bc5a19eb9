"""The arrays of a convolution, and what their axes mean.

A product has two factors, named for their roles, and perhaps `segment_ids`. Any other operand
belongs to its prologue, its epilogue, or a channel pass after that. "input_bound" counts with the
epilogue, and only saves time: it limits the magnitudes in each image and channel of the input.
"""

from typing import Self

import jax

from jaxplay._base.operands import NamedArrays
from jaxplay._sharding.split import Labels

# The orders in memory in which the kernels for long filters take their arrays.
CHANNELS_FIRST, TAPS_LAST = (0, 2, 1), (2, 1, 0)

FACTORS = ("input", "filter", "output")
# The names of an activation's per-channel arguments. One with a value per result is "auxiliary".
PARAMETERS = tuple(f"parameter{index}" for index in range(8))
# The operands of a channel pass: whole arrays, and then float32 values for each image and channel.
PASS_ARRAYS, PASS_AFFINE = ("skip", "norm_input", "norm_side"), ("center", "scale", "shift")
PROLOGUE = tuple(f"prologue_{name}" for name in PASS_AFFINE)  # The same, for the input.

# For each operand, the labels before its spatial axes and those after. The first are None if it has
# no spatial axes.
_AXES: dict[str, tuple[Labels | None, Labels]] = {
    "input": (("batch",), ("inputs",)),
    "filter": ((), ("inputs", "outputs")),
    "output": (("batch",), ("outputs",)),
    "segment_ids": (("batch",), ()),
    **dict.fromkeys(("input_bound", *PROLOGUE), (None, ("batch", "inputs"))),
    **dict.fromkeys(("residual", "auxiliary"), (("batch",), ("outputs",))),
    **dict.fromkeys(("bias", *PARAMETERS), (None, ("outputs",))),
}


def labels(name: str, spatial_rank: int) -> Labels:
    before, after = _AXES[name]
    return after if before is None else (*before, *[None] * spatial_rank, *after)


def axis_of(label: str, name: str, spatial_rank: int) -> int | None:
    """The operand's axis with this label, or None. "groups" is the outer part of the channels."""
    own = labels(name, spatial_rank)
    if label == "groups":
        return len(own) - 1 if own[-1] else None
    return own.index(label) if label in own else None


class Operands(NamedArrays):
    """A convolution's named arrays. The two factors come first, in the order of their roles."""

    @property
    def factors(self) -> Self:
        return type(self)(**{name: self[name] for name in FACTORS if name in self})

    @property
    def epilogue(self) -> Self:
        return self.without_pass.replace(**dict.fromkeys((*FACTORS, *PROLOGUE, "segment_ids")))

    @property
    def of_pass(self) -> Self:
        return self.replace(**dict.fromkeys(self.without_pass))

    @property
    def without_pass(self) -> Self:
        return self.replace(**dict.fromkeys((*PASS_ARRAYS, *PASS_AFFINE)))

    @property
    def bilinear(self) -> Self:
        """The operands without those of the epilogue."""
        return self.replace(**dict.fromkeys(self.epilogue))

    def with_factors(self, **factors: jax.Array) -> Self:
        """Returns a copy in which these replace both factors."""
        others = self.replace(**dict.fromkeys(FACTORS))
        return type(self)(**type(self)(**factors).factors, **others)
