// From products of queries and keys to the logits of the softmax. Every change of scores belongs
// here, for every kernel.
#pragma once

#include "attention/bias.cuh"

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// Logits are held in base 2, which saves a multiplication. With a bias they stay natural: the
// largest finite bias would overflow, and only a difference of logits may be converted.
template <class Config>
struct LogitUnits {
  static constexpr float kFromNatural = Config::has_bias ? 1 : kLog2e;
  static constexpr float kToNatural = Config::has_bias ? 1 : kLn2;
  static constexpr float kToBase2 = Config::has_bias ? kLog2e : 1;
};

// Changes the scores in place and returns a positive factor. Their product is the logit. The factor
// is left out because the exponential's multiply-add applies it for free.
// `after_tanh(scores)` sees the soft cap's values. `bias` is a BiasPatch, if the call has one.
template <class Config, int N, class Bias, class AfterTanh>
DEVICE float to_logits(Fragment<N>& scores, const Problem<Config>& problem, float scale,
                       const Bias& bias, AfterTanh after_tanh) {
  if constexpr (Config::has_soft_cap) {
    const float inner = scale * problem.inverse_soft_cap;
    UNROLL for (int i = 0; i < scores.kSize; ++i) {
      const float x = scores[i] * inner;
      scores[i] = is_same<typename Config::Element, float> ? exact_tanh(x) : fast_tanh(x);
    }
    after_tanh(scores);
    scale = problem.soft_cap;
  }
  if constexpr (Config::has_bias) {
    bias.add_to(scores, scale);
    return 1;
  }
  if (Config::has_soft_cap || scale > 0) return scale * kLog2e;
  scores.scale(scale);
  return kLog2e;
}

template <class Config, int N, class Bias>
DEVICE float to_logits(Fragment<N>& scores, const Problem<Config>& problem, float scale,
                       const Bias& bias) {
  return to_logits(scores, problem, scale, bias, [](const Fragment<N>&) {});
}
