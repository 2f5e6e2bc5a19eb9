"""The `cudnn` back end, through `jax.nn.dot_product_attention`."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._base.checks import why_not_concrete
from jaxplay._base.operands import Names, of_some
from jaxplay._base.reasons import Reason
from jaxplay._cuda import device
from jaxplay._dispatch.backend import Candidate, Estimate
from jaxplay._dispatch.features import TRAINING, Pass, Support
from jaxplay._dispatch.primitive import Arrays
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends import estimates
from jaxplay._ops.attention.backends.xla import backend
from jaxplay._ops.attention.backends.xla.math import zero_past
from jaxplay._ops.attention.inputs import Inputs, Request
from jaxplay._ops.attention.offsets.centring import sampled_offset
from jaxplay._ops.attention.operands import MAIN, Operands
from jaxplay._ops.attention.spec import Spec

# `shared_dropout` does nothing without dropout itself.
_FEATURES = frozenset(["band", "bounds", "has_lengths", "heads_first", "shared_dropout"])
_MAX_GRID = 65535


class Cudnn:
    has_kernels = False
    support = Support(
        dict.fromkeys(TRAINING, _FEATURES),
        because={
            "bias": "cuDNN gives no zeros where -inf hides every key",
            "mask": "cuDNN gives no zeros where it hides every key",
        },
    )

    def why_not(self, request: Request, policy: Policy, passes: Sequence[Pass]) -> list[Reason]:
        x, spec, gpu, causes = request.x, request.spec, device.present_device(), []
        if gpu is None or policy.device != gpu:
            causes.append("JAX can trace it only for a CUDA device that is present.")
        elif gpu.compute_capability < (8, 0):
            causes.append("it needs compute capability 8.0 or later.")
        if x.query.dtype not in (jnp.float16, jnp.bfloat16):
            causes.append(f"query is {x.query.dtype}; cudnn needs float16 or bfloat16.")
        if spec.scale <= 0:
            causes.append("it does not take a scale of zero or less.")
        lowest, highest = spec.bounds
        if highest not in (None, 0) or (lowest is not None and highest is None):
            causes.append("it does not take a window that reaches later keys.")
        symbolic = why_not_concrete(*x.main)
        causes += [] if symbolic else _against_shapes(spec, x, gpu)
        reasons = [*map(Reason, causes), *symbolic]
        return reasons or list(_refusal(x.query.dtype, x.sizes.head_size, gpu))

    def candidates(self, request: Request, policy: Policy, ranks: bool) -> list[Candidate]:
        return [
            Candidate("cudnn", estimates.of_cudnn(request, policy) if ranks else Estimate(0), _run)
        ]


def _against_shapes(spec: Spec, x: Operands, gpu: device.Device | None) -> list[str]:
    sizes = x.sizes
    queries, keys, size = sizes.queries, sizes.keys, sizes.head_size
    limit = 256 if gpu is not None and gpu.compute_capability == (9, 0) else 128
    reasons = []
    if size % 8 or size > limit:
        reasons.append(f"the head size is {size}; cudnn needs a multiple of 8 up to {limit}.")
    if sizes.value_size != size:
        reasons.append("the value's head size differs from the query's.")
    if queries % 2 or keys % 2:
        reasons.append("a length is odd, for which JAX refuses the gradient.")
    if spec.bounds[0] is not None and (spec.has_lengths or queries > keys):
        reasons.append("the window can leave a query no key, where cuDNN gives no zeros.")
    if x.query.size == 0 or x.key.size == 0:
        reasons.append("an array is empty.")
    if max(sizes.batch, sizes.heads) > _MAX_GRID or max(x.query.size, x.key.size) >= 2**31:
        reasons.append("batch or heads exceed 65,535, or an array has 2^31 elements.")
    return reasons


@functools.cache
def _refusal(dtype: np.dtype, head_size: int, gpu: device.Device | None) -> list[Reason]:
    """JAX's own reason for refusing such a call on this GPU, such as a cuDNN that is too old."""
    x = jax.ShapeDtypeStruct((1, 2, 1, head_size), dtype)
    try:
        jax.eval_shape(lambda x: jax.nn.dot_product_attention(x, x, x, implementation="cudnn"), x)
    except RuntimeError as error:
        return [Reason(f"JAX refuses it: {error}")]
    return []


def _run(inputs: Inputs, spec: Spec, policy: Policy, active: Names | None) -> Arrays:
    """Runs the forward or the backward. JAX gives no float32 log-sum-exp, so that is NaN."""

    def attend(x: Operands, *_: object) -> tuple[jax.Array, jax.Array]:
        output = _attend(x, spec, centres=policy.is_differentiated)
        return output, jnp.full(x.query.shape[:-1], np.nan, np.float32)

    def before_backward(x: Operands, *_: object) -> tuple[jax.Array, jax.Array]:
        # Under `vjp` it keeps its statistics, so XLA can merge the backward's repeat with it.
        output, log_sum_exp = jax.vjp(of_some(attend, x, MAIN), *x.main)[0]
        return output, log_sum_exp

    precedes_backward = policy.is_differentiated and active is None
    return backend.run(
        inputs, spec, policy, active, before_backward if precedes_backward else attend
    )


def _attend(x: Operands, spec: Spec, centres: bool) -> jax.Array:
    """Calls cuDNN.

    If it `centres` keys and values, their offsets cannot spoil the query gradient.
    """
    batch = x.query.shape[:-3]
    query, key, value = (array.reshape(-1, *array.shape[-3:]) for array in x.main)
    lowest, highest = spec.bounds
    windowed = lowest is not None and -lowest < query.shape[1]

    def run(
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        queries: jax.Array | None = None,
        keys: jax.Array | None = None,
    ) -> jax.Array:
        if centres:
            reach = query.shape[1] if highest == 0 else None
            key -= sampled_offset(key[:, :reach])
            value -= (offset := sampled_offset(value[:, :reach]))
        output = jax.nn.dot_product_attention(
            query,
            key,
            value,
            scale=spec.scale,
            # A window needs this too. Without it JAX lets the window reach later keys.
            is_causal=highest == 0,
            local_window_size=(-lowest, 0) if lowest is not None and windowed else None,
            implementation="cudnn",
            query_seq_lengths=queries,
            key_value_seq_lengths=keys,
        )
        return output + jnp.repeat(offset, x.sizes.group, -2) if centres else output

    if not spec.has_lengths:
        return run(query, key, value).reshape(x.query.shape)

    # cuDNN reads padding and leaves padded results unwritten, so both are cleared around it.
    queries, keys = (jnp.broadcast_to(x["band"][..., i], batch).reshape(-1) for i in (0, 1))
    queries = jnp.where(keys == 0, 0, queries)
    output = run(
        zero_past(query, queries),
        zero_past(key, keys),
        zero_past(value, keys),
        jnp.maximum(queries, np.int32(1)),
        jnp.maximum(keys, np.int32(1)),
    )
    return zero_past(output, queries).reshape(x.query.shape)
