"""How evenly a kernel's tiles fill the GPU, from what is known while tracing."""

import math
from typing import NamedTuple, Protocol, Self

import numpy as np

from jaxplay._base.integers import ceil_div
from jaxplay._cuda.device import Device
from jaxplay._ops.attention.operands import Sizes
from jaxplay._ops.attention.spec import Spec


class Sized(Protocol):
    """A call, or only what is known of it before it is planned."""

    sizes: Sizes
    spec: Spec
    device: Device


class Loads(NamedTuple):
    """A set of tiles, and what they cost in any one unit."""

    tiles: int
    least: float
    mean: float
    most: float

    def times(self, factor: float, plus: float = 0) -> Self:
        return type(self)(self.tiles, *(cost * factor + plus for cost in self[1:]))

    def repeated(self, copies: int) -> Self:
        return self._replace(tiles=self.tiles * copies)

    def split(self, shares: int) -> Self:
        """Splits each tile into `shares`. Costs must count steps, which cannot be cut."""
        least, most = (math.ceil(steps / shares) for steps in (self.least, self.most))
        mean = most if least == most else max(self.mean / shares, 1)
        return type(self)(self.tiles * shares, least, mean, most)

    def on_busiest_of(self, workers: int) -> float:
        """The busiest worker's load, if each that falls free takes the longest tile left."""
        idle_in_last_wave = -self.tiles % workers
        return max(self.most, (self.tiles * self.mean + idle_in_last_wave * self.least) / workers)


def steps(call: Sized, height: int, width: int, transposed: bool = False) -> Loads:
    """The steps that the tiles of one head take. If `transposed`, their rows are keys."""
    rows, columns = call.sizes.queries, call.sizes.keys
    lowest, highest = (None, None) if call.spec.moving_band else call.spec.bounds
    lowest, highest = -rows if lowest is None else lowest, columns if highest is None else highest
    if transposed:
        rows, columns, lowest, highest = columns, rows, -highest, -lowest
    first = np.arange(ceil_div(rows, height)) * height
    begin = np.clip(first + lowest, 0, columns)
    end = np.clip(np.minimum(first + height, rows) + highest, 0, columns)
    counts = np.maximum(-(-end // width) - begin // width, 1)
    return Loads(counts.size, float(counts.min()), float(counts.mean()), float(counts.max()))
