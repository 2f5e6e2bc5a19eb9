"""Launch plans for the kernels in ffi/kernels/conv/halo."""

import math
from typing import Any

import numpy as np

from jaxplay._conv import partials
from jaxplay._conv.direct import halo_tiles, sweeps
from jaxplay._conv.direct.halo_layout import extents
from jaxplay._conv.direct.halo_tiles import Tiling
from jaxplay._conv.spec import Problem, Role
from jaxplay._runtime.arguments import Buffer, divisor
from jaxplay._runtime.integers import ceil_div
from jaxplay._runtime.kernel import Kernel, Setting
from jaxplay._runtime.plan import Plan


def _config(tiling: Tiling, **more: Setting) -> tuple[tuple[str, Setting], ...]:
    matrices = tiling.matrices
    settings: dict[str, Setting] = {
        "Element": matrices.problem.dtype,
        "unit_bytes": matrices.unit_bytes,
        "whole_units": matrices.whole_units,
        "thread_units": tiling.halo.thread_units,
        "banded": matrices.banded,
        "warps": matrices.warps,
        "row_tiles": tiling.row_tiles,
        "column_tiles": matrices.column_tiles,
        "resident_blocks": tiling.resident_blocks,
    }
    return tuple((settings | more).items())


def _launch_on_filter(
    plan: Plan, template: str, config: dict[str, Setting], arguments: dict[str, Any]
) -> None:
    symbol = f"jaxplay_direct_conv_{template.removesuffix('Filter').lower()}_filter"
    kernel = Kernel(symbol, "conv/halo/filter.cuh", template, tuple(config.items()), 256, 0)
    plan.launch(kernel, ceil_div(arguments["elements"], 256), arguments)


def _pack(plan: Plan, tiling: Tiling, filter: Buffer) -> Buffer:
    matrices, problem = tiling.matrices, tiling.matrices.problem
    width = problem.dtype.itemsize
    group_warps = matrices.column_blocks * matrices.column_warps
    steps = problem.groups * group_warps * tiling.passes * tiling.steps + 1
    packed = plan.result((steps * matrices.column_tiles * 256 // width,), problem.dtype)
    axes = [
        {
            "dilation": divisor(axis.dilation),
            "taps": axis.taps,
            "first": sweep.first,
            "per_tap": sweep.per_tap,
            "per_result": sweep.per_result,
        }
        for axis, sweep in zip(sweeps.axes_of(problem), matrices.sweeps)
    ]
    backward = problem.role == Role.INPUT
    arguments = {
        "filter": filter,
        "packed": packed,
        "axes": axes[::-1],
        "taps": extents(tiling.halo.taps),
        "slabs": extents(tiling.slabs),
        "fold": extents(matrices.fold),
        "column_tiles": divisor(matrices.column_tiles),
        "steps": divisor(tiling.steps),
        "passes": divisor(tiling.passes),
        "group_warps": divisor(group_warps),
        "unit_elements": divisor(matrices.unit_bytes // width),
        "group_units": divisor(tiling.halo.group_units),
        "group_results": divisor(matrices.written),
        "groups": problem.groups,
        "group_channels": matrices.read,
        "elements": packed.shape[0],
        "tap_stride": problem.group_inputs * problem.outputs,
        "channel_stride": 1 if backward else problem.outputs,
        "group_stride": problem.group_outputs,
        "result_stride": problem.outputs if backward else 1,
    }
    config: dict[str, Setting] = {"Element": problem.dtype, "banded": matrices.banded}
    _launch_on_filter(plan, "PackFilter", config, arguments)
    return packed


def plan_convolution(
    plan: Plan,
    symbol: str,
    problem: Problem,
    data: Buffer,
    filter: Buffer,
    result: Buffer,
    bias: Buffer | None = None,
) -> None:
    tiling = halo_tiles.for_convolution(problem, plan.device)
    matrices, halo, width = tiling.matrices, tiling.halo, result.dtype.itemsize
    staged = matrices.group_warps * matrices.block_columns
    run = 16 // width if matrices.banded else math.gcd(16 // width, matrices.written)
    staged_bytes = (16 + staged * width) | 16  # An odd count of chunks spreads over the banks.
    table_start = max(halo.bytes, tiling.rows * staged_bytes)
    arguments = {
        "input": halo.arguments(data, problem.groups),
        "filter": _pack(plan, tiling, filter),
        "bias": bias,
        "output": result,
        "boxes": extents(tiling.boxes),
        "box": extents(halo.box),
        "slabs": extents(tiling.slabs),
        "fold": extents(matrices.fold),
        "column_blocks": divisor(matrices.column_blocks),
        "group_blocks": divisor(matrices.group_blocks),
        "column_warps": divisor(matrices.column_warps),
        "group_warps": divisor(matrices.group_warps),
        "group_results": divisor(matrices.written),
        "staged_runs": divisor(staged // run),
        "results": {"at": [sweep.results for sweep in matrices.sweeps][::-1]},
        "passes": tiling.passes,
        "steps": tiling.steps,
        "table_start": table_start,
        "staged_bytes": staged_bytes,
    }
    kernel = Kernel(
        symbol,
        "conv/halo/forward.cuh",
        "HaloConvolution",
        _config(tiling, Result=result.dtype, stored_run=run, one_pass=tiling.passes == 1),
        32 * matrices.warps,
        0,
    )
    blocks = tiling.box_count * matrices.column_blocks * matrices.group_blocks
    table_bytes = 4 * tiling.steps * 32 // halo.unit_bytes
    plan.launch(kernel, blocks, arguments, table_start + table_bytes)


def plan_filter_gradient(
    plan: Plan, symbol: str, problem: Problem, data: Buffer, gradient: Buffer, result: Buffer
) -> None:
    tiling = halo_tiles.for_filter_gradient(problem, plan.device)
    matrices, halo = tiling.matrices, tiling.halo
    splits, blocks = halo_tiles.filter_gradient_splits(tiling, plan.device)
    position_warps = matrices.other_warps // tiling.row_warps
    columns = matrices.column_blocks * matrices.block_columns
    total = plan.result((problem.groups, tiling.passes, tiling.rows, columns), np.float32)
    sums = partials.scratch(plan, splits * position_warps, total)
    arguments = {
        "input": halo.arguments(data, problem.groups),
        "gradient": tiling.gradient_halo.arguments(gradient, problem.groups),
        "partials": sums,
        "boxes": extents(tiling.boxes),
        "box": extents(halo.box),
        "slabs": extents(tiling.slabs),
        "column_blocks": divisor(matrices.column_blocks),
        "group_blocks": divisor(matrices.group_blocks),
        "passes": divisor(tiling.passes),
        "column_warps": divisor(matrices.column_warps),
        "group_warps": divisor(matrices.group_warps),
        "row_warps": divisor(tiling.row_warps),
        "position_warps": position_warps,
        "box_count": tiling.box_count,
        "splits": splits,
        "gradient_start": halo.bytes,
        "stage_bytes": halo.bytes + tiling.gradient_halo.bytes,
    }
    whole_units = matrices.written * problem.dtype.itemsize % 16 == 0
    kernel = Kernel(
        symbol,
        "conv/halo/filter_gradient.cuh",
        "HaloFilterGradient",
        _config(tiling, whole_gradient_units=whole_units),
        32 * matrices.warps,
        0,
    )
    plan.launch(kernel, splits * blocks, arguments, tiling.filter_gradient_bytes)
    partials.add(plan, sums, total)
    _unpack(plan, tiling, total, result)


def _unpack(plan: Plan, tiling: Tiling, total: Buffer, result: Buffer) -> None:
    matrices, problem = tiling.matrices, tiling.matrices.problem
    filter_axes = sweeps.axes_of(problem)
    axes = [
        {
            "per_tap": divisor(sweep.per_tap),
            "dilation": axis.dilation,
            "per_result": sweep.per_result,
        }
        for axis, sweep in zip(filter_axes, matrices.sweeps)
    ]
    *taps, last = tiling.halo.taps
    channels = tiling.halo.group_units * matrices.unit_bytes // problem.dtype.itemsize
    if matrices.banded:  # A unit's elements are taps.
        last, channels = last * channels, 1
    arguments = {
        "sums": total,
        "filter": result,
        "axes": axes[::-1],
        "filter_taps": extents(axis.taps for axis in filter_axes),
        "taps": extents([*taps, last]),
        "slabs": extents(tiling.slabs),
        "fold": extents(matrices.fold),
        "group_results": divisor(problem.group_outputs),
        "groups": divisor(problem.groups),
        "group_channels": divisor(problem.group_inputs),
        "pass_channels": divisor(channels),
        "passes": tiling.passes,
        "rows": tiling.rows,
        "columns": total.shape[-1],
        "elements": math.prod(result.shape),
    }
    _launch_on_filter(plan, "UnpackFilter", {"Element": result.dtype}, arguments)
