"""The `implicit_gemm` back end: launch plans for the kernels in ffi/kernels/conv."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._conv import tiles as tiling
from jaxplay._conv import walks as walking
from jaxplay._conv.spec import Policy, Problem, Role
from jaxplay._conv.tiles import PANEL
from jaxplay._runtime.arguments import Buffer, TensorMap, divisor
from jaxplay._runtime.device import why_not_hopper
from jaxplay._runtime.integers import ceil_div, round_up
from jaxplay._runtime.kernel import Kernel
from jaxplay._runtime.plan import Plan
from jaxplay._runtime.select import why_not_concrete

_TARGETS = {
    Role.OUTPUT: "jaxplay_conv_fwd",
    Role.INPUT: "jaxplay_conv_input_grad",
    Role.FILTER: "jaxplay_conv_filter_grad",
}
# Below this, XLA's time goes to calling cuDNN.
_SMALL_MULTIPLY_ADDS = 10**10


def why_not(problem: Problem, policy: Policy) -> list[str]:
    """Holds for all three products, so a call that runs can also be differentiated."""
    reasons = why_not_hopper(policy.device)
    if problem.dtype not in (jnp.float16, jnp.bfloat16):
        reasons.append(
            f"the operands are {problem.dtype}; it needs float16 or bfloat16. Cast them."
        )
    elif problem.result_dtype not in (problem.dtype, np.float32):
        reasons.append(
            f"the result is {problem.result_dtype}; it gives {problem.dtype} or float32."
        )
    if any(axis.input_dilation != 1 for axis in problem.axes):
        reasons.append("it does not take lhs_dilation.")
    if not 1 <= len(problem.axes) <= 3:
        return [*reasons, f"there are {len(problem.axes)} spatial axes; it takes 1 to 3."]
    shapes = [problem.shape(role) for role in Role]
    if symbolic := why_not_concrete(*(jax.ShapeDtypeStruct(s, problem.dtype) for s in shapes)):
        return reasons + symbolic
    if any(0 in shape for shape in shapes):
        return reasons

    if any(math.prod(shape[:-1]) >= 2**31 - 1024 for shape in shapes):
        reasons.append("an array has 2^31 pixels or more. Split the batch.")
    if problem.groups > 1 and min(problem.group_inputs, problem.group_outputs) < 16:
        reasons.append(
            f"a group has {problem.group_inputs} inputs and {problem.group_outputs} outputs; "
            "it needs at least 16 of each."
        )
    return reasons + walking.why_not_walkable(problem)


def why_slower(problem: Problem, policy: Policy) -> list[str]:
    """Where automatic choice prefers XLA, going by `python -m benchmarks.products`."""
    if problem.groups > 1 or problem.inputs % PANEL or problem.outputs % PANEL:
        return ["it measured faster than XLA only with no groups and channels in multiples of 64."]
    windows = math.prod(problem.shape(Role.OUTPUT)[:-1])
    if windows * math.prod(problem.shape(Role.FILTER)) < _SMALL_MULTIPLY_ADDS:
        return []
    if problem.role == Role.FILTER:
        slower = problem.inputs * problem.outputs >= 512 * 512
        return ["XLA measured faster on large filter gradients with this many channels."] * slower
    slower = len(problem.axes) == 1 or any(axis.stride > 1 for axis in problem.axes)
    return ["XLA measured faster on large convolutions that are strided or 1-D."] * slower


def product(problem: Problem, policy: Policy, a: jax.Array, b: jax.Array) -> jax.Array:
    assert policy.device is not None
    padded = _with_whole_rows(problem)
    plan = Plan(policy.device)
    first, second = (
        plan.operand(_resize_channels(x, role, problem, padded))
        for x, role in zip((a, b), problem.role.others())
    )
    result = plan.result(padded.shape(problem.role), problem.result_dtype)
    if problem.role == Role.FILTER:
        _plan_filter_gradient(plan, padded, first, second, result)
    elif problem.role == Role.INPUT:
        _plan_gemm(plan, padded, second, first, result)
    else:
        _plan_gemm(plan, padded, first, second, result)
    (array,) = plan.call(_TARGETS[problem.role], result)
    return _resize_channels(array, problem.role, padded, problem)


def _with_whole_rows(problem: Problem) -> Problem:
    """TMA needs rows of 16 bytes, and a tile must not reach into the next group."""
    multiple = 8 if problem.groups == 1 else PANEL
    return dataclasses.replace(
        problem,
        inputs=round_up(problem.group_inputs, multiple) * problem.groups,
        outputs=round_up(problem.group_outputs, multiple) * problem.groups,
    )


def _resize_channels(array: jax.Array, role: Role, old: Problem, new: Problem) -> jax.Array:
    """Pads or crops the channels of each group."""
    if old.shape(role) == new.shape(role):
        return array

    def grouped(problem: Problem) -> tuple[int, ...]:
        *leading, channels = problem.shape(role)
        return (*leading, problem.groups, channels // problem.groups)

    edges = [(0, after - before, 0) for before, after in zip(grouped(old), grouped(new))]
    resized = jax.lax.pad(array.reshape(grouped(old)), np.zeros((), array.dtype), edges)
    return resized.reshape(new.shape(role))


def _matrix_map(buffer: Buffer, sizes: tuple[int, int, int], rows: int) -> TensorMap:
    """A stack of matrices. `sizes` is (columns, rows, matrices)."""
    strides = [math.prod(sizes[:axis]) for axis in (1, 2, 3)]
    strides[-1] = strides[0]  # Any valid stride serves an axis of size one.
    return TensorMap(buffer, (*sizes, 1), strides, (PANEL, rows, 1, 1))


def _pixel_rows(buffer: Buffer, rows: int) -> TensorMap:
    return _matrix_map(buffer, (buffer.shape[-1], math.prod(buffer.shape[:-1]), 1), rows)


def _plan_gemm(plan: Plan, problem: Problem, data: Buffer, filter: Buffer, result: Buffer) -> None:
    launches = walking.walks_of(problem)
    filter_sizes, result_sizes = filter.shape[:-2], result.shape[1:-1]
    written = [walking.pixels(problem.batch, walks) for walks in launches]
    if sum(written) < math.prod(result.shape[:-1]):
        plan.zero(result)
    if not launches:
        return

    inputs, outputs = (x.shape[-1] // problem.groups for x in (data, result))
    steps = max(map(walking.taps, launches)) * ceil_div(inputs, PANEL)
    tiles = tiling.gemm_tiles(plan.device, max(written), steps, outputs, problem.groups)
    group_tiles = ceil_div(outputs, tiles.channels)
    transposed = problem.role == Role.INPUT
    config = {
        "Element": problem.dtype,
        "rank": len(problem.axes),
        "transposed": transposed,
        "scattered": transposed and any(axis.stride > 1 for axis in problem.axes),
        "float32_output": bool(result.dtype == np.float32),
        **dataclasses.asdict(tiles),
    }
    kernel = Kernel(
        _TARGETS[problem.role],
        "conv/implicit_gemm.cuh",
        "ImplicitGemm",
        tuple(config.items()),
        384,
        plan.device.shared_bytes,
    )

    for walks, pixels in zip(launches, written):
        count = ceil_div(pixels, tiles.pixels) * group_tiles * problem.groups
        taps = [(walk.first_tap, walk.tap_step) for walk in walks]
        places = [(walk.first_result, walk.result_step) for walk in walks]
        arguments = {
            "input": walking.im2col_map(data, walks, (PANEL, tiles.pixels)),
            "filter": _matrix_map(
                filter, (problem.outputs, problem.group_inputs, math.prod(filter_sizes)), PANEL
            ),
            "output_tiles": _pixel_rows(result if result.dtype == data.dtype else data, 16),
            "output": result,
            "windows": walking.windows(walks),
            "filter_taps": walking.placement(filter_sizes, taps),
            "output_pixels": walking.placement(result_sizes, places),
            "channel_tiles": divisor(group_tiles * problem.groups),
            "group_tiles": divisor(group_tiles),
            "tiles": count,
            "pixels": pixels,
            "taps": walking.taps(walks),
            "group_inputs": inputs,
            "outputs": result.shape[-1],
        }
        plan.launch(kernel, min(count, plan.device.multiprocessors), arguments)


def _plan_filter_gradient(
    plan: Plan, problem: Problem, data: Buffer, gradient: Buffer, result: Buffer
) -> None:
    (walks,) = walking.walks_of(problem)
    pixels, taps = walking.pixels(problem.batch, walks), walking.taps(walks)
    tap_blocks = ceil_div(problem.group_inputs, PANEL)
    tiles, splits = tiling.filter_tiles(
        plan.device, pixels, taps * tap_blocks, problem.group_outputs, problem.groups
    )
    steps = ceil_div(pixels, tiles.pixels)
    split_steps = ceil_div(steps, splits)
    splits = ceil_div(steps, split_steps)
    row_tiles = ceil_div(taps * tap_blocks, tiles.warpgroups * tiles.blocks)
    group_tiles = ceil_div(problem.group_outputs, tiles.channels)
    count = row_tiles * group_tiles * problem.groups * splits
    partials = plan.result((splits, *result.shape), np.float32)

    config = {"Element": problem.dtype, "rank": len(walks), **dataclasses.asdict(tiles)}
    kernel = Kernel(
        _TARGETS[Role.FILTER],
        "conv/filter_gradient.cuh",
        "FilterGradient",
        tuple(config.items()),
        128 * (tiles.warpgroups + 1),
        plan.device.shared_bytes,
    )
    arguments = {
        "input": walking.im2col_map(data, walks, (PANEL, tiles.pixels)),
        "output_gradient": _pixel_rows(gradient, tiles.pixels),
        "partials": partials,
        "windows": walking.windows(walks),
        "row_tiles": divisor(row_tiles),
        "channel_tiles": divisor(group_tiles * problem.groups),
        "group_tiles": divisor(group_tiles),
        "tap_blocks": divisor(tap_blocks),
        "tiles": count,
        "taps": taps,
        "steps": steps,
        "split_steps": split_steps,
        "group_inputs": problem.group_inputs,
        "outputs": problem.outputs,
    }
    plan.launch(kernel, min(count, plan.device.multiprocessors), arguments)

    values = math.prod(result.shape)
    element = (("Element", result.dtype),)
    plan.launch(
        Kernel(
            "jaxplay_conv_sum_partials", "conv/sum_partials.cuh", "SumPartials", element, 256, 0
        ),
        ceil_div(values, 256),
        {"partials": partials, "total": result, "values": np.int64(values), "splits": splits},
    )
