"""Picks implicit GEMM's tiles: the candidate with the fewest cycles under a small cost model."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._cuda.device import Device
from jaxplay._ops.conv.backends import epilogue
from jaxplay._ops.conv.backends.implicit_gemm import im2col, patches
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._ops.conv.windows import Windows, windows_of

PANEL = 64
_PANEL_ROW_BYTES = 128
# The staging buffer has one panel for each of eight warps.
_STAGING_PANEL_BYTES = 8 * 16 * _PANEL_ROW_BYTES
_BARRIER_BYTES = 1024
_MAX_STAGES, _PATCH_STAGES = 8, 2


class GemmShape(NamedTuple):
    blocks: int
    channels: int


class FilterShape(NamedTuple):
    warpgroups: int
    blocks: int
    channels: int


# The candidate tiles. Where two cost the same, the earlier wins.
GEMM_SHAPES = [
    GemmShape(blocks=1, channels=256),
    GemmShape(blocks=1, channels=320),
    GemmShape(blocks=1, channels=192),
    GemmShape(blocks=1, channels=128),
    GemmShape(blocks=2, channels=128),
    GemmShape(blocks=2, channels=64),
    GemmShape(blocks=1, channels=64),
]
FILTER_SHAPES = [
    FilterShape(warpgroups=2, blocks=1, channels=256),
    FilterShape(warpgroups=2, blocks=2, channels=128),
    FilterShape(warpgroups=3, blocks=2, channels=128),
    FilterShape(warpgroups=2, blocks=1, channels=320),
    FilterShape(warpgroups=3, blocks=1, channels=192),
    FilterShape(warpgroups=3, blocks=1, channels=128),
    FilterShape(warpgroups=2, blocks=1, channels=128),
    FilterShape(warpgroups=3, blocks=3, channels=64),
    FilterShape(warpgroups=2, blocks=2, channels=64),
    FilterShape(warpgroups=2, blocks=1, channels=64),
]
TF32_FILTER_SHAPES = [FilterShape(warpgroups=2, blocks=4, channels=n) for n in (128, 64)]

# The cost model's rates, for one multiprocessor and one cycle.
_MULTIPLY_ADDS = 2048
_LOADED_BYTES = 64
_FILTER_LOADED_BYTES = 50
_STORED_BYTES = 16
_MEMORY_BYTES = 17
_PASS_RESULTS = 8  # The results that go through a channel pass.
_LEAST_COLUMNS = 88  # A narrower product takes as long, because it waits for shared memory.

# The cycles for each pixel that im2col gathers, and for each of a patch that has a prologue.
_GATHER_CYCLES, _PROLOGUE_CYCLES = 3.3, 32
_TILE_CYCLES = 200  # What a tile on patches takes to start.
_LAUNCH_CYCLES = 4000

_SHORT_SUM_STEPS = 8  # A sum with no more steps waits for memory, and not for its products.

# A short sum loads ahead during its epilogue. A long one must keep up a rate that L2 can hold.
_LONG_SUM_STEPS, _LONG_SUM_LOADED_BYTES = 24, 56

# Holding the filter pays once a block has several tiles, even where the loads would have kept up.
_HELD_ROUNDS = 4
_HELD_SHARE = 0.95


@dataclasses.dataclass(frozen=True)
class GemmTiles:
    """The tiles of the forward and the input gradient.

    Two warpgroups take `blocks` x 64 pixels each.
    """

    blocks: int
    channels: int
    stages: int
    staging_panels: int
    # If not zero, the filter stays in shared memory, with room for this many K-steps.
    held_steps: int = 0
    patch_rows: int = 0  # If not zero, the taps share patches of at most this many pixels.

    @property
    def pixels(self) -> int:
        return 2 * self.blocks * 64

    def pixels_of(self, batch: int, windows: Windows) -> int:
        """The pixels that a launch computes. With patches, that is every pixel of every box."""
        if not self.patch_rows:
            return im2col.pixels(batch, windows)
        return self.pixels * im2col.pixels(batch, patches.Patches(windows, self.pixels).of_boxes)


@dataclasses.dataclass(frozen=True)
class FilterTiles:
    """The tiles of the filter gradient.

    Each warpgroup takes `blocks` pairs of a tap and a panel.
    """

    warpgroups: int
    blocks: int
    channels: int
    pixels: int
    stages: int


def panel_channels(element_bytes: int) -> int:
    return _PANEL_ROW_BYTES // element_bytes


def padded_products(read: int, written: int, element_bytes: int) -> int:
    """The products of one tap at one position, once the channels are padded to whole panels."""
    return round_up(read, panel_channels(element_bytes)) * round_up(written, PANEL)


def _step_cycles(rows: int, columns: int, depth: int, loading: float) -> float:
    return depth * max(rows * columns / _MULTIPLY_ADDS, loading)


def gemm_layout(
    device: Device,
    shape: GemmShape,
    stages: int,
    result_bytes: int = 2,
    held_steps: int = 0,
    patch_rows: int = 0,
) -> GemmTiles:
    """Divides shared memory: first `stages` stages, then the epilogue's staging, then more stages.

    A held filter takes what is left, so that filters of different depths share a kernel.
    """
    step_bytes = shape.channels * _PANEL_ROW_BYTES
    room = device.shared_bytes - _BARRIER_BYTES - held_steps * step_bytes
    room -= _PATCH_STAGES * patch_rows * _PANEL_ROW_BYTES
    stage_rows = (0 if patch_rows else 2 * shape.blocks * 64) + (
        0 if held_steps else shape.channels
    )
    stage_bytes = stage_rows * _PANEL_ROW_BYTES
    stages = min(stages, (room - _STAGING_PANEL_BYTES) // stage_bytes)
    whole = shape.blocks * shape.channels // panel_channels(result_bytes)
    panels = min(whole, (room - stages * stage_bytes) // _STAGING_PANEL_BYTES)
    room -= panels * _STAGING_PANEL_BYTES
    stages = min(_MAX_STAGES, room // stage_bytes)
    if held_steps:
        held_steps += (room - stages * stage_bytes) // step_bytes
    return GemmTiles(*shape, stages, panels, held_steps, patch_rows)


def gemm_blocks(device: Device, tiles: GemmTiles, channel_tiles: int, has_pass: bool) -> int:
    """The most blocks to launch.

    A block that holds its filter, or sums over its results, must keep one tile of channels.
    """
    multiple = channel_tiles if tiles.held_steps or has_pass else 1
    return device.multiprocessors // multiple * multiple


def gemm_tiles(device: Device, problem: Problem) -> GemmTiles:
    """The cheapest tiles for a forward or an input gradient."""
    gemm = _Gemm(device, problem)
    return min(filter(gemm.can_run, gemm.candidates()), key=gemm.cycles)


def _steps(problem: Problem) -> int:
    """The steps of a tile, in the launch that has the most."""
    panels = ceil_div(problem.group_channels[0], panel_channels(problem.dtype.itemsize))
    return max(map(im2col.taps, windows_of(problem))) * panels


def may_defer_pass(problem: Problem) -> bool:
    """Whether a tile's channel pass gains by waiting for the next tile's product.

    After a short sum its operands would leave the L2 cache again, and FP8 has no spare registers.
    """
    is_long = _steps(problem) > _SHORT_SUM_STEPS
    return problem.channel_pass is not None and is_long and problem.dtype.itemsize > 1


class _Gemm:
    """The candidate tiles of a forward or an input gradient, and their cycles."""

    def __init__(self, device: Device, problem: Problem) -> None:
        self.device, self.problem, self.launches = device, problem, windows_of(problem)
        self.outputs, self.steps = problem.group_channels[1], _steps(problem)
        self.has_pass, self.defers_pass = problem.channel_pass is not None, may_defer_pass(problem)
        # Only a pass stages float32 results.
        self.staged_bytes = problem.result_dtype.itemsize if self.has_pass else 2

    def candidates(self) -> list[GemmTiles]:
        layout = functools.partial(gemm_layout, self.device, result_bytes=self.staged_bytes)
        # A short sum spends more of its time storing, and gains more from staging than from stages.
        is_short = self.steps <= _SHORT_SUM_STEPS
        found = [layout(shape, 3 if is_short else 4) for shape in GEMM_SHAPES]
        if not is_short and not epilogue.is_used(self.problem):
            # At equal cost, a narrower tile has more stages and can stage its whole result. With an
            # epilogue it loses more than that gains.
            found.sort(key=lambda tiles: -tiles.stages)
        for shape in GEMM_SHAPES:
            held = layout(shape, 4, held_steps=self.steps)
            if held.stages >= 4 and self._rounds(held) >= _HELD_ROUNDS:
                found.append(held)
        for shape in GEMM_SHAPES if patches.suit(self.launches) else ():
            size = patches.Patches(self.launches[0], 2 * shape.blocks * 64).size
            boxed = layout(shape, 4, patch_rows=round_up(math.prod(size), 8))
            if boxed.stages >= 4 and boxed.pixels_of(self.problem.batch, self.launches[0]) < 2**31:
                found.append(boxed)
        return found

    def can_run(self, tiles: GemmTiles) -> bool:
        if self.problem.groups > 1 and self.outputs % tiles.channels:
            return False
        if self.problem.dtype.itemsize == 1 and tiles.blocks * tiles.channels > 256:
            return False  # FP8's sums need half as many registers again.
        if self.defers_pass and "norm_input" in self.problem.features and tiles.channels > 192:
            return False  # It would spill.
        # A pass stages at least eight rows, and a warp reads one at once.
        row_bytes = tiles.channels * self.staged_bytes
        return not self.has_pass or row_bytes <= min(512, 256 * tiles.staging_panels)

    def cycles(self, tiles: GemmTiles) -> float:
        rate = _LOADED_BYTES if self.steps < _LONG_SUM_STEPS else _LONG_SUM_LOADED_BYTES
        filter_rows = 0 if tiles.held_steps else tiles.channels
        before, has_prologue = 0.0, self.problem.prologue is not None
        if tiles.patch_rows:
            rows = tiles.patch_rows / patches.Patches(self.launches[0], tiles.pixels).taps
            least = rows * _PROLOGUE_CYCLES * has_prologue
        else:
            rows, least = tiles.pixels, tiles.pixels * _GATHER_CYCLES
            if has_prologue:  # XLA reads and writes the input first.
                moved = 2 * math.prod(self.problem.shape(Role.INPUT)) * self.problem.dtype.itemsize
                before = _LAUNCH_CYCLES + moved / (_MEMORY_BYTES * self.device.multiprocessors)
        columns, loading = max(tiles.channels, _LEAST_COLUMNS), 2 * (rows + filter_rows) / rate
        step = max(_step_cycles(tiles.pixels, columns, PANEL, loading), least)
        step *= _HELD_SHARE if tiles.held_steps else 1

        results = tiles.pixels * tiles.channels
        tile = self.steps * step + results / _STORED_BYTES
        if self.defers_pass:  # Only what is staged can wait.
            staged = tiles.staging_panels * _STAGING_PANEL_BYTES / self.staged_bytes
            tile += (results - staged) / _PASS_RESULTS
        return before + self._rounds(tiles) * (tile + _TILE_CYCLES * bool(tiles.patch_rows))

    def _rounds(self, tiles: GemmTiles) -> float:
        """The most tiles that a block takes. A pass for each image starts each on a new tile."""
        own, batch = self.problem.channel_pass, self.problem.batch
        images = batch if own is not None and own.per_image else 1
        pixels = max(tiles.pixels_of(batch // images, windows) for windows in self.launches)
        channel_tiles = ceil_div(self.outputs, tiles.channels) * self.problem.groups
        blocks = gemm_blocks(self.device, tiles, channel_tiles, self.has_pass)
        count = images * ceil_div(pixels, tiles.pixels) * channel_tiles
        return ceil_div(count, blocks) if blocks else math.inf


def filter_layout(
    device: Device, width: int, warpgroups: int, blocks: int, channels: int
) -> FilterTiles:
    pixel_bytes = warpgroups * blocks * _PANEL_ROW_BYTES + width * channels
    room = device.shared_bytes - _BARRIER_BYTES
    pixels = 64 if 3 * 64 * pixel_bytes <= room else 32
    stages = min(_MAX_STAGES, room // (pixels * pixel_bytes))
    return FilterTiles(warpgroups, blocks, channels, pixels, stages)


def filter_tiles(
    device: Device, problem: Problem, pixels: int, row_blocks: int
) -> tuple[FilterTiles, int]:
    """The cheapest tiles for a filter gradient, and the number of splits of its sum over pixels."""
    outputs, groups, width = problem.group_outputs, problem.groups, problem.dtype.itemsize

    def tile_count(tiles: FilterTiles) -> int:
        row_tiles = ceil_div(row_blocks, tiles.warpgroups * tiles.blocks)
        return row_tiles * ceil_div(outputs, tiles.channels) * groups

    def cycles(candidate: tuple[FilterTiles, int]) -> float:
        tiles, splits = candidate
        rows = tiles.warpgroups * tiles.blocks * _PANEL_ROW_BYTES // width
        steps = ceil_div(ceil_div(pixels, tiles.pixels), splits)
        # Partial sums are written and read again.
        sum_bytes = 2 * 4 if splits > 1 else problem.result_dtype.itemsize
        storing = sum_bytes * rows * tiles.channels / _STORED_BYTES
        loading = 2 * (rows + tiles.channels) / _FILTER_LOADED_BYTES
        tile = steps * _step_cycles(rows, tiles.channels, tiles.pixels, loading) + storing
        return ceil_div(tile_count(tiles) * splits, device.multiprocessors) * tile

    shapes = TF32_FILTER_SHAPES if width == 4 else FILTER_SHAPES
    fitting = [shape for shape in shapes if groups == 1 or outputs % shape.channels == 0]
    layouts = [filter_layout(device, width, *shape) for shape in fitting]
    candidates = [
        (tiles, max(1, waves * device.multiprocessors // tile_count(tiles)))
        for tiles in layouts
        for waves in (0, 1, 2, 3)
    ]
    return min(candidates, key=cycles)
