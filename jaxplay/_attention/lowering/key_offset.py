"""Keeps an offset that the keys share out of the query gradient's error.

dQ = scale dS K. A softmax makes each row of dS sum to zero, so what all keys have in common should
cancel. Rounding dS and the output to 16 bits leaves a small sum, which a large offset multiplies.
The backward measures that sum (ffi/kernels/attention/row_sums.cuh), and its product with a typical
key is taken from dQ.
"""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._attention.lowering.atomic_sums import AtomicSums
from jaxplay._attention.lowering.call import Call
from jaxplay._attention.lowering.saved import Saved
from jaxplay._attention.operands import MAIN, Operands
from jaxplay._attention.spec import Policy
from jaxplay._runtime.integers import ceil_div

_SAMPLED_KEYS = 256  # Their mean misses the offset by a sixteenth of the keys' spread around it.


def is_corrected(x: Operands, policy: Policy) -> bool:
    return x.query.dtype.itemsize == 2 and policy.arithmetic.precision == lax.Precision.HIGHEST


def row_sums(call: Call, active: Collection[str]) -> list[AtomicSums]:
    """One does where the weights add up to 1, and a logit's slope is 1."""
    if not is_corrected(call.x, call.policy) or {"query", "scale"}.isdisjoint(active):
        return []
    spec, sizes = call.spec, call.sizes
    is_plain = spec.soft_cap is None and spec.score_mod is None and "sinks" not in call.x
    shape, exact = (sizes.batch, sizes.heads, sizes.queries), call.policy.deterministic
    return [AtomicSums(call.plan, shape, exact) for _ in range(1 if is_plain else 3)]


def corrected(
    gradients: Operands,
    sums: Sequence[jax.Array],
    call: Call,
    saved: Saved,
    scale: jax.Array | float,
) -> jax.Array:
    """The query's gradient, given the totals of `row_sums`."""
    x, sizes = call.x, call.sizes
    measured = [
        jnp.swapaxes(each.reshape(*sizes.batch_shape, sizes.heads, sizes.queries), -1, -2)
        for each in sums
    ]
    true = saved.sums_of_logit_gradients(x)
    if len(measured) == 1:
        errors = measured[0] - true
    else:
        # An error in delta reaches each score in proportion to its weight and its slope.
        of_rounding, of_logits, of_slopes = measured
        errors = of_rounding + (of_logits - true) * of_slopes
    errors *= jnp.expand_dims(scale, range(jnp.ndim(scale), errors.ndim))
    sample = _sample(x.key, gradients.key) if _may_hide_keys(call) else _even_sample(x.key)
    typical = jnp.repeat(_typical_key(*sample), sizes.group, axis=-2)
    return (gradients.query.astype(np.float32) - errors[..., None] * typical).astype(x.query.dtype)


def _may_hide_keys(call: Call) -> bool:
    """From every query. Such a key may hold anything."""
    spec, (least, most) = call.spec, call.spec.bounds
    reaches_all = (least is None or least <= 0) and (
        most is None or call.sizes.queries + most >= call.sizes.keys
    )
    return call.x.names != MAIN or bool(spec.mods) or not reaches_all


def _typical_key(key: jax.Array, counts: jax.Array | bool) -> jax.Array:
    """(..., 1, K, H): a mean of the keys that count.

    Each does so in inverse proportion to its size. A huge key then cannot spoil the queries that do
    not see it.
    """
    key = key.astype(np.float32)
    size = jnp.abs(key).max(-1, keepdims=True)
    counts &= (size > 2.0**-64) & (size < 2.0**64)
    weights = jnp.where(counts, 1 / jnp.where(counts, size, 1), 0)
    total = weights.sum(-3, keepdims=True)
    weighted = (jnp.where(counts, key, 0) * weights).sum(-3, keepdims=True)
    return weighted / jnp.where(total == 0, 1, total)


def _even_sample(key: jax.Array) -> tuple[jax.Array, bool]:
    return lax.slice_in_dim(key, 0, None, ceil_div(key.shape[-3], _SAMPLED_KEYS), -3), True


def _sample(key: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last key that has a gradient in each of a few equal runs, and whether the run has one."""
    counts = (gradient != 0).any(-1)
    *batch, keys, heads = counts.shape
    run = ceil_div(keys, _SAMPLED_KEYS)
    places = jnp.where(counts, lax.broadcasted_iota(np.int32, counts.shape, len(batch)), -1)
    places = jnp.pad(places, [*[(0, 0)] * len(batch), (0, -keys % run), (0, 0)], constant_values=-1)
    last = places.reshape(*batch, -1, run, heads).max(-2)[..., None]
    return jnp.take_along_axis(key, last, -3, mode="clip"), last >= 0
