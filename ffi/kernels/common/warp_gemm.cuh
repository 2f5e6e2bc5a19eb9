// A warp's GEMMs on mma.sync. An operand's depth is the axis that the product sums over. One
// instruction covers 32 bytes of it.
//
// For float32 the instruction wants depths t and t + 4 in lane t of a quad, where a fragment holds
// 2t and 2t + 1. The order is free if both operands agree, so wherever ldmatrix does not load both,
// they are read in the fragment's order. That order is called PAIRED here.
#pragma once

#include "common/padded_tile.cuh"

// Part of a PaddedTile whose depth runs along its rows.
template <class Element, int ROW_BYTES>
struct AlongRows {
  static constexpr bool kPaired = false;
  u32 start;

  // 16 rows from `row` on, as the left or the right operand.
  template <bool LEFT, bool PAIRED>
  DEVICE void load(u32* words, int row, int depth) const {
    const int lane = lane_index();
    const u32 block = start + row * ROW_BYTES + depth * sizeof(Element);
    if constexpr (PAIRED && is_same<Element, float>) {
      static_assert(LEFT);
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 own = (lane / 4 + 8 * half) * ROW_BYTES + lane % 4 * 8;
        const auto pair = load_shared<Vector<u32, 2>>(block + own);
        words[half] = pair.at[0], words[half + 2] = pair.at[1];
      }
    } else {
      const int own_row = LEFT ? lane % 16 : lane / 16 * 8 + lane % 8;
      const int own_chunk = LEFT ? lane / 16 : lane / 8 % 2;
      load_matrices<false>(words, block + own_row * ROW_BYTES + 16 * own_chunk);
    }
  }
};

// Part of a PaddedTile whose depth runs down its columns.
template <class Element, int ROW_BYTES>
struct DownColumns {
  static constexpr bool kPaired = true;
  u32 start;

  // 16 columns from `column` on.
  template <bool LEFT, bool PAIRED>
  DEVICE void load(u32* words, int column, int depth) const {
    static_assert(PAIRED);
    const int lane = lane_index();
    const u32 block = start + depth * ROW_BYTES + column * sizeof(Element);
    if constexpr (is_same<Element, float>) {
      const u32 own = block + lane % 4 * 2 * ROW_BYTES + lane / 4 * 4;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int deeper = LEFT ? i / 2 : i % 2, further = LEFT ? i % 2 : i / 2;
        words[i] = load_shared<u32>(own + deeper * ROW_BYTES + 32 * further);
      }
    } else {
      const int own_row = LEFT ? lane / 16 * 8 + lane % 8 : lane % 16;
      const int own_chunk = LEFT ? lane / 8 % 2 : lane / 16;
      load_matrices<true>(words, block + own_row * ROW_BYTES + 16 * own_chunk);
    }
  }
};

template <class Element, int ROWS, int COLUMNS>
DEVICE auto along_rows(const PaddedTile<Element, ROWS, COLUMNS>& tile, int first_row = 0) {
  constexpr int kRowBytes = PaddedTile<Element, ROWS, COLUMNS>::kRowBytes;
  return AlongRows<Element, kRowBytes>{tile.address(first_row, 0)};
}

template <class Element, int ROWS, int COLUMNS>
DEVICE auto down_columns(const PaddedTile<Element, ROWS, COLUMNS>& tile, int first_column = 0) {
  constexpr int kRowBytes = PaddedTile<Element, ROWS, COLUMNS>::kRowBytes;
  return DownColumns<Element, kRowBytes>{tile.address(0, first_column)};
}

// A left operand in registers, rounded as the tensor cores take it. Its columns are the depth.
template <class Element, bool EXACT, int BLOCKS, int DEPTH>
struct InRegisters {
  static constexpr int kStep = 32 / sizeof(Element);
  u32 held[BLOCKS][DEPTH / kStep][4];

  DEVICE void set(int block, const Fragment<DEPTH>& values) {
    UNROLL for (int step = 0; step < DEPTH / kStep; ++step) {
      UNROLL for (int i = 0; i < 4; ++i) {
        if constexpr (is_same<Element, float>) {
          const float value = values[4 * step + i % 2 * 2 + i / 2];
          held[block][step][i] = bits_of(EXACT ? value : round_for_tf32(value));
        } else {
          held[block][step][i] =
              pack<Element>(values[8 * step + 2 * i], values[8 * step + 2 * i + 1]);
        }
      }
    }
  }

  template <bool LEFT, bool PAIRED>
  DEVICE void load(u32* words, int row, int depth) const {
    static_assert(LEFT && PAIRED);
    UNROLL for (int i = 0; i < 4; ++i) words[i] = held[row / 16][depth / kStep][i];
  }
};

// With EXACT, float32 operands are split into two TF32 terms each, which gives float32's accuracy.
// Otherwise float32 tiles must have been rounded. With SWAPPED, the terms are added in the order
// that makes b a^T equal, bit for bit, to the transpose of a b^T.
template <class Element, bool EXACT, bool SWAPPED = false>
struct WarpGemm {
  // d += a b, for BLOCKS blocks of 16 rows. They share each load of b.
  template <int DEPTH, int BLOCKS, int N, class Left, class Right>
  static DEVICE void add(Fragment<N> (&d)[BLOCKS], const Left& a, const Right& b) {
    constexpr int kStep = 32 / sizeof(Element);
    if constexpr (DEPTH / kStep <= kMostUnrolledSteps) {
      UNROLL for (int depth = 0; depth < DEPTH; depth += kStep) add_step(d, a, b, depth);
    } else {
      constexpr int kRun = DEPTH % 64 == 0 ? 64 : DEPTH % 32 == 0 ? 32 : 16;
      NO_UNROLL for (int first = 0; first < DEPTH; first += kRun) {
        UNROLL for (int depth = 0; depth < kRun; depth += kStep) add_step(d, a, b, first + depth);
      }
    }
  }

 private:
  static constexpr int kMostUnrolledSteps =
      16;  // More would take long to compile, and gain nothing.

  template <int BLOCKS, int N, class Left, class Right>
  static DEVICE void add_step(Fragment<N> (&d)[BLOCKS], const Left& a, const Right& b, int depth) {
    u32 left[BLOCKS][4], right[4];
    UNROLL for (int m = 0; m < BLOCKS; ++m) {
      a.template load<true, Right::kPaired>(left[m], 16 * m, depth);
    }
    UNROLL for (int n = 0; n < N; n += 16) {
      b.template load<false, Right::kPaired>(right, n, depth);
      UNROLL for (int m = 0; m < BLOCKS; ++m) {
        multiply(d[m].values + n / 2, left[m], right);
        multiply(d[m].values + n / 2 + 4, left[m], right + 2);
      }
    }
  }

  template <int COUNT>
  struct Terms {
    u32 large[COUNT], small[COUNT];

    DEVICE explicit Terms(const u32* words) {
      UNROLL for (int i = 0; i < COUNT; ++i) {
        const float value = float_from(words[i]), rounded = truncate_to_tf32(round_for_tf32(value));
        large[i] = bits_of(rounded), small[i] = bits_of(value - rounded);
      }
    }
  };

  static DEVICE void multiply(float* d, const u32* a, const u32* b) {
    if constexpr (EXACT) {
      // The tensor cores also truncate their sums, so a long sum is kept outside them.
      const Terms<4> left(a);
      const Terms<2> right(b);
      float sum[4] = {};
      if constexpr (SWAPPED) mma<float>(sum, left.large, right.small);
      mma<float>(sum, left.small, right.large);
      if constexpr (!SWAPPED) mma<float>(sum, left.large, right.small);
      mma<float>(sum, left.large, right.large);
      UNROLL for (int i = 0; i < 4; ++i) d[i] += sum[i];
    } else {
      mma<Element>(d, a, b);
    }
  }
};

// The end of a block's copies into PaddedTiles.
template <class Element, bool EXACT, int THREADS>
struct TileCopies {
  // Finishes this thread's own, so that a later barrier can hand them to the block. It takes tiles,
  // and arrays of them.
  template <class... Tiles>
  static DEVICE void receive(Tiles&... tiles) {
    wait_copies<0>();
    if constexpr (is_same<Element, float> && !EXACT) (round(tiles), ...);
  }

  template <class... Tiles>
  static DEVICE void hand_over(Tiles&... tiles) {
    receive(tiles...);
    sync_block();
  }

 private:
  template <class Tile>
  static DEVICE void round(Tile& tile) {
    tile.template round_to_tf32<THREADS>();
  }

  template <class Tile, int COUNT>
  static DEVICE void round(Tile (&tiles)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; ++i) round(tiles[i]);
  }
};
