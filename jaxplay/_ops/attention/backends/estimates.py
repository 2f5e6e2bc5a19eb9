"""Each back end's cycles for a pass, from its bytes, padded arithmetic, tiles and launches.

The rates are an H100's. The kernel families save the same for the backward, so each pass may take
either. Masks that come from data, and options, cost all back ends about alike and are left out.
"""

import dataclasses

import numpy as np

from jaxplay._base.integers import ceil_div, divisors, round_up
from jaxplay._dispatch import cost
from jaxplay._dispatch.backend import LAST_RESORT, Estimate
from jaxplay._dispatch.features import Pass
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends import flash
from jaxplay._ops.attention.backends.efficient.forward_tiles import WIDEST_SLICE
from jaxplay._ops.attention.backends.flash.decode import is_decoding
from jaxplay._ops.attention.backends.xla import math_chunks
from jaxplay._ops.attention.eight_bits import rules as eight_bit_rules
from jaxplay._ops.attention.inputs import Request
from jaxplay._ops.attention.launch import occupancy
from jaxplay._ops.attention.launch.kv_layout import LINE_BYTES
from jaxplay._ops.attention.operands import MAIN
from jaxplay._ops.attention.paged.operands import sizes_of, typical_queries


@dataclasses.dataclass(frozen=True)
class _Rates:
    """The cycles of one pass of a kernel family, on one multiprocessor."""

    product: float  # Over the tensor cores' peak.
    score: float  # For the softmax of each.
    line: float  # For each cache line that a step loads, however little of it is used.
    tile: float  # For each tile's start and end.
    memory: float  # Over a copy of the same bytes.
    once: float


_FLASH = {
    Pass.FORWARD: _Rates(1.25, 0.04, 2.9, 1500, 1.0, 12500),
    Pass.BACKWARD: _Rates(1.35, 0.25, 10.5, 2400, 1.15, 26000),
}
_FLASH_DECODING = _Rates(2.2, 0.04, 3.5, 2700, 1.0, 12500)
_EFFICIENT = {
    Pass.FORWARD: _Rates(2.8, 0.05, 3.4, 140, 1.05, 15000),
    Pass.BACKWARD: _Rates(3.5, 0.12, 9.0, 170, 1.3, 27000),
}
_ON_XLA = {
    Pass.FORWARD: _Rates(1.2, 0.9, 0, 100, 2.2, 18000),
    Pass.BACKWARD: _Rates(1.2, 1.8, 0, 100, 1.0, 42000),
}
_XLA_MARGIN = 1.2  # XLA stores the scores, so it must be clearly faster.
# The cycles to widen an element of an 8-bit cache: once in shared memory, or in each warp.
_WIDENING, _WIDENING_IN_A_WARP = 0.1, 0.03
_STEP_LATENCY = 700
_GATHERING = 1100  # What a step on listed keys waits, in a block that has no others beside it.


class _Work:
    """What a pass has to do on any back end."""

    def __init__(self, request: Request, policy: Policy) -> None:
        assert policy.device is not None
        x, self.spec, self.device = request.x, request.spec, policy.device
        sizes, self.is_backward = x.sizes, request.which == Pass.BACKWARD
        if x.is_paged:
            sizes = dataclasses.replace(sizes_of(x, self.spec), queries=typical_queries(x))
        if x.is_paged or x.is_sparse:  # Their queries come last, and so see nearly all keys.
            self.spec = self.spec.replace(bounds=(None, None))
        self.sizes, self.width, self.key_width = sizes, x.query.dtype.itemsize, x.key.dtype.itemsize
        self.features = sizes.head_size + sizes.value_size
        self.key_heads = sizes.batch * sizes.key_heads
        self.query_bytes = self.key_heads * sizes.group_rows * self.features * self.width
        self.key_bytes = self.key_heads * sizes.keys * self.features * self.key_width
        if x.is_sparse:  # The examples share their keys.
            self.key_bytes = min(self.key_bytes, x.key.size * self.key_width)
        self.is_exact = policy.arithmetic.is_true_float32(x.query.dtype)

    def products(self, slices: int = 1) -> float:
        """The tensor cores' cycles for a score. Each slice of the values computes it again."""
        head, value = (round_up(n, 16) for n in (self.sizes.head_size, self.sizes.value_size))
        terms = 3 * head + 2 * value if self.is_backward else slices * head + value
        return terms * self.width / 2 / cost.MULTIPLY_ADDS * (3 if self.is_exact else 1)

    def lines(self, width: int) -> int:
        """The cache lines that a row of keys and one of values touch, among other heads' rows."""
        rows = (size * width for size in (self.sizes.head_size, self.sizes.value_size))
        straddles = self.sizes.key_heads > 1 and not self.spec.heads_first
        return sum(
            ceil_div(row, LINE_BYTES) + straddles * (LINE_BYTES % row > 0 < row % LINE_BYTES)
            for row in rows
        )

    def steps(self, height: int, width: int, packs: bool) -> occupancy.Loads:
        """The steps of all tiles. A forward that `packs` fills its tiles with a group's heads."""
        sizes = self.sizes
        if self.is_backward:
            steps = occupancy.steps(self, width, height, transposed=True)
            return steps.times(sizes.group).repeated(self.key_heads)
        packed = max(divisors(sizes.group, height)) if packs else 1
        steps = occupancy.steps(self, min(height // packed, sizes.queries), width)
        return steps.repeated(sizes.batch * sizes.heads // packed)

    def total(self, rates: _Rates, working: float, sums_queries: bool = False) -> float:
        """The cycles of the whole pass, given those of its main kernel's busiest multiprocessor."""
        moved, around = float(self.query_bytes + self.key_bytes), rates.once
        if self.is_backward:
            # Other kernels read the output, and clear and round the query gradient's float32 sums.
            moved += self.key_bytes + self.query_bytes * (4 / self.width if sums_queries else 0.5)
            passes = 1.25 + sums_queries * (0.5 + 4 / self.width)
            around += cost.moving(self.query_bytes * passes, self.device)
        return around + cost.overlapped(working, rates.memory * cost.moving(moved, self.device))


def of_flash(request: Request, policy: Policy) -> Estimate:
    work, x = _Work(request, policy), request.x
    sizes, rates, blocks = work.sizes, _FLASH[request.which], work.device.multiprocessors
    widest, is_wide = max(sizes.head_size, sizes.value_size), flash.is_wide(x) and not x.is_sparse
    if not work.is_backward and eight_bit_rules.why_not(x, request.spec, policy) is None:
        return Estimate(0, "it multiplies in 8 bits")
    if x.is_sparse and work.is_backward:
        return Estimate(0, "it adds up one gradient with atomics, and not three")
    if work.is_backward:
        height, width = (
            (128 if widest <= 64 and sizes.queries > 96 else 64),
            128 if widest <= 128 else 64,
        )
        loaded, splits = height * work.lines(work.width), True
    else:
        splits = not is_wide and is_decoding(work)
        rates = _FLASH_DECODING if splits else rates
        height, width = 64 if splits else 128, 128 if widest <= (64 if splits else 128) else 64
        width = min(width, 80) if sizes.keys <= 80 and not splits else width
        loaded = min(width, sizes.keys) * work.lines(work.key_width)
    slices = ceil_div(sizes.value_size, WIDEST_SLICE) if is_wide else 1
    step = cost.overlapped(
        height * width * rates.product * work.products(slices),
        height * width * rates.score * slices,
        loaded * rates.line,
        width * work.features * _WIDENING * x.has_8bit_cache,
    )
    step += _GATHERING * x.is_sparse
    loads = work.steps(height, width, splits).times(step / slices, rates.tile).repeated(slices)
    working = loads.tiles * loads.mean / blocks if splits else loads.on_busiest_of(blocks)
    return Estimate(work.total(rates, working, sums_queries=True))


def of_efficient(request: Request, policy: Policy) -> Estimate:
    """Its tiles shrink to fit a short sequence, and blocks share a tile if there are few."""
    work = _Work(request, policy)
    sizes, rates, row_bytes = work.sizes, _EFFICIENT[request.which], work.features * work.width
    most = 128 if row_bytes <= 640 else 64 if row_bytes <= 1280 else 32  # Rows that stay on chip.
    packs = not work.is_backward and sizes.queries <= 64
    height = min(
        round_up(sizes.group_rows if packs else sizes.queries, 16), 32 if work.is_backward else most
    )
    width = min(round_up(sizes.keys, 16), most if work.is_backward else 32)
    slices = (
        1
        if work.is_backward or work.spec.values_are_keys
        else ceil_div(sizes.value_size, WIDEST_SLICE)
    )
    sums_queries = work.is_backward and sizes.keys > most
    loaded = (
        (height * (1 + sums_queries) if work.is_backward else width * slices)
        * row_bytes
        / LINE_BYTES
    )
    step = height * width * (rates.product * work.products(slices) + rates.score * slices)
    step += height / 16 * width * work.features * _WIDENING_IN_A_WARP * request.x.has_8bit_cache
    steps = work.steps(height, width, packs)
    tile = rates.tile * (width if work.is_backward else height) / 16
    loads = steps.times(cost.overlapped(step, loaded * rates.line), tile)
    # A lone block waits in every step, until splitting its tile repays another launch.
    alone = min(steps.most * _STEP_LATENCY, 2 * cost.LAUNCH)
    working = max(loads.tiles * loads.mean / work.device.multiprocessors, alone)
    return Estimate(work.total(rates, working, sums_queries))


def of_cudnn(request: Request, policy: Policy) -> Estimate:
    """It has not been timed beside `efficient` on any chip that lacks `flash`."""
    if policy.device is not None and policy.device.compute_capability[0] == 10:
        because = "it has kernels of its own for compute capability 10.x"
        return Estimate(of_efficient(request, policy).cycles / 2, because)
    return Estimate(of_efficient(request, policy).cycles * 1.1)


def of_math(request: Request, policy: Policy) -> Estimate:
    """The estimate for XLA with the kernels' arithmetic, which stores the scores."""
    x, spec, work = request.x, request.spec, _Work(request, policy)
    sizes, rates = work.sizes, _ON_XLA[request.which]
    if x.is_for_inference or spec.mods or spec.ring or spec.split_keys or policy.deterministic:
        return LAST_RESORT
    chunks, rows = math_chunks.count_chunks(x, spec), sizes.group_rows
    # XLA multiplies a lone row without tensor cores, and so exactly. Chunks are in TF32.
    is_vector = rows == 1 and x.query.dtype == np.float32
    scores = work.key_heads * rows * sizes.keys
    is_bounded = scores <= math_chunks.MOST_SCORES or chunks is not None
    if spec.returns_max_logit or x.is_sparse or not is_bounded or (work.is_exact and not is_vector):
        return LAST_RESORT
    if spec.bounds[1] is not None and chunks:
        scores = scores * (chunks + 1) // (2 * chunks)
    padded = scores * round_up(rows, 64) / rows * round_up(sizes.keys, 64) / sizes.keys
    # Options cost further passes over the scores.
    passes = rates.score * work.width / 2 * (1 if chunks and x.names == MAIN else 1.5)
    working = scores * passes + (not is_vector) * (
        padded * rates.product * work.products() + work.key_heads * rates.tile
    )
    # XLA transposes whatever has several heads.
    transposed = work.query_bytes * (sizes.key_heads > 1) + work.key_bytes * (
        sizes.key_heads > 1 and not is_vector
    )
    moved = (work.query_bytes + work.key_bytes + rates.memory * transposed) * (
        2.5 if work.is_backward else 1
    )
    working = working / work.device.multiprocessors + cost.moving(moved, work.device)
    return Estimate(_XLA_MARGIN * (rates.once * (chunks or 1) + working))
