"""Decides which products the halo kernels on wgmma take, and cuts them into boxes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from jaxplay._base.integers import ceil_div, divisors, round_up
from jaxplay._cuda.device import Device, why_not_hopper
from jaxplay._ops.conv.backends.direct import folding
from jaxplay._ops.conv.backends.direct.wgmma_halo.layout import (
    MOST_GATHERED_CHANNELS,
    Extents,
    Halo,
)
from jaxplay._ops.conv.spec import Problem, Role

PANEL = 64  # Channels that TMA moves at once.
_TILES = ((1, 8, 8), (1, 1, 64))
_LONGEST_COPY = 256  # The longest box that TMA copies along one axis.
_MOST_STEPS = 64  # The forward unrolls its K-steps.
_MOST_GATHERED_PIXELS = 8
# The most sums that a thread can hold, by the number of warpgroups.
_MOST_SUMS = {1: 128, 2: 128, 3: 96, 4: 64}
_BARRIER_BYTES = 1024  # The shared memory of the barriers, with their padding.

# The cost model's times, in cycles of one multiprocessor.
_BOX_CYCLES = 150  # What each box spends on waits and addresses.
_STORE_CYCLES = 5  # The least that TMA takes to store a position, however few its channels.
# The bytes and the multiply-adds per cycle of the mma.sync kernels, which hardly overlap the two.
_MMA_SYNC_BYTES, _MMA_SYNC_MULTIPLY_ADDS = 10, 1000


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Problem
    halo: Halo
    tile: Extents
    warpgroups: int
    columns: int  # The N of each wgmma.
    # The stages of the filter gradient's pipeline, or of each warp's staging in the forward.
    stages: int
    strips: int = 0  # The strips that each warpgroup of the filter gradient takes.

    @functools.cached_property
    def corners(self) -> list[Extents]:
        """The first position of each tile in a box."""
        return list(itertools.product(*map(range, (0, 0, 0), self.halo.box, self.tile)))

    @property
    def grid(self) -> list[int]:
        return [ceil_div(s.positions, n) for s, n in zip(self.halo.axes, self.halo.box)]

    @property
    def box_count(self) -> int:
        return math.prod(self.grid) * folding.images(self.problem)

    @property
    def fill(self) -> float:
        """The share of the boxes that lies inside the array."""
        positions = math.prod(along.positions for along in self.halo.axes)
        return positions / math.prod((*self.grid, *self.halo.box))

    @property
    def filter_parts(self) -> tuple[int, int]:
        """The panels of outputs and the slices of taps that different blocks take."""
        return ceil_div(self.problem.outputs, PANEL), self.halo.axes[0].taps

    @property
    def storage_bytes(self) -> int:
        """The size of the kernel's `Storage`."""
        if self.problem.role == Role.FILTER:
            return self.stages * len(self.corners) * 64 * 2 * PANEL + _BARRIER_BYTES
        staging = self.stages * self.warpgroups * 64 * 2 * PANEL
        return round_up(staging + 32 * self.halo.steps * self.columns + 1, _BARRIER_BYTES)

    @property
    def halos_bytes(self) -> int:
        """The shared memory of the halos, with spare room after them.

        compute-sanitizer takes an operand of wgmma to be contiguous, so without that room it would
        see the last halo's overlapping runs pass the end.
        """
        if self.problem.role == Role.FILTER:
            return self.stages * self.halo.bytes + 32 * self.columns
        return self.warpgroups * self.halo.bytes + 32 * 64

    def cycles(self, device: Device) -> float:
        # A narrow wgmma waits for shared memory, which moves 128 bytes a cycle.
        product = max(self.columns / 2, 16 + self.columns / 4) * len(self.corners)
        rest = self.halo.bytes / 128 * (4 if self.halo.is_gathered else 1) + _BOX_CYCLES
        # With fewer stages or warpgroups, more of the wait for memory is exposed.
        if self.problem.role == Role.FILTER:
            boxes = self.box_count * math.prod(self.filter_parts)
            box = (4 * self.warpgroups * self.strips * product + rest) * (1 + 2**-self.stages)
        else:
            boxes = self.box_count
            box = max(self.halo.steps * product, _STORE_CYCLES * math.prod(self.halo.box)) + rest
            box *= 1 + 2**-self.warpgroups
        return ceil_div(boxes, device.multiprocessors) * box


def _can_run(problem: Problem, device: Device) -> bool:
    """Whether the wgmma halo kernels can run the product.

    Results move by TMA and the filter by cp.async, which both need rows of a multiple of 16 bytes.
    """
    is_plain = problem.groups == 1 and problem.padding_mode == "zeros" and not problem.is_segmented
    if why_not_hopper(device) or not is_plain or problem.dtype.itemsize != 2 or problem.outputs % 8:
        return False
    (read, written), last = problem.group_channels, problem.axes[-1]
    is_strided = any(axis.stride > 1 for axis in problem.axes)
    if problem.role == Role.INPUT and (is_strided or written % 8):
        return False
    if problem.role != Role.FILTER and (
        problem.result_dtype != problem.dtype or written > 2 * PANEL
    ):
        return False
    if read > MOST_GATHERED_CHANNELS:
        return read % 8 == 0 and read <= PANEL and not is_strided
    fits_a_row = last.stride in (2, 4) and last.dilation == 1 and read * last.stride <= 8
    return last.stride == 1 or (fits_a_row and last.taps >= last.stride)


def _halos(problem: Problem, tiles: int, threads: int) -> Iterator[tuple[Halo, Extents]]:
    """Yields the halo and the tile's shape for every box that holds this number of tiles."""
    axes, read = folding.folded_axes(problem), problem.group_channels[0]
    depth, height, width = axes[0].taps, axes[1].taps, round_up(axes[2].taps, axes[2].stride)
    shift = width - axes[2].taps
    if problem.role == Role.FILTER:  # A block has one slice, and wgmma is a multiple of 16 wide.
        depth, height = 1, round_up(height, 2 if read <= MOST_GATHERED_CHANNELS else 1)
        shift = 0  # A padded tap has sums of its own, which are not stored.
    for counts in itertools.product(divisors(tiles, tiles), repeat=3):
        for tile in _TILES if math.prod(counts) == tiles else ():
            box = tuple(count * length for count, length in zip(counts, tile))
            halo = Halo(axes, read, box, (depth, height, width), threads, shift)
            can_copy = halo.is_gathered or max(halo.pixels) <= _LONGEST_COPY
            if can_copy and halo.gathered_pixels <= _MOST_GATHERED_PIXELS:
                yield halo, tile


def _for_convolution(problem: Problem) -> Iterator[Tiling]:
    columns = round_up(problem.group_channels[1], 16)
    for tiles in divisors(4, _MOST_SUMS[4] // (columns // 2)):
        for halo, tile in _halos(problem, tiles, threads=128):
            if halo.steps <= _MOST_STEPS and not folding.mixes_images(problem, halo.box):
                for warpgroups, panels in itertools.product((4, 3), (2, 1)):
                    yield Tiling(problem, halo, tile, warpgroups, columns, panels)


def _for_filter_gradient(problem: Problem) -> Iterator[Tiling]:
    last = problem.axes[-1]
    strips = ceil_div(last.taps, last.stride)
    own = ceil_div(strips, 4)
    warpgroups = ceil_div(strips, own)
    for tiles, stages in itertools.product((4, 2), (4, 3)):
        for halo, tile in _halos(problem, tiles, threads=128 * warpgroups):
            columns = halo.taps[1] * max(halo.pixel_bytes, 16) // 2
            if own * columns // 2 <= _MOST_SUMS[warpgroups]:
                yield Tiling(problem, halo, tile, warpgroups, columns, stages, own)


def _candidates(problem: Problem, device: Device) -> list[Tiling]:
    if not _can_run(problem, device):
        return []
    every = (_for_filter_gradient if problem.role == Role.FILTER else _for_convolution)(problem)
    return [each for each in every if each.storage_bytes + each.halos_bytes <= device.shared_bytes]


def cycles_on_mma_sync(problem: Problem, device: Device) -> float:
    """Estimates the product's cycles on the mma.sync kernels, which pad less and take any box."""
    moved = 2 * sum(math.prod(problem.shape(role)) for role in (Role.INPUT, Role.OUTPUT))
    multiply_adds = problem.multiply_adds * round_up(problem.inputs, 2) / problem.inputs
    cycles = moved / _MMA_SYNC_BYTES + multiply_adds / _MMA_SYNC_MULTIPLY_ADDS
    return cycles / device.multiprocessors


@functools.lru_cache(maxsize=256)
def choose(problem: Problem, device: Device) -> Tiling | None:
    """The fastest tiling on wgmma, or None if the mma.sync kernels would be faster."""
    best = min(_candidates(problem, device), key=lambda each: each.cycles(device), default=None)
    return best if best and best.cycles(device) <= cycles_on_mma_sync(problem, device) else None
