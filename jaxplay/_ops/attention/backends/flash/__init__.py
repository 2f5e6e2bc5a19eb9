"""The `flash` back end: launch plans for the kernels in ffi/kernels/attention/flash."""

import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jaxplay._base.checks import why_not_concrete
from jaxplay._base.reasons import Reason
from jaxplay._cuda.device import why_not_hopper
from jaxplay._dispatch.features import Pass, Support
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends.flash import sparse
from jaxplay._ops.attention.backends.flash.backward import backward as dense_backward
from jaxplay._ops.attention.backends.flash.decode import decode, is_decoding
from jaxplay._ops.attention.backends.flash.forward import prefill
from jaxplay._ops.attention.backends.flash.paged import SMALLEST_BOX, paged
from jaxplay._ops.attention.backends.flash.tangent import tangent
from jaxplay._ops.attention.eight_bits import rules as eight_bit_rules
from jaxplay._ops.attention.launch import options
from jaxplay._ops.attention.launch.call import Call, why_too_large
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.mods import kernel as mods
from jaxplay._ops.attention.operands import FOR_SERVING, TOKEN_SCALES, Operands
from jaxplay._ops.attention.paged import work_list
from jaxplay._ops.attention.spec import Spec

__all__ = ["SUPPORT", "backward", "forward", "is_wide", "paged", "tangent", "why_not"]

SUPPORT = Support(
    {
        Pass.FORWARD: options.FEATURES | {"indices"} | FOR_SERVING - {"value_size", *TOKEN_SCALES},
        Pass.BACKWARD: options.FEATURES | {"indices"},
        Pass.TANGENT: options.FEATURES,
    },
    because={"value_size": "it would read the keys twice"},
)
_WIDEST = 256  # The widest head whose sums fit in registers. The forward can slice wider values.


def is_wide(x: Operands) -> bool:
    return max(x.sizes.head_size, x.sizes.value_size) > _WIDEST


def why_not(policy: Policy, spec: Spec, x: Operands, passes: Sequence[Pass]) -> list[Reason]:
    reasons = why_not_hopper(policy.device)
    if x.query.dtype not in (jnp.float16, jnp.bfloat16):
        remedy = 'Use autocast, math_mode("fast", "bfloat16") or implementation="efficient".'
        reasons.append(
            Reason(f"query is {x.query.dtype}; flash needs float16 or bfloat16.", remedy)
        )
    if symbolic := why_not_concrete(*x.main):
        return reasons + symbolic
    is_sliced = list(passes) == [Pass.FORWARD] and not x.is_for_inference
    limits = dict.fromkeys(("query", "value"), 2 * _WIDEST if is_sliced else _WIDEST)
    if x.is_sparse:
        reasons += sparse.why_not(spec)
        limits = {"query": sparse.WIDEST_KEYS, "value": sparse.WIDEST_VALUES}
    step = 16 if x.has_8bit_cache else 8
    for name, widest in limits.items():
        if (size := x[name].shape[-1]) % step or size > widest:
            cause = (
                f"{name}'s head size is {size}; flash needs a multiple of {step} up to {widest}."
            )
            reasons.append(Reason(cause, 'Use implementation="efficient".'))
    if x.is_paged:
        if (page_size := x.key.shape[-3]) % SMALLEST_BOX:
            cause = f"a page has {page_size} positions; flash needs a multiple of {SMALLEST_BOX}."
            reasons.append(Reason(cause))
        return reasons + mods.why_not(spec, x) + work_list.why_not(x, spec)
    vectors = max(math.prod(each.shape[:-1]) + each.shape[-2] for each in x.main[:2])
    if spec.has_lengths and vectors >= 2**31:
        cause = f"with lengths, batch x positions x heads must be below 2^31; got {vectors:,}."
        reasons.append(Reason(cause, "Split the call."))
    return reasons + mods.why_not(spec, x, passes) + why_too_large(x, 64)


def forward(x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]:
    call = Call(x, spec, policy)
    if x.is_sparse:
        return sparse.forward(call)
    if eight_bit_rules.why_not(x, spec, policy) is None:
        return prefill(call, in_8_bits=True)
    return decode(call) if is_decoding(call) and not is_wide(x) else prefill(call)


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Collection[str], saved: Saved
) -> Operands:
    return (sparse.backward if x.is_sparse else dense_backward)(x, spec, policy, active, saved)
