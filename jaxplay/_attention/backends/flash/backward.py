"""The backward of `flash`: one kernel prepares row statistics, one does the work, one rounds dQ."""

import dataclasses
from collections.abc import Collection

import numpy as np

from jaxplay._attention.backends.flash.schedule import persistent_blocks, schedule
from jaxplay._attention.backends.flash.tiles import (
    STATISTICS,
    BackwardTiles,
    HeadSizes,
    backward_tiles,
)
from jaxplay._attention.lowering import bias_gradient, positions, side_gradients
from jaxplay._attention.lowering.call import Call
from jaxplay._attention.lowering.options import Options
from jaxplay._attention.lowering.positions import PANEL
from jaxplay._attention.lowering.problem import problem
from jaxplay._attention.lowering.saved import Saved
from jaxplay._attention.operands import MAIN, Operands
from jaxplay._attention.spec import Policy, Spec
from jaxplay._runtime.arguments import Buffer, Struct, fast_divmod
from jaxplay._runtime.extension import register_target
from jaxplay._runtime.integers import ceil_div
from jaxplay._runtime.kernel import Kernel

TARGET = register_target("jaxplay_attention_bwd")
_CONSUMER_WARPS = 8


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    options: Options
    sizes: HeadSizes
    tiles: BackwardTiles
    ragged: bool
    ordered: bool  # Key tiles add to the query gradient in a fixed order.


@dataclasses.dataclass(frozen=True)
class _QueryTileConfig:
    Element: np.dtype
    sizes: HeadSizes
    queries: int


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Collection[str], saved: Saved
) -> Operands:
    call = Call(x, spec, policy)
    launches = _Launches(call, saved)
    launches.prepare()
    wanted, bias_sums = launches.gradients, None
    if "bias" in active:
        bias_sums = bias_gradient.zeroed_sums(call, launches.tiles.queries, launches.tiles.keys)
        wanted = [*wanted, bias_sums]
    launches.differentiate(bias_sums)
    launches.finish(side_gradients.query_gradient_scale(call, active))
    results = call.plan.call(TARGET, *wanted)
    of_bias = None if bias_sums is None else bias_gradient.from_sums(results[-1], x["bias"])
    return Operands.named(MAIN, results).replace(bias=of_bias)


class _Launches:
    """The three kernels, and the buffers that they share."""

    def __init__(self, call: Call, saved: Saved) -> None:
        self.call, self.saved, sizes = call, saved, call.sizes
        self.tiles = backward_tiles(call)
        self.cotangent = call.positions(saved.output_gradient)
        self.gradients = [
            call.result_like(each) for each in (call.query, call.kv.key, call.kv.value)
        ]

        height = self.tiles.queries
        self.tiles_per_head = ceil_div(sizes.queries, height)
        self.query_tiles = sizes.batch * sizes.heads * self.tiles_per_head
        self.panels = ceil_div(sizes.head_size, PANEL)
        self.statistics = call.plan.result((self.query_tiles, STATISTICS * height), np.float32)
        self.sums = call.plan.result((self.query_tiles, height, self.panels * PANEL), np.float32)
        self.counter = call.plan.result((1,), np.int32)
        self.tile_config = _QueryTileConfig(call.query.dtype, HeadSizes.of(call), height)
        self.tile_order: Struct = {
            "tiles": fast_divmod(self.tiles_per_head),
            "heads": fast_divmod(sizes.heads),
        }

    def prepare(self) -> None:
        call, saved, sizes = self.call, self.saved, self.call.sizes
        of_residual = saved.log_sum_exp_gradient
        call.plan.launch(
            Kernel(
                "jaxplay_flash_attention_bwd_prepare",
                "attention/flash/backward_prepare.cuh",
                "FlashBackwardPrepare",
                self.tile_config,
                threads=128,
                shared_bytes=0,
            ),
            self.query_tiles,
            {
                "output": call.positions(saved.output),
                "output_gradient": self.cotangent,
                "batch_stride": np.int64(sizes.queries * sizes.heads * sizes.value_size),
                "head_stride": np.int64(self.cotangent.stride(-2)),
                "query_stride": np.int64(self.cotangent.stride(-3)),
                "log_sum_exp": call.per_query(saved.log_sum_exp),
                "remainder": call.per_query(saved.remainder),
                "log_sum_exp_gradient": None
                if of_residual is None
                else call.per_query(of_residual),
                "statistics": self.statistics,
                "query_gradient": self.sums,
                "taken": self.counter,
                **self.tile_order,
                "queries": sizes.queries,
                "value_size": sizes.value_size,
            },
        )

    def differentiate(self, bias_sums: Buffer | None) -> None:
        call, tiles, sizes = self.call, self.tiles, self.call.sizes
        ragged, ordered = call.spec.has_lengths, call.policy.deterministic
        key_heads, key_tiles = sizes.batch * sizes.key_heads, ceil_div(sizes.keys, tiles.keys)
        steps = None
        if ordered:
            steps = call.plan.result((key_heads, key_tiles, _CONSUMER_WARPS), np.int32)
            call.plan.zero(steps)
        counter = self.counter if call.is_masked or ordered else None
        head_bytes = (self.sums.bytes + call.query.bytes + self.cotangent.bytes) // key_heads

        options = Options.for_backward(call, bias_gradient=bias_sums is not None)
        call.plan.launch(
            Kernel(
                "jaxplay_flash_attention_bwd",
                "attention/flash/backward.cuh",
                "FlashBackward",
                BackwardConfig(options, HeadSizes.of(call), tiles, ragged, ordered),
                threads=128 + 32 * _CONSUMER_WARPS,
                shared_bytes=call.device.shared_bytes,
            ),
            persistent_blocks(call, key_heads * key_tiles),
            {
                "query": positions.by_tma(call.query, tiles.queries, ragged),
                "kv": call.kv.by_tma(tiles.keys, ragged_keys=ragged, ragged_values=ragged),
                "output_gradient": positions.by_tma(self.cotangent, tiles.queries, ragged),
                "key_gradient": positions.tensor_map(self.gradients[1], rows=16),  # A warp's.
                "value_gradient": positions.tensor_map(self.gradients[2], rows=16),
                "problem": problem(
                    call, tiles.keys, tiles.queries, transposed=True, bias_gradient=bias_sums
                ),
                "schedule": schedule(call, sizes.key_heads, key_tiles, head_bytes, counter),
                "statistics": self.statistics,
                "query_gradient": self.sums,
                "progress": {
                    "steps": steps,
                    "query_tiles": fast_divmod(self.tiles_per_head),
                    "group": fast_divmod(sizes.group),
                    "key_heads": sizes.key_heads,
                    "key_tiles": key_tiles,
                },
            },
        )

    def finish(self, scale: Struct) -> None:
        height = self.tiles.queries
        self.call.plan.launch(
            Kernel(
                "jaxplay_flash_attention_bwd_finish",
                "attention/flash/backward_finish.cuh",
                "FlashBackwardFinish",
                self.tile_config,
                threads=128 * max(self.panels, 2),
                shared_bytes=2 * height * self.panels * PANEL,
            ),
            self.query_tiles,
            {
                "query_gradient": positions.tensor_map(self.gradients[0], height),
                "sums": self.sums,
                "scale": scale,
                **self.tile_order,
            },
        )
