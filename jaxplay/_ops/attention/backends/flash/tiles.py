"""Picks the tiles of the `flash` kernels: the first candidate that fits in shared memory.

Measured on an H100 or H200, the forward is no faster on tiles of 160 or 176 keys. The backward is
no faster on 80 queries, nor with the query gradient's sums stored tile by tile.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Self

import jax.numpy as jnp

from jaxplay._base.integers import round_up
from jaxplay._ops.attention.eight_bits import rules as eight_bit_rules
from jaxplay._ops.attention.launch import bias, occupancy
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.derivatives.backward import STATISTICS
from jaxplay._ops.attention.launch.options import Options
from jaxplay._ops.attention.launch.positions import PANEL

MESSAGE_BYTES = 1024  # Shared memory for barriers, and for what the producer tells the consumers.
_BACKWARD_MESSAGE_BYTES = 512  # With more, heads of 128 would lose their third stage.
# From this many keys on, fewer steps gain more than a wider tile's padding costs.
_LONG_CACHE = 2048
_SHORT_TILE_STEPS = 2  # A tile this short ends before the next queries can arrive.
_MOST_MEAN_STEPS = 5  # Under a causal mask the first tiles are short. Past this, they are too few.
# The mean steps of 128 keys in a tile that make the pause between tiles negligible.
_STEPS_THAT_HIDE_A_DRAIN = 12
_THIRD_WARPGROUP_GAIN = 1.15  # On small heads, it hides that much more of the softmax.


@dataclasses.dataclass(frozen=True)
class HeadSizes:
    """Head sizes, rounded up to wgmma's K. TMA fills the rest with zeros."""

    head_size: int
    value_size: int  # The width of one slice of the values.
    slices: int  # Values too wide for the registers are cut at a panel, and blocks share them out.

    @classmethod
    def of(cls, call: Call) -> Self:
        head, value = (round_up(n, 16) for n in (call.sizes.head_size, call.sizes.value_size))
        return cls(head, value, 1) if value <= 256 else cls(head, round_up(value // 2, PANEL), 2)

    @property
    def widest(self) -> int:
        return max(self.head_size, self.value_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardTiles:
    warpgroups: int  # The consumer warpgroups.
    keys: int
    stages: int  # The stages of the key and value pipelines.
    query_stages: int
    staged_bias: bool = False  # TMA loads the bias with the keys.
    narrow_stages: int = 0  # The stages of the ring buffer for 8-bit keys and values.

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardTiles:
    queries: int
    keys: int  # With 64, the two warpgroups share the keys and split the features.
    stages: int  # The stages of the query pipeline.


def row_bytes(size: int, multiple: int = PANEL) -> int:
    return 2 * round_up(size, multiple)


def _light_mods(call: Call, *options: str) -> set[str]:
    return set(options) if call.mods.code.is_light else set()


# The forward


def prefill_tiles(call: Call) -> ForwardTiles:
    return _first_that_fits(call, _prefill_candidates(call))


def decode_tiles(call: Call) -> ForwardTiles:
    size = HeadSizes.of(call).widest
    candidates = [
        ForwardTiles(warpgroups=1, keys=64, stages=4, query_stages=2),
        ForwardTiles(warpgroups=1, keys=64, stages=3, query_stages=1),
        ForwardTiles(warpgroups=1, keys=64, stages=2, query_stages=1),
    ]
    if size <= 64:
        candidates.insert(0, ForwardTiles(warpgroups=1, keys=128, stages=3, query_stages=2))
    elif size <= 128 and call.sizes.keys >= _LONG_CACHE and not call.x.is_for_inference:
        candidates.insert(0, ForwardTiles(warpgroups=1, keys=128, stages=2, query_stages=2))
    return _first_that_fits(call, candidates)


def paged_tiles(call: Call) -> ForwardTiles:
    """The tiles for a paged call that may hold a prefill. Their widths divide the usual pages."""
    widths = (128, 64, 32) if HeadSizes.of(call).widest <= 128 else (64, 32)
    candidates = (
        ForwardTiles(warpgroups=2, keys=keys, stages=2, query_stages=stages)
        for keys in widths
        for stages in (2, 1)
    )
    return _first_that_fits(call, candidates)


def quantised_tiles(call: Call) -> ForwardTiles:
    """The tiles for 8-bit products. Only narrow values leave the registers for three warpgroups."""
    keys, sizes = eight_bit_rules.tile_keys(call.x, call.spec), call.sizes
    head = row_bytes(sizes.head_size // 2)
    of_stage = keys * (head + 4) + sizes.value_size * row_bytes(keys // 2)
    warpgroups = 3 if sizes.value_size <= 128 else 2
    of_queries = 64 * warpgroups * max(head, row_bytes(sizes.value_size))
    room = call.device.shared_bytes - MESSAGE_BYTES
    room -= 4 * warpgroups * bias.buffer_bytes(call.bias, keys, transposed=False)
    return next(
        ForwardTiles(warpgroups=warpgroups, keys=keys, stages=stages, query_stages=query_stages)
        for query_stages, stages in ((2, 4), (2, 3), (2, 2), (1, 3), (1, 2))
        if query_stages * of_queries + stages * of_stage <= room
    )


def _prefill_candidates(call: Call) -> Iterator[ForwardTiles]:
    size, costly = HeadSizes.of(call).widest, Options.of(call).costly
    # A mask keeps to tiles of 128, which fit the blocks of sparse masks.
    if size <= 64 and not costly - _light_mods(call, "has_score_mod"):
        yield _for_small_heads(call)
    elif size <= 64:
        # A bias leaves each warp much to wait for, which more warps hide.
        if costly == {"has_bias"} and _can_stage_bias(call):
            yield ForwardTiles(warpgroups=4, keys=64, stages=3, query_stages=2, staged_bias=True)
        elif costly == {"has_bias"}:
            yield ForwardTiles(warpgroups=4, keys=64, stages=4, query_stages=3)
        yield ForwardTiles(warpgroups=2, keys=128, stages=3, query_stages=4)
        yield ForwardTiles(warpgroups=2, keys=128, stages=3, query_stages=2)
    elif size <= 128:
        if "has_dropout" not in costly:  # It would spill.
            if _has_many_short_tiles(call):
                width = 80 if call.sizes.keys <= 80 and not costly else 128
                yield ForwardTiles(warpgroups=2, keys=width, stages=2, query_stages=3)
            yield ForwardTiles(warpgroups=2, keys=128, stages=2, query_stages=2)
        yield ForwardTiles(warpgroups=2, keys=96, stages=2, query_stages=2)
        yield ForwardTiles(warpgroups=2, keys=64, stages=2, query_stages=2)
    elif size <= 192:
        if call.sizes.keys <= 128 and _has_many_short_tiles(call) and not costly:
            yield ForwardTiles(warpgroups=2, keys=48, stages=2, query_stages=3)
        yield ForwardTiles(warpgroups=2, keys=96, stages=2, query_stages=2)
        if _would_often_drain(call):
            yield ForwardTiles(warpgroups=2, keys=64, stages=2, query_stages=2)
        yield ForwardTiles(warpgroups=2, keys=96 if costly else 112, stages=2, query_stages=1)
        yield ForwardTiles(warpgroups=2, keys=64, stages=2, query_stages=1)
    else:
        yield ForwardTiles(warpgroups=2, keys=64, stages=2, query_stages=1)
        if size > 256 and not Options.of(call).reads_words:
            yield ForwardTiles(warpgroups=2, keys=48, stages=2, query_stages=1)
        yield ForwardTiles(warpgroups=2, keys=32, stages=2, query_stages=1)
        yield ForwardTiles(warpgroups=1, keys=32, stages=2, query_stages=1)


def _steps_of_every_head(call: Call) -> occupancy.Loads:
    """The steps of all the call's tiles, if those had 128 queries and 128 keys."""
    return occupancy.steps(call, 128, 128).repeated(call.sizes.batch * call.sizes.heads)


def _has_many_short_tiles(call: Call) -> bool:
    """Whether tiles are so short that they need a third stage of queries.

    An output leaves from the stage of its queries, one step into the next tile. If that tile ends
    so soon, the one after it waits for memory, unless it has a third stage to load into.
    """
    steps = _steps_of_every_head(call)
    is_short = steps.least <= _SHORT_TILE_STEPS and steps.mean <= _MOST_MEAN_STEPS
    return is_short and steps.tiles > 2 * call.device.multiprocessors


def _would_often_drain(call: Call) -> bool:
    """Whether tiles are so short that a second stage of queries gains more than wider steps.

    With one stage, a block rests between its tiles. Heads from 136 to 192 have room for only one of
    the two.
    """
    steps = _steps_of_every_head(call)
    return steps.mean < _STEPS_THAT_HIDE_A_DRAIN and steps.tiles > call.device.multiprocessors


def _for_small_heads(call: Call) -> ForwardTiles:
    """The tiles for heads up to 64. A short sequence gets a tile that it fills, and more stages."""
    keys = call.sizes.keys
    if 128 < keys <= 208:  # The widest tile whose scores fit in registers, in one step.
        return ForwardTiles(warpgroups=2, keys=208, stages=3, query_stages=4)
    width = 80 if keys <= 80 else 96 if 256 < keys <= 288 else 128

    def rows_visited(warpgroups: int) -> float:
        """The rows that all steps cover. A taller tile has more padding and more hidden scores."""
        steps = occupancy.steps(call, 64 * warpgroups, width)
        return 64 * warpgroups * steps.tiles * steps.mean

    warpgroups = 3 if rows_visited(3) <= _THIRD_WARPGROUP_GAIN * rows_visited(2) else 2
    return ForwardTiles(warpgroups=warpgroups, keys=width, stages=3, query_stages=4)


def _can_stage_bias(call: Call) -> bool:
    """Whether TMA can load the bias. It cannot repeat a row or a column that is broadcast."""
    whole = call.x["bias"].shape[-2:] == (call.sizes.queries, call.sizes.keys)
    return whole and call.x["bias"].dtype in (jnp.float16, jnp.bfloat16)


def _first_that_fits(call: Call, candidates: Iterable[ForwardTiles]) -> ForwardTiles:
    room = call.device.shared_bytes - MESSAGE_BYTES
    if call.x.has_8bit_cache:
        candidates = _with_narrow_ring(candidates)
    return next(tiles for tiles in candidates if _forward_bytes(call, tiles) <= room)


def _with_narrow_ring(candidates: Iterable[ForwardTiles]) -> Iterator[ForwardTiles]:
    """Adapts the candidates to an 8-bit cache, which passes through a ring buffer to be widened.

    The ring hides the wait for memory, so two stages suffice after it. Three or four warpgroups
    would leave too few registers for the warps that widen.
    """
    for tiles in (*candidates, ForwardTiles(warpgroups=1, keys=32, stages=2, query_stages=1)):
        plain = dataclasses.replace(
            tiles, warpgroups=min(tiles.warpgroups, 2), stages=2, staged_bias=False
        )
        yield from (dataclasses.replace(plain, narrow_stages=count) for count in (8, 4, 2))


def _forward_bytes(call: Call, tiles: ForwardTiles) -> int:
    """The size of `ForwardStorage`."""
    head, value = row_bytes(call.sizes.head_size), row_bytes(HeadSizes.of(call).value_size)
    of_bias = 4 * tiles.warpgroups * bias.buffer_bytes(call.bias, tiles.keys, transposed=False)
    if tiles.staged_bias:
        of_bias = tiles.stages * tiles.rows * row_bytes(tiles.keys)
    return (
        tiles.query_stages * tiles.rows * max(head, value)
        + tiles.stages * tiles.keys * (head + value)
        + of_bias
        + tiles.narrow_stages * tiles.keys * row_bytes(HeadSizes.of(call).widest // 2)
        + 2048 * bool(tiles.narrow_stages)  # The ring's messages, and its alignment.
    )


# The backward


def backward_tiles(call: Call) -> BackwardTiles:
    room = call.device.shared_bytes - _BACKWARD_MESSAGE_BYTES
    candidates = _backward_candidates(call)
    return next(tiles for tiles in candidates if _backward_bytes(call, tiles) <= room)


def _backward_candidates(call: Call) -> Iterator[BackwardTiles]:
    sizes, costly, queries = HeadSizes.of(call), Options.of(call).costly, call.sizes.queries
    if sizes.widest <= 64 and not costly - _light_mods(call, "has_score_mod", "has_mask_mod"):
        if round_up(queries, 96) <= 0.75 * round_up(queries, 128):  # A quarter less padding.
            yield BackwardTiles(queries=96, keys=128, stages=3)
        yield BackwardTiles(queries=128, keys=128, stages=2)
    elif sizes.widest <= 128:
        yield BackwardTiles(queries=64, keys=128, stages=3)
        yield BackwardTiles(queries=64, keys=128, stages=2)
    elif not costly and 128 < sizes.head_size <= 192 and sizes.head_size + sizes.value_size <= 320:
        # Twice the keys halve the additions to the query gradient, which bound the tiles of 64
        # keys. Fewer queries make room for their sums.
        yield BackwardTiles(queries=48, keys=128, stages=2)
    yield BackwardTiles(queries=64, keys=64, stages=2)
    yield BackwardTiles(queries=64, keys=64, stages=1)


def _backward_bytes(call: Call, tiles: BackwardTiles) -> int:
    """The size of `BackwardStorage`."""
    wide, sizes = tiles.keys == 64, call.sizes
    row = sum(row_bytes(n, 128 if wide else PANEL) for n in (sizes.head_size, sizes.value_size))
    own_queries = tiles.queries // 2 if wide else tiles.queries
    piece_queries = tiles.queries // 2 if sizes.head_size <= PANEL else tiles.queries
    return (
        tiles.keys * row
        + tiles.stages * tiles.queries * (row + 4 * STATISTICS)
        + 2 * tiles.queries * 2 * tiles.keys
        + 8 * (2048 if wide else 64 * piece_queries)
        + 8 * bias.buffer_bytes(call.bias, own_queries, transposed=True)
    )
