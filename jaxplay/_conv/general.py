"""`conv_general_dilated`: lax's signature, brought into the primitives' layout."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxplay._conv.api import convolve
from jaxplay._conv.select import current_policy
from jaxplay._conv.spec import Axis, Policy, Spec
from jaxplay._runtime.checks import as_shaped, to_device
from jaxplay._runtime.partition import shard_like


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, on jaxplay's back ends. `conv_kernel` restricts them.

    >>> x, w = jnp.ones((8, 56, 56, 64), jnp.bfloat16), jnp.ones((3, 3, 64, 128), jnp.bfloat16)
    >>> conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")).shape
    (8, 56, 56, 128)
    """
    arrays = to_device((as_shaped("lhs", lhs), as_shaped("rhs", rhs)))
    options = {
        "window_strides": window_strides,
        "padding": padding,
        "lhs_dilation": lhs_dilation,
        "rhs_dilation": rhs_dilation,
        "dimension_numbers": dimension_numbers,
        "feature_group_count": feature_group_count,
        "batch_group_count": batch_group_count,
        "preferred_element_type": preferred_element_type,
    }
    frozen = tuple((name, _hashable(value)) for name, value in options.items())
    return _general(*arrays, frozen, out_sharding, current_policy(precision=precision))


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, lax.ConvDimensionNumbers):
        return lax.ConvDimensionNumbers(*map(_hashable, value))
    return tuple(map(_hashable, value)) if isinstance(value, tuple | list) else value


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _general(
    lhs: jax.Array,
    rhs: jax.Array,
    options: tuple[tuple[str, Any], ...],
    out_sharding: Any,
    policy: Policy,
) -> jax.Array:
    # Tracing lax's own function checks the arguments and fills in their defaults.
    jaxpr = jax.make_jaxpr(
        functools.partial(lax.conv_general_dilated, **dict(options), out_sharding=out_sharding)
    )(lhs, rhs)
    (params,) = (e.params for e in jaxpr.eqns if e.primitive is lax.conv_general_dilated_p)
    (result,) = jaxpr.out_avals

    lhs_axes, rhs_axes, result_axes = params["dimension_numbers"]
    x = jnp.transpose(lhs, (lhs_axes[0], *lhs_axes[2:], lhs_axes[1]))
    w = jnp.transpose(rhs, (*rhs_axes[2:], rhs_axes[1], rhs_axes[0]))
    groups = params["feature_group_count"]
    if (batch_groups := params["batch_group_count"]) > 1:
        x, groups = _batch_groups_as_channels(x, batch_groups), batch_groups

    per_axis = ("window_strides", "padding", "rhs_dilation", "lhs_dilation")
    axes = tuple(map(Axis, x.shape[1:-1], w.shape[:-2], *(params[name] for name in per_axis)))
    y = convolve(x, w, Spec(axes, groups), policy, result.dtype)
    y = jnp.transpose(y, np.argsort((result_axes[0], *result_axes[2:], result_axes[1])).tolist())
    return shard_like(y, result.sharding)


def _batch_groups_as_channels(x: jax.Array, groups: int) -> jax.Array:
    batch, *spatial, channels = x.shape
    x = jnp.moveaxis(x.reshape(groups, batch // groups, *spatial, channels), 0, -2)
    return x.reshape(batch // groups, *spatial, groups * channels)
