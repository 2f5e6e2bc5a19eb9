"""Where keys and values lie in memory: the `KvLoader` of ffi/kernels/attention/kv_loader.cuh."""

import dataclasses
import math

from jaxplay._cuda.arguments import Buffer, Struct
from jaxplay._ops.attention.launch import positions
from jaxplay._ops.attention.operands import Operands
from jaxplay._ops.attention.spec import Spec

LINE_BYTES = 128  # The size of a line in the L1 and L2 caches.


def streams_adjacent_heads(x: Operands, spec: Spec) -> bool:
    """Whether a call reads a long, unpaged cache once, in which its heads' rows are neighbours.

    Such rows may share cache lines, so the heads' blocks run side by side and fetch whole lines.
    """
    if x.is_paged or x.is_sparse or spec.heads_first:
        return False
    sizes = x.sizes
    return sizes.key_heads > 1 and sizes.group_rows <= 64 and sizes.keys > 128


@dataclasses.dataclass(frozen=True)
class KvLayout:
    """The buffers of keys and values: (..., position, head, size), where a page counts as an
    example."""

    key: Buffer
    value: Buffer
    is_latent: bool = False  # The values are the keys' first features, and `value` only a shape.

    @property
    def lines(self) -> float:
        """The cache lines that one head's key and value touch, on average over the heads."""
        rows = (each.shape[-1] * each.dtype.itemsize for each in (self.key, self.value))
        return sum(1 + (row - math.gcd(row, LINE_BYTES)) / LINE_BYTES for row in rows)

    def by_address(self) -> Struct:
        value = positions.by_address(self.key if self.is_latent else self.value)
        return {
            "key": positions.by_address(self.key),
            "value": {**value, "size": self.value.shape[-1]},
        }

    def by_tma(self, rows: int, *, ragged_keys: bool, ragged_values: bool) -> Struct:
        """The tensor maps for tiles of `rows` positions.

        A ragged one loads zeros past each length.
        """
        return {
            "key": positions.by_tma(self.key, rows, ragged_keys),
            "value": positions.by_tma(self.value, rows, ragged_values),
        }
