// Adds float32 partial sums in a fixed order, so that the result repeats bit for bit.
#pragma once

#include "common/warp.cuh"

// Four lanes share four neighbouring values, and each takes every fourth split.
template <class Config>
struct SumPartials {
  using Element = typename Config::Element;
  static constexpr int kThreads = 256;

  struct Arguments {
    Global<float> partials;  // (split, value)
    Global<Element> total;
    i64 values;  // A multiple of 4.
    int splits;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const int lane = lane_index();
    const i64 first = i64(block_index()) * kThreads + thread_index() - lane + lane % 8 * 4;
    const bool inside = first < arguments.values;

    Vector<float, 4> sum = {};
    for (int split = lane / 8; inside && split < arguments.splits; split += 4) {
      const auto part =
          arguments.partials.template load<Vector<float, 4>>(split * arguments.values + first);
      UNROLL for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      sum.at[i] += shuffle_xor(sum.at[i], 8);
      sum.at[i] += shuffle_xor(sum.at[i], 16);
    }

    if (!inside || lane >= 8) return;
    if constexpr (is_same<Element, float>) {
      arguments.total.store(first, sum);
    } else {
      arguments.total.store(first, Vector<u32, 2>{pack<Element>(sum.at[0], sum.at[1]),
                                                  pack<Element>(sum.at[2], sum.at[3])});
    }
  }
};
