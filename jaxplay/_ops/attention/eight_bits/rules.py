"""Which attention calls multiply in 8 bits."""

import dataclasses
import math

import jax.numpy as jnp

from jaxplay._base.integers import ceil_div
from jaxplay._dispatch import eight_bits
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.operands import Operands, Sizes
from jaxplay._ops.attention.paged.operands import sizes_of, typical_queries
from jaxplay._ops.attention.spec import Spec

FORMAT = "int8+float8_e4m3fn"
# By the head size: `flash`'s operations in a second on an H100, in 16 bits and in 8. The softmax
# takes more instructions in 8 bits, so the smallest heads lose.
_RATES = {64: (550e12, 480e12), 128: (690e12, 770e12), 256: (790e12, 970e12)}
_WIDENING_RATE = 0.64  # An 8-bit cache slows the 16-bit kernel to this share.
_SHARE_UNDER_A_MASK = 0.25  # The kernels skip what a mask hides, which is not known here.
_LAUNCHES = 7
_MULTIPROCESSORS = 132


def stores_fp8(x: Operands) -> bool:
    return x.value.dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2)


def tile_keys(x: Operands, spec: Spec) -> int:
    """The keys of one step. Options that work on each score need registers."""
    has_options = spec.mods or spec.soft_cap or not {"bias", "mask", "key_segments"}.isdisjoint(x)
    return 64 if has_options else 128


def why_not(x: Operands, spec: Spec, policy: Policy) -> str | None:
    """The reason why a forward does not multiply in 8 bits, or None if it does."""
    if reason := eight_bits.why_not(policy.arithmetic, policy.device, x.query):
        return reason
    if "flash" not in policy.allowed or x.has_token_scales or x.is_sparse:
        return "only flash has them, and it may not or cannot run this call."
    if "seeds" in x or "kept" in x:
        return "they are for inference, and it has dropout."
    sizes = sizes_of(x, spec) if x.is_paged else x.sizes
    if spec.value_size or not {sizes.head_size, sizes.value_size} <= _RATES.keys():
        return "they need heads of 64, 128 or 256, and values apart from the keys."
    if not isinstance(sizes.keys, int) or math.prod(x.query.shape[:-1]) >= 2**31:
        return "its sizes are symbolic, or it has 2^31 queries over all heads."
    if x.is_paged:
        if not stores_fp8(x):
            return f"its pages are {x.key.dtype}, and not FP8."
        if sizes.batch * sizes.keys > 2 * math.prod(x.key.shape[:-2]):
            return "they would need a copy of all that its page table covers, which is too large."
        # The lengths are not known.
        queries = typical_queries(x)
        sizes = dataclasses.replace(sizes, queries=queries, keys=max(queries, sizes.keys // 2))
    return None if sizes.keys and _is_faster(x, spec, sizes) else eight_bits.NOT_FASTER


def _is_faster(x: Operands, spec: Spec, sizes: Sizes) -> bool:
    tiles = sizes.batch * sizes.heads * ceil_div(sizes.queries, 128)
    if not x.is_paged and (sizes.queries <= 64 or 3 * tiles <= _MULTIPROCESSORS):
        return False  # In 16 bits, such a call packs its heads or splits its keys.
    if x.is_paged or spec.moving_band:  # The queries are taken to be the last tokens.
        shift = max(sizes.keys - sizes.queries, 0)
        bounds = tuple(None if each is None else each + shift for each in spec.bounds)
        spec = spec.replace(bounds=bounds, moving_band=False)
    scores: float = sizes.batch * sizes.heads * spec.scores(sizes.queries, sizes.keys)
    if spec.mask_mod or spec.block_mask or not {"mask", "key_segments"}.isdisjoint(x):
        scores *= _SHARE_UNDER_A_MASK

    wide, narrow = _RATES[min(sizes.head_size, sizes.value_size)]
    wide *= _WIDENING_RATE if x.has_8bit_cache else 1
    saved = 2 * scores * (sizes.head_size + sizes.value_size) * (1 / wide - 1 / narrow)
    # Each operand is read and written. The values are also read for their scales.
    stored = x.key.dtype.itemsize
    of_key = (stored + 1) * (sizes.head_size + sizes.value_size)
    of_key += stored * sizes.value_size * (not stores_fp8(x))
    moved = (
        3 * sizes.queries * sizes.heads * sizes.head_size + sizes.keys * sizes.key_heads * of_key
    )
    return eight_bits.repays(saved, sizes.batch * moved, _LAUNCHES)
