"""Where automatic choice passes over the first able back end, because a later one is faster."""

from collections.abc import Iterator

import numpy as np
from jax import lax

from jaxplay._attention.operands import Operands
from jaxplay._attention.spec import Policy, Spec

# The most scores that XLA is given for speed. Each copy of them takes 512 MB.
MOST_SCORES_ON_XLA = 2**27
_SHORT = 80  # Positions. The smallest tiles of `flash` have 128 rows.
_WIDE_BYTES = 512  # Of a head. Beyond this, a block holds too few rows to reuse what it loads.


def preferences(policy: Policy, spec: Spec, x: Operands) -> Iterator[tuple[str, str]]:
    """Back ends with the reason for each, best first. They may be unable to run the call."""
    assert policy.device is not None
    sizes = x.sizes
    if policy.device.compute_capability[0] == 10:
        yield "cudnn", "it has kernels of its own for compute capability 10.x"
    if _suits_xla(policy, spec, x):
        yield "math", "with heads this wide, XLA's matmuls gain more than storing the scores costs"
    if max(sizes.queries, sizes.keys) <= _SHORT:
        yield "efficient", "its small tiles fit so short a sequence"


def _suits_xla(policy: Policy, spec: Spec, x: Operands) -> bool:
    sizes, dtype = x.sizes, x.query.dtype
    is_exact = dtype == np.float32 and policy.arithmetic.precision == lax.Precision.HIGHEST
    is_wide = (sizes.head_size + sizes.value_size) * dtype.itemsize > 2 * _WIDE_BYTES
    # With few rows or columns the time goes to memory, and the fused kernel moves least.
    is_long = min(sizes.queries * sizes.group, sizes.keys) >= 128
    # The kernels skip hidden tiles. XLA works through them all.
    is_dense = spec.bounds[0] is None and not spec.moving_band and "key_segments" not in x
    scores = sizes.batch * sizes.heads * sizes.queries * sizes.keys
    is_allowed = scores <= MOST_SCORES_ON_XLA and not policy.deterministic
    return is_wide and is_long and is_dense and is_allowed and not is_exact
