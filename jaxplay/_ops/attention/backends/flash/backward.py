"""The backward of `flash`: one kernel prepares row statistics, one does the work, one rounds dQ."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.arguments import fast_divmod
from jaxplay._cuda.extension import register_target
from jaxplay._cuda.kernel import Kernel
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends.flash.tiles import BackwardTiles, HeadSizes, backward_tiles
from jaxplay._ops.attention.launch import occupancy, positions
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.derivatives import backward_splits
from jaxplay._ops.attention.launch.derivatives.backward import BackwardPlan, BlockOrder
from jaxplay._ops.attention.launch.derivatives.backward_splits import Splits
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.launch.options import Options
from jaxplay._ops.attention.launch.positions import PANEL
from jaxplay._ops.attention.launch.schedule import persistent_blocks, section_bytes
from jaxplay._ops.attention.offsets.row_sums import ErrorsConfig
from jaxplay._ops.attention.operands import Operands
from jaxplay._ops.attention.spec import Spec

TARGET = register_target("jaxplay_attention_bwd")
_CONSUMER_WARPS = 8
# That of a transposed wgmma fragment.
_ORDER = BlockOrder((8, 4, 2, 2), queries=(1, 3), features=(2, 0))

# Costs, in the time that the mainloop spends on one query.
_TILE_COST = 128  # A tile's prologue and epilogue.
_SHARE_COST = 384  # The same when dK and dV leave in float32, and are read again.
_SUM_COST = 96  # Launching the kernel that adds the shares.
_WIDE_MISS_COST = 1.35  # A query of a wide head that misses the L2 cache. Others do not notice.


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    options: Options
    sizes: HeadSizes
    tiles: BackwardTiles
    ragged: bool
    ordered: bool  # Key tiles add to the query gradient in a fixed order.
    split: bool  # Several blocks share a tile of keys.


@dataclasses.dataclass(frozen=True)
class _FinishConfig:
    Element: np.dtype
    head_size: int
    queries: int
    errors: ErrorsConfig


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Collection[str], saved: Saved
) -> Operands:
    call = Call(x, spec, policy, active)
    tiles = backward_tiles(call)
    splits = choose_splits(call, tiles)
    plan = BackwardPlan(call, saved, active, tiles.queries, tiles.keys, splits, order=_ORDER)
    _differentiate(call, plan, tiles, splits)
    if not plan.is_partial:
        _finish(call, plan, tiles.queries)
    return plan.call(TARGET)


def choose_splits(call: Call, tiles: BackwardTiles) -> Splits:
    """The splits of a key tile's work with which the busiest block finishes soonest."""
    steps = occupancy.steps(call, tiles.keys, tiles.queries, transposed=True)
    blocks = call.device.multiprocessors

    def cost(splits: Splits) -> float:
        each, once = (_SHARE_COST, _SUM_COST) if splits.shares > 1 else (_TILE_COST, 0)
        # Under a mask, tiles drift apart and all of a share's queries must stay in the L2 cache.
        spills = call.is_masked and splits.streamed_bytes(call) > section_bytes(call)
        step = tiles.queries * (_WIDE_MISS_COST if spills and tiles.keys == 64 else 1)
        return splits.loads(call, steps).times(step, each).on_busiest_of(blocks) + once

    return min(backward_splits.candidates(call, steps, blocks), key=cost)


def _differentiate(call: Call, plan: BackwardPlan, tiles: BackwardTiles, splits: Splits) -> None:
    ragged, ordered = call.spec.has_lengths, call.policy.deterministic
    key_gradient, value_gradient = plan.unsplit_gradients()
    call.plan.launch(
        Kernel(
            "jaxplay_flash_attention_bwd",
            "attention/flash/backward.cuh",
            "FlashBackward",
            BackwardConfig(
                plan.options, HeadSizes.of(call), tiles, ragged, ordered, splits.shares > 1
            ),
            threads=128 + 32 * _CONSUMER_WARPS,
            shared_bytes=call.device.shared_bytes,
        ),
        persistent_blocks(call, plan.all_key_tiles),
        {
            "query": positions.by_tma(call.query, tiles.queries, ragged),
            "kv": call.kv.by_tma(tiles.keys, ragged_keys=ragged, ragged_values=ragged),
            "output_gradient": positions.by_tma(plan.output_gradient, tiles.queries, ragged),
            "key_gradient": positions.tensor_map(key_gradient, rows=16),  # A warp's.
            "value_gradient": positions.tensor_map(value_gradient, rows=16),
            **plan.arguments(counts_tiles=call.is_masked or ordered),
            "sums": plan.sums,
            "progress": plan.progress(_CONSUMER_WARPS, ordered),
        },
    )


def _finish(call: Call, plan: BackwardPlan, queries: int) -> None:
    sizes = call.sizes
    panels, errors = ceil_div(sizes.head_size, PANEL), plan.row_sums.errors(plan.value_gradient)
    call.plan.launch(
        Kernel(
            "jaxplay_flash_attention_bwd_finish",
            "attention/flash/backward_finish.cuh",
            "FlashBackwardFinish",
            _FinishConfig(call.query.dtype, panels * PANEL, queries, plan.row_sums.config),
            threads=128 * max(panels, 2),
            shared_bytes=2 * queries * panels * PANEL + 1024,  # With the errors, and alignment.
        ),
        sizes.batch * sizes.heads * plan.query_tiles,
        {
            "query_gradient": positions.tensor_map(plan.query_gradient, queries),
            "sums": plan.sums,
            "errors": errors,
            "scale": plan.query_gradient_scale,
            "tiles": fast_divmod(plan.query_tiles),
            "heads": fast_divmod(sizes.heads),
        },
    )
