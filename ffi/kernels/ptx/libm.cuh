// The functions of C's math library, which NVRTC declares by itself, and a few of CUDA's own.
#pragma once

#include "ptx/thread.cuh"

DEVICE int set_bits(u64 bits) { return __popcll(bits); }
DEVICE int leading_zeros(u64 bits) { return __clzll(bits); }

// A zero that the compiler cannot see through. Every grid has one axis.
DEVICE u32 opaque_zero() { return gridDim.z - 1; }

// Whether the compiler turns `a < r && b < r` into `max(a, b) < r`.
constexpr bool kMergesComparisons = __CUDA_ARCH__ >= 1000;

// The cosine and the sine of an angle in half turns.
DEVICE Vector<float, 2> unit_circle(float angle) {
  Vector<float, 2> point;
  sincospif(angle, point.at + 1, point.at);
  return point;
}

// Rounds towards zero and saturates. A NaN gives 0.
DEVICE int truncated(float x) { return __float2int_rz(x); }
