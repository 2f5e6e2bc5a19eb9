"""The `implicit_gemm` back end: launch plans for the kernels in ffi/kernels/conv/implicit_gemm."""

import dataclasses

import jax
import numpy as np

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._base.reasons import Reason
from jaxplay._cuda.device import why_not_hopper
from jaxplay._cuda.extension import register_target
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._dispatch.features import Pass, Support
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv.backends import epilogue, limits, padding
from jaxplay._ops.conv.backends.implicit_gemm import filter_gradient, forward, im2col
from jaxplay._ops.conv.backends.implicit_gemm import tiles as tiling
from jaxplay._ops.conv.backends.implicit_gemm.tiles import PANEL
from jaxplay._ops.conv.operands import PROLOGUE, Operands
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._ops.conv.transposed import swap_channels
from jaxplay._ops.conv.windows import windows_of

SUPPORT = Support(dict.fromkeys(Pass, epilogue.FEATURES | {"padding_mode"}))
why_not_on = why_not_hopper

_TARGETS = {
    Role.OUTPUT: register_target("jaxplay_conv_fwd"),
    Role.INPUT: register_target("jaxplay_conv_input_grad"),
    Role.FILTER: register_target("jaxplay_conv_filter_grad"),
}
_BY_IMAGE = ("input_scale", "filter_scale", *PROLOGUE)  # Only FP8 has the first two.
_LEAST_PADDED_LINE = 32  # With shorter lines, a tile takes so many copies that a padded array wins.
# A pass for each image starts each image on a new tile, and writes sums after each. Past these
# limits that costs more than the pass over memory that it saves.
_MOST_IMAGE_PADDING, _LEAST_IMAGE_PIXELS = 1.15, 512


def why_not(problem: Problem, policy: Policy) -> list[Reason]:
    reasons = limits.why_not_tensor_cores(problem, policy)
    if problem.groups > 1 and min(problem.group_inputs, problem.group_outputs) < 16:
        sizes = f"a group has {problem.group_inputs} inputs and {problem.group_outputs} outputs"
        reasons.append(Reason(f"{sizes}; it needs at least 16 of each.", "Use direct."))
    return reasons + im2col.why_not_im2col(problem)


def pads_in_place(problem: Problem, policy: Policy) -> bool:
    """Whether the lines are long enough to be loaded in runs of neighbouring pixels."""
    lines = [windows[-1] for windows in windows_of(problem)]
    return padding.is_by_index(problem) and all(
        each.stride == 1 and each.positions >= _LEAST_PADDED_LINE for each in lines
    )


def runs_pass(problem: Problem, policy: Policy) -> bool:
    assert policy.device is not None and problem.channel_pass is not None
    if with_whole_rows(problem, narrowest=2) != problem:
        return False
    if ceil_div(problem.shape(problem.role)[-1], PANEL) > policy.device.multiprocessors:
        return False  # A block keeps to one tile of channels.
    if tiling.gains_by_splitting_before_pass(policy.device, problem):
        return False
    if not problem.channel_pass.per_image or problem.batch == 1:
        return True
    tiles = tiling.choose(policy.device, problem).tiles
    return all(
        pixels >= _LEAST_IMAGE_PIXELS
        and round_up(pixels, tiles.pixels) <= _MOST_IMAGE_PADDING * pixels
        for pixels in (tiles.pixels_of(1, windows) for windows in im2col.launches(problem))
    )


def runs_prologue(problem: Problem, policy: Policy) -> bool:
    """Whether the kernel can apply the problem's prologue as it loads, and gains by that."""
    if problem.prologue is None or problem.is_transposed or why_not_on(policy.device):
        return False
    assert policy.device is not None
    if problem.padding_mode != "zeros" and not pads_in_place(problem, policy):
        return False
    # The prologue reads its input before any cast, and no padded copy of it.
    if problem.under(policy) != problem or with_whole_rows(problem, narrowest=2) != problem:
        return False
    return tiling.choose(policy.device, problem).tiles.patch_rows > 0


def product(problem: Problem, policy: Policy, x: Operands) -> list[jax.Array]:
    assert policy.device is not None
    by_image = Operands(**{name: x.get(name) for name in _BY_IMAGE})
    x = x.replace(**dict.fromkeys(by_image))
    ends_linearly = problem.channel_pass is not None and problem.activation is None
    if ends_linearly and "residual" in x and x["residual"].dtype == problem.result_dtype:
        # The pass adds it more cheaply, and then has the staging buffer to itself.
        x = x.replace(residual=None, skip=x["residual"])
    padded = with_whole_rows(problem, min(each.dtype.itemsize for each in x.values()))
    plan, symbol = LaunchPlan(policy.device), _TARGETS[problem.role]
    arrays = {
        role: _resize_channels(x[role.operand], role, problem, padded)
        for role in problem.role.others()
    }
    if problem.role == Role.OUTPUT and problem.dtype.itemsize != 2:
        # Only 16-bit wgmma can sum along columns.
        arrays[Role.FILTER] = swap_channels(arrays[Role.FILTER], problem.groups)
    factors = {role: plan.operand(array) for role, array in arrays.items()}
    if problem.role == Role.FILTER:
        results = [filter_gradient.run(plan, symbol, padded, *factors.values())]
    else:
        data = factors[Role.OUTPUT if problem.role == Role.INPUT else Role.INPUT]
        wide = jax.tree.map(
            lambda a: _resize_channels(a, problem.role, problem, padded), x.epilogue
        )
        added = epilogue.Epilogue(plan, padded, wide.replace(**x.of_pass))
        forward.plan_launches(plan, symbol, padded, data, factors[Role.FILTER], added, by_image)
        added.channel_pass.add_totals()
        results = plan.call(symbol, *added.results, *added.channel_pass.sums)
    return [_resize_channels(array, problem.role, padded, problem) for array in results]


def with_whole_rows(problem: Problem, narrowest: int) -> Problem:
    """Pads the channels so that a row is a multiple of 16 bytes and no tile spans two groups.

    `narrowest` is the fewest bytes in an element of any operand.
    """
    multiple = 16 // narrowest if problem.groups == 1 else PANEL
    return dataclasses.replace(
        problem,
        inputs=round_up(problem.group_inputs, multiple) * problem.groups,
        outputs=round_up(problem.group_outputs, multiple) * problem.groups,
    )


def _resize_channels(array: jax.Array, role: Role, old: Problem, new: Problem) -> jax.Array:
    """Pads or crops the channels of each group. The array may have only the role's last axis."""
    if old.shape(role) == new.shape(role):
        return array

    def grouped(problem: Problem) -> tuple[int, ...]:
        *leading, channels = problem.shape(role)[-array.ndim :]
        return (*leading, problem.groups, channels // problem.groups)

    edges = [(0, after - before, 0) for before, after in zip(grouped(old), grouped(new))]
    resized = jax.lax.pad(array.reshape(grouped(old)), np.zeros((), array.dtype), edges)
    return resized.reshape(new.shape(role)[-array.ndim :])
