// Warp specialisation: the block's first warpgroup is the producer, and the others are consumers.
#pragma once

#include "common/warp.cuh"

// The producer only issues copies, so it hands all but PRODUCER_REGISTERS to the consumers.
template <int WARPGROUPS, int PRODUCER_REGISTERS>
struct WarpSpecialisation {
  static constexpr int kThreads = (WARPGROUPS + 1) * kWarpgroup;
  static constexpr int kConsumerWarps = 4 * WARPGROUPS;

  // `produce` runs in one warp. `consume` is given its warp's number among the consumers.
  template <class Produce, class Consume>
  static DEVICE void run(Produce produce, Consume consume) {
    run(produce, [](int) {}, consume);
  }

  // `assist` runs in the producer's other three warps, and is given its number among them.
  template <class Produce, class Assist, class Consume>
  static DEVICE void run(Produce produce, Assist assist, Consume consume) {
    constexpr int kRegisterFile = 65536, kGrain = 8;  // setmaxnreg takes multiples of 8.
    constexpr int kAtLaunch = kRegisterFile / kThreads / kGrain * kGrain;
    constexpr int kSpare = kAtLaunch * (WARPGROUPS + 1) - PRODUCER_REGISTERS;
    const int warp = warp_index();
    constexpr bool kScarce = WARPGROUPS > 1;  // Else every thread has all that it can use.
    if (warp < 4) {
      if constexpr (kScarce) shrink_registers<PRODUCER_REGISTERS>();
      if (warp == 0) produce();
      if (warp > 0) assist(warp - 1);
    } else {
      if constexpr (kScarce) grow_registers<kSpare / WARPGROUPS / kGrain * kGrain>();
      consume(warp - 4);
    }
  }
};

// What a producer can keep without costing a consumer a register: (232, 40) with two consumer
// warpgroups, and (160, 32) with three.
constexpr int producer_registers(int warpgroups) { return warpgroups == 2 ? 40 : 32; }

// Ping-pong scheduling: consumer warpgroups take turns to issue their GEMMs, so that one's softmax
// overlaps another's GEMMs. Warpgroup i waits at named barrier 1 + i, and the one before arrives.
template <int WARPGROUPS>
struct PingPong {
  int warpgroup;

  // The last warpgroup gives the first its opening turn.
  DEVICE explicit PingPong(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == WARPGROUPS - 1) pass_turn();
  }

  DEVICE void wait_turn() { sync_named(1 + warpgroup, 2 * kWarpgroup); }

  DEVICE void pass_turn() {
    arrive_named(warpgroup == WARPGROUPS - 1 ? 1 : 2 + warpgroup, 2 * kWarpgroup);
  }

  // Because of the opening turn, barrier 1 gets one arrival more than the first warpgroup waits
  // for. This completes it, so that the block does not exit with a barrier half arrived at.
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
