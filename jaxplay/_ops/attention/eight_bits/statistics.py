"""What XLA works out before keys and values are quantised. Keys that no query sees never count."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._ops.attention import parts
from jaxplay._ops.attention.offsets import key_sample
from jaxplay._ops.attention.operands import Operands
from jaxplay._ops.attention.spec import Spec
from jaxplay._precision import float8

_SAMPLES = 128


def band_of(x: Operands, spec: Spec) -> jax.Array:
    """The band of an unpaged call, as (..., 4) with every batch axis in full."""
    sizes = x.sizes
    band = x["band"] if "band" in x else parts.whole_band(spec, sizes.queries, sizes.keys)
    return jnp.broadcast_to(band, (*sizes.batch_shape, 4))


def seen_keys(band: jax.Array) -> jax.Array:
    """The first key that any query of an example sees, and the end of those keys, as (..., 2)."""
    queries, keys, lowest, highest = jnp.unstack(band, axis=-1)
    end = jnp.clip(queries + highest, 0, keys)
    return jnp.stack([jnp.clip(lowest, 0, end), end], -1)


def is_within(seen: jax.Array, array: jax.Array) -> jax.Array:
    """Whether each position of an array (..., position, head, size) lies in the `seen` range."""
    begin, end = (seen[..., i, None, None, None] for i in (0, 1))
    positions = lax.broadcasted_iota(np.int32, (*array.shape[:-2], 1, 1), array.ndim - 3)
    return (positions >= begin) & (positions < end)


def sampled(seen: jax.Array) -> jax.Array:
    """Positions that are spread evenly over the `seen` range, as (..., samples)."""
    begin, end = seen[..., :1], seen[..., 1:]
    steps = lax.broadcasted_iota(np.int32, (*seen.shape[:-1], _SAMPLES), seen.ndim - 1)
    whole, rest = jnp.divmod(end - begin, _SAMPLES)
    return begin + steps * whole + steps * rest // _SAMPLES


def centre_of(sample: jax.Array, seen: jax.Array) -> jax.Array:
    """A typical key (..., head, size), from the keys at the `sampled` positions."""
    is_seen = (seen[..., 0] < seen[..., 1])[..., None, None, None]
    return key_sample.typical(key_sample.weighted_sum(sample, is_seen))


def key_centre(x: Operands, seen: jax.Array) -> jax.Array:
    """The centre of an unpaged call's keys."""
    places = sampled(seen)[..., None, None]
    return centre_of(jnp.take_along_axis(x.key, places, -3, mode="clip"), seen)


def value_scales(x: Operands, seen: jax.Array) -> jax.Array:
    """The scales of an unpaged call's values, as (..., 1, head, size)."""
    counts, sizes = is_within(seen, x.value), x.sizes
    if "mask" in x:
        *batch, heads, queries, keys = x["mask"].shape
        key_heads = min(heads, sizes.key_heads)
        grouped = x["mask"].reshape(*batch, key_heads, heads // key_heads * queries, keys)
        counts &= grouped.any(-2).mT[..., None]
    return float8.scale_for(float8.largest(x.value, [-3], counts))
