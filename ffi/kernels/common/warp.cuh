// Where a thread stands in its warp and block.
#pragma once

#include "ptx/ptx.cuh"

DEVICE int lane_index() { return thread_index() % kWarp; }

// The compiler cannot move a shuffle out of a loop, so addresses made from this one are worked out
// where they are used, and take no registers in between.
DEVICE int fresh_lane_index() { return shuffle_xor(u32(thread_index()), 0) % kWarp; }

// For a value that all lanes share. The compiler then keeps it in a uniform register and knows
// that branches on it do not diverge.
template <class T>
DEVICE T uniform(T value) {
  return shuffle(value, 0);
}

DEVICE int warp_index() { return uniform(thread_index() / kWarp); }

struct GridPosition {
  int outer, inner;
};

// Divides the thread's number in the whole grid, which need not fit 32 bits itself.
template <int THREADS>
DEVICE GridPosition grid_position(const FastDivmod& inner) {
  int laps = block_index();
  int outer = inner.divmod(laps) * THREADS + thread_index();
  const int remainder = inner.divmod(outer);
  return {laps * THREADS + outer, remainder};
}

// The four lanes of a quad hold one row of a fragment.
DEVICE float quad_maximum(float value) {
  value = maximum(value, shuffle_xor(value, 1));
  return maximum(value, shuffle_xor(value, 2));
}

DEVICE float quad_sum(float value) {
  value += shuffle_xor(value, 1);
  return value + shuffle_xor(value, 2);
}

// A struct in shared memory.
template <class T>
struct Shared {
  T value;

  DEVICE T load() const { return load_shared<T>(shared_address(this)); }
  DEVICE void store(const T& next) { store_shared(shared_address(this), next); }
};
