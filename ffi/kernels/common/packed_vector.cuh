// A few neighbouring elements of an array, which a thread moves in one access.
#pragma once

#include "common/warp.cuh"

template <class Element, int COUNT>
struct alignas(imin(16, sizeof(Element) * COUNT)) PackedVector {
  static constexpr int kBytes = sizeof(Element) * COUNT;
  Either<kBytes == 2, u16, u32> words[ceil_div(kBytes, 4)];

  DEVICE float operator[](int i) const {
    if constexpr (is_same<Element, float>) {
      return float_from(words[i]);
    } else {
      return unpack<Element>(words[i / 2]).at[i % 2];
    }
  }

  static DEVICE PackedVector rounding(const float* values) {
    PackedVector vector;
    UNROLL for (int i = 0; i < ceil_div(kBytes, 4); ++i) {
      if constexpr (is_same<Element, float>) {
        vector.words[i] = bits_of(values[i]);
      } else {
        vector.words[i] = pack<Element>(values[2 * i], COUNT > 1 ? values[2 * i + 1] : 0);
      }
    }
    return vector;
  }

  // From a Global or a Cursor. What is not `present` is not read, and gives zeros.
  template <class Array>
  static DEVICE PackedVector load(const Array& array, i64 index, bool present = true) {
    return present ? array.template load<PackedVector>(index) : PackedVector{};
  }
};
