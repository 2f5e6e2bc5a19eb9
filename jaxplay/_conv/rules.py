"""Which back end is fastest for a product. `python -m benchmarks.products` measures the grounds."""

import math
from typing import NamedTuple

from jaxplay._conv import limits, transposed
from jaxplay._conv.backends import direct, fft, xla
from jaxplay._conv.backends.direct import folding
from jaxplay._conv.spec import Policy, Problem, Role

_LONG_FILTER_TAPS = 128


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
    dense = _fills_gemm_tiles(problem)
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
    if problem.groups > 1:  # Channels are padded to multiples of 64, in a copy.
        return fewer >= 96 or fewer % 64 == more % 64 == 0
    return fewer >= 48 or (fewer >= 16 and more >= 128)


def _left_to_xla(problem: Problem, dense: bool) -> str | None:
    if len(problem.axes) != 2 or any(axis.dilation > 1 for axis in problem.axes):
        return None
    if problem.groups > 1:
        tiny = problem.group_inputs == 1 and 25 < problem.taps <= 49 and problem.multiply_adds < 1e7
        return "small depthwise filter gradients" if tiny and problem.role == Role.FILTER else None
    stride = max(axis.stride for axis in problem.axes)
    if problem.taps == 1:
        ragged = problem.inputs % 64 or problem.outputs % 64
        return "pointwise products whose channels fill no tile" if ragged else None
    if problem.role != Role.FILTER and dense and min(problem.inputs, problem.outputs) < 48:
        return "dense products that fill half a tile"
    if problem.role == Role.INPUT and dense and stride > 1:
        return "dense, strided input gradients"
    if problem.role == Role.FILTER and stride > 8:
        return "the filter gradient of large patches"
    wide = problem.inputs * problem.outputs >= 512 * 512
    if problem.role == Role.FILTER and wide and problem.multiply_adds >= 5e9:
        return "large filter gradients with this many channels"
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
