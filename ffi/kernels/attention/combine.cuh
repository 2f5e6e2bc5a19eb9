// The combine kernel of split-KV. It weighs the splits of each head of each query:
//
//   w_i = exp(lse_i - max lse)    O = sum(w_i O_i) / sum(w_i)    lse = max lse + log sum(w_i)
//
// A warp takes a slice of 128 features of a row, in runs of 32. Eight lanes span a run, so it reads
// four splits at a time.
#pragma once

#include "attention/split_kv.cuh"
#include "common/packed_vector.cuh"

// `from` has the partial results, of which this row's start at `first`, and the output. One lane of
// the row's first slice calls store_sum(its log-sum-exp).
template <class Results, class StoreSum>
DEVICE void combine_splits(const Results& from, i64 first, int splits, int slice, i64 output_start,
                           StoreSum store_sum) {
  constexpr int kRuns = 4, kRun = 32;
  const int size = from.output.size, lane = lane_index();
  const int feature = kRuns * kRun * slice + 4 * (lane % 8);
  float top = -kLargestFloat;
  for (int split = lane; split < splits; split += kWarp) {
    top = maximum(top, from.partial_log_sum_exps.load(first + split).rounded);
  }
  UNROLL for (int step = 1; step < kWarp; step *= 2) top = maximum(top, shuffle_xor(top, step));

  float total = 0, sums[kRuns][4] = {};
  for (int split = lane / 8; split < splits; split += 4) {
    const LogSumExp own = from.partial_log_sum_exps.load(first + split);
    const float weight = fast_exp2((own.rounded - top + own.remainder) * kLog2e);
    total += weight;
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const auto four = from.partial_outputs.template load<Vector<float, 4>>(
          (first + split) * size + imin(feature + run * kRun, size - 4));
      UNROLL for (int i = 0; i < 4; ++i) sums[run][i] += weight == 0 ? 0 : weight * four.at[i];
    }
  }

  auto over_splits = [](float part) {
    part += shuffle_xor(part, 8);
    return part + shuffle_xor(part, 16);
  };
  total = over_splits(total);
  using Element = typename decltype(from.output)::Element;
  UNROLL for (int run = 0; run < kRuns; ++run) {
    UNROLL for (int i = 0; i < 4; ++i) {
      sums[run][i] = over_splits(sums[run][i]) * (total == 0 ? 0 : fast_reciprocal(total));
    }
    if (lane >= 8 || feature + run * kRun >= size) continue;
    from.output.array.store(output_start + feature + run * kRun,
                            PackedVector<Element, 4>::rounding(sums[run]));
  }
  if (slice == 0 && lane == 0) store_sum(LogSumExp::of(top, total));
}

template <class Config>
struct Combine {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp;

  struct Arguments {
    SplitOutput<typename Config::Element> split;
    LogSumExps log_sum_exps;
    FastDivmod slices, queries, heads;
    int rows;
  };

  struct Storage {};

  static DEVICE void run(const Arguments& arguments) {
    const auto& from = arguments.split;
    int row = block_index() * kWarps + warp_index();
    const int slice = arguments.slices.divmod(row);
    if (row >= arguments.rows) return;
    int batch = row;
    const int query = arguments.queries.divmod(batch), head = arguments.heads.divmod(batch);
    combine_splits(from, i64(row) * from.splits.value, from.splits.value, slice,
                   from.output.start(batch, head, query),
                   [&](LogSumExp total) { arguments.log_sum_exps.store(row, total); });
  }
};
