"""Finds a typical key, by which an error in a row of the scores' gradient reaches a query's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._base.integers import ceil_div
from jaxplay._precision.rounding import round_to

_SAMPLED_KEYS = 64


def of(key: jax.Array, gradient: jax.Array | None) -> jax.Array:
    """The `weighted_sum` of a few keys that some query sees.

    `gradient` is that of the keys or of the values, and tells which are seen. With None, all are.
    """
    is_seen = jnp.ones_like(key[..., 0], bool) if gradient is None else (gradient != 0).any(-1)
    *batch, keys, heads = is_seen.shape
    run = ceil_div(keys, _SAMPLED_KEYS)
    places = jnp.where(is_seen, lax.broadcasted_iota(np.int32, is_seen.shape, len(batch)), -1)
    places = jnp.pad(places, [*[(0, 0)] * len(batch), (0, -keys % run), (0, 0)], constant_values=-1)
    last_seen = places.reshape(*batch, -1, run, heads).max(-2)[..., None]
    return weighted_sum(jnp.take_along_axis(key, last_seen, -3, mode="clip"), last_seen >= 0)


def weighted_sum(keys: jax.Array, is_seen: jax.Array) -> jax.Array:
    """Sums keys (..., S, K, H) to (..., K, H + 1). The last feature sums their weights.

    Each is weighted by the inverse of its size, so that a huge one cannot spoil the queries that do
    not see it. Zeros and keys that are not finite count as padding.
    """
    sample = keys.astype(np.float32)
    size = jnp.abs(sample).max(-1, keepdims=True)
    counts = is_seen & (size > 2.0**-64) & (size < 2.0**64)
    terms = jnp.concatenate([sample, jnp.ones_like(size)], -1)
    return jnp.where(counts, terms / size, 0).sum(-3)


def typical(sample: jax.Array) -> jax.Array:
    """The mean key (..., K, H) of a `weighted_sum`, or zeros if it is empty."""
    return sample[..., :-1] / jnp.where(sample[..., -1:] == 0, 1, sample[..., -1:])


def excess(errors: jax.Array, sample: jax.Array) -> jax.Array:
    """What these errors in the rows' sums, (..., T, N), add to the query gradient."""
    per_head = jnp.repeat(typical(sample), errors.shape[-1] // sample.shape[-2], axis=-2)
    return errors[..., None] * per_head[..., None, :, :]


def with_row_errors(gradient: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Rounds the scores' float32 gradient to 16 bits, and sums what that adds to each row."""
    rounded = round_to(gradient, dtype.name)
    return rounded.astype(dtype), (rounded - gradient).sum(-1)
