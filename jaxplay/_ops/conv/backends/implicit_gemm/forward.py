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
from jaxplay._ops.conv.windows import Windows, writes_every_pixel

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
    ragged_depth: bool  # The last panel of channels is multiplied only as far as it is filled.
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
    if not writes_every_pixel(problem):
        plan.zero(added.output)
    if not (phases := im2col.launches(problem)):
        return
    chosen, own = tiling.choose(plan.device, problem), added.channel_pass
    launcher = _Launcher(plan, symbol, problem, data, filter, added, by_image, chosen)
    tiles, tail_pixels = chosen.tiles, chosen.tail[1] if chosen.tail else 0
    channel_tiles = ceil_div(problem.group_channels[1], tiles.channels) * problem.groups
    workers = tiling.gemm_blocks(plan.device, tiles, channel_tiles, own.is_used) // channel_tiles
    written = [tiles.pixels_of(problem.batch, windows) for windows in phases]
    all_runs = [
        passes.Runs.filling(own.images, ceil_div(pixels // own.images, tiles.pixels), workers)
        if own.is_used
        else passes.NO_RUNS
        for pixels in written
    ]
    *first_slots, run_slots = itertools.accumulate((x.per_image for x in all_runs), initial=0)
    of_pass = own.arguments(run_slots * _CONSUMER_WARPS)

    for windows, pixels, runs, first_slot in zip(phases, written, all_runs, first_slots):
        count = runs.workers if own.is_used else ceil_div(pixels - tail_pixels, tiles.pixels)
        launcher.launch(tiles, windows, pixels, count, of_pass, runs.arguments(first_slot))
    if chosen.tail:
        count = tail_pixels // chosen.tail[0].pixels
        launcher.launch(
            chosen.tail[0], phases[0], tail_pixels, count, of_pass, passes.NO_RUNS.arguments()
        )
    if chosen.splits > 1:
        partials.add(plan, launcher.sums, added.output, added)


@dataclasses.dataclass
class _Launcher:
    """Holds what all launches of a product share."""

    plan: LaunchPlan
    symbol: str
    problem: Problem
    data: Buffer
    filter: Buffer
    added: epilogue.Epilogue
    by_image: Operands
    chosen: tiling.Tiling

    def __post_init__(self) -> None:
        plan, added = self.plan, self.added
        self.sums, self._epilogue = added.output, (added.config, added.arguments)
        if self.chosen.splits > 1:  # The epilogue follows the launch that adds the partial sums.
            self.sums = partials.scratch(plan, self.chosen.splits, added.output)
            self._epilogue = epilogue.omitted(self.sums.dtype)
        self._prologue = prologue.arguments(plan, self.by_image)
        self._scales = {n: plan.operand(x) for n, x in self.by_image.items() if n not in PROLOGUE}

    def _kernel(self, tiles: tiling.GemmTiles) -> Kernel:
        problem, backward = self.problem, self.problem.role == Role.INPUT
        config = GemmConfig(
            problem.dtype,
            len(problem.axes),
            padding.mode_number(problem),
            tiles,
            transposed=backward or problem.dtype.itemsize != 2,
            scattered=backward and any(axis.stride > 1 for axis in problem.axes),
            split=self.chosen.splits > 1,
            skips_taps=self.chosen.skips_taps,
            ragged_depth=tiling.filled_depth(problem) < 1,
            PrologueFunction=passes.function_source(problem.prologue, problem.dtype),
            has_prologue=problem.prologue is not None,
            # A side operand needs the staging buffer during the product.
            defers_pass=tiling.may_defer_pass(problem) and self.added.arguments["side"] is None,
            epilogue=self._epilogue[0],
            channel_pass=self.added.channel_pass.config,
        )
        header, shared_bytes = "conv/implicit_gemm/forward.cuh", self.plan.device.shared_bytes
        return Kernel(self.symbol, header, "ImplicitGemm", config, 384, shared_bytes)

    def launch(
        self,
        tiles: tiling.GemmTiles,
        windows: Windows,
        pixels: int,
        pixel_tiles: int,
        of_pass: Struct,
        runs: Struct,
    ) -> None:
        """Plans the last `pixel_tiles` of the first `pixels`, or with a pass so many workers."""
        problem, data, result, own = (
            self.problem,
            self.data,
            self.added.output,
            self.added.channel_pass,
        )
        (inputs, outputs), splits = problem.group_channels, self.chosen.splits
        group_tiles = ceil_div(outputs, tiles.channels)
        channel_tiles = group_tiles * problem.groups
        count = pixel_tiles * channel_tiles
        taps = [(window.first_tap, window.tap_step) for window in windows]
        places = [(window.first_result, window.result_step) for window in windows]
        boxes = patches.Patches(windows, tiles.pixels) if tiles.patch_rows else None
        patch = boxes.shape(data.shape[-1]) if boxes else patches.NO_SHAPE
        # TMA stores only 16-bit results, but the kernel always takes a valid map.
        stored = [each if each.dtype.itemsize == 2 else data for each in self.added.results]
        arguments: Struct = {
            "input": _of_patches(problem, data, boxes)
            if boxes
            else maps.of_windows(problem.padding_mode, data, windows, tiles.pixels),
            "filter": maps.of_filter(self.filter, tiling.PANEL),
            "output_tiles": [
                maps.of_boxes(each, _WARP_ROWS // patches.BOX_WIDTH, patches.BOX_WIDTH)
                if boxes
                else maps.of_pixels(each, _WARP_ROWS)
                for each in stored[: 1 + self._epilogue[0].saves_preactivation]
            ],
            "output": self.sums,
            "epilogue": self._epilogue[1],
            "windows": im2col.windows_struct(boxes.of_boxes if boxes else windows),
            "filter_taps": im2col.placement(self.filter.shape[:-2], taps),
            "output_pixels": im2col.placement(result.shape[1:-1], places),
            "channel_tiles": fast_divmod(channel_tiles),
            "group_tiles": fast_divmod(group_tiles),
            "tiles": count * splits,
            "pixels": pixels,
            "taps": im2col.taps(windows),
            "group_inputs": inputs,
            "outputs": result.shape[-1],
            "pass": of_pass,
            "runs": runs,
            "image_pixels": pixels // own.images,
            "image_scales": self._scales.get("input_scale"),
            "channel_scales": self._scales.get("filter_scale"),
            "patch": {**patch, "prologue": self._prologue},
            "split_tiles": fast_divmod(count),
            "split_inputs": round_up(
                ceil_div(inputs, splits), tiling.panel_channels(data.dtype.itemsize)
            ),
            "split_stride": self.sums.shape[-1] * (splits > 1),
            "outer_size": windows[0].size,
        }
        blocks = tiling.gemm_blocks(self.plan.device, tiles, channel_tiles, own.is_used)
        self.plan.launch(self._kernel(tiles), min(count * splits, blocks), arguments)


def _of_patches(problem: Problem, data: Buffer, boxes: patches.Patches) -> Member:
    # A prologue takes whole float32 values, and rounds its own results.
    (lines, width), rounds = boxes.size, problem.prologue is None
    if problem.padding_mode == "zeros":
        return maps.of_boxes(data, lines, width, rounds)
    return maps.of_lines(data, boxes.windows[-1], width, rounds)
