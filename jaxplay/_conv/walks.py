"""How TMA's im2col mode walks an array for each of the three products."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from jaxplay._conv.spec import Axis, Problem, Role
from jaxplay._runtime.arguments import Buffer, TensorMap, divisor
from jaxplay._runtime.integers import ceil_div

# The width of a corner or a tap offset in a tensor map, by the number of spatial axes.
_COORDINATE_BITS = {1: 16, 2: 8, 3: 5}
_MAX_STRIDE = 8


@dataclasses.dataclass(frozen=True)
class Walk:
    """Windows along one axis. Window `i` reads `corner + i * stride + j * dilation` at tap `j`."""

    size: int  # Of the array that is read.
    positions: int
    taps: int
    corner: int
    stride: int
    dilation: int
    # Tap j is the filter's `first_tap + j * tap_step`, and window i gives the result's
    # `first_result + i * result_step`.
    first_tap: int = 0
    tap_step: int = 1
    first_result: int = 0
    result_step: int = 1

    @property
    def upper_corner(self) -> int:
        """The last window's corner, counted from the array's last element."""
        return self.corner + (self.positions - 1) * self.stride - (self.size - 1)


Walks = tuple[Walk, ...]


def walks_of(problem: Problem) -> list[Walks]:
    """One entry per launch. The input gradient has one for each phase that any tap reaches."""
    if problem.role == Role.INPUT:
        return list(itertools.product(*map(_phases, problem.axes)))
    return [tuple(map(_forward, problem.axes))]


def _forward(axis: Axis) -> Walk:
    stride = axis.stride if axis.positions > 1 else 1
    return Walk(axis.size, axis.positions, axis.taps, -axis.padding[0], stride, axis.dilation)


def _phases(axis: Axis) -> list[Walk]:
    """Input positions with one remainder modulo the stride hear from the same taps."""
    common = math.gcd(axis.stride, axis.dilation)
    tap_step = axis.stride // common
    phases = []
    for last_tap in range(axis.taps - 1, max(axis.taps - 1 - tap_step, -1), -1):
        back, remainder = divmod(last_tap * axis.dilation - axis.padding[0], axis.stride)
        if remainder < axis.size:
            phases.append(
                Walk(
                    size=axis.positions,
                    positions=ceil_div(axis.size - remainder, axis.stride),
                    taps=last_tap // tap_step + 1,
                    corner=-back,
                    stride=1,
                    dilation=axis.dilation // common,
                    first_tap=last_tap,
                    tap_step=-tap_step,
                    first_result=remainder,
                    result_step=axis.stride,
                )
            )
    return phases


def why_not_walkable(problem: Problem) -> list[str]:
    """The limits of im2col that the forward or a gradient exceeds."""
    rank = len(problem.axes)
    limit = 2 ** (_COORDINATE_BITS[rank] - 1)
    reasons = []
    for index, axis in enumerate(problem.axes):
        if _forward(axis).stride > _MAX_STRIDE:
            reasons.append(f"axis {index} has stride {axis.stride}; TMA takes up to {_MAX_STRIDE}.")
        if not all(
            -limit <= walk.corner < limit
            and -limit <= walk.upper_corner < limit
            and (walk.taps - 1) * walk.dilation < 2 * limit
            for walk in (_forward(axis), *_phases(axis))
        ):
            reasons.append(
                f"axis {index} has a filter that spans {axis.reach} and padding {axis.padding}; "
                f"in {rank}-D, TMA keeps windows within {limit} of the array's edges."
            )
    return reasons


def pixels(batch: int, walks: Walks) -> int:
    return batch * math.prod(walk.positions for walk in walks)


def taps(walks: Walks) -> int:
    return math.prod(walk.taps for walk in walks)


def im2col_map(buffer: Buffer, walks: Walks, box: tuple[int, int]) -> TensorMap:
    inner_first = walks[::-1]
    return TensorMap(
        buffer,
        sizes=buffer.shape[::-1],
        strides=[buffer.stride(axis) for axis in range(len(walks), -1, -1)],
        box=box,
        steps=[1, *(walk.stride for walk in inner_first), 1],
        lower_corner=[walk.corner for walk in inner_first],
        upper_corner=[walk.upper_corner for walk in inner_first],
    )


def windows(walks: Walks) -> dict[str, Any]:
    """The kernels' `Windows`."""
    axes = [
        {
            "positions": divisor(walk.positions),
            "taps": divisor(walk.taps),
            "corner": walk.corner,
            "stride": walk.stride,
            "dilation": walk.dilation,
        }
        for walk in reversed(walks)
    ]
    return {"axes": axes}


def placement(sizes: Sequence[int], starts: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """The kernels' `Placement` into an array of `sizes`, from each axis's (first, step)."""
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    steps = [min(step, size) * stride for (_, step), size, stride in zip(starts, sizes, strides)]
    return {
        "first": sum(first * stride for (first, _), stride in zip(starts, strides)),
        "steps": steps[::-1],
        "outer_step": math.prod(sizes),
    }
