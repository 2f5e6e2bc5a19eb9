"""Picks the tiles of `efficient`'s backward: of those that fit, the fastest by `cost.py`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._dispatch.cost import LAUNCH
from jaxplay._ops.attention.backends.efficient import cost
from jaxplay._ops.attention.launch import bias, occupancy
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.derivatives import backward_splits
from jaxplay._ops.attention.launch.derivatives.backward import STATISTICS
from jaxplay._ops.attention.launch.derivatives.backward_splits import Splits
from jaxplay._ops.attention.launch.options import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackwardTiles:
    head_size: int
    value_size: int
    key_warps: int
    feature_warps: int
    row_blocks: int  # The 16-key blocks that each warp has.
    queries: int
    stages: int
    overlaid: bool  # K and Q take turns with V and dO in shared memory.
    # The shape of the piece of the query gradient that a warp computes.
    piece_blocks: int  # Its height, in blocks of 16 queries.
    piece_width: int

    @property
    def keys(self) -> int:
        return 16 * self.row_blocks * self.key_warps

    @property
    def warps(self) -> int:
        return self.key_warps * self.feature_warps


class Backward(NamedTuple):
    cycles: float
    tiles: BackwardTiles
    block: cost.Block
    splits: Splits


def choose(call: Call) -> Backward:
    return min(candidates(call), key=lambda each: each.cycles)


def candidates(call: Call) -> Iterator[Backward]:
    sizes, device = call.sizes, call.device
    bandwidth = cost.MEMORY_BYTES_PER_CYCLE * device.multiprocessors
    # The sums of the query gradient are cleared, loaded for the additions, and read at the end.
    summing = LAUNCH + 16 * call.query.bytes / call.query.dtype.itemsize / bandwidth
    steps_of = functools.cache(functools.partial(occupancy.steps, call, transposed=True))
    for tiles, block in _fitting(call, overlaid=False) or _fitting(call, overlaid=True):
        steps = steps_of(tiles.keys, tiles.queries)
        # A share's gradients leave in float32, and are read again.
        partial = 8 * min(tiles.keys, sizes.keys) * (sizes.head_size + sizes.value_size)
        of_share = dataclasses.replace(block, memory_traffic=block.memory_traffic + partial)
        workers = block.resident(device) * device.multiprocessors
        for splits in backward_splits.candidates(call, steps, workers):
            own, once = (of_share, LAUNCH) if splits.shares > 1 else (block, 0)
            cycles = own.cycles(device, splits.loads(call, steps)) + once
            yield Backward(cycles + summing * (steps.tiles > 1), tiles, block, splits)


def _fitting(call: Call, overlaid: bool) -> list[tuple[BackwardTiles, cost.Block]]:
    both = ((tiles, _block(call, tiles)) for tiles in _tiles(call, overlaid))
    return [(tiles, block) for tiles, block in both if block.fits(call.device)]


def _tiles(call: Call, overlaid: bool) -> Iterator[BackwardTiles]:
    """Yields the candidate tiles.

    Odd numbers of warps serve only to cover a short sequence at once.
    """
    sizes = call.sizes
    # (warps along the keys, warps along the features, row blocks)
    grids = [(1, 1, 1), (2, 1, 1), (4, 1, 1), (8, 1, 1), (4, 1, 2), (8, 1, 2)]
    grids += [(warps, 1, 1) for warps in (3, 5, 6) if warps == ceil_div(sizes.keys, 16)]
    if sizes.head_size + sizes.value_size > 128:
        grids += [(1, 2, 1), (2, 2, 1), (4, 2, 1), (4, 2, 2), (1, 4, 1), (2, 4, 1), (2, 4, 2)]
    for (down, across, blocks), queries, stages in itertools.product(grids, (16, 32, 64), (1, 2)):
        if overlaid and (across == 1 or stages == 2):
            continue
        head, value = (round_up(n, 16 * across) for n in (sizes.head_size, sizes.value_size))
        piece_blocks, piece_width = _piece(queries, head, down * across)
        yield BackwardTiles(
            head_size=head,
            value_size=value,
            key_warps=down,
            feature_warps=across,
            row_blocks=blocks,
            queries=queries,
            stages=stages,
            overlaid=overlaid,
            piece_blocks=piece_blocks,
            piece_width=piece_width,
        )


def _piece(queries: int, head: int, warps: int) -> tuple[int, int]:
    """The shape of a warp's piece of the query gradient that balances the warps best."""

    def work(piece: tuple[int, int]) -> int:
        rows, columns = piece[0], piece[1] // 16
        turns = ceil_div(queries // 16 // rows * (head // 16 // columns), warps)
        return turns * (rows * columns + rows + columns)

    pieces = itertools.product((1, 2) if queries > 16 else (1,), range(16, 65, 16))
    return min(
        ((n, width) for n, width in pieces if head % width == 0 and n * width <= 64), key=work
    )


def _block(call: Call, tiles: BackwardTiles) -> cost.Block:
    sizes, width, exact = call.sizes, call.query.dtype.itemsize, call.is_exact
    costly, rounds = len(Options.of(call).costly), width == 4 and not exact
    keys, queries, across = tiles.keys, tiles.queries, tiles.feature_warps
    head, value = tiles.head_size * width, tiles.value_size * width  # The bytes of one row of each.
    row, score_bytes = head + value, keys * queries * width
    score_warps = min(across, queries // 16)
    own_queries = queries // score_warps

    piece_rows, piece_columns = 16 * tiles.piece_blocks, tiles.piece_width
    pieces = round_up(queries // piece_rows * (tiles.head_size // piece_columns), tiles.warps)
    # Warps that sit out a product count as if they worked.
    products = (
        keys
        * ((own_queries * across + queries) * row + pieces * piece_rows * piece_columns * width)
        / 4096
    )
    reads = (
        (keys * score_warps + 2 * tiles.key_warps * queries) * row
        + score_bytes * (2 + 2 * across if across > 1 else 1)
        + pieces * (piece_rows + piece_columns) * keys * width
    )
    scores = keys // 16 * across * own_queries / 2
    added = queries * tiles.head_size * (width if keys >= sizes.keys else 4)
    sums = (tiles.head_size + tiles.value_size) // across // 2
    passing = max(tiles.row_blocks * own_queries, piece_rows * piece_columns // 32)
    operand_row = max(head, value) + 16 if tiles.overlaid else row + 32
    return cost.Block(
        warps=tiles.warps,
        registers=tiles.row_blocks * (sums + 8 * costly) + passing + 60 + 48 * exact,
        shared_bytes=(keys + tiles.stages * queries) * operand_row
        + min(across, 2) * keys * (queries * width + 16)
        + tiles.stages * queries * 4 * STATISTICS
        + keys // 16 * score_warps * bias.buffer_bytes(call.bias, own_queries, transposed=True)
        + 80,  # Room for the ticket, and for members that a variant lacks.
        products=products * (3 if exact else 1),
        instructions=scores * (6 + 3 * costly + 4 * rounds)
        # With one stage, a warp waits for its loads.
        + tiles.warps * (100 if tiles.stages == 2 else 125)
        + cost.copy_instructions(queries * row, rounds)
        + added / 256
        + 12 * products * exact,
        shared_traffic=reads + (1 + 2 * rounds) * queries * row,
        cache_traffic=(queries * row + added) * min(1, sizes.queries / queries),
        memory_traffic=2 * min(keys, sizes.keys) * row,
    )
