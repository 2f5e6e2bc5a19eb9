"""A channel pass as a kernel of its own, for an array that no convolution's kernel can sum."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxplay._base.reasons import Reason
from jaxplay._cuda.arguments import Struct
from jaxplay._cuda.device import why_not_ampere
from jaxplay._cuda.extension import register_target
from jaxplay._cuda.kernel import Kernel
from jaxplay._cuda.plan import LaunchPlan
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.conv.backends.channel_pass import plan as planning
from jaxplay._ops.conv.backends.channel_pass import reference
from jaxplay._ops.conv.operands import Operands
from jaxplay._ops.conv.spec import ChannelPass

_TARGET = register_target("jaxplay_channel_pass")
_THREADS, _RESIDENT_BLOCKS = 256, 2


@dataclasses.dataclass(frozen=True)
class _Config:
    channel_pass: planning.PassConfig
    vector: int  # The channels that a thread takes.
    stores: bool


def why_not(own: ChannelPass, shape: tuple[int, ...], policy: Policy) -> list[Reason]:
    reasons = why_not_ampere(policy.device)
    if (pixels := planning.image_pixels(own, shape)) >= 2**30:
        reasons.append(Reason(f"a channel has {pixels:,} values; it takes fewer than 2^30."))
    if shape[-1] >= 2**20:
        reasons.append(Reason(f"there are {shape[-1]:,} channels; it takes fewer than 2^20."))
    return reasons


def run(
    own: ChannelPass, policy: Policy, value: jax.Array, x: Operands, dtype: np.dtype
) -> list[jax.Array]:
    """Returns the result and the sums, from the kernel if it can run."""
    if why_not(own, value.shape, policy):
        return reference.run(own, value, x, dtype)
    assert policy.device is not None
    plan = LaunchPlan(policy.device)
    # After a norm's sums comes one more pass, in which XLA can compute the result again. Unless
    # that takes a further array, it moves fewer bytes than storing it.
    is_computed_again = "scale" in x
    stores = "skip" in x or "norm_side" in x or (own.function is not None and not is_computed_again)
    result = plan.result(value.shape, dtype) if stores else None
    planned = planning.Pass(plan, own, x, value.shape, value.dtype, dtype)

    widest = max(each.dtype.itemsize for each in (value, *x.values()) if each.ndim > 2)
    vector = math.gcd(16 // max(widest, dtype.itemsize), value.shape[-1])
    vectors = value.shape[-1] // vector
    grid = planning.SummingGrid.filling(
        *(planned.images, planning.image_pixels(own, value.shape), vectors),
        lanes=planning.block_vectors(vectors, vector * value.dtype.itemsize, _THREADS),
        threads=_THREADS,
        resident=_RESIDENT_BLOCKS * policy.device.multiprocessors,
    )
    config = _Config(planned.config, vector, stores)
    shared_bytes = _THREADS * vector * planning.PARTIAL_BYTES
    header = "conv/channel_pass/standalone.cuh"
    kernel = Kernel(_TARGET, header, "StandalonePass", config, _THREADS, shared_bytes)
    arguments: Struct = {
        "value": plan.operand(value),
        "result": result,
        "pass": planned.arguments(grid.runs),
        "grid": grid.arguments(),
    }
    plan.launch(kernel, grid.blocks, arguments)
    planned.add_totals()
    if result is None:
        if is_computed_again:  # Or XLA would find the forward's steps here, and store them.
            x = x.replace(center=jax.lax.optimization_barrier(x["center"]))
        again = reference.result(own, value, x, dtype)
        if own.moments and is_computed_again:  # XLA must not skip the rounding that they saw.
            again = jax.lax.reduce_precision(again, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
        return [again, *plan.call(_TARGET, *planned.sums)]
    return plan.call(_TARGET, result, *planned.sums)
