// 8-bit keys and values as operands of a WarpGemm. They stay in 8 bits in shared memory, and are
// widened in registers. A word then holds four neighbouring features, where the instruction wants
// two. The features' order is free, so long as both sides of a product agree.
#pragma once

#include "common/warp_gemm.cuh"
#include "common/widen.cuh"

// For S = Q K^T, lane t of a quad takes the features 4t to 4t + 3 of both.
template <int ROW_BYTES>
struct QueriesInFours {
  u32 start;

  template <bool LEFT, bool PAIRED>
  DEVICE void load(u32* words, int row, int depth) const {
    const u32 own = start + (row + lane_index() / 4) * ROW_BYTES + 2 * depth + lane_index() % 4 * 8;
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto four = load_shared<Vector<u32, 2>>(own + 8 * half * ROW_BYTES);
      words[half] = four.at[0], words[half + 2] = four.at[1];
    }
  }
};

template <class Element, class Stored, int ROW_BYTES>
struct NarrowKeys {
  static constexpr bool kPaired = false;
  u32 start;

  template <bool LEFT, bool PAIRED>
  DEVICE void load(u32* words, int key, int depth) const {
    const u32 own = start + (key + lane_index() / 4) * ROW_BYTES + depth + lane_index() % 4 * 4;
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto pairs = widen<Element, Stored>(load_shared<u32>(own + 8 * half * ROW_BYTES));
      words[2 * half] = pairs.at[0], words[2 * half + 1] = pairs.at[1];
    }
  }
};

// For O += P V, the even features of 16 make one product and the odd ones the other.
template <class Element, class Stored, int ROW_BYTES>
struct NarrowValues {
  static constexpr bool kPaired = true;
  u32 start;

  template <bool LEFT, bool PAIRED>
  DEVICE void load(u32* words, int feature, int depth) const {
    u32 fours[4];  // Two features of two keys. The last two words repeat the first.
    load_matrices<true>(fours, start + (depth + lane_index() % 16) * ROW_BYTES + feature);
    UNROLL for (int i = 0; i < 2; ++i) {
      const auto pairs = widen<Element, Stored, kEvenThenOdd>(fours[i]);
      words[i] = pairs.at[0], words[i + 2] = pairs.at[1];
    }
  }
};

// That leaves lane t of a quad with the features 4t to 4t + 3 of each 16. This sorts them.
template <int WIDTH>
DEVICE void restore_feature_order(Fragment<WIDTH>& output) {
  const int lane = lane_index();
  UNROLL for (int first = 0; first < output.kSize; first += 8) {
    UNROLL for (int i = 0; i < 4; i += 2) {
      float sorted[2][2];
      UNROLL for (int j = 0; j < 4; ++j) {
        const int from = lane / 4 * 4 + lane % 4 / 2 + j / 2 * 2, held = first + i + j % 2 * 4;
        const float low = shuffle(output[held], from), high = shuffle(output[held + 1], from);
        sorted[j / 2][j % 2] = lane % 2 ? high : low;
      }
      UNROLL for (int j = 0; j < 4; ++j) output[first + i + j / 2 * 4 + j % 2] =
          sorted[j / 2][j % 2];
    }
  }
}
