// A norm and its activation, on a convolution's input. jaxplay/_ops/conv/backends/prologue.py gives
// the formula.
#pragma once

#include "common/packed_vector.cuh"

struct PrologueOperands {
  Global<float> center, scale, shift;  // (image, channel)
};

// The prologue of COUNT neighbouring channels of one image. It is loaded once, for many pixels.
template <class Config, int COUNT>
class Prologue {
  using Floats = PackedVector<float, COUNT>;

 public:
  // `first` counts the channels of all images. Channels that are not `present` read nothing.
  DEVICE Prologue(const PrologueOperands& from, i64 first, bool present)
      : center_(Floats::load(from.center, first, present)),
        scale_(Floats::load(from.scale, first, present)),
        shift_(Floats::load(from.shift, first, present)) {}

  template <class Element>
  DEVICE PackedVector<Element, COUNT> apply(const PackedVector<Element, COUNT>& values) const {
    float results[COUNT];
    UNROLL for (int c = 0; c < COUNT; ++c) {
      const float normalised = multiply_add(values[c] - center_[c], scale_[c], shift_[c]);
      results[c] = Config::PrologueFunction::apply(values[c], normalised, values[c]);
    }
    return values.rounding(results);
  }

 private:
  Floats center_, scale_, shift_;
};
