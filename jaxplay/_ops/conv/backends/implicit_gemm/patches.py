"""The geometry of ffi/kernels/conv/implicit_gemm/patches.cuh, whose tiles are boxes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.arguments import Struct, fast_divmod
from jaxplay._ops.conv.windows import Windows

BOX_WIDTH = 8
NO_SHAPE: Struct = {
    "width": fast_divmod(1),
    **dict.fromkeys(("lines", "taps"), 0),
    "sizes": [0] * 3,
    "positions": [0] * 2,
    "channels": 0,
}


def suit(launches: Sequence[Windows]) -> bool:
    """Whether a product has planes in which several taps read neighbouring pixels."""
    if len(launches) != 1 or len(windows := launches[0]) < 2:
        return False
    is_dense = all(x.stride == 1 for x in windows[-2:]) and all(x.result_step == 1 for x in windows)
    return is_dense and windows[-2].taps * windows[-1].taps > 1


class Patches(NamedTuple):
    """The patches of tiles with so many pixels."""

    windows: Windows
    pixels: int

    @property
    def box(self) -> tuple[int, int]:
        return self.pixels // BOX_WIDTH, BOX_WIDTH

    @property
    def size(self) -> tuple[int, int]:
        """A patch's lines, and the pixels in each."""
        lines, width = (n + (x.taps - 1) * x.dilation for n, x in zip(self.box, self.windows[-2:]))
        return lines, width

    @property
    def taps(self) -> int:
        return math.prod(window.taps for window in self.windows[-2:])

    @property
    def of_boxes(self) -> Windows:
        """Windows whose positions are whole boxes."""
        inner = (
            dataclasses.replace(window, positions=ceil_div(window.positions, n), stride=n)
            for n, window in zip(self.box, self.windows[-2:])
        )
        return (*self.windows[:-2], *inner)

    def shape(self, channels: int) -> Struct:
        """The kernel's `PatchShape`, but for its prologue."""
        return {
            "width": fast_divmod(self.size[1]),
            "lines": self.size[0],
            "taps": self.taps,
            "sizes": [*(window.size for window in reversed(self.windows)), 1][:3],
            "positions": [window.positions for window in reversed(self.windows)][:2],
            "channels": channels,
        }
