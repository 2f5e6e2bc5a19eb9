"""Picks the filter gradient's tiles, and splits its sum over pixels, by a small cost model."""

import dataclasses
from typing import NamedTuple

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.device import Device
from jaxplay._ops.conv.backends.implicit_gemm import im2col
from jaxplay._ops.conv.backends.implicit_gemm.tiles import (
    BARRIER_BYTES,
    MAX_STAGES,
    PANEL_ROW_BYTES,
    STORED_BYTES,
    gather_cycles,
    panel_channels,
    step_cycles,
)
from jaxplay._ops.conv.spec import Problem

_LOADED_BYTES = 50  # By one multiprocessor in one cycle.


class FilterShape(NamedTuple):
    warpgroups: int
    blocks: int
    channels: int


# The candidate tiles. Where two cost the same, the earlier wins.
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


class Tiling(NamedTuple):
    tiles: FilterTiles
    splits: int  # The blocks that share a tile's sum over pixels.
    cycles: float


def filter_layout(
    device: Device, width: int, warpgroups: int, blocks: int, channels: int
) -> FilterTiles:
    pixel_bytes = warpgroups * blocks * PANEL_ROW_BYTES + width * channels
    room = device.shared_bytes - BARRIER_BYTES
    pixels = 64 if 3 * 64 * pixel_bytes <= room else 32
    stages = min(MAX_STAGES, room // (pixels * pixel_bytes))
    return FilterTiles(warpgroups, blocks, channels, pixels, stages)


def choose(device: Device, problem: Problem) -> Tiling:
    (windows,) = im2col.launches(problem)
    outputs, groups, width = problem.group_outputs, problem.groups, problem.dtype.itemsize
    pixels = im2col.pixels(problem.batch, windows)
    row_blocks = im2col.taps(windows) * ceil_div(problem.group_inputs, panel_channels(width))

    def tiling(tiles: FilterTiles, waves: int) -> Tiling:
        row_tiles = ceil_div(row_blocks, tiles.warpgroups * tiles.blocks)
        count = row_tiles * ceil_div(outputs, tiles.channels) * groups
        splits = max(1, waves * device.multiprocessors // count)
        rows = tiles.warpgroups * tiles.blocks * panel_channels(width)
        steps = ceil_div(ceil_div(pixels, tiles.pixels), splits)
        # Partial sums are written and read again.
        sum_bytes = 2 * 4 if splits > 1 else problem.result_dtype.itemsize
        storing = sum_bytes * rows * tiles.channels / STORED_BYTES
        loading = 2 * (rows + tiles.channels) / _LOADED_BYTES
        step = step_cycles(rows, tiles.channels, tiles.pixels, loading) * width / 2
        gathering = (
            min(tiles.warpgroups * tiles.blocks, row_blocks) * tiles.pixels * gather_cycles(problem)
        )
        tile = steps * max(step, gathering) + storing
        return Tiling(tiles, splits, ceil_div(count * splits, device.multiprocessors) * tile)

    shapes = TF32_FILTER_SHAPES if width == 4 else FILTER_SHAPES
    fitting = [shape for shape in shapes if groups == 1 or outputs % shape.channels == 0]
    layouts = [filter_layout(device, width, *shape) for shape in fitting]
    every = (tiling(tiles, waves) for tiles in layouts for waves in range(4))
    return min(every, key=lambda each: each.cycles)
