"""Each back end's cycles for a bare product, from its bytes, padded arithmetic, tiles and launches.

The rates are an H100's. `python -m benchmarks run products` times every back end, to check them.
A problem here is not transposed or empty, and has its operands in the type that is multiplied.
"""

import math

from jaxplay._base.integers import ceil_div, next_power_of_two, round_up
from jaxplay._cuda.device import Device
from jaxplay._dispatch import cost
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv.backends import direct, epilogue, fft, implicit_gemm, limits, xla
from jaxplay._ops.conv.backends.direct import halo_tiles, toeplitz, wgmma_halo
from jaxplay._ops.conv.backends.implicit_gemm import filter_tiles, im2col, tiles
from jaxplay._ops.conv.spec import Problem, Role
from jaxplay._ops.conv.windows import writes_every_pixel

# Each family's time over that of the model which picks its tiles.
_GEMM_TILES, _WGMMA_HALO_TILES, _HALO_TILES = 1.1, 0.85, 1.4
# The halo kernels' time over a copy of the same bytes, and their cycles to arrange the filter.
_HALO_MEMORY, _HALO_LATENCY = 1.3, 10000.0
_FULL_HALO_CHANNELS = 128  # So many fill any of their tiles, so those need not be searched.
# The multiply-adds in a cycle of `direct`, where it has no model of tiles.
_FULL_HALO, _PLAIN, _TOEPLITZ, _EXACT_TOEPLITZ = 600.0, 54.0, 890.0, 178.0

# cuDNN's multiply-adds in a cycle: on tensor cores, there on groups of unusual sizes, and without.
_CUDNN, _CUDNN_ODD_GROUPS, _CUDNN_PLAIN = 1500.0, 240.0, 12.0
_CUDNN_GATHER_CYCLES, _CUDNN_LATENCY = 3.4, 8000.0
_CUDNN_PHASES = 1.6  # A strided input gradient takes that much longer.
# cuDNN's kernel is not known beforehand, and it interrupts XLA's CUDA graph.
_XLA_MARGIN = 1.2


def array_bytes(problem: Problem, role: Role) -> int:
    dtype = problem.result_dtype if role == problem.role else problem.dtype
    return math.prod(problem.shape(role)) * dtype.itemsize


def _memory(problem: Problem, device: Device, skips_pixels: bool = False) -> float:
    """The cycles to move each array once. A stride that exceeds the window skips some input.

    An input gradient is written in full, unless its kernel `skips_pixels` that no tap reaches.
    """
    read = math.prod(min(axis.taps / axis.stride, 1) for axis in problem.axes)
    shares = {Role.INPUT: 1 if problem.role == Role.INPUT and not skips_pixels else read}
    return cost.moving(sum(array_bytes(problem, x) * shares.get(x, 1) for x in Role), device)


def _pairs(problem: Problem) -> int:
    """The pairs of a tap and a position, in all groups."""
    return problem.multiply_adds // (problem.group_inputs * problem.group_outputs)


def _copies(problem: Problem, padded: Problem, device: Device) -> float:
    """The cycles to pad the channels of the operands, and to crop those of the result."""
    changed = (role for role in Role if padded.shape(role) != problem.shape(role))
    sizes = (array_bytes(problem, role) + array_bytes(padded, role) for role in changed)
    return sum(cost.of_pass(size, device) for size in sizes)


def of_implicit_gemm(problem: Problem, policy: Policy) -> float:
    device, size = policy.device, problem.dtype.itemsize
    assert device is not None
    padded = implicit_gemm.with_whole_rows(problem, size)
    around, launches = _copies(problem, padded, device), im2col.launches(padded)
    if not writes_every_pixel(problem):
        around += cost.of_pass(array_bytes(problem, problem.role), device)
    if problem.role == Role.OUTPUT and size != 2:
        around += cost.of_pass(2 * array_bytes(problem, Role.FILTER), device)
    if problem.role == Role.FILTER:
        _, splits, working = filter_tiles.choose(device, padded)
        around += cost.LAUNCH * (splits > 1)
    elif launches:  # The tiles' model covers the phase with the most taps.
        taps = list(map(im2col.taps, launches))
        working = tiles.choose(device, padded).cycles * sum(taps) / max(taps)
    else:
        return around
    memory = _memory(padded, device, skips_pixels=True)
    return around + cost.LAUNCH * len(launches) + cost.overlapped(_GEMM_TILES * working, memory)


def of_direct(problem: Problem, policy: Policy) -> float:
    device = policy.device
    assert device is not None
    each, memory = problem.multiply_adds / device.multiprocessors, _memory(problem, device)
    launches, size = cost.LAUNCH * (1 + (problem.role == Role.FILTER)), problem.dtype.itemsize
    if toeplitz.suits(problem):  # XLA transposes every array for it.
        rate = _EXACT_TOEPLITZ if toeplitz.is_exact(problem, policy) else _TOEPLITZ * 2 / size
        return 4 * cost.LAUNCH + 2 * memory + cost.overlapped(each / rate, memory)
    if not direct.uses_tensor_cores(problem, policy):
        return launches + cost.overlapped(each / _PLAIN, memory)
    if tiling := wgmma_halo.tiles.choose(problem, device):
        working = _WGMMA_HALO_TILES * tiling.cycles(device)
        return launches + _HALO_LATENCY + cost.overlapped(working, memory)
    if min(problem.group_channels) >= _FULL_HALO_CHANNELS:
        least = _FULL_HALO_CHANNELS**2 * problem.taps * problem.group_channels[0]  # One block's.
        working = max(each, least) * size / 2 / _FULL_HALO
    else:
        choose = (
            halo_tiles.for_filter_gradient
            if problem.role == Role.FILTER
            else halo_tiles.for_convolution
        )
        working = _HALO_TILES * choose(problem, device).cycles(device)
    return launches + _HALO_LATENCY + cost.overlapped(working, _HALO_MEMORY * memory)


def of_fft(problem: Problem, policy: Policy) -> float:
    return fft.microseconds(problem, policy) * cost.CYCLES_PER_MICROSECOND


def of_xla(problem: Problem, policy: Policy) -> float:
    device = policy.device
    assert device is not None
    if xla.is_one_step(problem):
        return 0  # It fuses with its neighbours.
    (read, written), size = problem.group_channels, problem.result_dtype.itemsize
    memory, pairs = _memory(problem, device), _pairs(problem) / device.multiprocessors
    is_depthwise = problem.group_inputs == 1 and problem.groups > 1
    if is_depthwise or limits.needs_true_float32(problem, policy):
        working = pairs * read * written / _CUDNN_PLAIN + memory
    else:
        is_odd = problem.groups > 1 and not read == written == next_power_of_two(read)
        depth, columns = round_up(read * size, 64), round_up(written, 32)
        products = depth / 2 * columns / (_CUDNN_ODD_GROUPS if is_odd else _CUDNN)
        working = pairs * cost.overlapped(products, _CUDNN_GATHER_CYCLES * ceil_div(depth, 128))
    if problem.role == Role.INPUT and any(axis.stride > 1 for axis in problem.axes):
        working *= _CUDNN_PHASES
    cycles = cost.LAUNCH + _CUDNN_LATENCY + cost.overlapped(working, memory)
    cycles += cost.of_pass(2 * array_bytes(problem, Role.FILTER), device)  # It is transposed.
    # XLA copies the other arrays to pad their channels, to widen them, or to reorder their axes.
    is_copied = (read * size % 16 or written * size % 16) and read > 1
    is_dilated = any(axis.dilation > 1 for axis in problem.axes)
    is_reordered = len(problem.axes) == 3 or (len(problem.axes) == 1 and is_dilated)
    if is_copied or is_reordered or problem.dtype != problem.result_dtype:
        cycles += 2 * (cost.LAUNCH + memory)
    if problem.is_fused or (epilogue.is_used(problem) and problem.groups > 1):
        cycles += cost.of_pass(2 * array_bytes(problem, problem.role), device)
    return _XLA_MARGIN * cycles
