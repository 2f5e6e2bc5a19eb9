// Runs the code that jaxplay/_ops/attention/mods/code.py writes for a user's functions.
//
// Each function of Config::Mods gives a float for one score. The mask's is the score, or -inf.
#pragma once

#include "common/fragment.cuh"
#include "common/scalar_array.cuh"

// A table with a row for each (batch, head), or with strides of zero an array that a mod captured.
struct ModArray {
  ScalarArray first;
  i64 batch_stride, head_stride;  // In bytes.

  DEVICE ScalarArray of(int batch, int head) const {
    return {first.bytes, first.start + batch * batch_stride + head * head_stride};
  }
};

// Where the backward adds up a gradient: see mod_gradients.cuh.
template <class Sum>
struct ModSums {
  Global<Sum> array;              // (copy, batch, head, place)
  i64 batch_stride, head_stride;  // In places.
  int start, length;              // Of a head's places. Place 0 lies at `start`.
  int last_copy;                  // One less than a power of two.
};

template <class Config>
struct ModOperands {
  ModArray arrays[Config::Mods::kArrays];
  ModSums<Either<Config::exact_sums, u64, float>> sums[Config::Mods::kSites];
};

// A query or a key: `corner + run + low`. The corner is a multiple of `alignment`, and the rest is
// less than that. The run is a constant multiple of 8, and `low` is less than 8.
struct ModPosition {
  int value, corner = value, alignment = 1, run = 0, low = 0;
};

// The function's value for each score of a patch.
//
// Every score calls it with a position that is the thread's first plus a constant. The compiler
// then computes once what a row, a column or a diagonal shares.
template <class Function, class Patch, int N>
DEVICE Fragment<N> evaluate(const Patch& patch, const Fragment<N>& scores,
                            const Fragment<N>& gradients) {
  using Config = typename Patch::Config;
  constexpr int kArrays = Config::Mods::kArrays;
  constexpr int kAlignment = N & -N;  // A patch starts at a multiple of N.
  const int first_column = patch.column + Fragment<N>::first_column();
  const int first_row = patch.own_row(0).position;
  Fragment<N> results;
  UNROLL for (int half = 0; half < 2; ++half) {
    const auto own = patch.own_row(half);
    const int rows_down = Config::packs_heads ? own.position - first_row : 8 * half;
    ScalarArray arrays[kArrays];
    UNROLL for (int j = 0; j < kArrays; ++j) {
      arrays[j] = patch.problem.mods.arrays[j].of(patch.batch, own.head);
    }
    auto at = [&](int step, float score, float gradient) {
      const ModPosition row = {first_row + rows_down};
      const ModPosition column = {
          first_column + step, patch.column + step / kAlignment * kAlignment, kAlignment,
          step % kAlignment / 8 * 8, Fragment<N>::first_column() + step % 8};
      const int ahead = (first_column - first_row) + (step - rows_down);
      return Config::rows_are_keys ? Function::of(arrays, score, gradient, column, row, -ahead)
                                   : Function::of(arrays, score, gradient, row, column, ahead);
    };
    auto index = [&](int j) { return j / 2 * 4 + 2 * half + j % 2; };

    if constexpr (Function::kUnrolled) {
      UNROLL for (int j = 0; j < N / 4; ++j) {
        const int i = index(j);
        results[i] = at(scores.column_step(i), scores[i], gradients[i]);
      }
    } else {
      // A loop cannot index registers, so these go through local memory.
      float values[N / 4], factors[N / 4];
      UNROLL for (int j = 0; j < N / 4; ++j) {
        values[j] = scores[index(j)], factors[j] = gradients[index(j)];
      }
      NO_UNROLL for (int j = 0; j < N / 4; ++j) {
        values[j] = at(j / 2 * 8 + j % 2, values[j], factors[j]);
      }
      UNROLL for (int j = 0; j < N / 4; ++j) results[index(j)] = values[j];
    }
  }
  return results;
}
