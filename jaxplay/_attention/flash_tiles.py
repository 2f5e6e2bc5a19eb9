"""Picks the tiles of the `flash` kernels: the first on a list that fits in shared memory."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxplay._attention.call import Call
from jaxplay._runtime.integers import ceil_div, round_up

PANEL = 64
STATISTICS = 3  # The float32 values that the backward keeps for each query.
_MESSAGE_BYTES = 512  # Barriers, and what the loader tells the other warps.


@dataclasses.dataclass(frozen=True)
class ForwardTiles:
    warpgroups: int  # 64 queries each.
    keys: int
    stages: int
    query_stages: int
    staged_bias: bool = False  # TMA loads it with the keys.


@dataclasses.dataclass(frozen=True)
class BackwardTiles:
    queries: int
    keys: int  # With 64, the two warpgroups share the keys and split the features.
    stages: int


def _row_bytes(size: int, multiple: int = PANEL) -> int:
    return 2 * round_up(size, multiple)


def _forward_bytes(call: Call, tiles: ForwardTiles) -> int:
    head, value = _row_bytes(call.head_size), _row_bytes(call.value_size)
    bias = 4 * tiles.warpgroups * call.bias_buffer_bytes(tiles.keys, transposed=False)
    if tiles.staged_bias:
        bias = tiles.stages * 64 * tiles.warpgroups * _row_bytes(tiles.keys)
    return (
        tiles.query_stages * 64 * tiles.warpgroups * max(head, value)
        + tiles.stages * tiles.keys * (head + value)
        + bias
    )


def _backward_bytes(call: Call, tiles: BackwardTiles) -> int:
    wide = tiles.keys == 64
    row = sum(_row_bytes(n, 128 if wide else PANEL) for n in (call.head_size, call.value_size))
    own_queries = tiles.queries // 2 if wide else tiles.queries
    piece_queries = tiles.queries // 2 if call.head_size <= PANEL else tiles.queries
    return (
        tiles.keys * row
        + tiles.stages * tiles.queries * (row + 4 * STATISTICS)
        + 2 * tiles.queries * 2 * tiles.keys
        + 8 * (2048 if wide else 64 * piece_queries)
        + 8 * call.bias_buffer_bytes(own_queries, transposed=True)
    )


def _can_stage_bias(call: Call) -> bool:
    """TMA cannot repeat a row or a column that is shared."""
    bias = call.x.bias
    if bias is None or bias.dtype not in (jnp.float16, jnp.bfloat16):
        return False
    return bias.shape[-2:] == (call.queries, call.keys)


def _for_small_heads(call: Call) -> tuple[int, int, int, int]:
    """Short sequences get a tile that they fill. Theirs end soon, so more queries load ahead."""
    if 128 < call.keys <= 208:
        return 2, 208, 3, 4
    fills_three = round_up(call.queries, 192) <= 1.15 * round_up(call.queries, 128)
    keys = 80 if call.keys <= 80 else 96 if 256 < call.keys <= 288 else 128
    return 3 if fills_three else 2, keys, 3, 4


def _forward_candidates(call: Call, decoding: bool) -> list[tuple[Any, ...]]:
    size = max(call.head_size, call.value_size)
    if decoding:
        first = [(1, 128, 3 if size <= 64 else 2, 2)] * (size <= 128)
        return [*first, (1, 64, 4, 2), (1, 64, 3, 1), (1, 64, 2, 1)]
    if size <= 64:
        if call.is_plain:
            return [_for_small_heads(call)]
        # A bias leaves each warp much to wait for, which more warps hide.
        only_bias = call.x.seeds is None and call.spec.soft_cap is None and not call.has_arrays
        many_warps = (4, 64, 3, 2, True) if _can_stage_bias(call) else (4, 64, 4, 3)
        return [many_warps] * only_bias + [(2, 128, 3, 4), (2, 128, 3, 2)]
    if size <= 128:
        first = [(2, 128, 2, 2)] if call.x.seeds is None else []
        return [*first, (2, 96, 2, 2), (2, 64, 2, 2)]
    if size <= 192:
        return [(2, 96, 2, 2), (2, 112 if call.is_plain else 96, 2, 1), (2, 64, 2, 1)]
    return [(2, 64, 2, 1), (2, 32, 2, 1)]


def forward_tiles(call: Call, decoding: bool) -> ForwardTiles:
    room = call.device.shared_bytes - _MESSAGE_BYTES
    candidates = (ForwardTiles(*each) for each in _forward_candidates(call, decoding))
    return next(tiles for tiles in candidates if _forward_bytes(call, tiles) <= room)


def _backward_candidates(call: Call) -> list[tuple[int, int, int]]:
    size = max(call.head_size, call.value_size)
    wide = [(64, 64, 2), (64, 64, 1)]
    if size <= 64:
        if not call.is_plain:
            return [(64, 128, 3)]
        wastes_less = round_up(call.queries, 96) <= 0.75 * round_up(call.queries, 128)
        return [(96, 128, 3) if wastes_less else (128, 128, 2)]
    if size <= 128:
        return [(64, 128, 3), (64, 128, 2), *wide]
    # Twice the keys halve the additions to the query gradient, which bound the wide tiles. Fewer
    # queries make room for their sums.
    head, value = (round_up(each, 16) for each in (call.head_size, call.value_size))
    fits = call.is_plain and 128 < head <= 192 and head + value <= 320
    return [(48, 128, 2)] * fits + wide


def backward_tiles(call: Call) -> BackwardTiles:
    room = call.device.shared_bytes - _MESSAGE_BYTES
    candidates = (BackwardTiles(*each) for each in _backward_candidates(call))
    return next(tiles for tiles in candidates if _backward_bytes(call, tiles) <= room)


def packed_heads(call: Call) -> int:
    """How many heads of a group share a tile in decoding."""
    return max(n for n in range(1, min(call.group, 64) + 1) if call.group % n == 0)


def is_decoding(call: Call) -> bool:
    """Whether queries are too few to fill a tile, or their tiles too few to fill the GPU."""
    tiles = call.batch * call.heads * ceil_div(call.queries, 128)
    starved = 2 * tiles <= call.device.multiprocessors and call.keys >= 8 * max(call.queries, 256)
    return call.queries <= 64 or starved


def key_splits(call: Call, tiles: int, steps: int) -> int:
    """Into how many splits decoding splits the keys of each of its `tiles`."""
    blocks = call.device.multiprocessors

    def cost(splits: int) -> float:
        combining = 2 * (splits > 1) + splits / 32
        return ceil_div(tiles * splits, blocks) * (ceil_div(steps, splits) + 0.5) + combining

    return min(range(1, min(steps, blocks) + 1), key=cost)
