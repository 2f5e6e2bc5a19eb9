"""Lists the ways in which blocks can share a tile of keys. See backward_splits.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxplay._base.integers import ceil_div, divisors
from jaxplay._ops.attention.launch.call import Call
from jaxplay._ops.attention.launch.occupancy import Loads

# What the shares' gradients may take on small calls, within the 64 MB that scratch may always have.
_SPARE_BYTES = 48 << 20
_ROW_BYTES = 64  # Room for a query's statistics, and for the padding of its sums.


class Splits(NamedTuple):
    heads: int = 1  # The shares of a group's heads. It divides the group.
    queries: int = 1

    @property
    def shares(self) -> int:
        return self.heads * self.queries

    def streamed_bytes(self, call: Call) -> int:
        """The bytes of a share's queries, their outputs' gradients and their float32 sums."""
        sizes, width = call.sizes, call.query.dtype.itemsize
        query_bytes = (4 + width) * sizes.head_size + width * sizes.value_size
        return ceil_div(sizes.group_rows * query_bytes, self.shares)

    def loads(self, call: Call, steps: Loads) -> Loads:
        """The steps of all blocks, given those of one head's tiles."""
        sizes = call.sizes
        per_share = steps.split(self.queries).times(sizes.group // self.heads)
        return per_share.repeated(sizes.batch * sizes.key_heads * self.heads)


def candidates(call: Call, steps: Loads, workers: int) -> Iterator[Splits]:
    """Yields the splits worth weighing for `workers` blocks at a time. The first splits nothing."""
    yield Splits()
    if call.x.is_sparse:  # Each token has tiles of its own, which are many.
        return
    sizes, kv = call.sizes, call.kv
    tiles = steps.tiles * sizes.batch * sizes.key_heads
    share_bytes = 4 * (kv.key.bytes + kv.value.bytes) // kv.key.dtype.itemsize
    statistics = _ROW_BYTES * sizes.batch * sizes.heads * sizes.queries
    room = _SPARE_BYTES + max(call.query.bytes - statistics, call.query.bytes // 2)
    room += 2 * (kv.key.bytes + kv.value.bytes)
    # Beyond a few waves, the last one's idle blocks no longer count.
    most = min(room // share_bytes, 8 * workers // tiles)
    for heads in divisors(sizes.group, most):
        counts = {1}
        if _can_split_queries(call, steps.tiles):
            counts |= {waves * workers // (tiles * heads) for waves in (1, 2, 3, 4)}
        clipped = {max(1, min(count, most // heads, int(steps.most))) for count in counts}
        yield from (Splits(heads, count) for count in sorted(clipped) if heads * count > 1)


def _can_split_queries(call: Call, key_tiles: int) -> bool:
    """Whether blocks may share a key tile's queries. A fixed order needs all tiles to cut alike."""
    if not call.policy.deterministic:
        return True
    if call.bias is not None and call.bias.shape[-2] == 1:
        return False  # The shares would add to the same sums of its gradient.
    return key_tiles == 1 or (call.spec.bounds == (None, None) and not call.spec.moving_band)
