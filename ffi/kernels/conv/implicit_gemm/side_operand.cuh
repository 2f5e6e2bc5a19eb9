// A warp's 16 rows of the epilogue's side operand, in the order of a Fragment.
#pragma once

#include "common/fragment.cuh"
#include "common/packed_vector.cuh"

// Each load takes 8 bytes, so that a quad reads a whole sector. With 16-bit elements that is four
// columns, of which a neighbouring lane needs two.
template <class Element, int COLUMNS>
struct SideFragment {
  static constexpr int kPerLoad = 8 / sizeof(Element), kLoads = COLUMNS / 4 / kPerLoad;
  static constexpr int kRegisters = 4 * kLoads;
  PackedVector<Element, kPerLoad> loads[2][kLoads];

  // Starts the loads of one of the thread's rows. `width` is a multiple of 4.
  DEVICE void load_row(int half, Global<Element> array, i64 start, int width) {
    const int first = Fragment<COLUMNS>::first_column() + (takes_right_half() ? 6 : 0);
    const Cursor own(array, start + first);
    UNROLL for (int i = 0; i < kLoads; ++i) {
      const int column = 4 * kPerLoad * i;
      loads[half][i] = PackedVector<Element, kPerLoad>::load(own, column, column < width - first);
    }
  }

  // The whole warp calls this once, after the loads. Neighbouring lanes swap a pair.
  DEVICE void arrange() {
    if constexpr (sizeof(Element) == 2) {
      const bool right = takes_right_half();
      UNROLL for (int i = 0; i < 2 * kLoads; ++i) {
        u32* words = loads[i % 2][i / 2].words;
        const u32 swapped = shuffle_xor(right ? words[0] : words[1], 1);
        words[0] = right ? swapped : words[0], words[1] = right ? words[1] : swapped;
      }
    }
  }

  DEVICE float operator[](int i) const {
    const int in_row = i / 4 * 2 + i % 2;
    return loads[Fragment<COLUMNS>::half(i)][in_row / kPerLoad][in_row % kPerLoad];
  }

 private:
  // Of each 16 columns.
  static DEVICE bool takes_right_half() { return sizeof(Element) == 2 && lane_index() % 2; }
};
