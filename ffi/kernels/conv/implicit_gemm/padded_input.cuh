// Gathers windows that wrap round the array's edges, reflect there or repeat them.
//
// TMA's im2col mode can only fill in zeros. So each line of a tile is cut into runs of pixels that
// are neighbours in memory, and plain copies bring those. For the left tap of a circular filter:
//
//   rows of the tile    0  1  2  3  4  5  6  7
//   pixels             |7||0  1  2  3  4  5  6|      two copies
//
// A copy's length is fixed by its tensor map, so there is a map for each of several lengths. The
// swizzle follows the address in shared memory, which lets a copy start at any row.
#pragma once

#include "conv/implicit_gemm/windows.cuh"
#include "conv/padding.cuh"

// The windows have a stride of 1 along the innermost axis.
template <int RANK, int MODE>
struct PaddedInput {
  static constexpr int kLengths = 12;

  TensorMap maps[kLengths];  // Axes: channels, pixels.
  int lengths[kLengths];     // They fall to 1.
  int sizes[RANK];

  // Loads one tap of the ROWS windows from `first_pixel` on. Of the lines that those lie in, this
  // thread takes `line`, and then every `step`th.
  template <int ROWS>
  DEVICE void load(u32 tile, u32 barrier, const Windows<RANK>& windows, int channel,
                   int first_pixel, const typename Windows<RANK>::Tap& tap, int line,
                   int step) const {
    const int width = windows.axes[0].positions.value;
    int lines_before = first_pixel;
    int start = line * width - windows.axes[0].positions.divmod(lines_before);
    NO_UNROLL for (; start < ROWS; start += step * width) {
      const int row = imax(start, 0);
      auto pixel = windows.corner(first_pixel + row);
      UNROLL for (int i = 0; i < RANK; ++i) pixel.at[i] += tap.offset[i];
      load_line(tile, barrier, channel, pixel, row, imin(start + width, ROWS));
    }
  }

  // Fills the rows from `row` to `end` with a pixel and those after it in its line.
  DEVICE void load_line(u32 tile, u32 barrier, int channel,
                        const typename Windows<RANK>::Corner& pixel, int row, int end) const {
    u32 first = pixel.image;  // The line's first pixel in the array.
    UNROLL for (int i = RANK - 1; i > 0; --i) {
      first = first * sizes[i] + padding_source<MODE>(pixel.at[i], sizes[i]);
    }
    first *= sizes[0];

    NO_UNROLL for (int x = pixel.at[0]; row < end;) {
      const int source = padding_source<MODE>(x, sizes[0]);
      const int run = MODE == kCircular || source == x ? imin(end - row, sizes[0] - source) : 1;
      int own = run <= 1 ? kLengths - 1 : 0;
      NO_UNROLL while (run > 1 && lengths[own] > run)++ own;
      tma_load(tile + row * kPanelRowBytes, maps[own], barrier, channel, first + source, 0, 0);
      row += lengths[own];
      x += lengths[own];
    }
  }
};

// A kernel's input: one im2col map if the padding is zeros.
template <int RANK, int MODE>
using WindowedInput = Either<MODE == kZeros, TensorMap, PaddedInput<RANK, MODE>>;

// With such padding a stage takes many copies, so the producer's four warps divide the stages.
template <int MODE>
DEVICE bool fills_stage(int warp, int stage) {
  return MODE == kZeros || stage % 4 == warp;
}
