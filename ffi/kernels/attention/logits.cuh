// From products of queries and keys to the logits of the softmax. Every change of scores belongs
// here, for every kernel.
#pragma once

#include "attention/bias.cuh"

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// A weight is exp(logit - top), where top is near the row's largest logit. One multiply-add gives
// its exponent in base 2: score * (factor * log2 e) - top * log2 e. Rounding the last term moves
// the weights by |top| * 2^-24, so a top that is far from zero is subtracted beforehand instead.
template <class Element>
DEVICE bool is_far(float top) {
  return magnitude(top) > (sizeof(Element) == 2 ? 1024 : 64);
}

// The score whose logit is lower by `top`. The logit is rounded first, as it was to give `top`, so
// the row's largest one gives exactly zero.
template <class Config>
DEVICE float lower_logit(float score, float factor, float top) {
  if constexpr (Config::has_bias) return score - top;  // The factor is 1.
  return top == 0 ? score : (rounded_product(score, factor) - top) * fast_reciprocal(factor);
}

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
  if (Config::has_soft_cap || scale > 0) return scale;
  scores.scale(scale);
  return 1;
}

template <class Config, int N, class Bias>
DEVICE float to_logits(Fragment<N>& scores, const Problem<Config>& problem, float scale,
                       const Bias& bias) {
  return to_logits(scores, problem, scale, bias, [](const Fragment<N>&) {});
}
