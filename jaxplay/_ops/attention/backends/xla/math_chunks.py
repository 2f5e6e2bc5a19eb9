"""Plain or causal attention on XLA's matmuls, a chunk of queries at a time.

The estimates give it heads too wide for a fused kernel to reuse what it loads. Products are
in the inputs' type, and the softmax in float32. Only one chunk's scores exist at once, and a causal
chunk leaves out the keys that it cannot see.
"""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._ops.attention.backends.xla.math import within_tf32
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.offsets import key_sample
from jaxplay._ops.attention.operands import MAIN, Operands
from jaxplay._ops.attention.spec import Spec

MOST_SCORES = 2**27  # The most scores in a chunk. Each copy of them takes 512 MB.
_MOST_CHUNKS = 16  # The loop over chunks is unrolled.
_LEAST_ROWS = 512  # With fewer, adding up the chunks' gradients costs more than their scores.
_ALIGNMENT = 8  # XLA would pad the scores to this, which costs far more than padding the inputs.

_product = functools.partial(jnp.einsum, precision="default", preferred_element_type=np.float32)


def count_chunks(x: Operands, spec: Spec) -> int | None:
    """The number of chunks, or None if the call cannot run in chunks."""
    is_plain = spec.soft_cap is None and spec.bounds in ((None, None), (None, 0))
    if x.names != MAIN or not is_plain:
        return None
    sizes = x.sizes
    if sizes.group_rows == 1 and x.query.dtype == np.float32:
        return None  # Padding the row would turn XLA's reductions into slower matmuls.
    most = min(max(sizes.group_rows // _LEAST_ROWS, 1), sizes.queries, _MOST_CHUNKS)
    needed = ceil_div(sizes.batch * sizes.heads * sizes.queries * sizes.keys, MOST_SCORES)
    wanted = 1 if spec.bounds[1] is None else min(sizes.queries // (2 * _LEAST_ROWS), 4)
    return max(needed, wanted, 1) if needed <= most else None


def attend(x: Operands, spec: Spec) -> tuple[jax.Array, jax.Array]:
    query, key, value = _prepared(x, spec)
    outputs: list[jax.Array] = []
    log_sum_exps = []
    for rows, seen in _chunks(x, spec):
        if outputs:  # Keeps XLA from holding every chunk's scores at once.
            query, outputs[-1] = lax.optimization_barrier((query, outputs[-1]))
        logits = _logits(query[..., rows, :, :], key[..., :seen, :], rows.start, x, spec)
        weights = jax.nn.softmax(logits).astype(query.dtype)
        output = _product("...tgs,...sv->...tgv", weights, value[..., :seen, :])
        outputs.append(output.astype(query.dtype))
        log_sum_exps.append(jax.nn.logsumexp(logits, -1, keepdims=True))
    return _joined(outputs, x), _joined(log_sum_exps, x)[..., 0]


def gradients(x: Operands, spec: Spec, saved: Saved) -> Operands:
    query, key, value = _prepared(x, spec)
    dtype, output_gradient = query.dtype, _grouped(saved.output_gradient, x)
    of_residual = jnp.broadcast_to(saved.residual_gradient, saved.log_sum_exp.shape)
    of_residual = _grouped(of_residual[..., None], x)
    # bfloat16 has the range of float32, so dP and a scaled dS can be rounded to it, as in unfused
    # code. That saves a fifth of the traffic in scores. float16 could overflow or underflow.
    stored = np.dtype(np.float32) if dtype == np.float16 else dtype
    early, late = (spec.scale, 1.0) if stored == dtype else (1.0, spec.scale)
    summed = stored if count_chunks(x, spec) == 1 else np.float32
    product = functools.partial(_product, preferred_element_type=stored)
    part = functools.partial(_product, preferred_element_type=summed)
    of_queries: list[jax.Array] = []
    centre, centred, gain = _about_a_typical_key(key, x, spec)
    of_keys, of_values = (jnp.zeros_like(each, summed) for each in (key, value))
    for rows, seen in _chunks(x, spec):
        if of_queries:
            chained = query, output_gradient, of_keys, of_values, of_queries[-1]
            query, output_gradient, of_keys, of_values, of_queries[-1] = lax.optimization_barrier(
                chained
            )
        q, k, do = query[..., rows, :, :], key[..., :seen, :], output_gradient[..., rows, :, :]
        weights = jax.nn.softmax(_logits(q, k, rows.start, x, spec))
        of_weights = product("...tgv,...sv->...tgs", do, value[..., :seen, :]).astype(np.float32)
        # A hidden weight's gradient may have overflowed.
        of_weights = jnp.where(weights == 0, 0, of_weights)
        delta = (weights * of_weights).sum(-1, keepdims=True) - of_residual[..., rows, :, :]
        of_scores = (weights * (of_weights - delta) * early).astype(dtype)
        of_query = product("...tgs,...sh->...tgh", of_scores, centred[..., :seen, :]) * late * gain
        if saved.log_sum_exp_gradient is not None:  # Only then does a row of dS not sum to zero.
            of_query += spec.scale * of_residual[..., rows, :, :] * centre[..., None, :]
        of_queries.append(of_query.astype(dtype))
        of_keys += _padded(part("...tgs,...tgh->...sh", of_scores, q), key.shape[-2])
        of_values += _padded(part("...tgs,...tgv->...sv", weights.astype(dtype), do), key.shape[-2])
    of_keys, of_values = (
        jnp.swapaxes(each[..., : x.sizes.keys, :].astype(dtype), -2, -3)
        for each in (of_keys * late, of_values)
    )
    return Operands(query=_joined(of_queries, x), key=of_keys, value=of_values)


def _about_a_typical_key(
    key: jax.Array, x: Operands, spec: Spec
) -> tuple[jax.Array, jax.Array, float]:
    """Splits prepared keys as `centre + gain * centred`, and returns those three.

    An offset in the keys would multiply the errors of rounding dS to 16 bits. Measuring those
    errors, as the kernels do, would take XLA two more passes over the scores.
    """
    seen = x.key if spec.bounds[1] is None else x.key[..., : x.sizes.queries, :, :]
    centre = key_sample.typical(key_sample.of(seen, None))[..., None, :].astype(key.dtype)
    if key.dtype == np.float32:
        return jnp.zeros_like(centre), key, 1.0
    gain = 2.0 if key.dtype == np.float16 else 1.0  # The difference must not overflow.
    wide = centre.astype(np.float32)
    return wide, ((key - wide) / gain).astype(key.dtype), gain


def _chunks(x: Operands, spec: Spec) -> Iterator[tuple[slice, int]]:
    """Yields each chunk's queries, and the number of keys that they see."""
    queries, keys = (round_up(n, _ALIGNMENT) for n in (x.sizes.queries, x.sizes.keys))
    step = round_up(ceil_div(queries, count_chunks(x, spec) or 1), _ALIGNMENT)
    for first in range(0, queries, step):
        yield slice(first, first + step), keys if spec.bounds[1] is None else first + step


def _logits(query: jax.Array, key: jax.Array, first: int, x: Operands, spec: Spec) -> jax.Array:
    scaled = _product("...tgh,...sh->...tgs", query, key) * spec.scale
    # Without this XLA could fuse the product into the softmax's subtraction, where a huge logit
    # would not cancel itself.
    logits = jnp.minimum(scaled, jnp.finfo(np.float32).max)
    if spec.bounds[1] is None and key.shape[-2] == x.sizes.keys:
        return logits
    row, column = (lax.broadcasted_iota(np.int32, logits.shape, logits.ndim - i) for i in (3, 1))
    last = (
        x.sizes.keys - 1 if spec.bounds[1] is None else jnp.minimum(first + row, x.sizes.keys - 1)
    )
    return jnp.where(column <= last, logits, -jnp.inf)


def _prepared(x: Operands, spec: Spec) -> tuple[jax.Array, ...]:
    """The query as (..., K, T, group, H), and the others as (..., K, S, H)."""
    keys = round_up(x.sizes.keys, _ALIGNMENT)
    key, value = (_padded(jnp.swapaxes(each, -2, -3), keys) for each in (x.key, x.value))
    if spec.bounds[1] is not None and key.dtype == np.float32:
        key, value = within_tf32(key), within_tf32(value)
    return _grouped(x.query, x), key, value


def _grouped(array: jax.Array, x: Operands) -> jax.Array:
    """Regroups heads by K/V head.

    A group stays side by side, so one K/V head needs no transpose.
    """
    sizes = x.sizes
    split = array.reshape(*array.shape[:-2], sizes.key_heads, sizes.group, array.shape[-1])
    queries = round_up(sizes.queries, _ALIGNMENT // math.gcd(_ALIGNMENT, sizes.group))
    return _padded(jnp.swapaxes(split, -4, -3), queries, axis=-3)


def _joined(chunks: list[jax.Array], x: Operands) -> jax.Array:
    """Undoes `_grouped`."""
    whole = jnp.swapaxes(jnp.concatenate(chunks, -3)[..., : x.sizes.queries, :, :], -4, -3)
    return whole.reshape(*x.query.shape[:-1], -1)


def _padded(array: jax.Array, length: int, axis: int = -2) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - array.shape[axis])
    return array if length == array.shape[axis] else jnp.pad(array, widths)
