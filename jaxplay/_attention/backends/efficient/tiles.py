"""Picks the tiles of the `efficient` kernels: the most that registers and shared memory allow."""

import dataclasses
import enum

import numpy as np
from jax import lax

from jaxplay._attention.lowering import bias
from jaxplay._attention.lowering.call import Call
from jaxplay._attention.lowering.options import Options
from jaxplay._runtime.integers import ceil_div, round_up

SLICE = 128  # Features. Wider heads are streamed in slices.
MOST_ROWS = 128
# The columns of float32 sums and scores that a warp can hold, with room left for its operands.
_FRAGMENT_COLUMNS, _EXACT_FRAGMENT_COLUMNS = 320, 224
_RESERVED_BYTES = 1024  # The shared memory that CUDA takes for each block.


class Gives(enum.Enum):
    """What a kernel computes."""

    OUTPUT = enum.auto()
    QUERY_GRADIENT = enum.auto()
    KEY_GRADIENTS = enum.auto()  # And the values'. Its rows are keys.


@dataclasses.dataclass(frozen=True)
class Tiles:
    head_size: int  # In shared memory at once.
    value_size: int
    streamed: bool
    exact: bool  # True float32, from three TF32 products.
    warps: int
    columns: int
    resident_blocks: int = 1  # That the compiler must leave registers for.

    @property
    def rows(self) -> int:
        return 16 * self.warps


def choose(call: Call, gives: Gives) -> Tiles:
    sizes, room = call.sizes, call.device.shared_bytes
    half_room = room // 2 - _RESERVED_BYTES
    streamed = max(sizes.head_size, sizes.value_size) > SLICE
    head, value = (
        SLICE if streamed else round_up(n, 16) for n in (sizes.head_size, sizes.value_size)
    )
    highest = call.policy.arithmetic.precision == lax.Precision.HIGHEST
    exact = bool(call.query.dtype == np.float32 and highest)

    large = Tiles(head, value, streamed, exact, warps=8, columns=64)
    large_bytes = shared_bytes(call, gives, large)
    if gives == Gives.OUTPUT and _gains_from_large_blocks(call, large) and large_bytes <= room:
        lean = not Options.of(call).costly and value <= 64 and large_bytes <= half_room
        return dataclasses.replace(large, resident_blocks=2 if lean else 1)

    candidates = [
        Tiles(head, value, streamed, exact, warps, columns)
        for warps in (4, 2, 1)
        for columns in (64, 32, 16)
    ]
    fitting = [
        tiles
        for tiles in candidates
        if _fits_registers(call, gives, tiles) and shared_bytes(call, gives, tiles) <= room
    ]
    # Two blocks to a multiprocessor hide each other's waits.
    for tiles in fitting:
        if (
            tiles.warps == 4
            and tiles.columns >= 32
            and shared_bytes(call, gives, tiles) <= half_room
        ):
            return tiles
    return fitting[0]


def shared_bytes(call: Call, gives: Gives, tiles: Tiles) -> int:
    """The size of `EfficientBlock::Storage`."""
    head, value = (n * call.query.dtype.itemsize + 16 for n in (tiles.head_size, tiles.value_size))
    transposed = gives == Gives.KEY_GRADIENTS
    return (
        tiles.rows * (head if gives == Gives.OUTPUT else head + value)
        + (1 if tiles.streamed else 2) * tiles.columns * (head + value)
        + tiles.warps * bias.buffer_bytes(call.bias, tiles.columns, transposed)
        + 32  # Members that a variant lacks still take a byte.
    )


def _fits_registers(call: Call, gives: Gives, tiles: Tiles) -> bool:
    sums = {
        Gives.OUTPUT: tiles.value_size,
        Gives.QUERY_GRADIENT: tiles.head_size,
        Gives.KEY_GRADIENTS: tiles.head_size + tiles.value_size,
    }[gives]
    # Scores, their gradients, the soft cap's slopes, and the low parts of true float32.
    fragments = 1 + (gives != Gives.OUTPUT) + (call.spec.soft_cap is not None) + tiles.exact
    most = _EXACT_FRAGMENT_COLUMNS if tiles.exact else _FRAGMENT_COLUMNS
    return tiles.columns == 16 or sums + fragments * tiles.columns <= most


def _gains_from_large_blocks(call: Call, tiles: Tiles) -> bool:
    """A block rounds every TF32 tile that it loads, and more warps share that work."""
    sizes = call.sizes
    per_head = ceil_div(sizes.queries, tiles.rows)
    rounds = call.query.dtype == np.float32 and not (tiles.exact or tiles.streamed)
    pads_little = tiles.rows * per_head <= 1.15 * round_up(sizes.queries, 64)
    fills_gpu = sizes.batch * sizes.heads * per_head >= 2 * call.device.multiprocessors
    return rounds and pads_little and fills_gpu
