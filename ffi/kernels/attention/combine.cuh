// The combine kernel of split-KV. A block takes one head of one query, and weighs its splits:
//
//   w_i = exp(lse_i - max lse)    O = sum(w_i O_i) / sum(w_i)    lse = max lse + log sum(w_i)
#pragma once

#include "attention/split_kv.cuh"

template <class Config>
struct Combine {
  using Element = typename Config::Element;
  static constexpr int kThreads = 128;  // Two features each.

  struct Arguments {
    SplitOutput<Element> split;
    LogSumExps log_sum_exps;
    FastDivmod queries, heads;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const auto& from = arguments.split;
    const int splits = from.splits.value, feature = 2 * thread_index();
    if (feature >= from.output.size) return;
    const i64 first = i64(block_index()) * splits;

    float top = -kLargestFloat;
    for (int split = 0; split < splits; ++split) {
      top = maximum(top, from.partial_log_sum_exps.load(first + split).rounded);
    }
    float total = 0, sums[2] = {};
    for (int split = 0; split < splits; ++split) {
      const LogSumExp own = from.partial_log_sum_exps.load(first + split);
      const float weight = fast_exp2((own.rounded - top + own.remainder) * kLog2e);
      const auto pair = from.partial_outputs.template load<Vector<float, 2>>(
          (first + split) * from.output.size + feature);
      total += weight;
      UNROLL for (int i = 0; i < 2; ++i) sums[i] += weight == 0 ? 0 : weight * pair.at[i];
    }

    int batch = block_index();
    const int query = arguments.queries.divmod(batch);
    const int head = arguments.heads.divmod(batch);
    const float normaliser = total == 0 ? 0 : fast_reciprocal(total);
    from.output.array.store(from.output.start(batch, head, query) + feature,
                            pack<Element>(sums[0] * normaliser, sums[1] * normaliser));
    if (feature == 0) arguments.log_sum_exps.store(block_index(), LogSumExp::of(top, total));
  }
};
