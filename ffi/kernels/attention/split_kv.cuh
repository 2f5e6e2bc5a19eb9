// Split-KV, after Flash-Decoding: several blocks share the keys of one tile of queries. Each stores
// its own normalised output and log-sum-exp in float32, and combine.cuh joins them.
#pragma once

#include "attention/positions.cuh"
#include "attention/softmax.cuh"

// One of the shares into which a tile's keys are split.
struct KeySplit {
  int index, count;
};

template <class Element>
struct SplitOutput {
  Positions<Element> output;
  Global<float> partial_outputs;  // (batch, head, query, split, size). Absent with one split.
  Global<LogSumExp> partial_log_sum_exps;  // (batch, head, query, split)
  FastDivmod splits;

  // Stores one of a thread's two rows. `query` is its `Problem::query_index`. With one split the
  // row is final, and goes to the output and to `log_sum_exps`.
  template <int WIDTH>
  DEVICE void store_row(const Fragment<WIDTH>& values, int half, LogSumExp log_sum_exp, int batch,
                        Row row, i64 query, int split, const LogSumExps& log_sum_exps) const {
    const bool first_of_row = values.first_column() == 0;
    if (partial_outputs) {
      const i64 index = query * splits.value + split;
      values.store_row(half, partial_outputs, index * output.size, output.size);
      if (first_of_row) partial_log_sum_exps.store(index, log_sum_exp);
    } else {
      values.store_row(half, output.array, output.start(batch, row.head, row.position),
                       output.size);
      if (first_of_row) log_sum_exps.store(query, log_sum_exp);
    }
  }
};
