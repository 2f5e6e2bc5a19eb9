"""What happens to a product's sums before they are rounded: in `jnp`, and for the kernels."""

import jax
import jax.numpy as jnp

from jaxplay._conv.operands import Operands
from jaxplay._runtime.arguments import Struct
from jaxplay._runtime.features import Pass, Support
from jaxplay._runtime.plan import LaunchPlan

# Of every back end that uses this module. A derivative is a sum of plain products, and `jnp`.
SUPPORT = Support(dict.fromkeys(Pass, frozenset({"bias"})))


def apply(sums: jax.Array, x: Operands) -> jax.Array:
    if "bias" in x:
        sums += jnp.expand_dims(x["bias"].astype(sums.dtype), range(sums.ndim - 1))
    return sums


def for_kernels(plan: LaunchPlan, x: Operands) -> Struct:
    """The `Epilogue` of ffi/kernels/conv/epilogue.cuh."""
    return {"bias": plan.operand(x["bias"]) if "bias" in x else None}
