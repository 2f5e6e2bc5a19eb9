"""`flash`'s forward and backward for sparse attention on latents, whose values are their keys."""

import dataclasses
from collections.abc import Collection

import jax

from jaxplay._base.integers import ceil_div, divisors, round_up
from jaxplay._base.reasons import Reason
from jaxplay._cuda.arguments import fast_divmod
from jaxplay._cuda.kernel import Kernel
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends.flash.backward import TARGET as BACKWARD_TARGET
from jaxplay._ops.attention.backends.flash.forward import TARGET as FORWARD_TARGET
from jaxplay._ops.attention.launch import listed_keys, positions
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.derivatives.backward import BackwardPlan
from jaxplay._ops.attention.launch.derivatives.backward_splits import Splits
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.launch.options import Options
from jaxplay._ops.attention.launch.positions import PANEL
from jaxplay._ops.attention.launch.problem import problem
from jaxplay._ops.attention.launch.split_kv import SplitOutput
from jaxplay._ops.attention.operands import Operands
from jaxplay._ops.attention.spec import Spec

TILE = 64  # `kSparseTile` of ffi/kernels/attention/flash/sparse/latents.cuh.
WIDEST_KEYS, WIDEST_VALUES = 576, 512  # They fill shared memory.
_PANEL_BYTES = 2 * TILE * PANEL


@dataclasses.dataclass(frozen=True)
class _Config:
    options: Options
    head_size: int
    value_size: int
    ordered: bool  # The sums of the latents' gradients are exact.


def why_not(spec: Spec) -> list[Reason]:
    cause = "it takes lists only of latents, whose values are their first features."
    return [] if spec.values_are_keys else [Reason(cause, 'Use implementation="efficient".')]


def forward(call: Call) -> list[jax.Array]:
    sizes, packed = call.sizes, max(divisors(call.sizes.group, TILE))
    tiles, blocks = sizes.batch * sizes.heads // packed, call.device.multiprocessors
    # A split stores as many bytes as a step or two read, so it takes at least two.
    splits = max(min(blocks // tiles, ceil_div(sizes.keys, TILE) // 2), 1)
    results, options = SplitOutput(call, splits), Options.for_forward(call, packs_heads=True)
    head = ceil_div(sizes.head_size, PANEL)
    panels = head + 2 * max(head, 2 * ceil_div(sizes.value_size, 2 * PANEL)) + 1
    call.plan.launch(
        _kernel("fwd", "forward", call, options, panels),
        tiles * splits,
        {
            "query": positions.by_address(call.query),
            "kv": listed_keys.loader(call),
            "problem": problem(call, 1, TILE, packed_heads=packed),
            "split": results.struct,
            "log_sum_exps": results.log_sum_exps,
            "head_tiles": fast_divmod(sizes.heads // packed),
        },
    )
    results.combine()
    return call.plan.call(FORWARD_TARGET, *results.buffers)


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Collection[str], saved: Saved
) -> Operands:
    asked = {*active, "query", "row_sums"}  # The kernel always stores these two.
    call = Call(x, spec, policy, asked)
    plan = BackwardPlan(
        call, saved, asked, TILE, TILE, Splits(), sums_queries=False, joins_values=True
    )
    sizes = call.sizes
    panels = 2 * ceil_div(sizes.head_size, PANEL) + ceil_div(sizes.value_size, PANEL) + 2
    call.plan.launch(
        _kernel("bwd", "backward", call, plan.options, panels),
        sizes.batch * sizes.heads * plan.query_tiles,
        {
            "query": positions.by_address(call.query),
            "output_gradient": positions.by_address(plan.output_gradient),
            "kv": listed_keys.loader(call, plan.key_gradient),
            "query_gradient": positions.by_address(plan.query_gradient),
            "query_gradient_scale": plan.query_gradient_scale,
            "problem": problem(call, TILE, TILE, row_sums=plan.row_sums.struct),
            "statistics": plan.statistics,
            "query_tiles": fast_divmod(plan.query_tiles),
            "heads": fast_divmod(sizes.heads),
        },
    )
    result = plan.call(BACKWARD_TARGET)
    return (
        result
        if "row_sums" in active
        else result.replace(row_sums=None, query=result.query.astype(x.query.dtype))
    )


def _kernel(suffix: str, name: str, call: Call, options: Options, panels: int) -> Kernel:
    """A kernel whose shared memory holds so many panels, and a few values for each row."""
    head, value = (round_up(n, 16) for n in (call.sizes.head_size, call.sizes.value_size))
    return Kernel(
        f"jaxplay_flash_sparse_attention_{suffix}",
        f"attention/flash/sparse/{name}.cuh",
        f"Sparse{name.title()}",
        _Config(options, head, value, ordered=call.policy.deterministic),
        threads=256,
        shared_bytes=panels * _PANEL_BYTES + 1024,
    )
