// 8-bit values on their way to the tensor cores, which take them in 16 bits. Both 16-bit types hold
// every one exactly. Hopper's own FP8 products are not used: their sums lose long contexts.
#pragma once

#include "ptx/ptx.cuh"

// Two bytes of a word, as a pair of Elements.
template <class Element, class Stored, int LOW, int HIGH>
DEVICE u32 widen(u32 word) {
  if constexpr (is_same<Stored, i8>) {
    // As the last byte of the float 2^23, the value counts in ones.
    auto as_float = [&](int byte) {
      return float_from(pick_bytes(word ^ 0x80808080, 0x4b000000, 0x7650 + byte)) - (0x1p23f + 128);
    };
    return pack<Element>(as_float(LOW), as_float(HIGH));
  } else {
    // e5m2 is the upper half of a float16.
    const u32 pair = is_same<Stored, Float8E5M2>
                         ? pick_bytes(word, 0, HIGH << 12 | 0x404 | LOW << 4)
                         : e4m3_to_float16(pick_bytes(word, 0, 0x4400 | HIGH << 4 | LOW));
    if constexpr (is_same<Element, Float16>) return pair;
    const auto values = unpack<Float16>(pair);
    return pack<Element>(values.at[0], values.at[1]);
  }
}
