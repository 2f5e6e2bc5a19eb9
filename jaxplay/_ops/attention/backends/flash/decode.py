"""The forward of `flash` for few queries: heads share a tile, and keys are split over blocks."""

import jax

from jaxplay._base.integers import ceil_div, divisors
from jaxplay._ops.attention.backends.flash.forward import TARGET, Mode, launch_mainloop
from jaxplay._ops.attention.backends.flash.tiles import ForwardTiles, decode_tiles
from jaxplay._ops.attention.launch import occupancy
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.split_kv import SplitOutput

# Costs, in steps of the mainloop.
_TILE_COST = 0.5  # A tile's prologue and epilogue.
_COMBINE_COST = 2  # Launching the combine kernel.
_SPLIT_COST = 1 / 32  # Reading one more split there.

# Writing a row of a split and reading it back takes as long as this many keys.
_PARTIAL_ROW_KEYS = 6
# This share of the GPU's blocks is enough to draw all of the memory's bandwidth.
_SATURATING_SHARE = 0.875


def is_decoding(call: occupancy.Sized) -> bool:
    """Whether queries are too few to fill a tile, or their tiles too few to fill the GPU."""
    sizes = call.sizes
    tiles = sizes.batch * sizes.heads * ceil_div(sizes.queries, 128)
    # A block here does half the work in the same time, so the keys must be worth splitting.
    starved = 3 * tiles <= call.device.multiprocessors and occupancy.steps(call, 128, 128).most >= 8
    return sizes.queries <= 64 or starved


def decode(call: Call) -> list[jax.Array]:
    sizes, tiles = call.sizes, decode_tiles(call)
    packed = max(divisors(sizes.group, tiles.rows))
    queries = min(tiles.rows // packed, sizes.queries)
    row_tiles = sizes.batch * sizes.heads // packed * ceil_div(sizes.queries, queries)
    splits = _key_splits(call, tiles, row_tiles, rows=queries * packed)
    results = SplitOutput(call, splits)
    mode = Mode(
        "jaxplay_flash_attention_decode",
        "attention/flash/decode.cuh",
        "FlashDecode",
        {"split": results.struct, "tile_queries": queries},
        queries,
        packed,
        splits,
    )
    launch_mainloop(call, tiles, mode, results.log_sum_exps)
    results.combine()
    return call.plan.call(TARGET, *results.buffers)


def _key_splits(call: Call, tiles: ForwardTiles, row_tiles: int, rows: int) -> int:
    """The number of splits for each tile with which the busiest block finishes soonest."""
    sizes, blocks = call.sizes, call.device.multiprocessors
    steps = ceil_div(sizes.keys, tiles.keys)
    # Tiles that read the same keys share them in the L2 cache.
    saturating = _SATURATING_SHARE * blocks * row_tiles / (sizes.batch * sizes.key_heads)
    value_share = 2 * sizes.value_size / (sizes.head_size + sizes.value_size)
    partial = _PARTIAL_ROW_KEYS * rows * value_share / tiles.keys

    def cost(splits: int) -> float:
        full_waves, rest = divmod(row_tiles * splits, blocks)
        waves = full_waves * max(1, blocks / saturating) + max(rest > 0, rest / saturating)
        if splits == 1:
            return waves * (steps + _TILE_COST)
        combining = _COMBINE_COST + splits * _SPLIT_COST
        return waves * (ceil_div(steps, splits) + _TILE_COST + partial) + combining

    return min(range(1, min(steps, blocks) + 1), key=cost)
