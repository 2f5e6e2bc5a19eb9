"""Describes windows to TMA's im2col mode, and to the kernels that use it."""

import math
from collections.abc import Sequence

from jaxplay._base.reasons import Reason
from jaxplay._cuda.arguments import Buffer, Struct, TensorMap, fast_divmod
from jaxplay._ops.conv.spec import Problem
from jaxplay._ops.conv.windows import Windows, forward, phases, windows_of

# The width of a corner or a tap offset in a tensor map, by the number of spatial axes.
_COORDINATE_BITS = {1: 16, 2: 8, 3: 5}
_MAX_STRIDE = 8


def why_not_im2col(problem: Problem) -> list[Reason]:
    """The limits of im2col that the forward or a gradient exceeds."""
    rank = len(problem.axes)
    limit = 2 ** (_COORDINATE_BITS[rank] - 1)
    reasons = []
    for index, axis in enumerate(problem.axes):
        if forward(axis).stride > _MAX_STRIDE:
            reasons.append(f"axis {index} has stride {axis.stride}; TMA takes up to {_MAX_STRIDE}.")
        if not all(
            -limit <= window.corner < limit
            and -limit <= window.upper_corner < limit
            and (window.taps - 1) * window.dilation < 2 * limit
            for window in (forward(axis), *phases(axis))
        ):
            reasons.append(
                f"axis {index} has a filter that spans {axis.reach} and padding {axis.padding}; "
                f"in {rank}-D, TMA keeps windows within {limit} of the array's edges."
            )
    return list(map(Reason, reasons))


def launches(problem: Problem) -> list[Windows]:
    """The windows of each launch, without the taps that would only multiply padded zeros."""
    if problem.padding_mode != "zeros":
        return windows_of(problem)
    return [tuple(axis.without_idle_taps() for axis in each) for each in windows_of(problem)]


def pixels(batch: int, windows: Windows) -> int:
    return batch * math.prod(window.positions for window in windows)


def taps(windows: Windows) -> int:
    return math.prod(window.taps for window in windows)


def im2col_map(buffer: Buffer, windows: Windows, box: tuple[int, int]) -> TensorMap:
    inner_first = windows[::-1]
    return TensorMap(
        buffer,
        sizes=buffer.shape[::-1],
        strides=[buffer.stride(axis) for axis in range(len(windows), -1, -1)],
        box=box,
        steps=[1, *(window.stride for window in inner_first), 1],
        lower_corner=[window.corner for window in inner_first],
        upper_corner=[window.upper_corner for window in inner_first],
        tf32=buffer.dtype.itemsize == 4,
    )


def windows_struct(windows: Windows) -> Struct:
    """The kernels' `Windows`."""
    axes: list[Struct] = [
        {
            "positions": fast_divmod(window.positions),
            "taps": fast_divmod(window.taps),
            "corner": window.corner,
            "stride": window.stride,
            "dilation": window.dilation,
        }
        for window in reversed(windows)
    ]
    return {"axes": axes}


def placement(sizes: Sequence[int], starts: Sequence[tuple[int, int]]) -> Struct:
    """The kernels' `Placement` into an array of `sizes`, from each axis's (first, step)."""
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    steps = [min(step, size) * stride for (_, step), size, stride in zip(starts, sizes, strides)]
    return {
        "first": sum(first * stride for (first, _), stride in zip(starts, strides)),
        "steps": steps[::-1],
        "outer_step": math.prod(sizes),
    }
