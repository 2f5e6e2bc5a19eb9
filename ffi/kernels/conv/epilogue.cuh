// What happens to a convolution's float32 sums before they are rounded and stored. Every kernel
// calls this, and jaxplay/_conv/backends/epilogue.py fills it in.
#pragma once

#include "common/packed_vector.cuh"

struct Epilogue {
  Global<float> bias;  // Per channel of the result. It may be absent.

  // A kernel then skips the epilogue, and must not call `for_channels`.
  DEVICE bool is_identity() const { return !bias; }

  // The epilogue of COUNT neighbouring channels. It is loaded once, for any number of pixels.
  template <int COUNT>
  struct Channels {
    PackedVector<float, COUNT> bias;

    // result = sum + bias
    DEVICE void apply(float& sum, int channel = 0) const { sum += bias[channel]; }
  };

  // `first` is a multiple of COUNT. Channels that are not `present` read nothing.
  template <int COUNT>
  DEVICE Channels<COUNT> for_channels(int first, bool present = true) const {
    return {PackedVector<float, COUNT>::load(bias, first, present)};
  }
};
