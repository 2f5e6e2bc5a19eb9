"""Which back end is fastest for a product. `python -m benchmarks.products` measures the grounds."""

import math
from typing import NamedTuple

from jaxplay._conv import limits, transposed
from jaxplay._conv.backends import direct, fft, xla
from jaxplay._conv.backends.direct import folding, wgmma_halo
from jaxplay._conv.spec import Policy, Problem, Role
from jaxplay._runtime.integers import round_up

_LONG_FILTER_TAPS = 128
_LONG_SUM_TERMS = 384
_LARGE_MULTIPLY_ADDS = 5e9  # Below this, XLA's extra launches cost more than its kernels gain.


class Ranking(NamedTuple):
    order: tuple[str, ...]
    reason: str  # For the first.


def ranking(call: Problem, policy: Policy) -> Ranking:
    problem = transposed.as_strided(call)
    if xla.is_one_step(problem):
        return Ranking(("xla", "direct", "implicit_gemm", "fft"), "XLA fuses a single step")
    if _suits_fft(problem, policy):
        return Ranking(("fft", "direct", "implicit_gemm", "xla"), "the filter is long")
    if limits.prefers_true_float32(problem, policy) and direct.uses_tensor_cores(problem, policy):
        return Ranking(("xla", "direct", "implicit_gemm", "fft"), "TF32 would ruin a stencil")
    dense = _fills_gemm_tiles(problem) and not _suits_wgmma_halo(problem, policy)
    own, other = ("implicit_gemm", "direct") if dense else ("direct", "implicit_gemm")
    if any(math.prod(problem.shape(role)) >= 2**31 for role in Role):
        return Ranking((own, other, "xla", "fft"), "XLA is slow past 2^31 elements")
    # For a wider result, XLA widens the operands. It gives an epilogue or a pad a pass of its own.
    plain = not call.is_transposed and problem.dtype == problem.result_dtype
    if (
        plain
        and not call.is_fused
        and call.padding_mode == "zeros"
        and (kind := _left_to_xla(problem, dense))
    ):
        return Ranking(("xla", own, other, "fft"), f"it measured faster on {kind}")
    reason = "a group has many channels" if dense else "a group has few channels"
    return Ranking((own, "xla", other, "fft"), reason)


def _fills_gemm_tiles(problem: Problem) -> bool:
    fewer, more = sorted((problem.group_inputs, problem.group_outputs))
    # On mma.sync the filter gradient slows sooner, because its sums must fit in registers.
    of_filter = problem.role == Role.FILTER
    if problem.groups > 1:  # Channels are padded to multiples of 64, in a copy.
        return fewer >= (48 if of_filter else 96) or fewer % 64 == more % 64 == 0
    return fewer >= 48 or (fewer >= 16 and more >= 128) or (of_filter and fewer >= 32 and more > 64)


def _gemm_fill(problem: Problem) -> float:
    """The share of `implicit_gemm`'s panels that holds channels."""
    read, written = folding.group_channels(problem)
    return read / round_up(read, 128 // problem.dtype.itemsize) * written / round_up(written, 64)


def _suits_wgmma_halo(problem: Problem, policy: Policy) -> bool:
    """`implicit_gemm` loads a pixel again for each tap, which one panel of channels cannot hide."""
    if policy.device is None or problem.taps <= 4 or max(problem.inputs, problem.outputs) > 64:
        return False
    tiling = wgmma_halo.tiles.choose(problem, policy.device)
    # Every block loads the whole filter first, so each warpgroup should get a box.
    enough = 4 * policy.device.multiprocessors
    return tiling is not None and tiling.box_count >= enough and tiling.fill >= 0.6


def _left_to_xla(problem: Problem, dense: bool) -> str | None:
    rank, is_dilated = len(problem.axes), any(axis.dilation > 1 for axis in problem.axes)
    is_large = problem.multiply_adds >= _LARGE_MULTIPLY_ADDS
    # XLA transposes three spatial axes, and is slow on a dilated one.
    suits_xla = rank == 2 or (rank == 1 and not is_dilated)
    if suits_xla and dense and problem.groups == 1 and problem.role != Role.FILTER:
        if min(problem.inputs, problem.outputs) < 48 and not is_dilated:
            return "dense products that fill half a tile"
        # A short sum waits for its stores, and the empty part of a tile costs it nothing.
        is_long = problem.taps * folding.group_channels(problem)[0] >= _LONG_SUM_TERMS
        if is_large and is_long and _gemm_fill(problem) < 0.8:
            return "large products whose channels leave a fifth of the tiles empty"
    if suits_xla and problem.groups == 1 and problem.taps == 1:
        return _pointwise_left_to_xla(problem)
    if rank != 2 or is_dilated:
        return None
    if problem.groups > 1:
        tiny = problem.group_inputs == 1 and 25 < problem.taps <= 49 and problem.multiply_adds < 1e7
        return "small depthwise filter gradients" if tiny and problem.role == Role.FILTER else None
    stride = max(axis.stride for axis in problem.axes)
    if problem.role == Role.INPUT and dense and stride > 1:
        return "dense, strided input gradients"
    if problem.role == Role.FILTER and stride > 8:
        return "the filter gradient of large patches"
    wide = problem.inputs * problem.outputs >= 512 * 512 and problem.dtype.itemsize == 4
    if problem.role == Role.FILTER and wide and is_large:
        return "large float32 filter gradients with this many channels"
    return None


def _pointwise_left_to_xla(problem: Problem) -> str | None:
    inputs, outputs, of_filter = problem.inputs, problem.outputs, problem.role == Role.FILTER
    if (inputs % 64 or outputs % 64) and (len(problem.axes) == 2 or not of_filter):
        return "pointwise products whose channels fill no tile"
    if of_filter or any(axis.stride > 1 for axis in problem.axes):
        return None
    # One tap makes a short sum, and `implicit_gemm`'s tensor cores rest during each epilogue. That
    # shows once the product no longer waits for memory, and outlasts XLA's extra launches.
    multiply_adds_per_element = inputs * outputs / (inputs + outputs)
    if multiply_adds_per_element >= 128 and problem.multiply_adds >= 2 * _LARGE_MULTIPLY_ADDS:
        return "large pointwise products with many channels"
    return None


def _suits_fft(problem: Problem, policy: Policy) -> bool:
    if problem.taps < _LONG_FILTER_TAPS or problem.is_segmented:
        return False
    by_windows = problem.multiply_adds / _multiply_adds_per_microsecond(problem, policy)
    return fft.microseconds(problem, policy) < by_windows


def _multiply_adds_per_microsecond(problem: Problem, policy: Policy) -> float:
    """Of the best back end that computes each window."""
    if limits.needs_true_float32(problem, policy) or not direct.uses_tensor_cores(problem, policy):
        return 12e6
    read, written = folding.group_channels(problem)
    if _fills_gemm_tiles(problem):
        rate = 300e6
    elif written < 8 and not folding.is_toeplitz(problem):
        rate = 15e6
    else:
        rate = 60e6 if read < 8 else 150e6
    return rate * 2 / problem.dtype.itemsize
