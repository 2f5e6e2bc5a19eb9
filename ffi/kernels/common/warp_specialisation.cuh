// Warp specialisation: the block's first warpgroup loads, and the others compute.
#pragma once

#include "common/warp.cuh"

template <int WARPGROUPS, int PRODUCER_REGISTERS>
struct WarpSpecialisation {
  static constexpr int kThreads = (WARPGROUPS + 1) * kWarpgroup;
  static constexpr int kConsumerWarps = 4 * WARPGROUPS;

  // `load` runs in one warp. `compute` is given its warp's number among the computing ones.
  template <class Load, class Compute>
  static DEVICE void run(Load load, Compute compute) {
    constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
    constexpr int kSpare = kAtLaunch * (WARPGROUPS + 1) - PRODUCER_REGISTERS;
    const int warp = warp_index();
    constexpr bool kScarce = WARPGROUPS > 1;  // Else every thread has all that it can use.
    if (warp < 4) {
      if constexpr (kScarce) shrink_registers<PRODUCER_REGISTERS>();
      if (warp == 0) load();
    } else {
      if constexpr (kScarce) grow_registers<kSpare / WARPGROUPS / 8 * 8>();
      compute(warp - 4);
    }
  }
};

// Warpgroups take turns at the tensor cores, so that one's softmax hides behind another's products.
template <int WARPGROUPS>
struct PingPong {
  int warpgroup;

  DEVICE explicit PingPong(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == WARPGROUPS - 1) pass_turn();
  }

  DEVICE void wait_turn() { sync_named(1 + warpgroup, 2 * kWarpgroup); }

  DEVICE void pass_turn() {
    arrive_named(warpgroup == WARPGROUPS - 1 ? 1 : 2 + warpgroup, 2 * kWarpgroup);
  }

  // Takes up the turn that nobody used.
  DEVICE void finish() {
    if (warpgroup == 0) wait_turn();
  }
};

template <>
struct PingPong<1> {
  DEVICE explicit PingPong(int) {}
  DEVICE void wait_turn() {}
  DEVICE void pass_turn() {}
  DEVICE void finish() {}
};
