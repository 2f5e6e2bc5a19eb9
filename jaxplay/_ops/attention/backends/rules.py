"""Each back end's estimate for a pass.

The kernel families save the same for the backward, so each pass may take either.
"""

import numpy as np
from jax import lax

from jaxplay._base.integers import ceil_div
from jaxplay._dispatch.backend import Estimate, Speed
from jaxplay._dispatch.features import Pass
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends import flash
from jaxplay._ops.attention.backends.efficient.forward_tiles import WIDEST_SLICE
from jaxplay._ops.attention.backends.xla import math_chunks
from jaxplay._ops.attention.inputs import Request
from jaxplay._ops.attention.launch.kv_layout import LINE_BYTES, streams_adjacent_heads
from jaxplay._ops.attention.operands import MAIN, Operands
from jaxplay._ops.attention.paged.operands import typical_queries
from jaxplay._ops.attention.spec import Spec

_MANY_BYTES = 32 << 20  # Reading fewer takes too little time to repay XLA's several launches.
_WIDEST_ON_XLA = 512  # The rules that prefer XLA were measured on heads up to this size.


def of_flash(request: Request, policy: Policy) -> Estimate:
    assert policy.device is not None
    if request.x.is_sparse:
        if request.which == Pass.BACKWARD:
            return Estimate(Speed.FASTEST, "it adds up one gradient with atomics, and not three")
        # On narrower latents, `efficient` fits several blocks, which hide each other's waits.
        return Estimate(Speed.FASTEST if request.x.sizes.head_size > 384 else Speed.SLOW)
    if not flash.is_wide(request.x):
        return Estimate(Speed.USUAL)
    if _suits_wide_flash(request.x, policy.device.multiprocessors):
        return Estimate(Speed.FASTEST, "its forward takes wide heads")
    return Estimate(Speed.SLOW)


def of_efficient(request: Request, policy: Policy) -> Estimate:
    x, is_forward = request.x, request.which == Pass.FORWARD
    queries = typical_queries(x) if x.is_paged else x.sizes.queries
    if not x.is_for_inference and _is_short(x, request.which):
        return Estimate(Speed.FAST, "its small tiles fit so short a sequence")
    if is_forward and (_reads_short_rows(x, queries) or _streams_awkward_rows(x, request.spec)):
        return Estimate(
            Speed.FAST, "few queries mostly wait for keys, and TMA is slow on such rows"
        )
    if x.has_8bit_cache and queries * x.sizes.group <= 16:
        return Estimate(
            Speed.FAST, "for few queries it widens 8-bit keys in every warp's registers"
        )
    return Estimate(Speed.USUAL)


def of_cudnn(policy: Policy) -> Estimate:
    if policy.device is not None and policy.device.compute_capability[0] == 10:
        return Estimate(Speed.FASTEST, "it has kernels of its own for compute capability 10.x")
    return Estimate(Speed.SLOW)


def of_math(request: Request, policy: Policy) -> Estimate | None:
    """The estimate for XLA with the kernels' arithmetic, or None if it is out of the question."""
    x, spec = request.x, request.spec
    if x.is_for_inference or spec.mods or spec.ring or spec.split_keys or policy.deterministic:
        return None
    if spec.returns_max_logit or x.is_sparse or x.sizes.head_size > _WIDEST_ON_XLA:
        return None
    if _suits_xla_reductions(spec, x):
        return Estimate(Speed.FASTEST, "for one query on wide float32 heads, XLA reads keys faster")
    is_short_forward = request.which == Pass.FORWARD and _is_short(x, Pass.FORWARD)
    if _suits_xla(policy, spec, x) and not is_short_forward:
        because = "with heads this wide, XLA's matmuls gain more than storing the scores costs"
        return Estimate(Speed.FASTER, because)
    is_exact = policy.arithmetic.is_true_float32(x.query.dtype)  # Chunks multiply in TF32.
    return Estimate(Speed.SLOWEST) if _bounds_its_scores(spec, x) and not is_exact else None


def _bounds_its_scores(spec: Spec, x: Operands) -> bool:
    scores = x.sizes.batch * x.sizes.heads * x.sizes.queries * x.sizes.keys
    return scores <= math_chunks.MOST_SCORES or math_chunks.count_chunks(x, spec) is not None


def _is_short(x: Operands, which: Pass) -> bool:
    """Whether `flash`, though its products are about twice as fast, would lose."""
    sizes = x.sizes
    if which == Pass.FORWARD:
        if sizes.queries <= 64:  # Each decoding tile would take a single step.
            return sizes.keys <= 128
        # Half of each tile would be empty. Wide heads wait for memory instead, and there `flash`
        # gains by loading the next tile early.
        return sizes.keys <= (32 if sizes.head_size + sizes.value_size >= 256 else 64)
    # With all keys in one tile, `efficient` stores the query gradient without summing it.
    one_tile = 128 if sizes.head_size + sizes.value_size <= 320 else 64
    return sizes.keys <= one_tile or sizes.queries <= 32


def _reads_short_rows(x: Operands, queries: int) -> bool:
    """Whether a call decodes small heads. TMA takes as long for those as for 64 features."""
    sizes = x.sizes
    return queries * sizes.group <= 64 and sizes.head_size + sizes.value_size <= 96


def _streams_awkward_rows(x: Operands, spec: Spec) -> bool:
    """Whether a call streams rows that TMA is slow on.

    Among other heads' rows, TMA is fast only on a row of two or more whole cache lines.
    """
    sizes = x.sizes
    rows = (size * x.key.dtype.itemsize for size in (sizes.head_size, sizes.value_size))
    suits_tma = all(row > LINE_BYTES and row % LINE_BYTES == 0 for row in rows)
    fits_one_warp = sizes.group_rows <= 16
    is_awkward = fits_one_warp and not suits_tma and not x.is_for_inference
    return is_awkward and streams_adjacent_heads(x, spec)


def _suits_wide_flash(x: Operands, multiprocessors: int) -> bool:
    """Whether `flash`'s forward for wide heads fills enough of the GPU.

    It cannot split the keys.
    """
    sizes = x.sizes
    tiles = sizes.batch * sizes.heads * ceil_div(sizes.queries, 128)
    fills_gpu = 8 * tiles > multiprocessors or sizes.keys <= 512
    # A tile has 128 rows of one head. `efficient` has smaller ones, which a group's heads share.
    fills_tiles = sizes.queries > (48 if sizes.keys <= 128 else 32) and sizes.keys > 32
    return flash.is_wide(x) and fills_gpu and fills_tiles


def _suits_xla_reductions(spec: Spec, x: Operands) -> bool:
    """Whether XLA beats `efficient`, which reads every key again for each slice of wide values."""
    sizes = x.sizes
    # The kernels skip hidden tiles. XLA works through them.
    is_plain = x.names == MAIN and spec.bounds == (None, None)
    if x.query.dtype != np.float32 or sizes.group_rows != 1 or not is_plain:
        return False
    features = sizes.head_size + sizes.value_size
    read_bytes = sizes.batch * sizes.keys * sizes.key_heads * features * x.key.dtype.itemsize
    return sizes.value_size > WIDEST_SLICE and read_bytes >= _MANY_BYTES


def _suits_xla(policy: Policy, spec: Spec, x: Operands) -> bool:
    """Whether XLA's backward is faster than `efficient`'s. Times are picoseconds on an H200."""
    sizes, dtype = x.sizes, x.query.dtype
    # The size of one head.
    kilobytes = (sizes.head_size + sizes.value_size) / 2 * dtype.itemsize / 1024
    # The kernels skip hidden tiles. XLA works through them.
    is_dense = spec.bounds[0] is None and not spec.moving_band and "key_segments" not in x
    is_exact = policy.arithmetic.precision == lax.Precision.HIGHEST
    if kilobytes <= 0.5 or not is_dense or is_exact or not _bounds_its_scores(spec, x):
        return False
    chunks = math_chunks.count_chunks(x, spec)

    # A wider head leaves a block fewer rows over which to reuse what it loads.
    fused, unfused = 40 * kilobytes**1.5, 1.25 * dtype.itemsize**2 + 5 * kilobytes
    if chunks is None:  # Options cost XLA further passes over the scores.
        unfused *= 1.5
    if spec.bounds[1] is not None:
        fused *= min(0.5 + 32 / max(sizes.queries, 1), 1)
        unfused *= 0.5 + 0.5 / (chunks or 1)
    rows = sizes.group_rows
    # With one K/V head, chunks transpose nothing, and all heads' rows make one tall matmul.
    is_tall = chunks is not None and sizes.key_heads == 1 and rows >= 512
    if is_tall and dtype.itemsize == 2 and sizes.keys > 32:
        return fused > unfused
    # XLA transposes whatever has several heads, and its matmuls are slow on short sequences.
    moved = rows * (sizes.heads > 1) + sizes.keys * (sizes.key_heads > 1)
    transposing = 2048 * kilobytes * (moved if sizes.keys >= 512 else rows + sizes.keys)
    return (fused - unfused) * rows * sizes.keys > transposing
