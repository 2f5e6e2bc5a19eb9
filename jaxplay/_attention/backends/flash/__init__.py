"""The `flash` back end: launch plans for the kernels in ffi/kernels/attention/flash."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxplay._attention.backends.flash.backward import backward
from jaxplay._attention.backends.flash.decode import decode, is_decoding
from jaxplay._attention.backends.flash.forward import prefill
from jaxplay._attention.lowering import options
from jaxplay._attention.lowering.call import Call, why_too_large
from jaxplay._attention.lowering.mods import kernel as mods
from jaxplay._attention.operands import Operands
from jaxplay._attention.spec import Policy, Spec
from jaxplay._runtime.device import why_not_hopper
from jaxplay._runtime.features import TRAINING, Pass, Support
from jaxplay._runtime.select import why_not_concrete

__all__ = ["SUPPORT", "backward", "forward", "is_wide", "why_not"]

SUPPORT = Support(dict.fromkeys(TRAINING, options.FEATURES))
_WIDEST = 256  # The head whose sums fit in registers. The forward can slice the values.


def is_wide(x: Operands) -> bool:
    return max(x.sizes.head_size, x.sizes.value_size) > _WIDEST


def why_not(policy: Policy, spec: Spec, x: Operands, passes: Sequence[Pass]) -> list[str]:
    reasons = why_not_hopper(policy.device)
    if x.query.dtype not in (jnp.float16, jnp.bfloat16):
        reasons.append(
            f"query is {x.query.dtype}; flash needs float16 or bfloat16. "
            'Use autocast, math_mode("fast", "bfloat16") or implementation="efficient".'
        )
    if symbolic := why_not_concrete(*x.main):
        return reasons + symbolic
    widest = _WIDEST if Pass.BACKWARD in passes else 2 * _WIDEST
    for name, size in (("query", x.query.shape[-1]), ("value", x.value.shape[-1])):
        if size % 8 or size > widest:
            reasons.append(
                f"{name}'s head size is {size}; flash needs a multiple of 8 up to {widest}. "
                'Use implementation="efficient".'
            )
    vectors = max(math.prod(each.shape[:-1]) + each.shape[-2] for each in x.main[:2])
    if spec.has_lengths and vectors >= 2**31:
        reasons.append(
            "with lengths, batch x positions x heads must be below 2^31. Split the call."
        )
    return reasons + mods.why_not(spec, x) + why_too_large(x, 64)


def forward(x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]:
    call = Call(x, spec, policy)
    return decode(call) if is_decoding(call) and not is_wide(x) else prefill(call)
