// Matrices in shared memory for mma.sync.
#pragma once

#include "common/fragment.cuh"
#include "common/row_copies.cuh"
#include "common/tf32.cuh"

// 16 bytes of padding after each row spread a column over all banks.
template <class Element, int ROWS, int COLUMNS>
struct alignas(16) PaddedTile
    : RowCopies<PaddedTile<Element, ROWS, COLUMNS>, Element, ROWS, COLUMNS> {
  static_assert(ROWS % 16 == 0 && COLUMNS % 16 == 0);
  static constexpr int kRowBytes = COLUMNS * sizeof(Element) + 16;
  u8 bytes[ROWS * kRowBytes];

  DEVICE u32 address(int row, int column) const {
    return shared_address(this) + row * kRowBytes + column * sizeof(Element);
  }

  // Each thread rounds what it has copied. The tensor cores would truncate, which biases every sum.
  template <int THREADS>
  DEVICE void round_to_tf32() {
    this->template for_own_rows<THREADS>([&](int row, int first) {
      this->for_own_columns(first, [&](int step) {
        auto four = load_shared<Vector<float, 4>>(address(row, first + step));
        UNROLL for (int i = 0; i < 4; ++i) four.at[i] = round_for_tf32(four.at[i]);
        store_shared(address(row, first + step), four);
      });
    });
  }

  // A warp writes its 16 rows at (row, column). Unless EXACT, float32 is rounded for TF32.
  template <bool EXACT, int WIDTH>
  DEVICE void write(const Fragment<WIDTH>& values, int row, int column) {
    const u32 first = address(row + values.row(0), column + values.first_column());
    UNROLL for (int i = 0; i < values.kSize; i += 2) {
      const u32 at =
          first + 8 * values.half(i) * kRowBytes + values.column_step(i) * sizeof(Element);
      if constexpr (!is_same<Element, float>) {
        store_shared(at, pack<Element>(values[i], values[i + 1]));
      } else if constexpr (EXACT) {
        store_shared(at, Vector<float, 2>{values[i], values[i + 1]});
      } else {
        store_shared(at,
                     Vector<float, 2>{round_for_tf32(values[i]), round_for_tf32(values[i + 1])});
      }
    }
  }
};
