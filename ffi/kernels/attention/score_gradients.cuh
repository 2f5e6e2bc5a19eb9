// The backward's work on a patch of scores: P = exp(logits - log_sum_exp) and dS = P (dP - delta).
#pragma once

#include "attention/dropout.cuh"
#include "attention/logits.cuh"
#include "attention/mask.cuh"

// What the backward needs to know of each query, in float32. Two neighbouring queries keep each
// field together, so that one load serves a thread's pair of columns.
template <class Config>
struct Statistics {
  static constexpr int kLogSumExp = 0;  // In LogitUnits. Infinite if the query has no weights.
  static constexpr int kDelta = 1;      // sum(output * its gradient) - the gradient of log_sum_exp.
  static constexpr int kRemainder = 2;  // Of log_sum_exp, in base 2. Only with a bias.
  static constexpr int kFields = Config::has_bias ? 3 : 2;

  static constexpr int index(int query, int field) {
    return query / 2 * 2 * kFields + 2 * field + query % 2;
  }
};

// The derivative of the soft cap. float16 holds it well enough for 16-bit inputs.
template <class Element, int N>
struct Slopes {
  static constexpr bool kPacked = sizeof(Element) == 2;
  u32 words[kPacked ? N / 4 : N / 2];

  DEVICE void keep(const Fragment<N>& tanh) {
    auto slope = [&](int i) { return multiply_add(tanh[i], -tanh[i], 1); };
    UNROLL for (int i = 0; i < tanh.kSize; i += 2) {
      if constexpr (kPacked) {
        words[i / 2] = pack<Float16>(slope(i), slope(i + 1));
      } else {
        words[i] = bits_of(slope(i)), words[i + 1] = bits_of(slope(i + 1));
      }
    }
  }

  DEVICE float operator[](int i) const {
    if constexpr (kPacked) return unpack<Float16>(words[i / 2]).at[i % 2];
    return float_from(words[i]);
  }
};

// `statistics(i, field)` gives that field for the query of value i of the fragment.
template <class Config, int N>
struct ScoreGradients {
  using Fields = Statistics<Config>;

  Fragment<N> scores;     // S, then P, then P after dropout but before its gain.
  Fragment<N> gradients;  // dP, then dS.
  If<Config::has_soft_cap, Slopes<typename Config::Element, N>> slopes;

  template <class Bias>
  DEVICE float make_logits(const Problem<Config>& problem, float scale, const Bias& bias) {
    const float factor = to_logits(scores, problem, scale, bias, [&](const auto& tanh) {
      if constexpr (Config::has_soft_cap) slopes.keep(tanh);
    });
    if constexpr (Config::has_bias) {
      // Looking for a NaN costs a quarter of what guarding each sum would.
      float probes[4] = {};
      UNROLL for (int i = 0; i < scores.kSize; i += 2) {
        probes[i / 2 % 4] = multiply_add(scores[i], scores[i + 1], probes[i / 2 % 4]);
      }
      const float probe = (probes[0] + probes[1]) + (probes[2] + probes[3]);
      if (ballot(probe != probe)) bias.hide_nans(scores);
    }
    return factor;
  }

  template <class Get>
  DEVICE void make_weights(float factor, Get statistics) {
    UNROLL for (int i = 0; i < scores.kSize; ++i) {
      float exponent = multiply_add(scores[i], factor, -statistics(i, Fields::kLogSumExp));
      if constexpr (Config::has_bias) {
        exponent = multiply_add(exponent, kLog2e, -statistics(i, Fields::kRemainder));
      }
      scores[i] = fast_exp2(exponent);
    }
  }

  template <class Patch, class Get>
  DEVICE void differentiate(const Patch& patch, Get statistics, bool adds_to_bias = true) {
    if constexpr (Config::has_dropout) {
      for_each_draw<N>(patch, [&](int i, bool kept) {
        const float gain = kept ? patch.problem.dropout_gain : 0;
        gradients[i] = scores[i] * multiply_add(gradients[i], gain, -statistics(i, Fields::kDelta));
        scores[i] = kept ? scores[i] : 0;
      });
    } else {
      UNROLL for (int i = 0; i < scores.kSize; ++i) {
        gradients[i] = scores[i] * (gradients[i] - statistics(i, Fields::kDelta));
      }
    }
    if constexpr (Config::bias_gradient) {
      if (adds_to_bias) add_bias_gradient(gradients, patch);
    }
    if constexpr (Config::has_soft_cap) {
      UNROLL for (int i = 0; i < scores.kSize; ++i) gradients[i] *= slopes[i];
    }
  }
};
