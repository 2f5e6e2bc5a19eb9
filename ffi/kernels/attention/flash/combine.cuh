// Joins the splits of a decoding call whose keys were split. A block takes one head of one query.
#pragma once

#include "attention/flash/forward_producer.cuh"

template <class Config>
struct FlashCombine {
  using Element = typename Config::Element;
  static constexpr int kThreads = 128;  // Two features each.

  struct Arguments {
    Decoding<Element> decoding;
    LogSumExps log_sum_exps;
    FastDivmod queries, heads;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const auto& decoding = arguments.decoding;
    const int splits = decoding.splits.value, feature = 2 * thread_index();
    if (feature >= decoding.value_size) return;
    const i64 first = i64(block_index()) * splits;

    float top = -kLargestFloat;
    for (int split = 0; split < splits; ++split) {
      top = maximum(top, decoding.partial_log_sum_exps.load(first + split).rounded);
    }
    float total = 0, sums[2] = {};
    for (int split = 0; split < splits; ++split) {
      const LogSumExp own = decoding.partial_log_sum_exps.load(first + split);
      const float weight = fast_exp2((own.rounded - top + own.remainder) * kLog2e);
      const auto pair = decoding.partial_outputs.template load<Vector<float, 2>>(
          (first + split) * decoding.value_size + feature);
      total += weight;
      UNROLL for (int i = 0; i < 2; ++i) sums[i] += weight == 0 ? 0 : weight * pair.at[i];
    }

    int batch = block_index();
    const int query = arguments.queries.divmod(batch);
    const int head = arguments.heads.divmod(batch);
    const float normaliser = total == 0 ? 0 : fast_reciprocal(total);
    decoding.output.store(decoding.row_start(batch, head, query) + feature,
                          pack<Element>(sums[0] * normaliser, sums[1] * normaliser));
    if (feature == 0) arguments.log_sum_exps.store(block_index(), LogSumExp::of(top, total));
  }
};
