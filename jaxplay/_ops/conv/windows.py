"""How windows slide over an array in each of the three products."""

import dataclasses
import itertools
import math

from jaxplay._base.integers import ceil_div
from jaxplay._ops.conv.spec import Axis, Problem, Role


@dataclasses.dataclass(frozen=True)
class WindowAxis:
    """Windows along one axis. Window `i` reads `corner + i * stride + j * dilation` at tap `j`."""

    size: int  # The length of the array that is read.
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

    def windows_inside(self, tap: int) -> int:
        """The number of windows in which this tap reads the array, and not its padding."""
        start = self.corner + tap * self.dilation
        first, end = (ceil_div(edge - start, self.stride) for edge in (0, self.size))
        return max(min(end, self.positions) - max(first, 0), 0)

    def without_idle_taps(self) -> "WindowAxis":
        """Leaves out the taps at either end that read only padding, but keeps at least one."""
        last_corner = self.corner + (self.positions - 1) * self.stride
        first = max(ceil_div(-last_corner, self.dilation), 0)
        end = min(ceil_div(self.size - self.corner, self.dilation), self.taps)
        if first >= end:
            return self
        return dataclasses.replace(
            self,
            taps=end - first,
            corner=self.corner + first * self.dilation,
            first_tap=self.first_tap + first * self.tap_step,
        )


Windows = tuple[WindowAxis, ...]


def windows_of(problem: Problem) -> list[Windows]:
    """The windows of each launch.

    An input gradient has a launch for each phase that a tap reaches.
    """
    if problem.role == Role.INPUT:
        return list(itertools.product(*map(phases, problem.axes)))
    return [tuple(map(forward, problem.axes))]


def writes_every_pixel(problem: Problem) -> bool:
    """Whether some tap reaches each pixel of the result. A strided input gradient may skip some."""
    return problem.role != Role.INPUT or all(
        sum(window.positions for window in phases(axis)) == axis.size for axis in problem.axes
    )


def forward(axis: Axis) -> WindowAxis:
    stride = axis.stride if axis.positions > 1 else 1
    return WindowAxis(axis.size, axis.positions, axis.taps, -axis.padding[0], stride, axis.dilation)


def phases(axis: Axis) -> list[WindowAxis]:
    """Splits an input gradient by the position's remainder modulo the stride.

    The positions of one phase get their terms from the same taps.
    """
    common = math.gcd(axis.stride, axis.dilation)
    tap_step = axis.stride // common
    found = []
    for last_tap in range(axis.taps - 1, max(axis.taps - 1 - tap_step, -1), -1):
        back, remainder = divmod(last_tap * axis.dilation - axis.padding[0], axis.stride)
        if remainder < axis.size:
            found.append(
                WindowAxis(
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
    return found
