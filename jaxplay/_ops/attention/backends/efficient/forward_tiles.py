"""Picks the tiles of `efficient`'s forward: of those that fit, the fastest by `cost.py`."""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

from jaxplay._base.integers import ceil_div, divisors, even_share, round_up
from jaxplay._dispatch.cost import LAUNCH
from jaxplay._ops.attention.backends.efficient import cost
from jaxplay._ops.attention.launch import bias, occupancy
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.options import Options

WIDEST_SLICE = 256  # Wider values are cut into slices, and each slice has a block of its own.
_MOST_PARTIAL_BYTES = 48 << 20  # The most scratch memory for the outputs of split-KV.
_CACHE_LENGTHS = (512, 4096, 32768)  # A short, a middling and a long cache.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardTiles:
    head_size: int
    value_size: int  # The width of one slice of the values.
    warps: int
    row_blocks: int  # The 16-row blocks that each warp has.
    keys: int
    latent: bool = False
    value_warps: int = 1  # Warps that share the same rows, each with a slice of latent values.

    @property
    def rows(self) -> int:
        return 16 * self.row_blocks * self.warps

    def slices(self, value_size: int) -> int:
        """The blocks that share a tile of rows, each with some of the values' features."""
        return ceil_div(value_size, self.value_size * self.value_warps)

    def as_latent(self, value_size: int) -> Self:
        """The same tiles for values that are the keys' first features, all in one block."""
        warps = ceil_div(value_size, self.value_size)
        head = max(self.head_size, self.value_size * warps)
        return dataclasses.replace(self, head_size=head, latent=True, value_warps=warps)


class Forward(NamedTuple):
    cycles: float
    tiles: ForwardTiles
    block: cost.Block
    packed_heads: int
    splits: int


def choose(call: Call) -> Forward:
    """The fastest forward. As a cache grows, other tiles cost a compile, so they must gain 10%."""
    usual = _best_over_cache_lengths(call) if call.streams_adjacent_heads else None
    return min(candidates(call), key=lambda each: each.cycles * (0.9 if each.tiles == usual else 1))


def _best_over_cache_lengths(call: Call) -> ForwardTiles:
    costs: dict[ForwardTiles, float] = collections.defaultdict(lambda: 1)
    for keys in _CACHE_LENGTHS:
        resized = copy.copy(call)
        resized.sizes = dataclasses.replace(call.sizes, keys=keys)
        for tiles, splits in itertools.groupby(candidates(resized), key=lambda each: each.tiles):
            costs[tiles] *= min(each.cycles for each in splits)
    return min(costs, key=costs.__getitem__)


def candidates(call: Call) -> Iterator[Forward]:
    sizes, device = call.sizes, call.device
    row_bytes = 4 * sizes.batch * sizes.heads * sizes.queries * (sizes.value_size + 2)
    for tiles in _tiles(call):
        block = block_of(call, tiles)
        if not block.fits(device) or not block.resident(device):
            continue
        packed = _packed_heads(call, tiles.rows)
        copies = sizes.batch * sizes.heads // packed * tiles.slices(sizes.value_size)
        steps = occupancy.steps(call, tiles.rows // packed, tiles.keys).repeated(copies)
        yield Forward(block.cycles(device, steps), tiles, block, packed, 1)

        workers = block.resident(device) * device.multiprocessors
        most = min(int(steps.most), _MOST_PARTIAL_BYTES // row_bytes)
        for splits in sorted({min(waves * workers // steps.tiles, most) for waves in (1, 2, 4)}):
            if splits > 1:
                bandwidth = cost.MEMORY_BYTES_PER_CYCLE * device.multiprocessors
                combining = LAUNCH + 2 * splits * row_bytes / bandwidth + 16 * splits
                cycles = block.cycles(device, steps.split(splits)) + combining
                yield Forward(cycles, tiles, block, packed, splits)


def _tiles(call: Call) -> Iterator[ForwardTiles]:
    """Yields the candidate tiles. Odd sizes serve only to cover a short sequence at once."""
    sizes = call.sizes
    rows = [(1, 1), (2, 1), (4, 1), (8, 1), (4, 2), (8, 2)]
    rows += [(warps, 1) for warps in (3, 5, 6) if warps == ceil_div(sizes.queries, 16)]
    keys = [16, 32, 64, 128]
    whole = round_up(sizes.keys, 32 if Options.of(call).reads_words else 16)
    keys += [whole] if whole in (48, 80, 96) else []
    values = {round_up(even_share(sizes.value_size, most), 16) for most in (128, WIDEST_SLICE)}
    head = round_up(sizes.head_size, 16)
    for (warps, blocks), width, value in itertools.product(rows, keys, sorted(values)):
        tiles = ForwardTiles(
            head_size=head, value_size=value, warps=warps, row_blocks=blocks, keys=width
        )
        yield tiles
        if call.spec.values_are_keys:
            yield tiles.as_latent(sizes.value_size)


def _packed_heads(call: Call, rows: int) -> int:
    """The number of heads that share a tile.

    It is 1 unless one head would leave half of it empty.
    """
    sizes = call.sizes
    if 2 * sizes.queries > rows:
        return 1
    counts = divisors(sizes.group, rows)
    return min(counts, key=lambda n: sizes.group // n * ceil_div(sizes.queries, rows // n))


def streams_through_l1(call: Call, tiles: ForwardTiles) -> bool:
    """Whether the kernel copies keys through the L1 cache, as small blocks do.

    See padded_tile.cuh.
    """
    return call.streams_adjacent_heads and tiles.warps * tiles.value_warps <= 2


def block_of(call: Call, tiles: ForwardTiles) -> cost.Block:
    width, exact, costly = call.query.dtype.itemsize, call.is_exact, len(Options.of(call).costly)
    head, value = tiles.head_size * width, tiles.value_size * width  # The bytes of one row of each.
    blocks, rounds = tiles.rows // 16, width == 4 and not exact
    stored = call.kv.key.dtype.itemsize
    row = (2 * tiles.head_size if tiles.latent else tiles.head_size + tiles.value_size) * stored
    fetched = row // 2 if tiles.latent else row  # Latent keys have two buffers, which take turns.
    loaded = tiles.keys * (head + value)
    products = tiles.value_warps * blocks * loaded / 256
    held = tiles.row_blocks * (tiles.value_size + tiles.keys) // 2
    return cost.Block(
        warps=tiles.warps * tiles.value_warps,
        registers=held + 48 + tiles.row_blocks * (6 + 12 * costly) + 56 * exact,
        shared_bytes=tiles.rows * (head + 16)
        + tiles.keys * (row + 32)
        + blocks * bias.buffer_bytes(call.bias, tiles.keys, transposed=False)
        + 16 * tiles.keys * call.x.has_token_scales
        + 48,  # Members that a variant lacks still take a byte.
        products=products * (3 if exact else 1),
        instructions=tiles.value_warps
        * blocks
        * (30 + tiles.keys / 2 * (5 + 3 * costly + 2 * rounds))
        + cost.copy_instructions(tiles.keys * fetched, rounds)
        + tiles.warps * tiles.keys * row / 12 * (stored < width)  # Each warp widens every key.
        + 12 * products * exact,
        shared_traffic=tiles.value_warps
        * (tiles.rows * head + (tiles.warps + 1 + 2 * rounds) * loaded),
        cache_traffic=min(tiles.keys, call.sizes.keys) * fetched,
        streamed_lines=tiles.keys * call.kv.lines * streams_through_l1(call, tiles),
        memory_traffic=min(tiles.rows, call.sizes.group_rows) * (head + value),
    )
