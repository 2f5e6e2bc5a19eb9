"""Launch plans for the kernels in ffi/kernels/conv/wgmma_halo.

TMA loads a patch with one pixel to a swizzled row. Planes without a swizzle would need a scattered
`cp.async`, which doubles the traffic in the L2 cache.

The forward is bound by shared memory, which Nsight Compute shows to be 76 to 91% busy: a product
with 64 columns or fewer takes at least as long to read its operands as to multiply them. A strided
input gradient stays on the `mma.sync` kernels.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from jaxplay._cuda.arguments import Buffer, Struct, TensorMap, fast_divmod
from jaxplay._cuda.kernel import Kernel
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends import partials
from jaxplay._ops.conv.backends.channel_pass import plan as passes
from jaxplay._ops.conv.backends.direct import folding, terms
from jaxplay._ops.conv.backends.direct.halo_layout import extents, point
from jaxplay._ops.conv.backends.direct.wgmma_halo import tiles
from jaxplay._ops.conv.backends.direct.wgmma_halo.tiles import PANEL, Tiling
from jaxplay._ops.conv.backends.epilogue import Epilogue, EpilogueConfig
from jaxplay._ops.conv.spec import Problem, Role


@dataclasses.dataclass(frozen=True)
class _BoxConfig:
    """The part of the `Config` that the forward and the filter gradient share."""

    Element: np.dtype
    pixel_bytes: int
    gathered_pixels: int  # Zero if TMA loads the halo.
    gathered_channels: int
    shift: int
    warpgroups: int
    tiles: int
    columns: int


@dataclasses.dataclass(frozen=True)
class _ForwardConfig:
    box: _BoxConfig
    epilogue: EpilogueConfig
    steps: int
    staging_panels: int
    backward: bool
    channel_pass: passes.PassConfig


@dataclasses.dataclass(frozen=True)
class _FilterGradientConfig:
    box: _BoxConfig
    strips: int
    stages: int


def _config(tiling: Tiling) -> _BoxConfig:
    halo = tiling.halo
    return _BoxConfig(
        Element=tiling.problem.dtype,
        pixel_bytes=halo.pixel_bytes,
        gathered_pixels=halo.gathered_pixels,
        gathered_channels=halo.channels * halo.is_gathered,
        shift=halo.shift,
        warpgroups=tiling.warpgroups,
        tiles=len(tiling.corners),
        columns=tiling.columns,
    )


def _slices_map(buffer: Buffer, sizes: Sequence[int], box: tuple[int, int, int]) -> TensorMap:
    """A tensor map whose axes are channels, columns, lines, and the slices of all images."""
    inner = buffer.shape[-1], sizes[2], sizes[1]
    strides = list(itertools.accumulate(inner, operator.mul))
    slices = math.prod(buffer.shape) // strides[-1]
    return TensorMap(buffer, (*inner, slices), strides, (*box, 1), swizzle_bytes=2 * box[0])


def _tile_map(tiling: Tiling, buffer: Buffer, rows: int) -> TensorMap:
    """A tensor map that moves `rows` rows of a tile, in an array with a pixel for each position."""
    width, sizes = min(tiling.tile[2], rows), [along.positions for along in tiling.halo.axes]
    return _slices_map(buffer, sizes, (PANEL, width, rows // width))


def _loader(tiling: Tiling, data: Buffer) -> Struct:
    halo, sizes = tiling.halo, [along.size for along in tiling.halo.axes]
    box = halo.pixel_bytes // 2, halo.pixels[2], halo.pixels[1]
    return {
        "array": data if halo.is_gathered else _slices_map(data, sizes, box),
        "halo": {
            "pixels": extents(halo.pixels),
            "sizes": point(sizes),
            "corner": point(along.corner for along in halo.axes),
            "strides": point(along.stride for along in halo.axes),
            "line_bytes": halo.line_bytes,
            "slice_bytes": halo.slice_bytes,
            "bytes": halo.bytes,
            "copy_offset": halo.copy_start + halo.shift * halo.pixel_bytes,
        },
    }


def _boxes_and_shape(tiling: Tiling) -> Struct:
    problem, halo, width = tiling.problem, tiling.halo, tiling.tile[2]
    return {
        "boxes": {
            "grid": extents(tiling.grid),
            "extents": extents(halo.box),
            "tiles": [
                {"corner": point(corner), "offset": halo.position_offset(corner) // 16}
                for corner in tiling.corners
            ],
            "tile_width": fast_divmod(width),
            "positions": point(along.positions for along in halo.axes),
            "run_step": halo.position_offset((0, 1, 0) if width == 8 else (0, 0, 8)),
            "count": tiling.box_count,
        },
        "shape": {
            "taps": point(axis.taps for axis in folding.axes_of(problem)),
            "inputs": problem.inputs,
            "outputs": problem.outputs,
        },
    }


def plan_convolution(
    plan: LaunchPlan, symbol: str, problem: Problem, buffers: dict[str, Buffer], epilogue: Epilogue
) -> None:
    backward, tiling = problem.role == Role.INPUT, tiles.choose(problem, plan.device)
    assert tiling is not None
    halo, own = tiling.halo, epilogue.channel_pass
    blocks, runs = min(tiling.box_count, plan.device.multiprocessors), passes.NO_RUNS
    if own.is_used:
        workers = blocks * tiling.warpgroups
        runs = passes.Runs.filling(own.images, tiling.box_count // own.images, workers)
    kernel = Kernel(
        symbol,
        "conv/wgmma_halo/forward.cuh",
        "WgmmaHaloConvolution",
        _ForwardConfig(
            _config(tiling), epilogue.config, halo.steps, tiling.stages, backward, own.config
        ),
        128 * tiling.warpgroups,
        tiling.storage_bytes,
    )
    arguments: Struct = {
        "output_tiles": [_tile_map(tiling, result, rows=16) for result in epilogue.results],
        "input": _loader(tiling, buffers["output" if backward else "input"]),
        "filter": buffers["filter"],
        "epilogue": epilogue.arguments,
        **_boxes_and_shape(tiling),
        "window_taps": extents(halo.taps),
        "window_channels": fast_divmod(halo.window_channels),
        "windows": halo.windows(),
        "output": epilogue.output,
        "pass": own.arguments(runs.per_image * 4),
        "runs": runs.arguments(),
    }
    plan.launch(kernel, blocks, arguments, tiling.halos_bytes)


def plan_filter_gradient(
    plan: LaunchPlan, symbol: str, problem: Problem, buffers: dict[str, Buffer], result: Buffer
) -> None:
    tiling = tiles.choose(problem, plan.device)
    assert tiling is not None
    halo, parts = tiling.halo, math.prod(tiling.filter_parts)
    splits = max(1, min(plan.device.multiprocessors // parts, tiling.box_count))
    sums, strip_width = partials.scratch(plan, splits, result), halo.axes[2].stride
    kernel = Kernel(
        symbol,
        "conv/wgmma_halo/filter_gradient.cuh",
        "WgmmaHaloFilterGradient",
        _FilterGradientConfig(_config(tiling), tiling.strips, tiling.stages),
        128 * tiling.warpgroups,
        tiling.storage_bytes,
    )
    arguments: Struct = {
        "gradient": _tile_map(tiling, buffers["output"], rows=64),
        "input": _loader(tiling, buffers["input"]),
        "partials": sums,
        "split_stride": np.int64(sums.shape[-1]),
        **_boxes_and_shape(tiling),
        **dict(zip(("panels", "slices"), map(fast_divmod, tiling.filter_parts))),
        "splits": splits,
        "slice_dilation": halo.axes[0].dilation,
        "strips": halo.taps[2] // strip_width,
        "strip_step": halo.tap_offset((0, 0, strip_width)),
        "line_step": halo.tap_offset((0, 1, 0)),
    }
    plan.launch(kernel, splits * parts, arguments, tiling.halos_bytes)
    partials.add(plan, sums, result)
    covered = list(map(operator.mul, tiling.grid, halo.box))
    terms.repair_filter_gradient(plan, problem, buffers, result, covered)
