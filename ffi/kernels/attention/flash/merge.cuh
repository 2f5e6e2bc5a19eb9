// Joins the parts of a decoding call whose keys were split. A block takes one head of one query.
#pragma once

#include "attention/flash/forward_loader.cuh"

template <class Config>
struct FlashMerge {
  using Element = typename Config::Element;
  static constexpr int kThreads = 128;  // Two features each.

  struct Arguments {
    Decoding<Element> decoding;
    LogSumExps log_sum_exps;
    Divisor queries, heads;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const auto& decoding = arguments.decoding;
    const int parts = decoding.parts.value, feature = 2 * thread_index();
    if (feature >= decoding.value_size) return;
    const i64 first = i64(block_index()) * parts;

    float top = -kLargestFloat;
    for (int part = 0; part < parts; ++part) {
      top = maximum(top, decoding.partial_log_sum_exps.load(first + part).rounded);
    }
    float total = 0, sums[2] = {};
    for (int part = 0; part < parts; ++part) {
      const LogSumExp own = decoding.partial_log_sum_exps.load(first + part);
      const float weight = fast_exp2((own.rounded - top + own.remainder) * kLog2e);
      const auto pair = decoding.partial_outputs.template load<Vector<float, 2>>(
          (first + part) * decoding.value_size + feature);
      total += weight;
      UNROLL for (int i = 0; i < 2; ++i) sums[i] += weight == 0 ? 0 : weight * pair.at[i];
    }

    int batch = block_index();
    const int query = arguments.queries.take_remainder(batch);
    const int head = arguments.heads.take_remainder(batch);
    const float normaliser = total == 0 ? 0 : fast_reciprocal(total);
    decoding.output.store(decoding.row_start(batch, head, query) + feature,
                          pack<Element>(sums[0] * normaliser, sums[1] * normaliser));
    if (feature == 0) arguments.log_sum_exps.store(block_index(), LogSumExp::of(top, total));
  }
};
