"""Launch plans for ffi/kernels/conv/implicit_gemm/forward.cuh: forwards and input gradients."""

import dataclasses
import itertools

import numpy as np

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._cuda.arguments import Buffer, Member, Struct, fast_divmod
from jaxplay._cuda.kernel import Kernel, Source
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends import epilogue, padding, partials, prologue
from jaxplay._ops.conv.backends.channel_pass import plan as passes
from jaxplay._ops.conv.backends.implicit_gemm import im2col, maps, patches
from jaxplay._ops.conv.backends.implicit_gemm import tiles as tiling
from jaxplay._ops.conv.operands import PROLOGUE, Operands
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._ops.conv.windows import writes_every_pixel

_CONSUMER_WARPS = 8
_WARP_ROWS = 16


@dataclasses.dataclass(frozen=True)
class GemmConfig:
    Element: np.dtype
    rank: int
    padding_mode: int
    tiles: tiling.GemmTiles
    transposed: bool  # The filter's rows are the result's channels.
    scattered: bool  # The pixels of a tile are not neighbours in the result.
    split: bool
    skips_taps: bool
    PrologueFunction: Source
    has_prologue: bool
    defers_pass: bool  # A tile's channel pass runs during the next tile's product.
    epilogue: epilogue.EpilogueConfig
    channel_pass: passes.PassConfig


def plan_launches(
    plan: LaunchPlan,
    symbol: str,
    problem: Problem,
    data: Buffer,
    filter: Buffer,
    added: epilogue.Epilogue,
    by_image: Operands,
) -> None:
    """Plans a launch for each phase. `by_image` holds FP8's scales, or a prologue's operands."""
    launches, result = im2col.launches(problem), added.output
    if not writes_every_pixel(problem):
        plan.zero(result)
    if not launches:
        return

    (tiles, splits, skips_taps, _), own = tiling.choose(plan.device, problem), added.channel_pass
    is_split = splits > 1  # The epilogue then follows the launch that adds the partial sums.
    sums = partials.scratch(plan, splits, result) if is_split else result
    fused, of_epilogue = (
        epilogue.omitted(sums.dtype) if is_split else (added.config, added.arguments)
    )
    of_prologue = prologue.arguments(plan, by_image)
    scales = {name: plan.operand(x) for name, x in by_image.items() if name not in PROLOGUE}
    inputs, outputs = problem.group_channels
    group_tiles = ceil_div(outputs, tiles.channels)
    channel_tiles = group_tiles * problem.groups
    blocks = tiling.gemm_blocks(plan.device, tiles, channel_tiles, own.is_used)
    written = [tiles.pixels_of(problem.batch, windows) for windows in launches]
    all_runs = [
        passes.Runs.filling(
            own.images, ceil_div(pixels // own.images, tiles.pixels), blocks // channel_tiles
        )
        if own.is_used
        else passes.NO_RUNS
        for pixels in written
    ]
    *first_slots, run_slots = itertools.accumulate((x.per_image for x in all_runs), initial=0)
    backward = problem.role == Role.INPUT
    config = GemmConfig(
        problem.dtype,
        len(problem.axes),
        padding.mode_number(problem),
        tiles,
        transposed=backward or problem.dtype.itemsize != 2,
        scattered=backward and any(axis.stride > 1 for axis in problem.axes),
        split=is_split,
        skips_taps=skips_taps,
        PrologueFunction=passes.function_source(problem.prologue, problem.dtype),
        has_prologue=problem.prologue is not None,
        # A side operand needs the staging buffer during the product.
        defers_pass=tiling.may_defer_pass(problem) and added.arguments["side"] is None,
        epilogue=fused,
        channel_pass=own.config,
    )
    header = "conv/implicit_gemm/forward.cuh"
    kernel = Kernel(symbol, header, "ImplicitGemm", config, 384, plan.device.shared_bytes)
    # TMA stores only 16-bit results, but the kernel always takes a valid map.
    stored = [each if each.dtype.itemsize == 2 else data for each in added.results]
    stored = stored[: 1 + fused.saves_preactivation]
    panel = tiling.panel_channels(data.dtype.itemsize)

    for windows, pixels, runs, first_slot in zip(launches, written, all_runs, first_slots):
        count = (runs.workers if own.is_used else ceil_div(pixels, tiles.pixels)) * channel_tiles
        count *= splits
        taps = [(window.first_tap, window.tap_step) for window in windows]
        places = [(window.first_result, window.result_step) for window in windows]
        boxes = patches.Patches(windows, tiles.pixels) if tiles.patch_rows else None
        patch = boxes.shape(data.shape[-1]) if boxes else patches.NO_SHAPE
        arguments: Struct = {
            "input": _of_patches(problem, data, boxes)
            if boxes
            else maps.of_windows(problem.padding_mode, data, windows, tiles.pixels),
            "filter": maps.of_filter(filter, tiling.PANEL),
            "output_tiles": [
                maps.of_boxes(each, _WARP_ROWS // patches.BOX_WIDTH, patches.BOX_WIDTH)
                if boxes
                else maps.of_pixels(each, _WARP_ROWS)
                for each in stored
            ],
            "output": sums,
            "epilogue": of_epilogue,
            "windows": im2col.windows_struct(boxes.of_boxes if boxes else windows),
            "filter_taps": im2col.placement(filter.shape[:-2], taps),
            "output_pixels": im2col.placement(result.shape[1:-1], places),
            "channel_tiles": fast_divmod(channel_tiles),
            "group_tiles": fast_divmod(group_tiles),
            "tiles": count,
            "pixels": pixels,
            "taps": im2col.taps(windows),
            "group_inputs": inputs,
            "outputs": result.shape[-1],
            "pass": own.arguments(run_slots * _CONSUMER_WARPS),
            "runs": runs.arguments(first_slot),
            "image_pixels": pixels // own.images,
            "image_scales": scales.get("input_scale"),
            "channel_scales": scales.get("filter_scale"),
            "patch": {**patch, "prologue": of_prologue},
            "split_tiles": fast_divmod(count // splits),
            "split_inputs": round_up(ceil_div(inputs, splits), panel),
            "split_stride": sums.shape[-1] * is_split,
            "outer_size": windows[0].size,
        }
        plan.launch(kernel, min(count, blocks), arguments)
    if is_split:
        partials.add(plan, sums, result, added)


def _of_patches(problem: Problem, data: Buffer, boxes: patches.Patches) -> Member:
    # A prologue takes whole float32 values, and rounds its own results.
    (lines, width), rounds = boxes.size, problem.prologue is None
    if problem.padding_mode == "zeros":
        return maps.of_boxes(data, lines, width, rounds)
    return maps.of_lines(data, boxes.windows[-1], width, rounds)
