"""The forward and the backward of `efficient`."""

import dataclasses
from collections.abc import Collection

import jax
import numpy as np

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.arguments import Struct, fast_divmod
from jaxplay._cuda.extension import register_target
from jaxplay._cuda.kernel import Kernel
from jaxplay._dispatch.settings import Policy
from jaxplay._ops.attention.backends.efficient import backward_tiles, cost, forward_tiles
from jaxplay._ops.attention.backends.efficient.padding import (
    padded,
    padded_low_bits,
    with_whole_chunks,
)
from jaxplay._ops.attention.launch import listed_keys, positions
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.derivatives.backward import BackwardPlan
from jaxplay._ops.attention.launch.derivatives.saved import Saved
from jaxplay._ops.attention.launch.options import Options
from jaxplay._ops.attention.launch.problem import problem
from jaxplay._ops.attention.launch.schedule import schedule
from jaxplay._ops.attention.launch.split_kv import SplitOutput
from jaxplay._ops.attention.offsets import row_sums
from jaxplay._ops.attention.operands import MAIN, TOKEN_SCALES, Operands
from jaxplay._ops.attention.spec import Spec

_FORWARD = register_target("jaxplay_efficient_attention_fwd")
_BACKWARD = register_target("jaxplay_efficient_attention_bwd")


@dataclasses.dataclass(frozen=True)
class ForwardConfig:
    options: Options
    tiles: forward_tiles.ForwardTiles
    exact: bool
    # The blocks on a multiprocessor that the compiler must leave registers for.
    resident_blocks: int
    whole_lines: bool  # Keys and values bring the rest of their cache lines into L2.
    listed: bool  # Each query has its own list of keys.
    # Whether 8-bit pages have a scale for each token.
    scales_keys: bool
    scales_values: bool


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    options: Options
    tiles: backward_tiles.BackwardTiles
    exact: bool
    resident_blocks: int
    one_key_tile: bool  # The query gradient then needs no sums.
    ordered: bool  # Key tiles add to the query gradient in a fixed order.
    adds_vectors: bool
    listed: bool  # If it is also `ordered`, the sums of the keys' gradients are exact.


@dataclasses.dataclass(frozen=True)
class _FinishConfig:
    Element: np.dtype
    adds_vectors: bool
    errors: row_sums.ErrorsConfig


def forward_kernel(
    symbol: str, call: Call, options: Options, tiles: forward_tiles.ForwardTiles, block: cost.Block
) -> Kernel:
    config = ForwardConfig(
        options,
        tiles,
        call.is_exact,
        block.resident(call.device),
        forward_tiles.streams_through_l1(call, tiles),
        call.x.is_sparse,
        *(name in call.x for name in TOKEN_SCALES),
    )
    header = "attention/efficient/forward.cuh"
    return Kernel(symbol, header, "EfficientForward", config, 32 * block.warps, block.shared_bytes)


def forward(x: Operands, spec: Spec, policy: Policy) -> list[jax.Array]:
    call = Call(padded(x), spec, policy)
    sizes, (_, tiles, block, packed, splits) = call.sizes, forward_tiles.choose(call)
    heads, queries = sizes.heads // packed, tiles.rows // packed
    slices = tiles.slices(sizes.value_size)
    tiles_per_head = ceil_div(sizes.queries, queries) * splits * slices
    head_bytes = ceil_div(call.kv.key.bytes + call.kv.value.bytes, sizes.batch * heads)
    options = Options.for_forward(call, packs_heads=packed > 1)
    results = SplitOutput(call, splits)
    call.plan.launch(
        forward_kernel(_FORWARD, call, options, tiles, block),
        sizes.batch * heads * tiles_per_head,
        {
            "query": positions.by_address(call.query),
            "kv": listed_keys.loader(call),
            "problem": problem(call, queries, tiles.keys, packed_heads=packed),
            "mode": {
                "schedule": schedule(
                    call,
                    heads,
                    tiles_per_head,
                    head_bytes,
                    side_by_side=call.streams_adjacent_heads,
                ),
                "split": results.struct,
                "log_sum_exps": results.log_sum_exps,
                "slices": fast_divmod(slices),
                "tile_queries": queries,
            },
        },
    )
    results.combine()
    arrays = call.plan.call(_FORWARD, *results.buffers)
    return [
        each[..., : x.sizes.value_size] if each.ndim == x.query.ndim else each for each in arrays
    ]


def backward(
    x: Operands, spec: Spec, policy: Policy, active: Collection[str], saved: Saved
) -> Operands:
    call = Call(padded(x), spec, policy, active)
    saved = saved._replace(
        output=with_whole_chunks(saved.output),
        output_gradient=with_whole_chunks(saved.output_gradient),
        low_bits=padded_low_bits(saved.low_bits, saved.output),
    )
    _, tiles, block, splits = backward_tiles.choose(call)
    one_tile = call.sizes.keys <= tiles.keys and not (row_sums.is_partial(active) or x.is_sparse)
    plan = BackwardPlan(
        call, saved, active, tiles.queries, tiles.keys, splits, sums_queries=not one_tile
    )
    if one_tile and not _every_query_sees_a_key(call):
        call.plan.zero(plan.query_gradient)
    query_gradient: Struct = {
        "result": positions.by_address(plan.query_gradient),
        "sums": plan.sums,
        "scale": plan.query_gradient_scale,
    }
    ordered = policy.deterministic and not one_tile
    adds_vectors = call.device.compute_capability >= (9, 0)
    resident = block.resident(call.device)
    key_gradient, value_gradient = plan.unsplit_gradients()
    call.plan.launch(
        Kernel(
            _BACKWARD,
            "attention/efficient/backward.cuh",
            "EfficientBackward",
            BackwardConfig(
                plan.options,
                tiles,
                call.is_exact,
                resident,
                one_tile,
                ordered,
                adds_vectors,
                x.is_sparse,
            ),
            32 * tiles.warps,
            block.shared_bytes,
        ),
        plan.all_key_tiles,
        {
            "query": positions.by_address(call.query),
            "output_gradient": positions.by_address(plan.output_gradient),
            "kv": listed_keys.loader(call, plan.key_gradient, plan.value_gradient),
            "key_gradient": positions.by_address(key_gradient),
            "value_gradient": positions.by_address(value_gradient),
            **plan.arguments(counts_tiles=ordered),
            "query_gradient": query_gradient,
            "progress": plan.progress(tiles.warps, ordered),
        },
    )
    if not one_tile:
        _finish(call, plan, query_gradient, adds_vectors)
    result = plan.call(_BACKWARD)
    return result.replace(**{name: result[name][..., : x[name].shape[-1]] for name in MAIN})


def _every_query_sees_a_key(call: Call) -> bool:
    """Whether every query is known to see a key. If not, the kernel may skip a tile of queries."""
    lowest, highest = call.spec.bounds
    is_static = "band" not in call.x and not call.has_tile_states
    return is_static and lowest is None and (highest is None or highest >= 0)


def _finish(call: Call, plan: BackwardPlan, query_gradient: Struct, adds_vectors: bool) -> None:
    sizes, (feature_blocks, query_blocks) = call.sizes, plan.sum_blocks
    blocks = sizes.batch * sizes.heads * feature_blocks * query_blocks
    errors = plan.row_sums.errors(plan.value_gradient)
    call.plan.launch(
        Kernel(
            "jaxplay_efficient_attention_bwd_finish",
            "attention/efficient/query_gradient.cuh",
            "EfficientBackwardFinish",
            _FinishConfig(plan.query_gradient.dtype, adds_vectors, plan.row_sums.config),
            threads=128,
            shared_bytes=0,
        ),
        ceil_div(blocks, 16),  # Eight threads for each.
        {
            "query_gradient": query_gradient,
            "errors": errors,
            "feature_blocks": fast_divmod(feature_blocks),
            "query_blocks": fast_divmod(query_blocks),
            "heads": fast_divmod(sizes.heads),
            "queries": sizes.queries,
            "blocks": blocks,
        },
    )
