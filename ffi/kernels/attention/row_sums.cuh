// Sums over each query's keys, which tell how far rounding has moved rowsum(dS) from its true
// value. jaxplay/_attention/lowering/key_offset.py corrects the query gradient with them.
#pragma once

#include "attention/mod_gradients.cuh"

// With one sum, it is of dS as the tensor cores take it. With three, the first is of what that
// rounding changed, the second of the logits' gradients, and the third of P times the logits'
// slopes.
enum RowSum { kOfRounded, kOfLogitGradients, kOfSlopes };

// The patch is transposed, so a query is one of its columns.
template <class Patch, int N>
DEVICE void add_row_sum(RowSum which, const Fragment<N>& terms, const Patch& patch) {
  const auto& sums = patch.problem.mods.sums[Patch::Config::Mods::kSites + which];
  const i64 first = patch.batch * sums.batch_stride + patch.head * sums.head_stride + patch.column;
  sum_columns(terms, [&](int column, float sum) {
    if (column < N && patch.column + column < sums.length)
      add_to_sum(sums.array, first + column, sum);
  });
}
