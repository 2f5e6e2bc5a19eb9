"""A model of a multiprocessor, with which `efficient` weighs one set of tiles against another.

Times are in cycles. The constants were fitted to the times of 421 variants, on 19 shapes, on an
H100.
"""

import dataclasses

from jaxplay._base.integers import ceil_div, round_up
from jaxplay._cuda.device import Device
from jaxplay._dispatch.cost import overlapped
from jaxplay._ops.attention.launch.kv_layout import LINE_BYTES
from jaxplay._ops.attention.launch.occupancy import Loads

MEMORY_BYTES_PER_CYCLE = 10  # One multiprocessor's share of the bandwidth.

_SCHEDULERS = 4  # Each warp scheduler has a tensor core and a quarter of the registers.
_REGISTERS_PER_LANE = 512  # The registers of one lane of one scheduler.
_MOST_REGISTERS = 255  # The most registers that a thread can have.
_MOST_BLOCKS = 16
_RESERVED_BYTES = 1024  # The shared memory that CUDA takes for each block.
_PRODUCT = 6.5  # The cycles of one mma.sync on its tensor core.
_SHARED_BYTES_PER_CYCLE = 128
_CACHE_BYTES_PER_CYCLE = 23
_LEAST_L1_BYTES = 28 << 10  # The L1 cache that is left when shared memory takes all that it can.
_L1_STEP_BYTES = 32 << 10  # L1 and shared memory divide their common storage in steps of this size.
_MEMORY_LATENCY = 1500  # The latency of global memory under load.
_STEP_LATENCY = 1100  # What each step waits for barriers and for its loads.
_TILE_LATENCY = 2800  # What each tile waits for its first loads, which nothing in the block hides.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """The resources that a block occupies, and the work that it does."""

    warps: int
    registers: int  # The registers of each thread.
    shared_bytes: int
    # The work of each step, summed over the warps.
    products: float
    instructions: float  # The instructions other than products and their loads.
    shared_traffic: float  # This and the next two count bytes.
    cache_traffic: float
    # The cache lines that wait for memory in L1, however little of each is used.
    streamed_lines: float = 0
    # The bytes that move once for the whole tile.
    memory_traffic: float

    def fits(self, device: Device) -> bool:
        return self.shared_bytes <= device.shared_bytes

    def resident(self, device: Device) -> int:
        """The number of these blocks that a multiprocessor holds at once."""
        by_memory = (device.shared_bytes + _RESERVED_BYTES) // (self.shared_bytes + _RESERVED_BYTES)
        registers = round_up(min(self.registers, _MOST_REGISTERS), 8)
        warps = _SCHEDULERS * (_REGISTERS_PER_LANE // registers)
        return min(by_memory, warps // self.warps, _MOST_BLOCKS)

    def cycles(self, device: Device, steps: Loads) -> float:
        """The cycles of the whole kernel, whose blocks take these steps."""
        together = min(self.resident(device), ceil_div(steps.tiles, device.multiprocessors))
        tile = overlapped(_TILE_LATENCY, together * self.memory_traffic / MEMORY_BYTES_PER_CYCLE)
        # Spilling is the last resort, for the widest heads with many options.
        spilled = max(self.registers - _MOST_REGISTERS, 0)
        loads = steps.times(self._step(device, together), tile).times(1 + spilled)
        return loads.on_busiest_of(together * device.multiprocessors)

    def _l1_lines(self, device: Device) -> int:
        """The lines of L1 cache that are left when as many blocks as possible are resident."""
        spare = device.shared_bytes - self.resident(device) * (self.shared_bytes + _RESERVED_BYTES)
        steps = (spare + _RESERVED_BYTES) // _L1_STEP_BYTES
        return (_LEAST_L1_BYTES + steps * _L1_STEP_BYTES) // LINE_BYTES

    def _step(self, device: Device, together: int) -> float:
        tensor, shared = self.products * _PRODUCT, self.shared_traffic / _SHARED_BYTES_PER_CYCLE
        # A warp waits for each of its results, though hardly for shared memory.
        one_warp = (1.35 * tensor + 2.5 * self.instructions + 0.25 * shared) / self.warps
        # Barriers keep a block's warps in the same phase, so those that share a scheduler hide only
        # part of each other's work. Separate blocks drift apart, and hide all of it.
        one_block = _STEP_LATENCY + one_warp * ceil_div(self.warps, _SCHEDULERS) ** 0.5
        # The scheduler with the most warps sets the pace.
        crowding = ceil_div(together * self.warps, _SCHEDULERS) / self.warps
        return overlapped(
            one_block,
            crowding * tensor,
            together * shared,
            together * self.cache_traffic / _CACHE_BYTES_PER_CYCLE,
            together * self.streamed_lines * _MEMORY_LATENCY / self._l1_lines(device),
        )


def copy_instructions(size: float, rounds: bool) -> float:
    """The instructions that copy `size` bytes into shared memory, and round them if it `rounds`."""
    return size / 512 * (14 if rounds else 4)
