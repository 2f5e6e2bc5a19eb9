// The functions of C's math library, which NVRTC declares by itself, and two that count bits.
#pragma once

#include "ptx/thread.cuh"

DEVICE int set_bits(u64 bits) { return __popcll(bits); }
DEVICE int leading_zeros(u64 bits) { return __clzll(bits); }

// Rounds towards zero and saturates. A NaN gives 0.
DEVICE int truncated(float x) { return __float2int_rz(x); }
