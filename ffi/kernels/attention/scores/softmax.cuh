// The online softmax of a thread's two rows. For each tile of logits s:
//
//   m' = max(m, s)    P = exp(s - m')    sum' = sum exp(m - m') + sum(P)
//
// and the caller rescales its output by exp(m - m') too.
//
// Any m gives the same result. Weights that are rounded to FP8 must use its small range, however
// far below the row's maximum a tile lies. So there m is each tile's own maximum, and may fall.
#pragma once

#include "attention/scores/bias.cuh"

// Large logits leave a float32 log-sum-exp no digits for the log of the sum, which the backward
// needs. So the forward also keeps what its rounding lost.
struct alignas(8) LogSumExp {
  float rounded, remainder;

  // top + log(total), which is -inf for a total of zero.
  static DEVICE LogSumExp of(float top, float total) {
    const float log2_total = fast_log2(total), rounded = multiply_add(log2_total, kLn2, top);
    return {rounded, total == 0 ? 0 : multiply_add(log2_total, kLn2, top - rounded)};
  }
};

struct LogSumExps {
  Global<float> rounded, remainders;  // (batch, head, query)

  DEVICE void store(i64 index, LogSumExp value) const {
    rounded.store(index, value.rounded);
    remainders.store(index, value.remainder);
  }
};

// A score times its row's factor is a logit. A float stands for the factor of both rows.
using RowFactors = Vector<float, 2>;
DEVICE float of_row(float factor, int) { return factor; }
DEVICE float of_row(const RowFactors& factors, int row) { return factors.at[row]; }

template <class Config>
struct Softmax {
  using Element = typename Config::Element;

  // Conditional rescaling: the row maximum stays put until a logit exceeds it by 8, in base 2.
  // Weights then stay below 2^8, which float16 holds, and most tiles need not rescale the output.
  static constexpr float kRescaleThreshold = 8 * kLn2;
  // FP8 weights, and so the sums, are 2^kGain times too large. A tile's m lies at most kDeepest
  // below the row's maximum, which keeps the rescaled sums finite.
  static constexpr int kGain = Config::quantised ? 8 : 0;
  static constexpr float kDeepest = 20;

  float row_max[2];
  float peak[2];     // The largest logit so far. Only FP8 weights need it.
  float own_max[2];  // If Config::reports_max: the largest logit of this thread's columns.
  float sum[2];      // Over this thread's columns only.
  float rescale[2];  // What the last `update_max` did to earlier weights.
  float offset[2];   // What the last `update_max` left for `to_exponents` to subtract, in base 2.

  // A sink is the first logit that a row sees. If its keys are split, only one split may count it.
  template <class Patch>
  DEVICE void start(const Patch& patch, bool with_sinks) {
    UNROLL for (int row = 0; row < 2; ++row) {
      row_max[row] = peak[row] = -kLargestFloat;
      own_max[row] = -kInfinity;
      sum[row] = 0;
      if (!Config::has_sinks || !with_sinks) continue;
      const float sink = patch.problem.sinks.at(patch.batch, patch.own_row(row).head);
      if (sink == -kInfinity) continue;
      row_max[row] = peak[row] = sink == kInfinity ? kLargestFloat : sink;
      // Four lanes share a row, so each holds a quarter of the sink's weight of 1.
      sum[row] = 0.25f * (1 << kGain);
    }
  }

  // Raises the maxima that these scores exceed. Returns whether the warp must rescale its output.
  template <int N, class Factor, class Bias>
  DEVICE bool update_max(Fragment<N>& scores, Factor factor, const Bias& bias) {
    Pair largest = own_largest(scores, factor);
    bool unusual = false;
    UNROLL for (int row = 0; row < 2; ++row) {
      rescale[row] = 1;
      offset[row] = row_max[row] * kLog2e;
      unusual |=
          !(largest.at[row] <= row_max[row] + kRescaleThreshold) | is_far<Element>(row_max[row]);
    }
    if (!Config::quantised && !ballot(unusual)) {
      keep_largest(largest);
      return false;
    }

    // In 16 bits, the rest runs only for a warp that has met a new maximum, a huge one, or a NaN.
    if constexpr (ScoreChanges<Config>::kLeavesNans) {
      if (ballot(largest.at[0] != largest.at[0] || largest.at[1] != largest.at[1])) {
        bias.hide_nans(scores);
        largest = own_largest(scores, factor);
      }
    }
    keep_largest(largest);
    float far_top[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      const float top = quad_maximum(largest.at[row]);
      float next = top > row_max[row] + kRescaleThreshold ? top : row_max[row];
      if constexpr (Config::quantised) {
        peak[row] = maximum(peak[row], top);
        next = maximum(top, peak[row] - kDeepest);
      }
      rescale[row] = fast_exp2((row_max[row] - next) * kLog2e);
      sum[row] *= rescale[row];
      row_max[row] = next;
      offset[row] = (is_far<Element>(next) ? 0 : next * kLog2e) - kGain;
      far_top[row] = is_far<Element>(next) && top != -kInfinity ? next : 0;
    }
    if (ballot(far_top[0] != 0 || far_top[1] != 0)) {
      UNROLL for (int i = 0; i < scores.kSize; ++i) {
        scores[i] =
            lower_logit<Config>(scores[i], of_row(factor, scores.half(i)), far_top[scores.half(i)]);
      }
    }
    return true;
  }

  // (s - m) log2 e, in place, for the scores that `update_max` has just seen.
  template <int N, class Factor>
  DEVICE void to_exponents(Fragment<N>& scores, Factor factor) const {
    UNROLL for (int i = 0; i < scores.kSize; ++i) {
      const int row = scores.half(i);
      scores[i] = multiply_add(scores[i], of_row(factor, row) * kLog2e, -offset[row]);
    }
  }

  // Turns those exponents into the weights P, in place.
  template <int N>
  DEVICE void exponentiate(Fragment<N>& scores) {
    UNROLL for (int i = 0; i < scores.kSize; ++i) scores[i] = fast_exp2(scores[i]);
    float total[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL for (int i = 4; i < scores.kSize; ++i) total[i % 4] += scores[i];
    UNROLL for (int row = 0; row < 2; ++row) sum[row] += total[2 * row] + total[2 * row + 1];
  }

  struct Result {
    float normaliser[2];  // Includes dropout's gain. 0 for a row that saw nothing.
    LogSumExp log_sum_exp[2];
    float own_max[2];
  };

  // Adds up the sums of the four lanes that share each row.
  DEVICE Result finish(const Problem<Config>& problem) const {
    const float gain = Config::has_dropout ? problem.dropout_gain : 1;
    Result result;
    UNROLL for (int row = 0; row < 2; ++row) {
      const float total = quad_sum(sum[row]);
      result.normaliser[row] = total == 0 ? 0 : fast_reciprocal(total) * gain;
      result.own_max[row] = own_max[row];
      result.log_sum_exp[row] = LogSumExp::of(row_max[row], total * (1.f / (1 << kGain)));
    }
    return result;
  }

  // Raises each row's entry of `max_logits`, which starts as zero, to an integer that is ordered as
  // its largest logit is. So blocks that split a row's keys need no other step. A tile has `height`
  // queries.
  template <class Patch>
  static DEVICE void report_max(const Result& result, const Patch& patch, int height) {
    UNROLL for (int half = 0; Config::reports_max && half < 2; ++half) {
      float top = result.own_max[half];
      UNROLL for (int step = 1; step < 4; step *= 2) top =
          maximum_or_nan(top, shuffle_xor(top, step));
      const Row row = patch.own_row(half);
      const int end = imin(patch.tile_row + height, patch.problem.queries);
      if (row.position >= end || Fragment<8>::first_column() > 0) continue;
      const u32 bits = bits_of(top), ordered = top < 0 ? ~bits : bits | 1u << 31;
      patch.problem.max_logits.raise_to(patch.problem.query_index(patch.batch, row), ordered);
    }
  }

 private:
  using Pair = Vector<float, 2>;

  DEVICE void keep_largest(const Pair& largest) {
    UNROLL for (int row = 0; Config::reports_max && row < 2; ++row) {
      own_max[row] = maximum_or_nan(own_max[row], largest.at[row]);
    }
  }

  // The largest logit among this thread's columns of each row, or a NaN that is among them.
  template <int N, class Factor>
  static DEVICE Pair own_largest(const Fragment<N>& scores, Factor factor) {
    // Two chains per row, to hide the latency of each instruction.
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL for (int i = 4; i < scores.kSize; ++i) {
      top[i % 4] = maximum_or_nan(top[i % 4], scores[i]);
    }
    return {maximum_or_nan(top[0], top[1]) * of_row(factor, 0),
            maximum_or_nan(top[2], top[3]) * of_row(factor, 1)};
  }
};
