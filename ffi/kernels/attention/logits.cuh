// From products of queries and keys to the logits of the softmax. Every change of scores belongs
// here, for the forward and the backward alike.
#pragma once

#include "common/fragment.cuh"

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

// Changes the scores in place and returns a positive factor. Their product is the logit in base 2.
// The factor is left out because the exponential's multiply-add applies it for free.
template <int N>
DEVICE float to_logits(Fragment<N>& scores, float scale) {
  if (scale > 0) return scale * kLog2e;
  scores.scale(scale);
  return kLog2e;
}
