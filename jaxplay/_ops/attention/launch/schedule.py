"""The tile scheduler of ffi/kernels/attention/schedule/schedule.cuh."""

import math

from jaxplay._base.integers import ceil_div, even_share
from jaxplay._cuda.arguments import Buffer, Struct, fast_divmod
from jaxplay._ops.attention.launch.call import Call

_FEW_TILES = 8  # A head with no more spends much of its time waiting for memory.


def section_bytes(call: Call) -> int:
    """Half of the L2 cache, which has at most 6 MB on 8.6 and 8.7, and about 50 elsewhere."""
    return (3 if call.device.compute_capability in ((8, 6), (8, 7)) else 24) << 20


def schedule(
    call: Call,
    heads: int,
    tiles_per_head: int,
    head_bytes: int,
    counter: Buffer | None = None,
    *,
    side_by_side: bool = False,
) -> Struct:
    """The order in which blocks take tiles: longest first, and with a counter as blocks fall free.

    `head_bytes` is what the tiles of one head all read, and should find in the L2 cache. With
    `side_by_side`, the heads of an example pass over the same keys together.
    """
    all_heads = call.sizes.batch * heads
    section, least_in_last = 1, 1
    if call.is_masked or counter is not None:
        most = section_bytes(call) // head_bytes
        if tiles_per_head <= _FEW_TILES:
            # A head's first tile fetches what its others find in the L2 cache. Within half a wave
            # they run together, so memory and the tensor cores are busy at once and not in turns.
            most = min(most, call.device.multiprocessors // 2 // tiles_per_head)
        section = even_share(all_heads, max(1, most))
        # A long tile that starts in the last wave would finish alone.
        least_in_last = ceil_div(2 * call.device.multiprocessors, tiles_per_head)
        # Tiles that start together pass through their head in step, and share each load. After
        # earlier sections they start apart, and overfilling the L2 cache costs more than the wait.
        if all_heads > least_in_last:
            least_in_last = min(least_in_last, max(1, 2 * section_bytes(call) // head_bytes))
    if side_by_side:
        section = max(section, heads)
    last = max(all_heads - least_in_last, 0) // section
    batch_inner = _shares_large_bias(call)
    return {
        "taken": counter,
        "tiles": all_heads * tiles_per_head,
        "batch_inner": int(batch_inner),
        "inner": fast_divmod(call.sizes.batch if batch_inner else heads),
        "section_tiles": fast_divmod(section * tiles_per_head),
        "section_heads": fast_divmod(section),
        "last_section": last,
        "last_section_heads": fast_divmod(all_heads - last * section),
    }


def _shares_large_bias(call: Call) -> bool:
    """Whether examples share a bias so large that they should take its heads together.

    A small bias stays in the L2 cache in any order, and blocks that all read or add to one head's
    would queue at the same few lines.
    """
    bias = call.bias
    if bias is None or math.prod(bias.shape[:-3]) > 1 or bias.shape[-2] == 1:
        return False
    return bias.size * bias.dtype.itemsize > section_bytes(call) // 16


def persistent_blocks(call: Call, tiles: int) -> int:
    return min(tiles, call.device.multiprocessors)
