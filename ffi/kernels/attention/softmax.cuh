// The online softmax of a thread's two rows.
#pragma once

#include "attention/logits.cuh"

struct Softmax {
  // A row's reference stays put until a logit exceeds it by this much, in base 2. Weights then stay
  // below 2^8, which float16 holds, and most tiles need not rescale the output.
  static constexpr float kSlack = 8;
  static constexpr float kNothingSeen = -3.4e38f;

  float reference[2] = {kNothingSeen, kNothingSeen};
  float sum[2] = {0, 0};  // Over this thread's columns only.
  float shrink[2];        // What the last update did to earlier weights.

  // Turns scores into unnormalised weights. Returns whether any row of the warp must shrink.
  template <int N>
  DEVICE bool update(Fragment<N>& scores, float factor) {
    // Two chains per row, to hide the latency of each instruction.
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL for (int i = 4; i < scores.kSize; ++i) top[i % 4] = maximum(top[i % 4], scores[i]);

    bool moved = false;
    UNROLL for (int row = 0; row < 2; ++row) {
      const float largest = quad_maximum(maximum(top[2 * row], top[2 * row + 1])) * factor;
      const bool exceeds = largest > reference[row] + kSlack;
      const float next = exceeds ? largest : reference[row];
      shrink[row] = fast_exp2(reference[row] - next);
      reference[row] = next;
      moved |= exceeds;
    }

    UNROLL for (int i = 0; i < scores.kSize; ++i) {
      scores[i] = fast_exp2(multiply_add(scores[i], factor, -reference[scores.half(i)]));
    }
    float total[4] = {scores[0], scores[1], scores[2], scores[3]};
    UNROLL for (int i = 4; i < scores.kSize; ++i) total[i % 4] += scores[i];
    UNROLL for (int row = 0; row < 2; ++row) {
      sum[row] = multiply_add(sum[row], shrink[row], total[2 * row] + total[2 * row + 1]);
    }
    return ballot(moved) != 0;
  }

  struct Result {
    float normaliser[2];  // 0 for a row that saw no key.
    float log_sum_exp[2];
  };

  DEVICE Result finish() const {
    Result result;
    UNROLL for (int row = 0; row < 2; ++row) {
      const float total = quad_sum(sum[row]);
      result.normaliser[row] = total == 0 ? 0 : fast_reciprocal(total);
      result.log_sum_exp[row] = (reference[row] + fast_log2(total)) * kLn2;
    }
    return result;
  }
};
