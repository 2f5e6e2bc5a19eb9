"""The gradients of the bias, the scale and the sinks, from what a backward kernel leaves."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._attention.call import FLOAT32, Call, Struct
from jaxplay._attention.reference import sink_logits
from jaxplay._attention.spec import AXES, Operands, Policy, Spec
from jaxplay._runtime.arguments import Buffer
from jaxplay._runtime.integers import round_up


class Saved(NamedTuple):
    """The forward's results, then their cotangents."""

    output: Any
    log_sum_exp: Any
    remainder: Any  # What rounding took from the log-sum-exp.
    output_gradient: Any
    log_sum_exp_gradient: Any = None


Backward = Callable[[Operands, Spec, Policy, Sequence[str], Saved], Operands]


def gradients(
    backward: Backward, x: Operands, spec: Spec, policy: Policy, active: Sequence[str], saved: Saved
) -> Operands:
    """Those of the `active` operands.

    `backward` gives the query's, key's and value's. If asked, it gives the bias's in float32, not
    yet summed over everything that shares it, and leaves a scale of zero out of the query's.
    """
    asked = set(active)
    bias_gradient = None
    if "bias" in active and x.bias.shape[-1] == 1:
        # A bias that all keys share moves nothing but the log-sum-exp, against the sink.
        asked.remove("bias")
        per_query = _sink_weights(x, saved) * delta(saved) + _residual_gradient(saved)
        bias_gradient = jnp.swapaxes(jnp.where(_sees_keys(saved), per_query, 0), -1, -2)[..., None]
    elif "bias" in active and policy.deterministic and _sharing_axes(x):
        asked.remove("bias")
        bias_gradient = _one_sharer_at_a_time(backward, x, spec, policy, saved)

    result = backward(x, spec, policy, tuple(asked), saved)
    if "bias" in active:
        summed = _sum_to(result.bias if bias_gradient is None else bias_gradient, x.bias)
        result = result._replace(bias=summed)
    if "sinks" in active:
        terms = jnp.where(_sees_keys(saved), -_sink_weights(x, saved) * delta(saved), 0)
        per_head = jnp.where(x.sinks == np.inf, 0, terms.sum(-2))
        result = result._replace(sinks=_sum_to(per_head, x.sinks))
    if "scale" in active:
        query, scaled = x.query.astype(np.float32), result.query.astype(np.float32)
        total = jnp.where(scaled == 0, 0, query * scaled).sum((-1, -2, -3))  # Padding may be NaN.
        result = result._replace(
            scale=_sum_to(total / _nonzero(x.scale), x.scale),
            query=jnp.where(x.scale[..., None, None, None] == 0, 0, result.query),
        )
    return result


def query_gradient_scale(call: Call, active: Sequence[str]) -> Struct:
    scale = call.x.scale
    return call.per_batch(_nonzero(scale) if "scale" in active else scale, call.spec.scale)


def _nonzero(scale: jax.Array) -> jax.Array:
    return jnp.where(scale == 0, 1, scale)


def _sees_keys(saved: Saved) -> jax.Array:
    return saved.log_sum_exp != -np.inf


def _residual_gradient(saved: Saved) -> Any:
    return 0.0 if saved.log_sum_exp_gradient is None else saved.log_sum_exp_gradient


def delta(saved: Saved) -> jax.Array:
    """(..., T, N): what the softmax's derivative subtracts from each weight's gradient."""
    products = saved.output.astype(np.float32) * saved.output_gradient.astype(np.float32)
    return jnp.where(_sees_keys(saved), products.sum(-1) - _residual_gradient(saved), 0)


def _sink_weights(x: Operands, saved: Saved) -> Any:
    if x.sinks is None:
        return 0.0
    excess = sink_logits(x.sinks, FLOAT32)[..., None, :] - saved.log_sum_exp
    return jnp.exp(excess - saved.remainder)


def _sum_to(terms: jax.Array, operand: jax.Array) -> jax.Array:
    shared = [axis for axis, size in enumerate(operand.shape) if size == 1]
    return terms.sum(shared, keepdims=True).astype(operand.dtype)


# The bias, whose sums add_bias_gradient in ffi/kernels/attention/bias.cuh lays out.


def bias_sums(call: Call, queries_per_tile: int, keys_per_tile: int) -> Buffer:
    *planes, queries, _ = call.x.bias.shape
    if queries == 1:
        planes, blocks = [*call.batch_shape, call.heads], 2
    else:
        blocks = round_up(queries, queries_per_tile) // 8
    shape = (*planes, round_up(call.keys, keys_per_tile) // 16, 128 * blocks)
    sums = call.plan.result(shape, np.float32)
    call.plan.zero(sums)
    return sums


def from_bias_sums(sums: jax.Array, bias: jax.Array) -> jax.Array:
    *planes, key_blocks, _ = sums.shape
    queries, keys = bias.shape[-2:]
    # A key is 16 k + 8 h + g, and a query 8 q + 2 t + e.
    blocks = sums.reshape(*planes, key_blocks, -1, 8, 4, 2, 2)
    matrix = jnp.einsum("...kqgthe->...qtekhg", blocks).reshape(*planes, -1, 16 * key_blocks)
    return matrix[..., :keys] if queries == 1 else matrix[..., :queries, :keys]


def _sharing_axes(x: Operands) -> list[int]:
    """The batch and head axes along which blocks would add to the same sums."""
    if x.bias.shape[-2] == 1:
        return []
    sizes = (*x.query.shape[:-3], x.query.shape[-2])
    return [axis for axis, size in enumerate(sizes) if x.bias.shape[axis] < size]


def _one_sharer_at_a_time(
    backward: Backward, x: Operands, spec: Spec, policy: Policy, saved: Saved
) -> jax.Array:
    """The bias's gradient, summed in a fixed order."""
    axes, head = _sharing_axes(x), x.query.ndim - 3
    sizes = [x.query.shape[axis + (axis == head)] for axis in axes]
    count = int(np.prod(sizes))
    policy = dataclasses.replace(policy, deterministic=False)

    def part(indices: Sequence[jax.Array], name: str, array: Any) -> Any:
        for axis, index, size in zip(axes, indices, sizes):
            if array is None or (axis == head and "heads" not in AXES[name]):
                continue
            own = axis + (AXES[name].index("heads") if axis == head else 0)
            array = lax.dynamic_slice_in_dim(array, index // (size // array.shape[own]), 1, own)
        return array

    def add(number: jax.Array, total: jax.Array) -> jax.Array:
        indices = jnp.unravel_index(number, sizes)
        own = Operands(*(part(indices, *each) for each in x._asdict().items()))
        own_saved = Saved(*(part(indices, *each) for each in saved._asdict().items()))
        return total + backward(own, spec, policy, ("bias",), own_saved).bias

    return lax.fori_loop(0, count, add, jnp.zeros_like(x.bias, np.float32))
