// Matrices in shared memory for mma.sync, and a warp's GEMMs on them.
#pragma once

#include "common/fragment.cuh"
#include "common/tf32.cuh"

// 16 bytes of padding after each row spread a column over all banks.
template <class Element, int ROWS, int COLUMNS>
struct alignas(16) PaddedTile {
  static_assert(ROWS % 16 == 0 && COLUMNS % 16 == 0);
  static constexpr int kChunkColumns = 16 / sizeof(Element), kChunks = COLUMNS / kChunkColumns;
  static constexpr int kRowBytes = 16 * kChunks + 16;
  u8 bytes[ROWS * kRowBytes];

  DEVICE u32 address(int row, int column) const {
    return shared_address(this) + row * kRowBytes + column * sizeof(Element);
  }

  // The block starts copying. What lies past `rows` or `columns` becomes zeros.
  template <int THREADS>
  DEVICE void load(Global<Element> source, i64 start, i64 row_stride, int rows, int columns) {
    for_own_chunks<THREADS>([&](int row, int column) {
      copy_chunk(address(row, column), source, start + row * row_stride + column,
                 row < rows && column < columns);
    });
  }

  // Each thread rounds what it has copied. The tensor cores would truncate, which biases every sum.
  template <int THREADS>
  DEVICE void round_to_tf32() {
    for_own_chunks<THREADS>([&](int row, int column) {
      auto four = load_shared<Vector<float, 4>>(address(row, column));
      UNROLL for (int i = 0; i < 4; ++i) four.at[i] = round_for_tf32(four.at[i]);
      store_shared(address(row, column), four);
    });
  }

 private:
  template <int THREADS, class Visit>
  static DEVICE void for_own_chunks(Visit visit) {
    UNROLL for (u32 first = 0; first < ROWS * kChunks; first += THREADS) {
      const u32 chunk = first + thread_index();
      if (ROWS * kChunks % THREADS == 0 || chunk < ROWS * kChunks) {
        visit(chunk / kChunks, chunk % kChunks * kChunkColumns);
      }
    }
  }
};

// With EXACT, float32 operands are split into two TF32 terms each, which gives float32's accuracy.
// Otherwise float32 tiles must have been rounded. With SWAPPED, the terms are added in the order
// that makes b a^T equal, bit for bit, to the transpose of a b^T.
template <class Element, bool EXACT, bool SWAPPED = false>
struct WarpGemm {
  // d += (16 rows of a, from `row` on) (b transposed).
  template <int N, int ROWS, int DEPTH>
  static DEVICE void rows_by_rows(Fragment<N>& d, const PaddedTile<Element, ROWS, DEPTH>& a,
                                  int row, const PaddedTile<Element, N, DEPTH>& b) {
    constexpr int kHalf = 16 / sizeof(Element);
    const int lane = lane_index();
    const u32 a_start = a.address(row + lane % 16, lane / 16 * kHalf);
    const u32 b_start = b.address(lane / 16 * 8 + lane % 8, lane / 8 % 2 * kHalf);
    UNROLL for (int k = 0; k < DEPTH * int(sizeof(Element)); k += 32) {
      u32 left[4], right[4];
      load_matrices<false>(left, a_start + k);
      UNROLL for (int n = 0; n < N; n += 16) {
        load_matrices<false>(right, b_start + n * b.kRowBytes + k);
        multiply(d.values + n / 2, left, right);
        multiply(d.values + n / 2 + 4, left, right + 2);
      }
    }
  }

  // d += a b.
  template <int N, int DEPTH>
  static DEVICE void fragment_by_tile(Fragment<N>& d, const Fragment<DEPTH>& a,
                                      const PaddedTile<Element, DEPTH, N>& b) {
    const int lane = lane_index();
    u32 right[4];
    if constexpr (is_same<Element, float>) {
      // mma wants depths t and t + 4 where a fragment has 2t and 2t + 1, so b is read in that
      // order.
      const u32 start = b.address(lane % 4 * 2, lane / 4);
      UNROLL for (int k = 0; k < DEPTH; k += 8) {
        u32 left[4];
        UNROLL for (int i = 0; i < 4; ++i) {
          const float value = a[k / 2 + i % 2 * 2 + i / 2];
          left[i] = bits_of(EXACT ? value : round_for_tf32(value));
        }
        UNROLL for (int n = 0; n < N; n += 8) {
          UNROLL for (int i = 0; i < 2; ++i) {
            right[i] = load_shared<u32>(start + (k + i) * b.kRowBytes + 4 * n);
          }
          multiply(d.values + n / 2, left, right);
        }
      }
    } else {
      const u32 start = b.address(lane % 16, lane / 16 * 8);
      UNROLL for (int k = 0; k < DEPTH; k += 16) {
        const auto left = a.template packed<Element, 16>(k);
        UNROLL for (int n = 0; n < N; n += 16) {
          load_matrices<true>(right, start + k * b.kRowBytes + 2 * n);
          multiply(d.values + n / 2, left.pairs, right);
          multiply(d.values + n / 2 + 4, left.pairs, right + 2);
        }
      }
    }
  }

 private:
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
