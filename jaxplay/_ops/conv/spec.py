"""What a convolution is, once its arguments have been checked.

Three arrays take part, all channels-last: the input (N, *spatial, C), the filter
(*taps, C // groups, O) and the output (N, *positions, O). Any two give the third: the forward
gives the output, and the two gradients the input and the filter.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import numpy as np
from jax import core

from jaxplay._codegen.function import ScalarFunction
from jaxplay._dispatch.features import NO_FEATURE, options_in_use
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv.operands import FACTORS, PASS_AFFINE, PASS_ARRAYS, PROLOGUE, Operands

PADDING_MODES = ("zeros", "circular", "reflect", "replicate")
# The name of an activation's first argument. The others are named operands.
PREACTIVATION = "preactivation"
PASS_ARGUMENTS = ("value", "normalised", "side")  # The arguments of a channel pass's function.
# A pass's results for each channel. The last is what rounding took from a mean, or else zero.
SUMS = ("first", "second", "remainder")


class Role(enum.IntEnum):
    INPUT = 0
    FILTER = 1
    OUTPUT = 2

    @property
    def operand(self) -> str:
        """The array's name among `Operands`."""
        return self.name.lower()

    def others(self) -> tuple["Role", "Role"]:
        """The operands, in order, of the product that gives this array."""
        first, second = (role for role in Role if role != self)
        return first, second


class Axis(NamedTuple):
    """The geometry of a convolution along one spatial axis."""

    size: int
    taps: int
    stride: int
    padding: tuple[int, int]
    dilation: int
    input_dilation: int = 1

    @property
    def reach(self) -> int:
        return core.max_dim(0, (self.taps - 1) * self.dilation + 1)

    @property
    def positions(self) -> int:
        padded = core.max_dim(0, (self.size - 1) * self.input_dilation + 1) + sum(self.padding)
        if padded == 0:
            return 0
        return core.max_dim(0, (padded - self.reach) // self.stride + 1)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A convolution's geometry and options, without its batch and channel counts.

    A field that differs from its default is a feature.
    """

    axes: tuple[Axis, ...]
    groups: int
    padding_mode: str = "zeros"
    activation: ScalarFunction | None = None
    saves_preactivation: bool = False  # The preactivation is a second result.
    # What is convolved is this function of the normalised input. See backends/prologue.py.
    prologue: ScalarFunction | None = None
    # Why an activation follows the product, and is not part of it. Only `explain` reads this.
    why_not_fused: str | None = dataclasses.field(default=None, metadata=NO_FEATURE)

    def linear(self) -> "Spec":
        """Returns the spec without its activation."""
        return dataclasses.replace(
            self, activation=None, saves_preactivation=False, why_not_fused=None
        )

    def without_prologue(self) -> "Spec":
        return dataclasses.replace(self, prologue=None)


@dataclasses.dataclass(frozen=True)
class ChannelPass:
    """Elementwise work on an array, and two sums for each channel. See backends/channel_pass."""

    moments: bool  # The sums are the result's mean and variance.
    per_image: bool  # Each image has its own sums, center, scale and shift.
    function: ScalarFunction | None = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """One of the three products, with all its sizes."""

    role: Role  # The role of the array that it computes.
    axes: tuple[Axis, ...]
    groups: int
    batch: int
    inputs: int  # The input channels of all groups together.
    outputs: int
    dtype: np.dtype  # The type of the factors.
    result_dtype: np.dtype
    # The names of the operands besides the factors, and of the options in use.
    features: tuple[str, ...] = ()
    padding_mode: str = "zeros"
    activation: ScalarFunction | None = None
    saves_preactivation: bool = False
    prologue: ScalarFunction | None = None
    channel_pass: ChannelPass | None = None  # It runs on the product's rounded result.

    @classmethod
    def of(cls, role: Role, spec: Spec, x: Operands, dtype: np.dtype) -> "Problem":
        batch = x["output" if role == Role.INPUT else "input"].shape[0]
        outputs = x["filter" if role == Role.OUTPUT else "output"].shape[-1]
        inputs = x["filter"].shape[-2] * spec.groups if role == Role.INPUT else x["input"].shape[-1]
        return cls(
            *(role, spec.axes, spec.groups, batch, inputs, outputs),
            dtype=x[role.others()[0].operand].dtype,
            result_dtype=dtype,
            features=(*(name for name in x if name not in FACTORS), *options_in_use(spec)),
            padding_mode=spec.padding_mode,
            activation=spec.activation,
            saves_preactivation=spec.saves_preactivation,
            prologue=spec.prologue,
        )

    def with_pass(self, channel_pass: ChannelPass | None) -> "Problem":
        """Returns the problem followed by this pass, or by none."""
        of_pass = ("channel_pass", *(() if channel_pass else (*PASS_ARRAYS, *PASS_AFFINE)))
        features = [name for name in self.features if name not in of_pass]
        features += ["channel_pass"] * (channel_pass is not None)
        return dataclasses.replace(self, features=tuple(features), channel_pass=channel_pass)

    def without_prologue(self) -> "Problem":
        features = tuple(name for name in self.features if name not in ("prologue", *PROLOGUE))
        return dataclasses.replace(self, features=features, prologue=None)

    def under(self, policy: Policy) -> "Problem":
        """Returns the problem with its operands in the type that the math mode multiplies in."""
        if self.result_dtype != np.float32:
            return self
        return dataclasses.replace(self, dtype=policy.arithmetic.operand_type(self.dtype))

    @property
    def is_transposed(self) -> bool:
        return any(axis.input_dilation > 1 for axis in self.axes)

    @property
    def is_segmented(self) -> bool:
        return "segment_ids" in self.features

    @property
    def is_fused(self) -> bool:
        """Whether the epilogue holds more than a bias."""
        return self.activation is not None or "residual" in self.features

    @property
    def is_empty(self) -> bool:
        return any(0 in self.shape(role) for role in Role)

    @property
    def group_inputs(self) -> int:
        return self.inputs // self.groups

    @property
    def group_outputs(self) -> int:
        return self.outputs // self.groups

    @property
    def group_channels(self) -> tuple[int, int]:
        """A group's channels that the product reads, and those that it writes."""
        if self.role == Role.INPUT:
            return self.group_outputs, self.group_inputs
        return self.group_inputs, self.group_outputs

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def multiply_adds(self) -> int:
        """The product's multiply-adds.

        Padding counts, and the zeros of an input dilation do not.
        """
        windows = math.prod(self.shape(Role.OUTPUT)[:-1])
        inserted = math.prod(axis.input_dilation for axis in self.axes)
        return windows * math.prod(self.shape(Role.FILTER)) // inserted

    def shape(self, role: Role) -> tuple[int, ...]:
        if role == Role.INPUT:
            return (self.batch, *(axis.size for axis in self.axes), self.inputs)
        if role == Role.FILTER:
            return (*(axis.taps for axis in self.axes), self.group_inputs, self.outputs)
        return (self.batch, *(axis.positions for axis in self.axes), self.outputs)
