// Describes an operand of wgmma that is not a Tile.
//
// It is made of runs of eight rows, each ROW_BYTES long. Rows of more than 16 bytes have TMA's
// swizzle of that width. The swizzle is a function of the address, so a run may start at any row,
// and two runs may overlap.
#pragma once

#include "ptx/ptx.cuh"

constexpr int kCoreMatrixBytes = 128;  // A run of 16-byte rows.

// The steps go from one run to the next, in bytes: along the depth that the product sums over, and
// across it.
template <int ROW_BYTES = 16, bool TRANSPOSED = false>
DEVICE u64 describe(u32 start, u32 depth_step, u32 across_step) {
  constexpr u32 kSwizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : ROW_BYTES == 32 ? 3 : 0;
  constexpr bool kSwaps = TRANSPOSED && kSwizzle;
  const u32 leading = kSwaps ? across_step : depth_step, stride = kSwaps ? depth_step : across_step;
  return u64(kSwizzle << 30 | stride / 16) << 32 | (leading / 16 << 16 | start / 16);
}

// Adds to its lower word, which has the start in units of 16 bytes.
DEVICE u64 moved(u64 descriptor, u32 units) {
  return descriptor >> 32 << 32 | u32(u32(descriptor) + units);
}
