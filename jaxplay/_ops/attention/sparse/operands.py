"""Views a sparse call as the kernels and the formula of a plain one take it."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.launch.derivatives.saved import Backward, Saved
from jaxplay._ops.attention.operands import Operands
from jaxplay._ops.attention.spec import Spec


def is_valid(x: Operands) -> jax.Array:
    return (x["indices"] >= 0) & (x["indices"] < x.key.shape[-3])


def with_mask(x: Operands) -> Operands:
    """Adds the mask that hides padding. The kernels then skip a tile that is all padding."""
    valid = is_valid(x)[..., None, :]
    return x.replace(mask=valid if valid.shape[-3] == 1 else valid.repeat(x.sizes.group, -3))


def gradients(
    backward: Backward,
    x: Operands,
    spec: Spec,
    policy: Policy,
    active: Collection[str],
    saved: Saved,
) -> Operands:
    """Runs a kernel's `backward`. Its tile holds one head, so a token's heads pass for queries."""
    rank, key_heads = len(x.sizes.batch_shape), x.sizes.key_heads
    query, saved = jax.tree.map(
        lambda each: _heads_as_queries(each, rank, key_heads), (x.query, saved)
    )
    x = with_mask(x.replace(query=query, sinks=None))  # The log-sum-exp includes the sinks.
    result = backward(x, spec.replace(heads_first=True), policy, active, saved)
    of_rows = (name for name in ("query", "row_sums") if name in result)
    return result.replace(**{name: _queries_as_heads(result[name], rank) for name in of_rows})


def _heads_as_queries(array: jax.Array, rank: int, key_heads: int) -> jax.Array:
    """Turns (batch..., 1, N, ...) into (batch..., N / K, K, ...), for `rank` batch axes."""
    grouped = array.reshape(*array.shape[:rank], key_heads, -1, *array.shape[rank + 2 :])
    return jnp.swapaxes(grouped, rank, rank + 1)


def _queries_as_heads(array: jax.Array, rank: int) -> jax.Array:
    """The inverse of `_heads_as_queries`."""
    grouped = jnp.swapaxes(array, rank, rank + 1)
    return grouped.reshape(*array.shape[:rank], 1, -1, *array.shape[rank + 2 :])
