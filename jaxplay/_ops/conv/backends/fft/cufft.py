"""Convolution by cuFFT, between the kernels in ffi/kernels/conv/fft.

Input, filter and output each lie in a periodic frame, which is long enough that no window wraps
onto a pixel. The output is then the input's correlation with the filter, the input gradient the
output's convolution with it, and the filter gradient the input's correlation with the output.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxplay._base.integers import ceil_div, next_power_of_two, round_up
from jaxplay._cuda.arguments import Buffer, Struct, fast_divmod
from jaxplay._cuda.device import Device
from jaxplay._cuda.extension import register_target
from jaxplay._cuda.kernel import Kernel
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._ops.conv.backends.epilogue import Epilogue, EpilogueConfig, omitted
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import Axis, Problem, Role

TARGETS = {
    Role.OUTPUT: register_target("jaxplay_fft_conv_fwd", uses_cufft=True),
    Role.INPUT: register_target("jaxplay_fft_conv_input_grad", uses_cufft=True),
    Role.FILTER: register_target("jaxplay_fft_conv_filter_grad", uses_cufft=True),
}
_THREADS = 256
_TILE_VALUES = 4096
_WORK_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class _CopyConfig:
    epilogue: EpilogueConfig
    channels: int  # The channels in a block's tile.
    into_frames: bool


@dataclasses.dataclass(frozen=True)
class _MultiplyConfig:
    """A thread's tile."""

    rows: int
    columns: int


def _period(axis: Axis) -> int:
    span = (axis.positions - 1) * axis.stride + axis.reach
    least = max(axis.size + max(axis.padding[0], 0), span - axis.padding[0], span - axis.reach + 1)
    least = max(least, axis.reach)
    # An even length with small factors, which cuFFT transforms fastest.
    return min(odd * max(2, next_power_of_two(ceil_div(least, odd))) for odd in (1, 3, 5, 9, 15))


def frame_values(problem: Problem) -> int:
    *outer, last = map(_period, problem.axes)
    return math.prod(outer) * (last + 2)


def _frames(problem: Problem, role: Role) -> int:
    shape = problem.shape(role)
    return shape[-1] * shape[-2 if role == Role.FILTER else 0]


def spectra_bytes(problem: Problem) -> int:
    roles = problem.role.others() if _works_in_place(problem) else tuple(Role)
    return 4 * frame_values(problem) * sum(_frames(problem, role) for role in roles)


def microseconds(problem: Problem) -> float:
    """Estimates the time of the launches, the transforms and the products.

    It is fitted to an H200.
    """
    spectra = problem.batch * (problem.inputs + problem.outputs)
    filters, values = problem.group_inputs * problem.outputs, frame_values(problem)
    return 50 + 8e-6 * values * (spectra + filters) + 25e-8 * values * filters * problem.batch


def _works_in_place(problem: Problem) -> bool:
    return problem.role != Role.FILTER and problem.group_inputs == problem.group_outputs == 1


def _frame_axes(problem: Problem, role: Role) -> list[Struct]:
    axes: list[Struct] = []
    for axis in problem.axes[::-1]:
        pixels, step, start = {
            Role.INPUT: (axis.size, 1, 0),
            Role.FILTER: (axis.taps, axis.dilation, 0),
            Role.OUTPUT: (axis.positions, axis.stride, -axis.padding[0]),
        }[role]
        period = _period(axis)
        axes.append(_frame_axis(pixels, period + (0 if axes else 2), step, period, start % period))
    return axes + [_frame_axis(1, 1, 1, 1, 0)] * (3 - len(axes))


def _frame_axis(pixels: int, places: int, step: int, period: int, start: int) -> Struct:
    counts = {"pixels": pixels, "places": places, "step": step}
    return {
        **{name: fast_divmod(n) for name, n in counts.items()},
        "period": period,
        "start": start,
    }


def _copy(
    plan: LaunchPlan,
    problem: Problem,
    role: Role,
    array: Buffer,
    frames: Buffer,
    epilogue: Epilogue | None = None,
) -> None:
    """Launches the kernel that copies an operand into its frames, or the result out of them."""
    into_frames = role != problem.role
    images = 1 if role == Role.FILTER else problem.batch
    channels, places = frames.shape[0] // images, frames.shape[1]
    pixels = math.prod(array.shape) // frames.shape[0]
    tile_channels = 64 if channels > 16 else 8 if channels > 2 else 1
    length = _TILE_VALUES // tile_channels
    channel_tiles = ceil_div(channels, tile_channels)
    tiles = ceil_div(places if into_frames else pixels, length)
    config, of_epilogue = (
        (epilogue.config, epilogue.arguments) if epilogue else omitted(array.dtype)
    )
    kernel = Kernel(
        f"jaxplay_fft_conv_{'into' if into_frames else 'from'}_frames",
        "conv/fft/frames.cuh",
        "FrameCopy",
        _CopyConfig(config, tile_channels, into_frames),
        _THREADS,
        4 * (_TILE_VALUES + tile_channels + length),
    )
    arguments: Struct = {
        "array": array,
        "frames": frames,
        "epilogue": of_epilogue,
        "axes": _frame_axes(problem, role),
        "channel_tiles": fast_divmod(channel_tiles),
        "tiles": fast_divmod(tiles),
        "channels": channels,
        "pixels": pixels,
        "places": places,
    }
    plan.launch(kernel, images * tiles * channel_tiles, arguments)


def _multiply(plan: LaunchPlan, problem: Problem, frames: dict[Role, Buffer]) -> None:
    # Within a group, the arrays are matrices over the batch, its inputs and its outputs.
    sizes = {"n": problem.batch, "i": problem.group_inputs, "o": problem.group_outputs}
    steps = {
        Role.INPUT: {"group": problem.group_inputs, "n": problem.inputs, "i": 1},
        Role.FILTER: {"group": problem.group_outputs, "i": problem.outputs, "o": 1},
        Role.OUTPUT: {"group": problem.group_outputs, "n": problem.outputs, "o": 1},
    }
    left, right, (row, summed, column) = {
        Role.OUTPUT: (Role.INPUT, Role.FILTER, tuple("nio")),
        Role.INPUT: (Role.OUTPUT, Role.FILTER, tuple("noi")),
        Role.FILTER: (Role.INPUT, Role.OUTPUT, tuple("ino")),
    }[problem.role]

    def matrices(role: Role, axes: Sequence[str]) -> Struct:
        names = ("group_step", "row_step", "column_step")
        own_steps = {name: steps[role][axis] for name, axis in zip(names, ("group", *axes))}
        return {"spectra": frames[role], **own_steps}

    rows, columns = (4 if sizes[axis] > 2 else 1 for axis in (row, column))
    row_tiles, column_tiles = ceil_div(sizes[row], rows), ceil_div(sizes[column], columns)
    tiles, frequencies = problem.groups * row_tiles * column_tiles, frame_values(problem) // 2
    arguments: Struct = {
        "left": matrices(left, (row, summed)),
        "right": matrices(right, (summed, column)),
        "result": matrices(problem.role, (row, column)),
        "frequencies": fast_divmod(frequencies),
        "row_tiles": fast_divmod(row_tiles),
        "column_tiles": fast_divmod(column_tiles),
        "tiles": tiles,
        "rows": sizes[row],
        "columns": sizes[column],
        "depth": sizes[summed],
        "scale": 1 / math.prod(map(_period, problem.axes)),
        "right_sign": 1.0 if problem.role == Role.INPUT else -1.0,
    }
    config = _MultiplyConfig(rows, columns)
    kernel = Kernel(
        "jaxplay_fft_conv_multiply", "conv/fft/multiply.cuh", "SpectrumProduct", config, _THREADS, 0
    )
    plan.launch(kernel, ceil_div(tiles * frequencies, _THREADS), arguments)


def product(device: Device, problem: Problem, x: Operands) -> list[jax.Array]:
    plan = LaunchPlan(device)
    epilogue = Epilogue(plan, problem, x)
    periods, values = [_period(axis) for axis in problem.axes], frame_values(problem)

    def new_frames(role: Role) -> Buffer:
        return plan.result((_frames(problem, role), values), np.float32)

    frames = {role: new_frames(role) for role in problem.role.others()}
    if _works_in_place(problem):
        frames[problem.role] = frames[Role.INPUT if problem.role == Role.OUTPUT else Role.OUTPUT]
    else:
        frames[problem.role] = new_frames(problem.role)
    # cuFFT is given fewer signals at a time if all of them would need more.
    most = max(each.bytes for each in frames.values())
    work = plan.result((round_up(max(min(2 * most, _WORK_BYTES), 16 * values), 4096),), np.uint8)

    for role in problem.role.others():
        _copy(plan, problem, role, plan.operand(x[role.operand]), frames[role])
        plan.transform(frames[role], periods, work, inverse=False)
    _multiply(plan, problem, frames)
    plan.transform(frames[problem.role], periods, work, inverse=True)
    _copy(plan, problem, problem.role, epilogue.output, frames[problem.role], epilogue)
    return plan.call(TARGETS[problem.role], *epilogue.results)
