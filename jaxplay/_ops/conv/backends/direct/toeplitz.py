"""Launch plans for ffi/kernels/conv/toeplitz.cuh, which runs long filters in one dimension.

It takes channels-first arrays. XLA does the transposes, and can fuse them with their neighbours.
"""

import dataclasses
import math

import jax
import numpy as np

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.arguments import Struct, fast_divmod
from jaxplay._cuda.kernel import Kernel
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv.backends import epilogue, limits, padding, partials
from jaxplay._ops.conv.backends.direct import folding, terms
from jaxplay._ops.conv.operands import CHANNELS_FIRST, TAPS_LAST, Operands
from jaxplay._ops.conv.spec import Problem, Role

_SHARED_BYTES = 10 * 1024
_TILE_RESULTS = 256  # The results of each 16-row tile that a warp has.
_RESIDENT_WARPS = 20  # The warps that fit on a multiprocessor.
_FEWEST_SPLIT_TERMS = 2048
_FEWER_TAPS_SUIT_HALO = 256


@dataclasses.dataclass(frozen=True)
class _Config:
    Element: np.dtype
    epilogue: epilogue.EpilogueConfig
    padding_mode: int
    row_tiles: int
    flipped: bool  # The taps run against the signal, as in an input gradient.
    exact: bool  # Each float32 product is three TF32 products.


def suits(problem: Problem) -> bool:
    """Whether the filter is long, and has too few channels to fill a product of its own."""
    axis = problem.axes[0]
    is_plain = len(problem.axes) == axis.stride == axis.dilation == 1 and not problem.is_segmented
    has_few_channels = min(problem.group_inputs, problem.group_outputs) < 8
    if not is_plain or not has_few_channels or axis.taps < limits.LONG_FILTER_TAPS:
        return False
    # `halo` reads the arrays where they lie, which gains more on a shorter filter.
    suits_halo = folding.is_toeplitz(problem) and axis.taps < _FEWER_TAPS_SUIT_HALO
    return not suits_halo or bool(folding.why_not_foldable(problem))


def is_exact(problem: Problem, policy: Policy) -> bool:
    return limits.needs_true_float32(problem, policy) or limits.prefers_true_float32(
        problem, policy
    )


def product(target: str, problem: Problem, policy: Policy, x: Operands) -> list[jax.Array]:
    assert policy.device is not None
    plan, role, shape = LaunchPlan(policy.device), problem.role, problem.shape(problem.role)
    buffers = {
        name: plan.operand(array, TAPS_LAST if name == "filter" else CHANNELS_FIRST)
        for name, array in x.factors.items()
    }
    image_axis = 1 if role == Role.FILTER else 0
    images, results = shape[image_axis], shape[1 - image_axis]
    # A tile costs its products, and about one row tile more for its loads.
    row_tiles = min((4, 2, 1), key=lambda n: ceil_div(results, n * _TILE_RESULTS) * (n + 1))
    tiles = ceil_div(results, row_tiles * _TILE_RESULTS)
    warps = tiles * images * shape[-1]
    split_terms = count = terms.count(problem)
    if role == Role.FILTER:
        wanted = ceil_div(2 * _RESIDENT_WARPS * policy.device.multiprocessors, warps)
        split_terms = max(ceil_div(count, wanted), _FEWEST_SPLIT_TERMS)
    splits = ceil_div(count, split_terms)

    if role == Role.FILTER:
        wanted_results = [plan.result(shape, problem.result_dtype, TAPS_LAST)]
        output = (
            partials.scratch(plan, splits, *wanted_results) if splits > 1 else wanted_results[0]
        )
        finish, finish_arguments = epilogue.omitted(output.dtype)
    else:
        own = epilogue.Epilogue(plan, problem, x, CHANNELS_FIRST)
        wanted_results, output, finish, finish_arguments = (
            own.results,
            own.output,
            own.config,
            own.arguments,
        )
    result = wanted_results[0]
    config = _Config(
        problem.dtype,
        finish,
        padding.mode_number(problem),
        row_tiles,
        flipped=role == Role.INPUT,
        exact=is_exact(problem, policy),
    )
    arguments: Struct = {
        "terms": terms.arguments(problem, buffers),
        "epilogue": finish_arguments,
        "output": output,
        "image_stride": np.int64(result.stride(image_axis)),
        "channel_stride": np.int64(result.stride(-1)),
        "split_stride": np.int64(math.prod(output.shape) // splits),
        "tiles": fast_divmod(tiles),
        "splits": fast_divmod(splits),
        "images": fast_divmod(images),
        "results": results,
        "split_terms": split_terms,
    }
    symbol, header = "jaxplay_direct_conv_toeplitz", "conv/toeplitz.cuh"
    plan.launch(
        Kernel(symbol, header, "ToeplitzConvolution", config, 32, _SHARED_BYTES),
        warps * splits,
        arguments,
    )
    if splits > 1:
        partials.add(plan, output, result)
    return plan.call(target, *wanted_results)
