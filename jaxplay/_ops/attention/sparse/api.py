"""The public function for sparse attention."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxplay._base.checks import Shaped, as_count, as_shaped, require_kind, to_device
from jaxplay._base.public import public
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention import api, arguments
from jaxplay._ops.attention.arguments import Checked
from jaxplay._ops.attention.backends import select
from jaxplay._ops.attention.masks.mask_arguments import check_positions
from jaxplay._ops.attention.paged.operands import as_int32
from jaxplay._ops.attention.spec import Spec


@public()
def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    indices: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    value_size: int | None = None,
    return_residual: bool = False,
    precision: jax.lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attention in which each query attends only the keys that `indices` lists for it.

    The kernels read those keys in place, forward and backward. A query with no valid index gives
    zeros. It has gradients by the query, key, value, scale and sinks.

    Args:
        query: `(..., T, N, H)`.
        key: `(..., S, K, H)`, where `K` divides `N`.
        value: `(..., S, K, V)`, or None for latent attention.
        indices: Integers, `(..., T, 1 or K, n)`, in any order. They may be traced. One that is
            negative or past the keys is padding, and one that is repeated counts twice.
        scale: Multiplies the scores; by default `H ** -0.5`.
        sinks: `(N,)`. One more logit per head, which has no value.
        value_size: For latent attention, how many of the keys' first features are the values.
        return_residual: Also return the logits' log-sum-exp, `(..., T, N)`.
        precision: How float32 is multiplied. By default the math mode decides.
        implementation: "flash", "efficient" or "math". None takes the kernels where they can run.

    Returns:
        `(..., T, N, V)` in the type of `query`; with `return_residual`, a pair.

    Raises:
        TypeError: An argument has the wrong type. The message names it.
        ValueError: An argument has the wrong shape or value. The message names it.
        BackendUnavailableError: No allowed back end can run the call. The message says why.

    Examples:
        >>> q, latents = jnp.ones((2, 16, 576)), jnp.ones((100, 1, 576))
        >>> indices = jnp.array([[[7, 3, -1]], [[0, 99, 5]]])
        >>> jaxplay.sparse_attention(q, latents, None, indices, value_size=512).shape
        (2, 16, 512)
    """
    if (value is None) == (value_size is None):
        raise ValueError("give either value, or value_size for latent attention")
    require_kind("key", as_shaped("key", key), jnp.floating, "a floating-point array")
    spec, checked = arguments.check(
        query,
        key,
        key if value is None else value,
        scale=scale,
        sinks=sinks,
        return_residual=return_residual,
    )
    if checked.key.dtype != checked.query.dtype:
        raise TypeError(
            f"key must have query's type, {checked.query.dtype}; got {checked.key.dtype}"
        )
    size = None if value_size is None else as_count("value_size", value_size)
    if size is not None and size > (widest := checked.key.shape[-1]):
        raise ValueError(f"value_size must be at most the keys' size, {widest}; got {value_size}")
    lists = to_device(_check_indices(indices, checked))
    policy = select.current_policy(implementation, precision)
    output, *residual = _attend(arguments.on_device(checked), lists, size, spec, policy)
    return (output, residual[0]) if residual else output


def _check_indices(indices: object, x: Checked[Shaped]) -> Shaped:
    lists = check_positions("indices", indices, limit=2**31 - 1)
    tokens, key_heads = x.query.shape[:-2], x.key.shape[-2]
    if lists.shape[:-1] not in ((*tokens, 1), (*tokens, key_heads)):
        raise ValueError(
            f"indices must have query's axes {tokens}, then 1 or the {key_heads} key heads, and "
            f"then a list of keys; got shape {lists.shape}"
        )
    return lists


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _attend(
    x: Checked[jax.Array], indices: jax.Array, value_size: int | None, spec: Spec, policy: Policy
) -> list[jax.Array]:
    key, value = x.key, x.value if value_size is None else x.key[..., :value_size]
    per_token = x._replace(
        query=x.query[..., None, :, :],
        key=key[..., None, :, :, :],
        value=value[..., None, :, :, :],
        indices=as_int32(indices),
    )
    results = api.attend(per_token, spec.replace(values_are_keys=value_size is not None), policy)
    return [each.squeeze(indices.ndim - 2) for each in results[:2]]
