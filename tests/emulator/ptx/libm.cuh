// The host twin of ffi/kernels/ptx/libm.cuh.
#pragma once

#include <math.h>

#include "ptx/ptx.cuh"

inline int set_bits(u64 bits) { return __builtin_popcountll(bits); }
inline int leading_zeros(u64 bits) { return bits ? __builtin_clzll(bits) : 64; }

inline u32 opaque_zero() { return 0; }
constexpr bool kMergesComparisons = false;

inline Vector<float, 2> unit_circle(float angle) {
  return {float(cos(M_PI * angle)), float(sin(M_PI * angle))};
}

inline int truncated(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(x);
}

template <class T>
T rsqrt(T x) {
  return 1 / sqrt(x);
}
