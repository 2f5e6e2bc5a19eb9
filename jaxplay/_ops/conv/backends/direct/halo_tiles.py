"""Divides a product among the halo kernels' blocks and warps: the cheapest way in a small model."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxplay._base.integers import ceil_div, even_share, next_power_of_two
from jaxplay._cuda.device import Device
from jaxplay._ops.conv.backends.direct import folding
from jaxplay._ops.conv.backends.direct.halo_layout import Halo
from jaxplay._ops.conv.spec import Problem, Role

_MIN_WARPS, _MAX_WARPS = 4, 8  # The warps in a block.
_RESIDENT_WARPS = 24  # The most warps on a multiprocessor.
ROW_TILES = (2, 4, 7, 8)  # The choices for a warp's number of 16-row tiles.
FILTER_ROW_TILES = (1, 2, 3, 5, 7, 10)
MAX_TILES, MAX_FILTER_TILES = 16, 28  # The most tiles of 16 x 8 sums that a warp holds.
_MAX_COLUMN_TILES, _MAX_NARROW_COLUMN_TILES = 4, 8  # The most 8-column tiles that a warp holds.

# The cost model's times, in cycles of one multiprocessor.
_UNIT_CYCLES = 0.5
_PASS_CYCLES = 400
_MMA_CYCLES = 0.8


class Matrices:
    """The sizes of a product, and the choices that follow from them alone."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.folded, self.toeplitz = folding.folded_axes(problem), folding.is_toeplitz(problem)
        self.read, self.written = problem.group_channels
        self.fold = [along.fold for along in self.folded]

        width = problem.dtype.itemsize
        self.unit_bytes = 16 if self.toeplitz or self.read * width > 12 else 4
        self.units = ceil_div(self.read * width, self.unit_bytes)
        self.whole_units = self.read * width % self.unit_bytes == 0

        tiles = ceil_div(math.prod(self.fold) * self.written, 8)
        # Narrow units go without ldmatrix, so more columns share each load. With groups, a block
        # could then have more columns than threads to store them.
        narrow = self.unit_bytes == 4 and problem.groups == 1
        warps = ceil_div(tiles, _MAX_NARROW_COLUMN_TILES if narrow else _MAX_COLUMN_TILES)
        self.column_tiles = ceil_div(tiles, warps)
        # A block takes enough groups to move whole lines of memory.
        line_groups = min(problem.groups, ceil_div(128, min(self.read, self.written) * width))
        self.group_warps = min(
            _MAX_WARPS, next_power_of_two(line_groups)
        )  # A Toeplitz filter needs eight.
        self.column_warps = min(next_power_of_two(warps), _MAX_WARPS // self.group_warps, 4)
        self.column_blocks = ceil_div(warps, self.column_warps)
        self.group_blocks = ceil_div(problem.groups, self.group_warps)
        # A block waits while it gathers narrow units, and smaller blocks overlap more of that.
        # The filter gradient loses by them. A block still needs a thread for each of its columns.
        across = self.group_warps * self.column_warps
        small = narrow and problem.role != Role.FILTER and 2 * across <= _MIN_WARPS
        self.warps = _MIN_WARPS if small else _MAX_WARPS
        self.other_warps = self.warps // across
        self.block_columns = self.column_warps * self.column_tiles * 8

    def halos(self, box: Sequence[int]) -> Iterator[Halo]:
        """Yields the halos for a box, each with a smaller share of the window than the last."""
        taps, units = [along.taps for along in self.folded], self.units
        while True:
            if units * self.group_warps <= 32 * self.warps:
                yield Halo(
                    self.folded,
                    box,
                    tuple(taps),
                    self.unit_bytes,
                    units,
                    self.group_warps,
                    self.toeplitz,
                    # Gathering narrow units is mostly finding their addresses.
                    thread_units=units if self.unit_bytes == 4 and not self.whole_units else 1,
                )
            if units * self.unit_bytes <= 64 and max(taps) > 1:
                axis = next(axis for axis in range(3) if taps[axis] > 1)
                taps[axis] = taps[axis] // 2 if taps[axis] == 3 else ceil_div(taps[axis], 2)
            elif units > 1:
                units = ceil_div(units, 2)
            else:
                return

    def boxes(self, volumes: Iterable[int], multiple: int = 1) -> set[tuple[int, int, int]]:
        """The boxes whose volume is close to one of `volumes`, and a multiple of `multiple`."""
        depth, height, width = (along.positions for along in self.folded)
        found = set()
        for volume in volumes:
            for x in _lengths(width, volume):
                for y in _lengths(height, volume // x):
                    grain = multiple // math.gcd(multiple, x * y)
                    if most := volume // (x * y * grain):
                        found.add((grain * even_share(ceil_div(depth, grain), most), y, x))
        return found

    def resident_blocks(self, row_tiles: int) -> int:
        registers = 4 * row_tiles * self.column_tiles + 48
        return max(1, min(_RESIDENT_WARPS, 65536 // (32 * registers)) // self.warps)


def _lengths(positions: int, most: int) -> set[int]:
    powers = {2**i for i in range(most.bit_length()) if 2**i < max(2 * positions, 17)}
    return powers | {even_share(positions, length) for length in (*powers, most)}


@dataclasses.dataclass(frozen=True)
class Tiling:
    matrices: Matrices
    halo: Halo
    row_tiles: int
    row_warps: int

    @property
    def boxes(self) -> list[int]:
        return [ceil_div(s.positions, n) for s, n in zip(self.halo.folded, self.halo.box)]

    @property
    def box_count(self) -> int:
        return math.prod(self.boxes) * folding.images(self.matrices.problem)

    @property
    def slabs(self) -> list[int]:
        return [ceil_div(s.taps, n) for s, n in zip(self.halo.folded, self.halo.taps)]

    @property
    def passes(self) -> int:
        return math.prod(self.slabs) * ceil_div(self.matrices.units, self.halo.group_units)

    @property
    def steps(self) -> int:
        """The number of mma K-steps in one pass of the forward."""
        return ceil_div(self.halo.window_bytes, 32)

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def resident_blocks(self) -> int:
        return self.matrices.resident_blocks(self.row_tiles)

    @functools.cached_property
    def gradient_halo(self) -> Halo:
        matrices, width = self.matrices, self.matrices.problem.dtype.itemsize
        folded = folding.over_results(matrices.folded, matrices.toeplitz)
        units = 1 if matrices.toeplitz else matrices.block_columns * width // 16
        taps = [along.taps for along in folded]
        return Halo(folded, self.halo.box, taps, 16, units, matrices.group_warps, matrices.toeplitz)

    @property
    def filter_gradient_bytes(self) -> int:
        return 2 * (self.halo.bytes + self.gradient_halo.bytes) + 8 * math.prod(self.halo.box)

    def step_cycles(self) -> float:
        """The cycles of one warp's K-step. Shared memory delivers 128 bytes a cycle."""
        columns = self.matrices.column_tiles
        loads = 4 * self.row_tiles * self.halo.conflicts + 2 * columns
        return max(loads, _MMA_CYCLES * self.row_tiles * columns)

    def cycles(self, device: Device) -> float:
        """The cycles of the busiest multiprocessor."""
        matrices, problem = self.matrices, self.matrices.problem
        if problem.role != Role.FILTER:
            products = matrices.warps * self.steps * self.step_cycles()
            one_pass = _PASS_CYCLES + _UNIT_CYCLES * self.halo.units + products
            blocks = self.box_count * matrices.column_blocks * matrices.group_blocks
            return ceil_div(blocks, device.multiprocessors) * (
                self.passes * one_pass + _PASS_CYCLES
            )
        shares = matrices.other_warps // self.row_warps
        steps = ceil_div(math.prod(self.halo.box), shares * 32 // problem.dtype.itemsize)
        loads = _UNIT_CYCLES * (self.halo.units + self.gradient_halo.units)
        box = _PASS_CYCLES + loads + matrices.warps * steps * self.step_cycles()
        splits, blocks = filter_gradient_splits(self, device)
        waves = ceil_div(splits * blocks, device.multiprocessors)
        return waves * (ceil_div(self.box_count, splits) + 1) * box


def _room(device: Device, resident_blocks: int) -> int:
    return (device.shared_bytes + 1024) // resident_blocks - 1024


def _fitting(counts: Sequence[int], most: int, column_tiles: int) -> list[int]:
    return [count for count in counts if count * column_tiles <= most] or [min(counts)]


@functools.lru_cache(maxsize=256)
def for_convolution(problem: Problem, device: Device) -> Tiling:
    matrices = Matrices(problem)
    counts = _fitting(ROW_TILES, MAX_TILES, matrices.column_tiles)
    rows = 16 * matrices.other_warps

    def candidates(volumes: Iterable[int]) -> Iterator[Tiling]:
        for box in sorted(matrices.boxes(volumes)):
            if folding.mixes_images(problem, box):
                box = (*[1] * (3 - len(problem.axes)), *box[-len(problem.axes) :])  # type: ignore[assignment]
            count = next(count for count in counts if count * rows >= math.prod(box))
            room = _room(device, matrices.resident_blocks(count))
            for halo in matrices.halos(box):
                table_bytes = 4 * halo.window_bytes // halo.unit_bytes + 36
                if halo.bytes + table_bytes <= room and table_bytes <= 8192:
                    yield Tiling(matrices, halo, count, matrices.other_warps)

    volumes = [count * rows for count in counts]
    every = candidates([*volumes, volumes[0] // 2, volumes[0] // 4, 1])
    return min(every, key=lambda tiling: tiling.cycles(device))


def filter_gradient_splits(tiling: Tiling, device: Device) -> tuple[int, int]:
    """Into how many parts the sum over boxes is split, and the blocks that each part takes."""
    blocks = tiling.matrices.column_blocks * tiling.matrices.group_blocks * tiling.passes
    resident = device.multiprocessors * tiling.resident_blocks
    return max(1, min(resident // blocks, tiling.box_count)), blocks


@functools.lru_cache(maxsize=256)
def for_filter_gradient(problem: Problem, device: Device) -> Tiling:
    matrices = Matrices(problem)
    counts = _fitting(FILTER_ROW_TILES, MAX_FILTER_TILES, matrices.column_tiles)
    width = problem.dtype.itemsize

    def candidates(alone: bool) -> Iterator[Tiling]:
        for box in sorted(matrices.boxes([2**i for i in range(4, 12)], multiple=16)):
            for halo in matrices.halos(box):
                tiles = ceil_div(halo.window_bytes, 16 * width)
                warps = next_power_of_two(ceil_div(tiles, counts[-1]))
                if warps <= matrices.other_warps:
                    count = next(count for count in counts if count * warps >= tiles)
                    tiling = Tiling(matrices, halo, count, warps)
                    room = _room(device, 1 if alone else tiling.resident_blocks)
                    if tiling.filter_gradient_bytes <= room:
                        yield tiling

    every = list(candidates(alone=False)) or candidates(alone=True)
    return min(every, key=lambda tiling: tiling.cycles(device))
