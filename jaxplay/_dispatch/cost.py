"""What the cost models of all operations share. Times are cycles of an H100's multiprocessor.

Other chips have less or more of everything, in proportions that should be near enough to rank
candidates. Where they are not, `tune` measures.
"""

from jaxplay._cuda.device import Device

CYCLES_PER_MICROSECOND = 1700
LAUNCH = 4000  # The cost of one more small kernel.
MULTIPLY_ADDS = 2048  # What a multiprocessor's tensor cores do in a cycle, on 16-bit operands.
_MEMORY_BYTES = 13.5  # A multiprocessor's share of the bandwidth.


def moving(size: float, device: Device) -> float:
    """The cycles in which so many bytes are read from memory, or written to it."""
    return size / (_MEMORY_BYTES * device.multiprocessors)


def of_pass(size: float, device: Device) -> float:
    """The cycles of a kernel that does little but move so many bytes."""
    return LAUNCH + moving(size, device)


def overlapped(*cycles: float) -> float:
    """The time of units that work side by side, which is a little more than the slowest's."""
    return sum(each**3 for each in cycles) ** (1 / 3)
