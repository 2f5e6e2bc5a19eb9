"""Picks the tiles of a forward or an input gradient: the cheapest in a small cost model."""

import dataclasses
import functools
import math
from typing import NamedTuple

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._cuda.device import Device
from jaxplay._dispatch import cost
from jaxplay._ops.conv.backends import epilogue
from jaxplay._ops.conv.backends.implicit_gemm import im2col, patches
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._ops.conv.windows import Windows, writes_every_pixel

PANEL = 64
PANEL_ROW_BYTES = 128
_SLICE_BYTES = 32  # The depth of one wgmma.
# The staging buffer has one panel for each of eight warps.
_STAGING_PANEL_BYTES = 8 * 16 * PANEL_ROW_BYTES
BARRIER_BYTES = 1024
MAX_STAGES, _PATCH_STAGES = 8, 2


class GemmShape(NamedTuple):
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
# The cost model's rates, for one multiprocessor and one cycle.
_LOADED_BYTES = 64
STORED_BYTES = 16
_MEMORY_BYTES = 17
_PASS_RESULTS = 8  # The results that go through a channel pass.
_LEAST_COLUMNS = 88  # A narrower product takes as long, because it waits for shared memory.

# The cycles for im2col to gather a panel's row: one within a cache line, one that may straddle two,
# and one that ends inside a sector.
_GATHER_CYCLES, _STRADDLING_CYCLES, _SPLIT_SECTOR_CYCLES = 3.3, 5.5, 8
_PROLOGUE_CYCLES = 32  # For each pixel of a patch.
_TILE_CYCLES = 200  # What a tile on patches takes to start.

_SHORT_SUM_STEPS = 8  # A sum with no more steps waits for memory, and not for its products.

# A short sum loads ahead during its epilogue. A long one must keep up a rate that L2 can hold.
_LONG_SUM_STEPS, _LONG_SUM_LOADED_BYTES = 24, 56

# Holding the filter pays once a block has several tiles, even where the loads would have kept up.
_HELD_ROUNDS = 4
_HELD_SHARE = 0.95

# Skipping less than this is not worth a variant of the kernel.
_LEAST_IDLE_SHARE, _MOST_RAGGED_DEPTH = 0.03, 0.9
_TAIL_SHARE = 0.97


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


def panel_channels(element_bytes: int) -> int:
    return PANEL_ROW_BYTES // element_bytes


def padded_products(read: int, written: int, element_bytes: int) -> int:
    """The products of one tap at one position, once the channels are padded to whole panels."""
    return round_up(read, panel_channels(element_bytes)) * round_up(written, PANEL)


def step_cycles(rows: int, columns: float, depth: int, loading: float) -> float:
    return depth * max(rows * columns / cost.MULTIPLY_ADDS, loading)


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
    step_bytes = shape.channels * PANEL_ROW_BYTES
    room = device.shared_bytes - BARRIER_BYTES - held_steps * step_bytes
    room -= _PATCH_STAGES * patch_rows * PANEL_ROW_BYTES
    stage_rows = (0 if patch_rows else 2 * shape.blocks * 64) + (
        0 if held_steps else shape.channels
    )
    stage_bytes = stage_rows * PANEL_ROW_BYTES
    stages = min(stages, (room - _STAGING_PANEL_BYTES) // stage_bytes)
    whole = shape.blocks * shape.channels // panel_channels(result_bytes)
    panels = min(whole, (room - stages * stage_bytes) // _STAGING_PANEL_BYTES)
    room -= panels * _STAGING_PANEL_BYTES
    stages = min(MAX_STAGES, room // stage_bytes)
    if held_steps:
        held_steps += (room - stages * stage_bytes) // step_bytes
    return GemmTiles(*shape, stages, panels, held_steps, patch_rows)


def gemm_blocks(device: Device, tiles: GemmTiles, channel_tiles: int, has_pass: bool) -> int:
    """The most blocks to launch.

    A block that holds its filter, or sums over its results, must keep one tile of channels.
    """
    multiple = channel_tiles if tiles.held_steps or has_pass else 1
    return device.multiprocessors // multiple * multiple


class Tiling(NamedTuple):
    tiles: GemmTiles
    splits: int  # The blocks that share a tile's sum, each with some panels of the channels.
    skips_taps: bool  # A tile leaves out the outermost taps that lie in the padding.
    cycles: float
    # The first pixels, if a second launch takes them in halved tiles to fill the last round.
    tail: tuple[GemmTiles, int] | None = None


def choose(device: Device, problem: Problem) -> Tiling:
    gemm = _Gemm(device, problem)
    tiles = filter(gemm.can_run, gemm.candidates())
    every = (gemm.tiling(each, splits) for each in tiles for splits in gemm.splits(each))
    return gemm.with_tail(min(every, key=lambda each: each.cycles))


def gains_by_splitting_before_pass(device: Device, problem: Problem) -> bool:
    """Whether a split sum repays the launch of a standalone channel pass, which it would need."""
    alone = choose(device, problem.with_pass(None))
    return alone.splits > 1 and alone.cycles + cost.LAUNCH < choose(device, problem).cycles


def gather_cycles(problem: Problem) -> float:
    row = problem.group_channels[0] * problem.dtype.itemsize
    if row % _SLICE_BYTES:
        return _SPLIT_SECTOR_CYCLES
    return _STRADDLING_CYCLES if row % PANEL_ROW_BYTES and PANEL_ROW_BYTES % row else _GATHER_CYCLES


def _panels(problem: Problem) -> int:
    return ceil_div(problem.group_channels[0], panel_channels(problem.dtype.itemsize))


def filled_depth(problem: Problem) -> float:
    """The share of the panels that a tile multiplies. Skipping the rest takes a kernel variant."""
    slices = ceil_div(problem.group_channels[0] * problem.dtype.itemsize, _SLICE_BYTES)
    share = slices * _SLICE_BYTES / (_panels(problem) * PANEL_ROW_BYTES)
    return share if share < _MOST_RAGGED_DEPTH else 1


def _steps(problem: Problem) -> int:
    """The steps of a tile, in the launch that has the most."""
    return max(map(im2col.taps, im2col.launches(problem))) * _panels(problem)


def may_defer_pass(problem: Problem) -> bool:
    """Whether a tile's channel pass gains by waiting for the next tile's product.

    After a short sum its operands would leave the L2 cache again, and FP8 has no spare registers.
    """
    is_long = _steps(problem) > _SHORT_SUM_STEPS
    return problem.channel_pass is not None and is_long and problem.dtype.itemsize > 1


class _Gemm:
    """The candidate tiles of a forward or an input gradient, and their cycles."""

    def __init__(self, device: Device, problem: Problem) -> None:
        self.device, self.problem, self.launches = device, problem, im2col.launches(problem)
        self.outputs, self.steps = problem.group_channels[1], _steps(problem)
        self.has_pass, self.defers_pass = problem.channel_pass is not None, may_defer_pass(problem)
        self.depth = filled_depth(problem)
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

    def splits(self, tiles: GemmTiles) -> set[int]:
        """The ways to split the sum: not at all, or to fill one or two rounds of blocks."""
        is_whole = len(self.launches) == 1 and writes_every_pixel(self.problem)
        if self.has_pass or tiles.held_steps or not is_whole:
            return {1}
        panels, blocks = _panels(self.problem), self.device.multiprocessors
        most = (max(rounds * blocks // self._count(tiles), 1) for rounds in (0, 1, 2))
        return {ceil_div(panels, ceil_div(panels, each)) for each in most}

    def tiling(self, tiles: GemmTiles, splits: int) -> Tiling:
        rounds, idle = self._rounds(tiles, splits), self._idle_share(tiles)
        skips_taps = idle >= _LEAST_IDLE_SHARE and rounds > 1  # In one round the longest decides.
        panels = _panels(self.problem)
        steps = self.steps * ceil_div(panels, splits) / panels * (1 - idle * skips_taps)
        cycles = self._cycles(tiles, steps, rounds)
        if splits > 1:  # The float32 partial sums leave from registers, and a launch adds them.
            moved = 4 * splits * math.prod(self.problem.shape(self.problem.role))
            cycles += cost.LAUNCH + 2 * moved / (_MEMORY_BYTES * self.device.multiprocessors)
        return Tiling(tiles, splits, skips_taps, cycles)

    def with_tail(self, whole: Tiling) -> Tiling:
        """Gives a last round that is at most half full to smaller tiles, if that is faster."""
        tiles, rounds = whole.tiles, self._rounds(whole.tiles)
        shape = GemmShape(1, tiles.blocks * tiles.channels // 2)
        is_plain = whole.splits == len(self.launches) == 1 and not self.has_pass
        if not is_plain or tiles.patch_rows or rounds == 1 or shape not in GEMM_SHAPES:
            return whole
        small = gemm_layout(self.device, shape, 4)
        full = (int(rounds) - 1) * self.device.multiprocessors // self._channel_tiles(tiles)
        pixels = (self._count(tiles) // self._channel_tiles(tiles) - full) * tiles.pixels
        count = pixels // small.pixels * self._channel_tiles(small)
        cycles = whole.cycles * (1 - 1 / rounds) + 2 * cost.LAUNCH
        cycles += self._cycles(small, self.steps, ceil_div(count, self.device.multiprocessors))
        gains = full > 0 and cycles < _TAIL_SHARE * whole.cycles and self.can_run(small)
        return whole._replace(cycles=cycles, tail=(small, pixels)) if gains else whole

    def _idle_share(self, tiles: GemmTiles) -> float:
        """The share of all tiles' steps in which the outermost tap reads only padded zeros."""
        outer, *inner = self.launches[0]
        has_planes = len(inner) == 2 or not tiles.patch_rows  # A patch serves a plane's taps.
        if tiles.held_steps or self.problem.padding_mode != "zeros" or not has_planes:
            return 0
        straddled = 0 if tiles.patch_rows else tiles.pixels / im2col.pixels(1, tuple(inner))
        idle = (outer.positions - outer.windows_inside(tap) for tap in range(outer.taps))
        return sum(max(each - straddled, 0) for each in idle) / (outer.taps * outer.positions)

    def _cycles(self, tiles: GemmTiles, steps: float, rounds: float) -> float:
        rate = _LOADED_BYTES if self.steps < _LONG_SUM_STEPS else _LONG_SUM_LOADED_BYTES
        filter_rows = 0 if tiles.held_steps else tiles.channels
        before, has_prologue = 0.0, self.problem.prologue is not None
        if tiles.patch_rows:
            rows = tiles.patch_rows / patches.Patches(self.launches[0], tiles.pixels).taps
            least = rows * _PROLOGUE_CYCLES * has_prologue
        else:
            rows, least = tiles.pixels, tiles.pixels * gather_cycles(self.problem)
            if has_prologue:  # XLA reads and writes the input first.
                moved = 2 * math.prod(self.problem.shape(Role.INPUT)) * self.problem.dtype.itemsize
                before = cost.LAUNCH + moved / (_MEMORY_BYTES * self.device.multiprocessors)
        columns, loading = max(tiles.channels, _LEAST_COLUMNS), 2 * (rows + filter_rows) / rate
        step = max(step_cycles(tiles.pixels, columns * self.depth, PANEL, loading), least)
        step *= _HELD_SHARE if tiles.held_steps else 1

        # A store leaves out the empty end of a panel. A channel pass works on every column.
        is_cut = self.outputs < tiles.channels and not self.has_pass
        results = tiles.pixels * (tiles.channels - is_cut * (-self.outputs % PANEL))
        tile = steps * step + results / STORED_BYTES
        if self.defers_pass:  # Only what is staged can wait.
            staged = tiles.staging_panels * _STAGING_PANEL_BYTES / self.staged_bytes
            tile += max(results - staged, 0) / _PASS_RESULTS
        return before + rounds * (tile + _TILE_CYCLES * bool(tiles.patch_rows))

    def _channel_tiles(self, tiles: GemmTiles) -> int:
        return ceil_div(self.outputs, tiles.channels) * self.problem.groups

    def _count(self, tiles: GemmTiles) -> int:
        """The tiles of the largest launch. A pass for each image starts each on a new tile."""
        own, batch = self.problem.channel_pass, self.problem.batch
        images = batch if own is not None and own.per_image else 1
        pixels = max(tiles.pixels_of(batch // images, windows) for windows in self.launches)
        return images * ceil_div(pixels, tiles.pixels) * self._channel_tiles(tiles)

    def _rounds(self, tiles: GemmTiles, splits: int = 1) -> float:
        """The most tiles that a block takes."""
        blocks = gemm_blocks(self.device, tiles, self._channel_tiles(tiles), self.has_pass)
        return ceil_div(self._count(tiles) * splits, blocks) if blocks else math.inf
