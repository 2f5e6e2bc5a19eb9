"""The tensor maps by which implicit GEMM's kernels load and store."""

import math

import numpy as np

from jaxplay._cuda.arguments import Buffer, Member, TensorMap
from jaxplay._ops.conv.backends.implicit_gemm import im2col
from jaxplay._ops.conv.backends.implicit_gemm.tiles import panel_channels
from jaxplay._ops.conv.windows import WindowAxis, Windows

_RUN_LENGTHS = 12  # The tensor maps of a `PaddedInput`.


def _of_panels(
    buffer: Buffer, sizes: tuple[int, ...], box: tuple[int, int], rounds: bool
) -> TensorMap:
    """A map that moves 128 bytes of the last axis. `sizes` and `box` start innermost."""
    # Any valid stride serves an axis of size one.
    strides = [math.prod(sizes[: axis if sizes[axis] > 1 else 1]) for axis in (1, 2, 3)]
    whole = (panel_channels(buffer.dtype.itemsize), *box, 1)
    return TensorMap(buffer, sizes, strides, whole, tf32=rounds and buffer.dtype == np.float32)


def of_filter(filter: Buffer, rows: int) -> TensorMap:
    *taps, inputs, outputs = filter.shape
    return _of_panels(filter, (outputs, inputs, math.prod(taps), 1), (rows, 1), rounds=True)


def of_pixels(buffer: Buffer, pixels: int, rounds: bool = True) -> TensorMap:
    """Moves runs of so many pixels. If it `rounds`, float32 arrives as TF32."""
    sizes = buffer.shape[-1], math.prod(buffer.shape[:-1]), 1, 1
    return _of_panels(buffer, sizes, (pixels, 1), rounds)


def of_boxes(buffer: Buffer, lines: int, width: int, rounds: bool = True) -> TensorMap:
    """Moves boxes within a plane. The planes of all images count as one axis."""
    sizes = *buffer.shape[:-4:-1], math.prod(buffer.shape[:-3])
    return _of_panels(buffer, sizes, (width, lines), rounds)


def of_windows(padding_mode: str, data: Buffer, windows: Windows, pixels: int) -> Member:
    """The kernels' `WindowedInput`, for tiles of so many pixels."""
    if padding_mode == "zeros":
        return im2col.im2col_map(data, windows, (panel_channels(data.dtype.itemsize), pixels))
    return of_lines(data, windows[-1], min(windows[-1].positions, pixels))


def of_lines(data: Buffer, line: WindowAxis, longest: int, rounds: bool = True) -> Member:
    """The kernels' `PaddedInput`, for lines of at most so many pixels."""
    # The usual runs are a line less a tap's overhang. Any other is a sum of powers of two.
    overhangs = sorted({0, *(abs(line.corner + tap * line.dilation) for tap in range(line.taps))})
    usual = {longest - each for each in overhangs[:4] if each < longest}
    lengths = sorted(usual | {1 << bit for bit in range(longest.bit_length())}, reverse=True)
    lengths += [1] * (_RUN_LENGTHS - len(lengths))
    return {
        "maps": [of_pixels(data, length, rounds) for length in lengths],
        "lengths": lengths,
        "sizes": data.shape[-2:0:-1],
    }
