// TF32, the format in which tensor cores read float32: they ignore the last 13 bits.
#pragma once

#include "ptx/ptx.cuh"

DEVICE float truncate_to_tf32(float x) { return float_from(bits_of(x) & 0xffffe000); }

// Adds half a unit, so that the tensor cores' truncation rounds to nearest. Unlike `cvt.rna`, it
// keeps the largest floats finite: an infinity would turn a weight of zero into NaN.
DEVICE float round_for_tf32(float x) {
  constexpr float kLargestTf32 = 0x1.ffcp127f;
  return magnitude(x) < kLargestTf32 ? float_from(bits_of(x) + 0x1000) : x;
}
