"""Where keys and values lie in memory: the `KvLoader` of ffi/kernels/attention/kv_loader.cuh."""

import dataclasses

from jaxplay._attention.lowering import positions
from jaxplay._runtime.arguments import Buffer, Struct


@dataclasses.dataclass(frozen=True)
class KvLayout:
    """They are (..., position, head, size), where a page counts as an example."""

    key: Buffer
    value: Buffer

    def by_address(self) -> Struct:
        return {"key": positions.by_address(self.key), "value": positions.by_address(self.value)}

    def by_tma(self, rows: int, *, ragged_keys: bool, ragged_values: bool) -> Struct:
        """For tiles of `rows` positions. What is ragged loads zeros past an example's length."""
        return {
            "key": positions.by_tma(self.key, rows, ragged_keys),
            "value": positions.by_tma(self.value, rows, ragged_values),
        }
