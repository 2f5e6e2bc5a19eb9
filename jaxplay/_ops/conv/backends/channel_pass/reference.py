"""A channel pass in `jnp`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._codegen.elementwise import on_arrays
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import ChannelPass


def over_pixels(array: jax.Array, like: jax.Array) -> jax.Array:
    """Gives an (image, channel) array the rank of a channels-last one, so that it broadcasts."""
    return jnp.expand_dims(array, range(1, like.ndim - 1))


def sum_over_pixels(array: jax.Array, per_image: bool) -> jax.Array:
    """Sums a channels-last array to (image, channel). The whole batch counts as one image."""
    total = array.sum(range(per_image, array.ndim - 1))
    return total if per_image else total[None]


def centered(value: jax.Array, x: Operands) -> jax.Array:
    """The norm's input, which is the value unless `x` has another, less its center."""
    wide = x.get("norm_input", value).astype(np.float32)
    return wide - over_pixels(x["center"], wide) if "center" in x else wide


def result(own: ChannelPass, value: jax.Array, x: Operands, dtype: np.dtype) -> jax.Array:
    """The array that the pass stores."""
    wide = value.astype(np.float32)
    if "skip" in x:
        wide += x["skip"].astype(np.float32)
    if own.function is not None:
        normalised, side = centered(value, x), x.get("norm_side", value).astype(np.float32)
        if "scale" in x:
            normalised = normalised * over_pixels(x["scale"], wide) + over_pixels(x["shift"], wide)
        wide = on_arrays(own.function, wide, normalised, side)
    return wide.astype(dtype)


def run(
    own: ChannelPass | None,
    value: jax.Array,
    x: Operands,
    dtype: np.dtype,
    present: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns the result and the sums. Only pixels that are `present` count in those."""
    if own is None:
        return [value]
    stored = result(own, value, x, dtype)
    wide = stored.astype(np.float32)

    def total(terms: jax.Array) -> jax.Array:
        kept = terms if present is None else jnp.where(present, terms, 0)
        return sum_over_pixels(kept, own.per_image)

    if not own.moments:
        zeros = jnp.zeros_like(first := total(wide))
        second = total(wide * centered(value, x)) if "norm_input" in x else zeros
        return [stored, first, second, zeros]
    count = jnp.maximum(total(jnp.ones_like(wide)), 1)
    mean = total(wide) / count
    distances = wide - over_pixels(mean, wide)
    return [stored, mean, total(jnp.square(distances)) / count, total(distances) / count]


def merged(own: ChannelPass, weight: jax.Array | float, *sums: jax.Array) -> list[jax.Array]:
    """Merges the sums of the parts along the first axis. Each holds `weight` of all the pixels."""
    if not own.moments:
        return [each.sum(0) for each in sums]
    means, variances, remainders = sums
    mean = means[0] + (weight * (means - means[:1] + remainders)).sum(0)
    distances = means - mean[None] + remainders
    return [mean, *((weight * x).sum(0) for x in (variances + jnp.square(distances), distances))]
