"""The `efficient` back end: launch plans for the kernels in ffi/kernels/attention/efficient."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxplay._attention.backends.efficient.launches import backward, forward
from jaxplay._attention.lowering import options
from jaxplay._attention.lowering.call import why_too_large
from jaxplay._attention.lowering.mods import kernel as mods
from jaxplay._attention.operands import Operands
from jaxplay._attention.spec import Policy, Spec
from jaxplay._runtime.device import why_not_ampere
from jaxplay._runtime.features import TRAINING, Pass, Support
from jaxplay._runtime.select import why_not_concrete

__all__ = ["SUPPORT", "backward", "forward", "why_not"]

SUPPORT = Support(dict.fromkeys(TRAINING, options.FEATURES))


def why_not(policy: Policy, spec: Spec, x: Operands, passes: Sequence[Pass]) -> list[str]:
    reasons = why_not_ampere(policy.device)
    if x.query.dtype not in (jnp.float16, jnp.bfloat16, np.float32):
        reasons.append(
            f"query is {x.query.dtype}; efficient needs float16, bfloat16 or float32. "
            "Cast the inputs."
        )
    if symbolic := why_not_concrete(*x.main):
        return reasons + symbolic
    for name, size in (("query", x.query.shape[-1]), ("value", x.value.shape[-1])):
        if size > 512:
            reasons.append(f"{name}'s head size is {size}; efficient takes up to 512.")
    return reasons + mods.why_not(spec, x) + why_too_large(x, 4)
