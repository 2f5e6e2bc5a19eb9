// Adds float32 partial sums in a fixed order, so that the result repeats bit for bit.
#pragma once

#include "conv/epilogue.cuh"

// `ways` threads share four neighbouring values, and take the splits in turn.
template <class Config>
struct SumPartials {
  using Element = typename Config::Result;
  using Four = Vector<float, 4>;
  static constexpr int kThreads = 256, kWays = Config::ways, kFours = kThreads / kWays;

  struct Arguments {
    Global<float> partials;  // (split, value)
    Global<Element> total;
    i64 values;
    i64 split_stride;  // A multiple of 4.
    int splits, channels;
    Epilogue<Config> epilogue;
  };

  struct Storage {
    Shared<Four> sums[kWays][kFours];
  };

  static DEVICE void add(Four& sum, const Four& part) {
    UNROLL for (int i = 0; i < 4; ++i) sum.at[i] += part.at[i];
  }

  static DEVICE void run(const Arguments& arguments) {
    Storage& shared = shared_storage<Storage>();
    const int four = thread_index() % kFours, way = thread_index() / kFours;
    const i64 first = 4 * (i64(block_index()) * kFours + four);
    const int splits = first < arguments.values ? arguments.splits : 0;

    Four sum = {};
    for (int split = way; split < splits; split += kWays) {
      add(sum, arguments.partials.template load<Four>(split * arguments.split_stride + first));
    }
    shared.sums[way][four].store(sum);
    sync_block();  // The first way reads the sums of all the others.
    if (way > 0) return;

    UNROLL for (int i = 1; i < kWays; ++i) add(sum, shared.sums[i][four].load());
    if (const auto& epilogue = arguments.epilogue; !epilogue.is_identity()) {
      if (first >= arguments.values) return;
      epilogue.finish(epilogue.template for_channels<4>(u32(first) % arguments.channels), sum.at,
                      epilogue.template load_side<4>(first), arguments.total, first);
    } else if (first + 4 <= arguments.values) {
      arguments.total.store(first, PackedVector<Element, 4>::rounding(sum.at));
    } else {
      UNROLL for (int i = 0; i < 3; ++i) {
        if (first + i >= arguments.values) break;
        arguments.total.store(first + i, PackedVector<Element, 1>::rounding(sum.at + i));
      }
    }
  }
};
