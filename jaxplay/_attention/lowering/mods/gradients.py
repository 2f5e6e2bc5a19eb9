"""The gradients of captured arrays: ffi/kernels/attention/mod_gradients.cuh.

Where a site's index varies with the key, the query or the diagonal alone, the kernel sums along
that, and XLA scatters the sums. Otherwise the kernel adds to copies of the gradient itself.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._attention.lowering.mods.arrays import strides, tabulated
from jaxplay._attention.lowering.mods.code import Site, Table
from jaxplay._attention.lowering.mods.dependence import Varies
from jaxplay._attention.lowering.mods.expressions import Values
from jaxplay._attention.operands import Sizes
from jaxplay._runtime.arguments import Struct
from jaxplay._runtime.plan import LaunchPlan

# `kLimbs` and `kLimbBits` of ffi/kernels/common/exact_sum.cuh.
_LIMBS, _LIMB_BITS = 13, 24
# Additions to one address take turns, so blocks spread over copies of a small gradient.
_MOST_COPIES, _BYTES_OF_COPIES = 128, 4 << 20

NO_SUMS: Struct = {"array": None, **strides((1, 1, 1)), "start": 0, "length": 0, "last_copy": 0}


class Sums:
    """Those of one site. If `exact`, they are integers, which add up alike in any order."""

    def __init__(
        self, plan: LaunchPlan, site: Site, values: Values, sizes: Sizes, exact: bool
    ) -> None:
        self.operand, self._exact = site.operand, exact
        self._shape = values.arrays[site.operand].shape
        self._indices, start, copies = None, 0, 1
        if site.varies == Varies.FREELY:
            shape: tuple[int, ...] = (1, 1, math.prod(self._shape))
            room = _BYTES_OF_COPIES // (shape[-1] * (8 * _LIMBS if exact else 4))
            copies = 2 ** int(math.log2(np.clip(room, 1, _MOST_COPIES)))
        else:
            self._indices, start = tabulated(values, Table(site.element, site.varies), sizes, 0)
            shape = self._indices.shape
        element = ((_LIMBS, 2), np.int32) if exact else ((), np.float32)
        self.buffer = plan.result((copies, *shape, *element[0]), element[1])
        plan.zero(self.buffer)
        self.struct: Struct = {
            "array": self.buffer,
            **strides(shape),
            "start": start,
            "length": shape[-1],
            "last_copy": copies - 1,
        }

    def gradient(self, sums: jax.Array) -> jax.Array:
        """In float32, from what the kernel left in `buffer`."""
        totals = (_from_limbs(*_sum_of_copies(sums)) if self._exact else sums.sum(0)).ravel()
        if self._indices is None:
            return totals.reshape(self._shape)
        indices, zeros = self._indices.ravel(), jnp.zeros(math.prod(self._shape), np.float32)
        if self._exact:
            indices, totals = _without_repeats(indices, totals, zeros.size)
        return zeros.at[indices].add(totals, mode="drop").reshape(self._shape)


def _sum_of_copies(words: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adds 64-bit integers that are given as two words, in parts small enough not to overflow.

    Which copy gets a term varies from run to run, so nothing may be rounded before this.
    """
    low, high = words[..., 0], words[..., 1]
    bottom = (low & 0xFFFF).sum(0, np.int32)
    middle = (low >> 16 & 0xFFFF).sum(0, np.int32) + (bottom >> 16)
    return middle << 16 | bottom & 0xFFFF, high.sum(0, np.int32) + (middle >> 16)


def _from_limbs(low: jax.Array, high: jax.Array) -> jax.Array:
    """Each limb is a 64-bit integer. The last counts terms that were not finite."""
    limbs = (high + (low < 0)).astype(np.float32) * 2.0**32 + low.astype(np.float32)
    # The units span more than float32 does, so each is applied in two halves.
    numbers = lax.broadcasted_iota(np.int32, limbs[..., :-1].shape, limbs.ndim - 1)
    roots = lax.bitcast_convert_type((_LIMB_BITS * numbers - 150) // 2 + 127 << 23, np.float32)
    total = (lax.optimization_barrier(limbs[..., :-1] * roots) * roots).sum(-1)
    return jnp.where(limbs[..., -1] == 0, total, np.nan)


def _without_repeats(
    indices: jax.Array, terms: jax.Array, none: int
) -> tuple[jax.Array, jax.Array]:
    """Sums the terms of each index in a fixed order, which XLA's scatter does not keep."""
    indices, terms = lax.sort((indices, terms), num_keys=1, is_stable=True)
    places = jnp.arange(indices.size, dtype=np.int32)

    def add_earlier(step: jax.Array, sums: jax.Array) -> jax.Array:
        reach = 1 << step
        is_same = (places >= reach) & (jnp.roll(indices, reach) == indices)
        return sums + jnp.where(is_same, jnp.roll(sums, reach), 0)

    sums = lax.fori_loop(np.int32(0), np.int32(indices.size.bit_length()), add_earlier, terms)
    is_last = (places == indices.size - 1) | (jnp.roll(indices, -1) != indices)
    return jnp.where(is_last, indices, none), sums
