"""Where automatic choice passes over the first able back end, because a later one is faster."""

from collections.abc import Iterator

from jaxplay._attention.operands import Operands
from jaxplay._attention.spec import Policy, Spec
from jaxplay._runtime.features import Pass

# The most scores that XLA is given for speed. Each copy of them takes 512 MB.
MOST_SCORES_ON_XLA = 2**27
_WIDE_BYTES = 768  # Of a head. From here on, a block holds too few rows to reuse what it loads.


def preferences(policy: Policy, spec: Spec, x: Operands, which: Pass) -> Iterator[tuple[str, str]]:
    """Back ends with the reason for each, best first. They may be unable to run the call.

    The kernel families save the same for the backward, so each pass may take either.
    """
    assert policy.device is not None
    if policy.device.compute_capability[0] == 10:
        yield "cudnn", "it has kernels of its own for compute capability 10.x"
    if _suits_xla(policy, spec, x):
        yield "math", "with heads this wide, XLA's matmuls gain more than storing the scores costs"
    if _is_short(x, which):
        yield "efficient", "its small tiles fit so short a sequence"


def _is_short(x: Operands, which: Pass) -> bool:
    """Whether `flash`, though its products are about twice as fast, would lose."""
    sizes = x.sizes
    if which == Pass.FORWARD:
        # Half of each tile would be empty, or each decoding tile would take a single step.
        return sizes.keys <= (128 if sizes.queries <= 64 else 64)
    # With all keys in one tile, `efficient` stores the query gradient without summing it.
    one_tile = 128 if sizes.head_size + sizes.value_size <= 320 else 64
    return sizes.keys <= one_tile or sizes.queries <= 32


def _suits_xla(policy: Policy, spec: Spec, x: Operands) -> bool:
    sizes, dtype = x.sizes, x.query.dtype
    is_exact = policy.arithmetic.is_true_float32(dtype)
    # The kernels skip hidden tiles, which a causal mask makes half of all. XLA works through them.
    is_dense = spec.bounds[0] is None and not spec.moving_band and "key_segments" not in x
    is_dense &= not spec.mods
    visible = 1 if spec.bounds[1] is None else 0.5
    is_wide = visible * (sizes.head_size + sizes.value_size) / 2 * dtype.itemsize >= _WIDE_BYTES
    # With few rows or columns the time goes to memory, and the fused kernel moves least.
    is_long = min(sizes.queries * sizes.group, sizes.keys) >= 128
    scores = sizes.batch * sizes.heads * sizes.queries * sizes.keys
    is_allowed = scores <= MOST_SCORES_ON_XLA and not policy.deterministic
    return is_wide and is_long and is_dense and is_allowed and not is_exact
