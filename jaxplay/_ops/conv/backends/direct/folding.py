"""How the halo kernels see a product: three axes of folded windows.

A position gives `fold` neighbouring results on each axis, and its window holds all of theirs. The
filter is spread over that larger window, with zeros. With fewer than three spatial axes, the batch
is one more, so that a box of positions can span small images.
"""

import dataclasses
import math
from collections.abc import Sequence

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._base.reasons import Reason
from jaxplay._ops.conv.spec import Axis, Problem, Role

TOEPLITZ_PIXELS = 8  # Pixels in a Toeplitz unit.
TOEPLITZ_ROWS = 2
_TOEPLITZ_FROM_TAPS = 100
_MAX_FOLDED_ELEMENTS = 2**24


@dataclasses.dataclass(frozen=True)
class FoldedAxis:
    """One axis of folded windows.

    Position `i` reads `corner + i * stride + k * dilation` at tap `k`.
    """

    size: int  # The length of the array that is read.
    results: int
    fold: int
    corner: int
    stride: int
    dilation: int
    taps: int
    # The rule of ffi/kernels/conv/halo/filter.cuh. It counts a Toeplitz window in pixels.
    first: int = 0
    per_tap: int = 1
    per_result: int = 0

    @property
    def positions(self) -> int:
        return ceil_div(self.results, self.fold)

    @property
    def step(self) -> int:
        """The spacing of the pixels that some window reads."""
        return math.gcd(self.stride, self.dilation) if self.taps > 1 else self.stride


FoldedAxes = tuple[FoldedAxis, ...]


def is_toeplitz(problem: Problem) -> bool:
    """Whether a depthwise filter is so large that arithmetic, not memory, would be the limit."""
    last = problem.axes[-1]
    return (
        problem.group_inputs == problem.group_outputs == 1
        and problem.groups % TOEPLITZ_PIXELS == 0
        and problem.dtype.itemsize == 2
        and last.stride == last.dilation == 1
        and last.taps >= TOEPLITZ_PIXELS
        and problem.taps >= _TOEPLITZ_FROM_TAPS
    )


def axes_of(problem: Problem) -> tuple[Axis, ...]:
    outer = (Axis(1, 1, 1, (0, 0), 1), Axis(problem.batch, 1, 1, (0, 0), 1))
    return (*outer, *problem.axes)[-3:]


def images(problem: Problem) -> int:
    return problem.batch if len(problem.axes) == 3 else 1


def mixes_images(problem: Problem, box: Sequence[int]) -> bool:
    """Whether a box of positions spans images that a channel pass must sum apart."""
    per_image = problem.channel_pass is not None and problem.channel_pass.per_image
    return per_image and math.prod(box[: -len(problem.axes)]) > 1


def folded_axes(problem: Problem) -> FoldedAxes:
    axes, backward = axes_of(problem), problem.role == Role.INPUT
    folds = [axis.stride if backward else 1 for axis in axes]
    if is_toeplitz(problem):
        folds[2] = TOEPLITZ_PIXELS
        folds[1] *= TOEPLITZ_ROWS if axes[1].taps > 1 and axes[1].dilation == 1 else 1
    elif problem.role != Role.FILTER and axes[2].dilation == 1:
        # Fills the eight columns of an mma.
        folds[2] *= max(1, 8 // (math.prod(folds) * problem.group_channels[1]))
    *outer, last = map(_backward if backward else _forward, axes, folds)
    return (*outer, _in_toeplitz_units(last) if is_toeplitz(problem) else last)


def _forward(axis: Axis, fold: int) -> FoldedAxis:
    dilation = math.gcd(axis.dilation, axis.stride) if fold > 1 else axis.dilation
    taps = ((fold - 1) * axis.stride + axis.reach - 1) // dilation + 1
    return FoldedAxis(
        *(axis.size, axis.positions, fold, -axis.padding[0], fold * axis.stride, dilation, taps),
        per_tap=dilation,
        per_result=-axis.stride,
    )


def _backward(axis: Axis, fold: int) -> FoldedAxis:
    """Folds one axis of an input gradient.

    Input `f` gets a term from position `(f + before - tap * dilation) / stride`, if that is whole.
    """
    before, stride = axis.padding[0], axis.stride
    corner = ceil_div(before - (axis.reach - 1), stride)
    dilation = axis.dilation if fold == 1 else 1
    taps = ((fold - 1 + before) // stride - corner) // dilation + 1
    return FoldedAxis(
        *(axis.positions, axis.size, fold, corner, fold // stride, dilation, taps),
        first=before - corner * stride,
        per_tap=-dilation * stride,
        per_result=1,
    )


def _in_toeplitz_units(along: FoldedAxis) -> FoldedAxis:
    return dataclasses.replace(
        along, dilation=TOEPLITZ_PIXELS, taps=ceil_div(along.taps, TOEPLITZ_PIXELS)
    )


def over_results(folded: FoldedAxes, toeplitz: bool) -> FoldedAxes:
    """The axes of windows that cover each position's own results, and nothing else."""
    *outer, last = (FoldedAxis(s.results, s.results, s.fold, 0, s.fold, 1, s.fold) for s in folded)
    return (*outer, _in_toeplitz_units(last) if toeplitz else last)


def why_not_foldable(problem: Problem) -> list[Reason]:
    """The reasons why the halo kernels cannot run this product, or either of the other two."""
    for role in (Role.OUTPUT, Role.INPUT):
        own = dataclasses.replace(problem, role=role)
        folded, (read, written) = folded_axes(own), own.group_channels
        depth = math.prod(along.taps for along in folded) * round_up(read, 8)
        columns = round_up(math.prod(along.fold for along in folded) * written, 8)
        if (elements := problem.groups * depth * columns) > _MAX_FOLDED_ELEMENTS:
            cause = f"the filter would take {elements:,} elements on the tensor cores; it takes"
            return [Reason(f"{cause} {_MAX_FOLDED_ELEMENTS:,}.", "Use implicit_gemm or xla.")]
    return []
