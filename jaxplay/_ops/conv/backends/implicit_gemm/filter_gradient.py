"""Launch plans for ffi/kernels/conv/implicit_gemm/filter_gradient.cuh."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.arguments import Buffer, Struct, fast_divmod
from jaxplay._cuda.kernel import Kernel
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends import padding, partials
from jaxplay._ops.conv.backends.implicit_gemm import filter_tiles, im2col, maps
from jaxplay._ops.conv.backends.implicit_gemm.tiles import panel_channels
from jaxplay._ops.conv.spec import Problem


@dataclasses.dataclass(frozen=True)
class FilterGradientConfig:
    Element: np.dtype
    Sum: np.dtype
    rank: int
    padding_mode: int
    tiles: filter_tiles.FilterTiles


def run(
    plan: LaunchPlan, symbol: str, problem: Problem, data: Buffer, gradient: Buffer
) -> jax.Array:
    """Plans the launches and calls them. A tap that reads only padding has a gradient of zero."""
    (windows,) = im2col.launches(problem)
    shape = (*(window.taps for window in windows), problem.group_inputs, problem.outputs)
    result = plan.result(shape, problem.result_dtype)
    pixels, taps = im2col.pixels(problem.batch, windows), im2col.taps(windows)
    tap_blocks = ceil_div(problem.group_inputs, panel_channels(data.dtype.itemsize))
    tiles, splits, _ = filter_tiles.choose(plan.device, problem)
    steps = ceil_div(pixels, tiles.pixels)
    splits = ceil_div(steps, ceil_div(steps, splits))  # Take the fewest splits that finish as soon.
    row_tiles = ceil_div(taps * tap_blocks, tiles.warpgroups * tiles.blocks)
    group_tiles = ceil_div(problem.group_outputs, tiles.channels)
    count = row_tiles * group_tiles * problem.groups * splits
    sums = result if splits == 1 else partials.scratch(plan, splits, result)

    config = FilterGradientConfig(
        problem.dtype, sums.dtype, len(windows), padding.mode_number(problem), tiles
    )
    kernel = Kernel(
        symbol,
        "conv/implicit_gemm/filter_gradient.cuh",
        "FilterGradient",
        config,
        128 * (tiles.warpgroups + 1),
        plan.device.shared_bytes,
    )
    arguments: Struct = {
        "input": maps.of_windows(problem.padding_mode, data, windows, tiles.pixels),
        "output_gradient": maps.of_pixels(gradient, tiles.pixels),
        "partials": sums,
        "windows": im2col.windows_struct(windows),
        "row_tiles": fast_divmod(row_tiles),
        "channel_tiles": fast_divmod(group_tiles * problem.groups),
        "group_tiles": fast_divmod(group_tiles),
        "tap_blocks": fast_divmod(tap_blocks),
        "tiles": count,
        "taps": taps,
        "steps": steps,
        "splits": splits,
        "group_inputs": problem.group_inputs,
        "outputs": problem.outputs,
    }
    plan.launch(kernel, min(count, plan.device.multiprocessors), arguments)
    if splits > 1:
        partials.add(plan, sums, result)
    idle = [
        (x.first_tap, axis.taps - x.first_tap - x.taps) for x, axis in zip(windows, problem.axes)
    ]
    (total,) = plan.call(symbol, result)
    return jnp.pad(total, [*idle, (0, 0), (0, 0)]) if np.any(idle) else total
