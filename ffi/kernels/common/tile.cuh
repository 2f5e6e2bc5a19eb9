// Matrices in shared memory, in the layout that TMA and wgmma share. A column is 16 bits wide, so a
// float32 value takes two, and two 8-bit values share one.
#pragma once

#include "common/fragment.cuh"

constexpr int kPanel = 64;  // Columns.
constexpr int kPanelRowBytes = 128;

// Part of a tile as an operand of wgmma. Its depth is the axis that the product sums over.
template <bool TRANSPOSED, int PANEL_BYTES>
struct Operand {
  u32 address;
  u32 run_bytes = 8 * kPanelRowBytes;  // From one run of eight rows to the next.

  // Describes 16 steps of depth, from `start` on along the other axis.
  DEVICE u64 descriptor(int depth, int start = 0) const {
    const int row = TRANSPOSED ? depth : start, column = TRANSPOSED ? start : depth;
    const int offset = column / kPanel * PANEL_BYTES + row * kPanelRowBytes + column % kPanel * 2;
    constexpr u32 kNextPanel = (TRANSPOSED ? PANEL_BYTES : 16) / 16;
    constexpr u32 kSwizzle128 = 1u << 30;
    const u32 low = address / 16 + (offset / 16 + (kNextPanel << 16));
    return u64(run_bytes / 16 | kSwizzle128) << 32 | low;
  }
};

// Panels of 64 columns follow each other. In a panel, a row is eight 16-byte chunks, whose order
// is XORed with the row's number to spread a column over all banks.
template <int ROWS, int COLUMNS>
struct alignas(1024) Tile {
  static_assert(ROWS % 8 == 0);
  static constexpr int kPanels = ceil_div(COLUMNS, kPanel);
  static constexpr int kPanelBytes = ROWS * kPanelRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  u8 bytes[kBytes];

  DEVICE u32 panel(int index, int row = 0) const {
    return shared_address(this) + index * kPanelBytes + row * kPanelRowBytes;
  }

  // `column` is a multiple of 8.
  DEVICE u32 chunk(u32 row, u32 column) const {
    return panel(column / kPanel, row) + ((column % kPanel / 8) ^ (row % 8)) * 16;
  }

  // The rows from `first` on, to be summed along the columns.
  DEVICE Operand<false, kPanelBytes> rows(int first = 0) const { return {panel(0, first)}; }

  // The columns from panel `first` on, to be summed along the rows.
  DEVICE Operand<true, kPanelBytes> columns(int first = 0) const { return {panel(first)}; }

  // A warp writes its 16 rows at (row, column), both multiples of 16.
  template <int WIDTH>
  DEVICE void write(const PackedFragment<WIDTH>& fragment, int row, int column,
                    int lane = lane_index()) {
    UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
      store_matrices<false>(chunk(row + lane % 16, column + 16 * i + lane / 16 * 8),
                            fragment.pairs + 4 * i);
    }
  }

  // A warp writes its 16 rows as the columns from `column` on.
  template <int WIDTH>
  DEVICE void write_transposed(const PackedFragment<WIDTH>& fragment, int row, int column) {
    const int lane = fresh_lane_index();
    const u32 first = chunk(row + lane / 16 * 8 + lane % 8, column + lane / 8 % 2 * 8);
    UNROLL for (int i = 0; i < WIDTH / 16; ++i) {
      store_matrices<true>(first + 16 * i * kPanelRowBytes, fragment.pairs + 4 * i);
    }
  }

  // One thread loads the tile. The map's box is one panel, and its columns are its first axis.
  template <bool ONCE = false>
  DEVICE void load(const TensorMap& map, u32 barrier, int column, int y, int z, int w) {
    UNROLL for (int i = 0; i < kPanels; ++i) {
      tma_load<ONCE>(panel(i), map, barrier, column + i * kPanel, y, z, w);
    }
  }
};
