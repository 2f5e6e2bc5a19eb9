"""Each back end's estimate for a product.

The rules follow three sets of times. `python -m benchmarks run products` gives the first, of layers
from real models. The second is of 1,300 drawn layers on an H100, profiled with a cold L2 cache on
both kernels and on cuDNN, plus an estimate of XLA's filter transpose. The third is of 179 forwards
whose channels leave part of a tile empty. The rules are weakest there: seven of those run under
0.95 times `lax`'s speed, and the worst at 0.80.
"""

import math

from jaxplay._base.integers import round_up
from jaxplay._dispatch.backend import Estimate, Speed
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv import transposed
from jaxplay._ops.conv.backends import direct, fft, implicit_gemm, left_to_xla, limits, xla
from jaxplay._ops.conv.backends.direct import folding, toeplitz, wgmma_halo
from jaxplay._ops.conv.backends.implicit_gemm.tiles import padded_products
from jaxplay._ops.conv.backends.kernels import runs_pass
from jaxplay._ops.conv.spec import Problem, Role

_MMA_SYNC_COST = 1.2  # The time of a product on mma.sync, over its time on wgmma.
# The products that `direct`'s tensor cores could do in the time that it takes to move a byte.
_HALO_PRODUCTS_PER_BYTE = 192
# A product with this many terms in each sum takes about three times as long as reading its result.
_MOST_TERMS_BESIDE_A_PASS = 1024
_MOST_CHANNELS_FOR_DIRECT = 128  # With more, it is not worth compiling to measure it.
_SECTOR_BYTES = 32
_SPLIT_SECTOR_COST = 2  # TMA takes about twice as long over pixels that end inside a sector.


def of_implicit_gemm(problem: Problem, policy: Policy) -> Estimate:
    problem = transposed.as_strided(problem)
    if _is_dense(problem, policy):
        return Estimate(Speed.FAST, "a group has many channels")
    if _gemm_outruns_halo(problem, policy):
        return Estimate(Speed.FAST, "wgmma gains more than its padding costs")
    return Estimate(Speed.SLOW, is_rival=not limits.prefers_true_float32(problem, policy))


def of_direct(problem: Problem, policy: Policy) -> Estimate:
    if of_implicit_gemm(problem, policy).speed == Speed.FAST:
        fewer = min(problem.group_inputs, problem.group_outputs)
        return Estimate(Speed.SLOW, is_rival=fewer <= _MOST_CHANNELS_FOR_DIRECT)
    is_exact = not _ruins_a_stencil(transposed.as_strided(problem), policy)
    return Estimate(Speed.FAST, "a group has few channels", is_exact)


def of_fft(problem: Problem, policy: Policy) -> Estimate:
    # A transform's error and its NaNs spread beyond a window, so it runs only in the fast mode.
    if policy.arithmetic.is_fast and fft_is_faster(transposed.as_strided(problem), policy):
        return Estimate(Speed.FASTEST, "the filter is long")
    is_long = problem.taps >= limits.LONG_FILTER_TAPS
    return Estimate(Speed.SLOWEST, is_rival=policy.arithmetic.is_fast and is_long)


def of_xla(call: Problem, policy: Policy) -> Estimate:
    problem = transposed.as_strided(call)
    if policy.deterministic:  # XLA repeats only under a flag.
        return Estimate(Speed.SLOWER, is_rival=False)
    if xla.is_one_step(problem):
        return Estimate(Speed.FASTER, "XLA fuses a single step")
    if toeplitz.suits(problem):
        return Estimate(Speed.USUAL)
    if _ruins_a_stencil(problem, policy):
        return Estimate(Speed.FASTER, "TF32 would ruin a stencil")
    if any(math.prod(problem.shape(role)) >= 2**31 for role in Role):
        return Estimate(Speed.SLOWER, is_rival=False)
    # For a wider result, XLA widens the operands. It gives an epilogue or a pad a pass of its own.
    is_plain = not (call.is_transposed or call.is_fused) and call.padding_mode == "zeros"
    if is_plain and problem.dtype == problem.result_dtype and not _saves_a_pass(call, policy):
        on_gemm = of_implicit_gemm(problem, policy).speed == Speed.FAST
        if kind := left_to_xla.kind(problem, _is_dense(problem, policy), on_gemm):
            return Estimate(Speed.FASTER, f"it measured faster on {kind}")
    return Estimate(Speed.USUAL)


def _ruins_a_stencil(problem: Problem, policy: Policy) -> bool:
    return limits.prefers_true_float32(problem, policy) and direct.rounds_to_tf32(problem, policy)


def _saves_a_pass(call: Problem, policy: Policy) -> bool:
    """Whether the best kernel runs a prologue, or a channel pass after a short enough product."""
    on_gemm = of_implicit_gemm(call, policy).speed == Speed.FAST
    if on_gemm and implicit_gemm.runs_prologue(call, policy):
        return True
    is_short = call.taps * call.group_channels[0] <= _MOST_TERMS_BESIDE_A_PASS
    return is_short and runs_pass(implicit_gemm if on_gemm else direct, call, policy)


def _is_dense(problem: Problem, policy: Policy) -> bool:
    return _fills_gemm_tiles(problem) and not _suits_wgmma_halo(problem, policy)


def _fills_gemm_tiles(problem: Problem) -> bool:
    fewer, more = sorted((problem.group_inputs, problem.group_outputs))
    # On mma.sync the filter gradient slows sooner, because its sums must fit in registers.
    of_filter = problem.role == Role.FILTER
    if problem.groups > 1:  # Channels are padded to multiples of 64, in a copy.
        return fewer >= (48 if of_filter else 96) or fewer % 64 == more % 64 == 0
    return fewer >= 48 or (fewer >= 16 and more >= 128) or (of_filter and fewer >= 32 and more > 64)


def _gemm_outruns_halo(problem: Problem, policy: Policy) -> bool:
    """Whether wgmma on partly empty tiles beats `direct`'s mma.sync, which pads much less."""
    (read, written), size = problem.group_channels, problem.dtype.itemsize
    pixels_read = math.prod(axis.stride for axis in problem.axes)
    if problem.groups > 1 or problem.role == Role.FILTER or min(read, written) < 16:
        return False
    if problem.role == Role.INPUT and pixels_read > 1:  # `direct` does all its phases at once.
        return False
    if read * size % 16 or written * size % 16 or problem.padding_mode != "zeros":
        return False  # TMA cannot load these without a copy.
    if policy.device is None or wgmma_halo.tiles.choose(problem, policy.device):
        return False
    # The costs are for each position, in products of a byte that is read with a channel that is
    # written.
    on_gemm = problem.taps * padded_products(read, written, size) * size
    if size == 2 and read * size % _SECTOR_BYTES:  # In float32, `direct` is mostly slower still.
        on_gemm *= _SPLIT_SECTOR_COST
    on_halo = problem.taps * round_up(read * size, 32) * round_up(written, 8) * _MMA_SYNC_COST
    return on_gemm < on_halo + _HALO_PRODUCTS_PER_BYTE * (read * pixels_read + written) * size


def _suits_wgmma_halo(problem: Problem, policy: Policy) -> bool:
    """Whether `direct`'s wgmma kernels beat `implicit_gemm`, which loads a pixel again for each
    tap."""
    if policy.device is None or problem.taps <= 4 or max(problem.inputs, problem.outputs) > 64:
        return False
    tiling = wgmma_halo.tiles.choose(problem, policy.device)
    # Every block loads the whole filter first, so each warpgroup should get a box.
    enough = 4 * policy.device.multiprocessors
    return tiling is not None and tiling.box_count >= enough and tiling.fill >= 0.6


def fft_is_faster(problem: Problem, policy: Policy) -> bool:
    if problem.taps < limits.LONG_FILTER_TAPS or problem.is_segmented:
        return False
    by_windows = problem.multiply_adds / _multiply_adds_per_microsecond(problem, policy)
    return fft.microseconds(problem, policy) < by_windows


def _multiply_adds_per_microsecond(problem: Problem, policy: Policy) -> float:
    """The rate of the fastest back end that computes each window, and so does not transform."""
    if toeplitz.suits(problem):
        return 40e6 if toeplitz.is_exact(problem, policy) else 400e6 / problem.dtype.itemsize
    if limits.needs_true_float32(problem, policy) or not direct.uses_tensor_cores(problem, policy):
        return 12e6
    read, written = problem.group_channels
    if _fills_gemm_tiles(problem):
        rate = 300e6
    elif written < 8 and not folding.is_toeplitz(problem):
        rate = 15e6
    else:
        rate = 60e6 if read < 8 else 150e6
    return rate * 2 / problem.dtype.itemsize
